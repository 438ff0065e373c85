"""The one results class."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from mepenal.design.design import Design
from mepenal.design.lookup import find_terms
from mepenal.exceptions import EstimationError, UnstableEstimateWarning
from mepenal.report.adapters import TableAdapters
from mepenal.report.coefficients import Coefficients
from mepenal.report.description import Description, describe
from mepenal.report.prediction import Prediction, predict

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from mepenal.report.anderson_rubin import AndersonRubin
    from mepenal.report.bootstrap import Bootstrap
    from mepenal.report.first_stage import FirstStageResults
    from mepenal.report.sensitivity import Sensitivity
    from mepenal.report.tables import Report


class PenaltyPath(NamedTuple):
    """The penalised fits along the grid, indexed by penalty level.

    Attributes
    ----------
    alphas : Series
        The penalty levels, decreasing.
    params : DataFrame
        The penalised coefficients, before any refit.
    criterion : Series
        The criterion; NaN where the fit could not be chosen.
    criterion_se : Series or None
        Its standard error, under cross-validation.
    converged : Series
        Whether each fit met its optimality conditions.
    """

    alphas: pd.Series
    params: pd.DataFrame
    criterion: pd.Series
    criterion_se: pd.Series | None
    converged: pd.Series


class Results(TableAdapters, Coefficients):
    """A fitted model: its coefficients, tests, predictions, diagnostics and plots.

    Every model's ``fit`` returns one.

    Attributes
    ----------
    model : Model
        The model that was fitted.
    options : Options
        The checked arguments of ``fit``.
    estimate : Estimate
        The fit as plain arrays.
    """

    def __repr__(self) -> str:
        state = "" if self.converged else ", not converged"
        size = f"{len(self.estimate.support)} of {len(self.estimate.params)} columns"
        return f"<Results for {self.model.endog_names}: {size}, {self.nobs} rows{state}>"

    def summary(self, alpha: float = 0.05, exponentiate: bool = False) -> Report:
        """Describe the fit.

        Parameters
        ----------
        alpha : float
            One minus the intervals' level.
        exponentiate : bool
            Whether to print odds, rate or mean ratios.

        Returns
        -------
        statsmodels.iolib.summary.Summary
            Print it, or use ``as_text``, ``as_html``, ``as_latex`` or ``as_csv``.
        """
        from mepenal.report.summary import summarise

        return summarise(self, alpha, exponentiate)

    @cached_property
    def description(self) -> Description:
        """The summary's title, facts, tests and notes, as text."""
        return describe(self)

    @cached_property
    def fittedvalues(self) -> pd.Series:
        """The fitted mean of each row used, at its covariates as measured."""
        return self.predict()

    @cached_property
    def resid(self) -> pd.Series:
        """The outcome less `fittedvalues`; it includes the effect of the measurement error."""
        return self.require_rows("Residuals").endog - self.fittedvalues

    def predict(self, new_data: Any = None, offset: Any = None, exposure: Any = None) -> pd.Series:
        """Return the mean of the outcome at covariates that are taken as true values.

        Parameters
        ----------
        new_data : DataFrame, mapping or array, optional
            The covariates; instruments are not needed. The default is the rows of the fit.
        offset, exposure : str or array_like, optional
            For the new rows, if the model has them.
        """
        return predict(self, new_data, offset, exposure, intervals=False).predicted_mean

    def get_prediction(
        self, new_data: Any = None, offset: Any = None, exposure: Any = None
    ) -> Prediction:
        """Return what `predict` does, with standard errors and intervals."""
        return predict(self, new_data, offset, exposure, intervals=True)

    @cached_property
    def path(self) -> PenaltyPath | None:
        """The whole path, traced on first use; None without a penalty."""
        path = self.estimate.path
        self._require_model("The path")
        if path is None and self.options.penalty is not None:
            options = replace(self.options, full_path=True, covariance=False)
            path = self.model.estimate(self.model.design, options).path
        if path is None:
            return None
        index = pd.Index(path.alphas, name="alpha")
        return PenaltyPath(
            pd.Series(path.alphas, name="alpha"),
            pd.DataFrame(path.params, index, self.params.index),
            pd.Series(path.criterion, index, name=self.estimate.criterion),
            None if path.criterion_se is None else pd.Series(path.criterion_se, index),
            pd.Series(path.converged, index, name="converged"),
        )

    @cached_property
    def first_stage(self) -> FirstStageResults | None:
        """The regressions of the mismeasured variables on the instruments; None without any."""
        self._require_model("The first stage")
        if self.estimate.first_stage is None:
            return None
        from mepenal.report.first_stage import FirstStageResults

        return FirstStageResults(self)

    def diagnostics(self) -> pd.DataFrame:
        """Test the instruments' strength and validity, and whether the correction matters.

        Returns
        -------
        DataFrame
            One row a test, with its ``statistic``, ``df``, ``df_denom`` and ``pvalue``: each
            mismeasured variable's partial, conditional and effective F, then Cragg-Donald, Sargan
            or Hansen, and Wu-Hausman. All but Cragg-Donald follow `cov_type`.
        """
        return self._instrumented("diagnostics()").diagnostics()

    def anderson_rubin(self, alpha: float = 0.05, value: Any = 0.0) -> AndersonRubin:
        """Test the mismeasured coefficients in a way that holds however weak the instruments are.

        Parameters
        ----------
        alpha : float
            One minus the level of the confidence sets, which the Gaussian family has.
        value : float or sequence of float
            The coefficients under the null hypothesis. Other families can test 0 alone.
        """
        from mepenal.report.anderson_rubin import AndersonRubin

        self._instrumented("anderson_rubin()")
        return AndersonRubin(self, alpha, value)

    def naive(self) -> Results:
        """Fit the same rows with the same options, as if nothing were mismeasured."""
        self._require_model("naive()")
        self.require_one_fit("naive()")
        model = self.model.uncorrected()
        own = {key: self.options.settings.get(key, value) for key, value in model.settings.items()}
        return model.run(replace(self.options, settings=own))

    def bootstrap(
        self,
        n: int = 1000,
        n_jobs: int | None = None,
        rng: int | np.random.Generator | None = None,
        progress: bool = True,
    ) -> Bootstrap:
        """Repeat the first stage, tuning and selection on resampled rows, or whole clusters.

        Parameters
        ----------
        n : int
            The number of replicates.
        n_jobs : int, optional
            The number of joblib workers; -1 uses every core. It does not change the result.
        rng : int or numpy.random.Generator, optional
            The default is a fixed seed.
        progress : bool
            Whether a long run shows a progress bar.
        """
        from mepenal.inference.bootstrap import replicate
        from mepenal.report.bootstrap import Bootstrap

        self._require_solution("bootstrap()")
        self.require_rows("bootstrap()")
        seed = int(np.random.default_rng(0 if rng is None else rng).integers(2**63))
        found = Bootstrap(self, replicate(self.model, self.options, n, seed, n_jobs, progress))
        if found.n_failed:
            warnings.warn(
                f"{found.n_failed} of {n} replicates failed and are left out, which can make the "
                f"intervals too narrow. Most often: {found.failures.most_common(1)[0][0]}",
                UnstableEstimateWarning,
                stacklevel=2,
            )
        return found

    def debiased(self, terms: str | Sequence[str] | None = None, progress: bool = True) -> Results:
        """Estimate coefficients, dropped or not, with intervals that hold when selection errs.

        Where the rows allow, this fits every term. Otherwise it fits each term beside all that
        predicts the outcome, that term or an instrument (double selection).

        Parameters
        ----------
        terms : str or sequence of str, optional
            Under double selection, estimate only these, and jointly; the others are NaN. The
            default takes a selection and a fit for every term, and gives no covariances.
        progress : bool
            Whether a long run shows a progress bar.
        """
        from mepenal.inference.debias import debias

        self._require_model("debiased()")
        found = find_terms(self.model.design, () if terms is None else terms, "terms")
        options, estimate = debias(self.model, self.options, self.estimate, found, progress)
        for text, category in estimate.notes:
            if category is not None:
                warnings.warn(text, category, stacklevel=2)
        return Results(self.model, options, estimate)

    def sensitivity(self, over: str | None = None, values: Any = None) -> Sensitivity:
        """Trace the estimates against an instrument's direct effect, or a variable's reliability.

        Parameters
        ----------
        over : str, optional
            An instrument or, if the model has none, a mismeasured variable. The default is the
            first.
        values : array_like, optional
            Direct effects of one unit of the instrument on the linear predictor, by default up to
            its whole association with the outcome in each direction; or reliabilities, by default
            from 0.5 or below to 1.
        """
        from mepenal.inference.sensitivity import trace
        from mepenal.report.sensitivity import Sensitivity

        self._require_solution("sensitivity()")
        return Sensitivity(self, trace(self.model, self.options, self.estimate, over, values))

    def plot_path(self, ax: Axes | None = None) -> Axes:
        """Draw the penalised coefficients against the penalty level, with the chosen one marked."""
        return _plots().path(self, ax)

    def plot_criterion(self, ax: Axes | None = None) -> Axes:
        """Draw the criterion, or the cross-validated loss, against the penalty level."""
        return _plots().criterion(self, ax)

    def plot_coefficients(
        self,
        terms: Sequence[str] | None = None,
        alpha: float = 0.05,
        exponentiate: bool = False,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw the corrected and naive coefficients: `terms`, or the first 30 that either kept."""
        return _plots().coefficients(self, terms, alpha, exponentiate, ax)

    def plot_simex(self, term: str | None = None, ax: Axes | None = None) -> Axes:
        """Draw a SIMEX fit's extrapolation; by default, of the first mismeasured coefficient."""
        return _plots().simex(self, term, ax)

    def plot_curve(self, alpha: float = 0.05, ax: Axes | None = None) -> Axes:
        """Draw a local polynomial's curve with its pointwise ``1 - alpha`` band."""
        return _plots().curve(self, alpha, ax)

    def save(self, path: str | os.PathLike[str], include_data: bool = False) -> None:
        """Write the fit to a file of arrays and JSON, which `mepenal.load` reads.

        Parameters
        ----------
        path : str or path
            A file that is there is replaced only once the new one is complete.
        include_data : bool
            Whether to store the outcome and regressors, for `fittedvalues` and `resid`.
        """
        from mepenal.report.storage import save

        save(self, path, include_data)

    def require_rows(self, purpose: str) -> Design:
        """Return the design, or say that a saved result has no rows for some purpose."""
        self.model.design.require_rows(purpose)
        self.model.design.require_unedited(every_row=True)
        if not self.model.design.nobs:
            raise ValueError(
                f"{purpose} need the rows of the fit, which this result was saved without. "
                "Pass new data to predict(), or save with include_data=True."
            )
        return self.model.design

    def require_one_fit(self, purpose: str) -> None:
        """Refuse coefficients that do not together form a model."""
        if self.estimate.extras.get("double_selection"):
            raise ValueError(
                f"{purpose} needs a whole model, and double selection estimates terms beside "
                "controls of their own. Use the results that debiased() was called on."
            )

    def _require_model(self, purpose: str) -> None:
        if not hasattr(self.model, "estimate"):
            raise ValueError(
                f"{purpose} needs the model and its data, which a saved result does not hold. "
                "Fit again, or keep the results with pickle."
            )
        self.model.design.require_unedited(every_row=True)

    def _require_solution(self, purpose: str) -> None:
        self._require_model(purpose)
        self.require_one_fit(purpose)
        if not self.converged:
            raise EstimationError(f"{purpose} needs a fit that converged; see summary().")

    def _instrumented(self, purpose: str) -> FirstStageResults:
        self._require_model(purpose)
        if self.first_stage is None:
            raise ValueError(
                f"{purpose} is about instruments, and this fit uses none. Compare it with naive(), "
                "or vary the size of the error with sensitivity()."
            )
        return self.first_stage


def _plots() -> Any:
    from mepenal.report import plots

    return plots
