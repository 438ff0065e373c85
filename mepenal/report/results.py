"""The one results class."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from mepenal.design.design import Design
from mepenal.report.coefficients import Coefficients
from mepenal.report.prediction import Prediction, predict

if TYPE_CHECKING:
    from mepenal.report.summary import Description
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


class Results(Coefficients):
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
        from mepenal.report.summary import describe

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

    def naive(self) -> Results:
        """Fit the same rows with the same options, as if nothing were mismeasured."""
        return self.model.uncorrected().run(replace(self.options, settings={}))

    def require_rows(self, purpose: str) -> Design:
        """Return the design, or say that a saved result has no rows for some purpose."""
        if not self.model.design.nobs:
            raise ValueError(
                f"{purpose} need the rows of the fit, which this result was saved without. "
                "Save with include_data=True, or fit again."
            )
        return self.model.design
