"""The one results class."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mepenal.design.design import find_terms
from mepenal.exceptions import UnstableEstimateWarning, warn_of
from mepenal.inference.coefficients import need_estimator, need_one_fit, need_rows, need_solution
from mepenal.report.adapters import TableAdapters
from mepenal.report.effects import Effects
from mepenal.report.plots import Plotting
from mepenal.report.prediction import Prediction, predict
from mepenal.report.survival import SurvivalResults

# These load on first use, as they need statsmodels or SciPy's optimisers, which are slow to import.
if TYPE_CHECKING:
    from mepenal.display.tables import Report
    from mepenal.inference.anderson_rubin import AndersonRubin
    from mepenal.inference.bootstrap import Bootstrap
    from mepenal.inference.diagnostics import FirstStageResults
    from mepenal.inference.sensitivity import Sensitivity
    from mepenal.report.archive import File
    from mepenal.report.summary import Description


class Results(TableAdapters, Plotting, Effects, SurvivalResults):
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

    def _repr_html_(self) -> str:
        return self.summary().as_html()

    def summary(self, alpha: float = 0.05, exponentiate: bool | None = None) -> Report:
        """Describe the fit.

        Parameters
        ----------
        alpha : float
            One minus the intervals' level.
        exponentiate : bool, optional
            Whether to print odds, rate, mean or hazard ratios. By default only a Cox fit does.

        Returns
        -------
        statsmodels.iolib.summary.Summary
            Print it, or use ``as_text``, ``as_html``, ``as_latex`` or ``as_csv``.
        """
        from mepenal.report.summary import summarise

        ratios = self.model.family.survival if exponentiate is None else exponentiate
        return summarise(self, self.description, alpha, ratios)

    @cached_property
    def description(self) -> Description:
        """The summary's title, facts, tests and notes, as text."""
        from mepenal.report.summary import describe

        if not self.model.can_fit:
            return self.model.description
        with self.model.design.threads():
            return describe(self, self._instruments)

    @cached_property
    def fittedvalues(self) -> pd.Series:
        """The fitted mean of each row used, at its covariates as measured."""
        return self.predict()

    @cached_property
    def resid(self) -> pd.Series:
        """The outcome less `fittedvalues`; it includes the effect of the measurement error.

        A Cox fit gives martingale residuals.
        """
        if self.model.family.survival:
            return self._martingale
        return need_rows(self, "Residuals").endog - self.fittedvalues

    def predict(
        self, new_data: Any = None, offset: Any = None, exposure: Any = None, which: str = "mean"
    ) -> pd.Series:
        """Return the mean of the outcome at covariates that are taken as true values.

        Parameters
        ----------
        new_data : DataFrame, mapping or array, optional
            The covariates; instruments are not needed. The default is the rows of the fit.
        offset, exposure : str or array_like, optional
            For the new rows, if the model has them.
        which : {"mean", "linear"}
            ``"linear"`` gives the linear predictor, with the offset.
        """
        return predict(self, new_data, offset, exposure, which).predicted_mean

    def get_prediction(
        self, new_data: Any = None, offset: Any = None, exposure: Any = None, which: str = "mean"
    ) -> Prediction:
        """Return what `predict` does, with standard errors and intervals."""
        return predict(self, new_data, offset, exposure, which)

    @cached_property
    def first_stage(self) -> Any:
        """The regressions on the instruments or, under ``errors=``, the calibration equation.

        It is None if nothing is mismeasured.
        """
        if not hasattr(need_estimator(self, "The first stage"), "linear_calibration"):
            return self._instruments
        from mepenal.inference.calibration import CalibrationResults

        return CalibrationResults(self)

    @cached_property
    def _instruments(self) -> FirstStageResults | None:
        need_estimator(self, "The first stage")
        if self.estimate.details.first_stage is None:
            return None
        from mepenal.inference.diagnostics import FirstStageResults

        return FirstStageResults(self)

    def diagnostics(self) -> pd.DataFrame:
        """Test the instruments' strength and validity, and whether the correction matters.

        Returns
        -------
        DataFrame
            One row a test, with its ``statistic``, ``df``, ``df_denom`` and ``pvalue``: each
            mismeasured variable's partial, conditional and effective F, then Cragg-Donald, Sargan
            or Hansen, and Wu-Hausman. All but Cragg-Donald's are robust if the fit's errors are.
            By default, the p-values also allow for leverage and few clusters.
        """
        with self.model.design.threads():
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
        from mepenal.inference.anderson_rubin import AndersonRubin

        self._instrumented("anderson_rubin()")
        with self.model.design.threads():
            return AndersonRubin(self, alpha, value)

    def given_selection(self) -> Results:
        """Return the same fit with errors that take the selection as given.

        They are the sandwich of Xue (2020, Theorems 2 and 4) on the selected terms alone: HC0 or
        clustered, unless another kind was named. Intervals are Wald's. They are too short for
        terms that are only sometimes selected, and for terms that a dropped one confounds.
        """
        if (model := self.model).can_fit:
            options = self.options.given_selection(model.design)
        else:
            model, options = model.given_selection()
        return Results(model, options, replace(self.estimate, reference=None))

    def naive(self, reselect: bool = False) -> Results:
        """Fit the same rows and terms as if nothing were mismeasured.

        Parameters
        ----------
        reselect : bool
            Whether to select the terms afresh, with the same options. A penalised estimate, from
            ``refit=False``, always does.
        """
        need_estimator(self, "naive()")
        need_one_fit(self, "naive()")
        model, options = self.model.uncorrected(), self.options
        if not reselect and options.refit and options.penalty is not None:
            options = options.with_terms(model.design.terms.holding(self.estimate.support, False))
        own = {key: options.settings.get(key, value) for key, value in model.settings.items()}
        return model.run(replace(options, settings=own))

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
        from mepenal.inference.bootstrap import Bootstrap

        need_solution(self, "bootstrap()")
        need_rows(self, "bootstrap()")
        seed = int(np.random.default_rng(0 if rng is None else rng).integers(2**63))
        with self.model.design.threads():
            found = Bootstrap(self, n, seed, n_jobs, progress)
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

        need_estimator(self, "debiased()")
        found = find_terms(self.model.design, () if terms is None else terms, "terms")
        with self.model.design.threads():
            options, estimate = debias(self.model, self.options, self.estimate, found, progress)
        warn_of(estimate.details.notes, stacklevel=2)
        return Results(self.model, options, estimate)

    def sensitivity(self, over: str | None = None, values: Any = None) -> Sensitivity:
        """Trace the estimates against an instrument's direct effect, or a variable's reliability.

        Parameters
        ----------
        over : str, optional
            An instrument or, if the model has none, a mismeasured variable. The default is the
            first. For `~mepenal.errors.Misclassified`, a variable, whose rates of mistakes
            `values` multiply; or ``"sensitivity"`` or ``"specificity"``.
        values : array_like, optional
            Direct effects of one unit of the instrument on the linear predictor, by default up to
            its whole association with the outcome in each direction; or reliabilities, by default
            from 0.5 or below to 1.
        """
        from mepenal.inference.sensitivity import vary

        need_solution(self, "sensitivity()")
        with self.model.design.threads():
            return vary(self, over, values)

    def save(self, path: File, include_data: bool = False) -> None:
        """Write the fit to a file of arrays and JSON, which `mepenal.load` reads.

        Parameters
        ----------
        path : str, path or binary file object
            A file at that path is replaced only once the new one is complete.
        include_data : bool
            Whether to store the outcome, regressors and index, for `fittedvalues` and `resid`.
        """
        from mepenal.report.storage import save

        save(self, path, include_data)

    def _instrumented(self, purpose: str) -> FirstStageResults:
        need_estimator(self, purpose)
        if self._instruments is None:
            raise ValueError(
                f"{purpose} is about instruments, and this fit uses none. Compare it with naive(), "
                "or vary the size of the error with sensitivity()."
            )
        return self._instruments


def load(path: File) -> Results:
    """Read what `Results.save` wrote.

    Loading evaluates nothing. Predicting on new data runs the saved formula, which is code, so
    predict only from files that you trust.

    Parameters
    ----------
    path : str, path or binary file object

    Returns
    -------
    Results
        With the same coefficients, summary, tests and predictions. It cannot fit again.
    """
    from mepenal.report.storage import read

    return Results(*read(path))
