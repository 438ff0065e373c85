"""The fitted mean at given covariates, with its interval."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mepenal.exceptions import ConvergenceWarning
from mepenal.inference.coefficients import Coefficients, need_one_fit, need_rows
from mepenal.linalg.arrays import Floats
from mepenal.linalg.matrix import read
from mepenal.outcomes.families import Family, Gaussian
from mepenal.solvers.roots import differences
from mepenal.variance.wald import critical_value


@dataclass(frozen=True)
class Prediction:
    """Fitted means with their uncertainty.

    Intervals are for the mean, not for a new outcome. They are formed on the scale of the linear
    predictor, so they stay within the outcome's range.
    """

    _predictor: Floats
    _se: Floats
    _family: Family
    _index: Any
    _df: float

    @property
    def predicted_mean(self) -> pd.Series:
        """The mean of the outcome."""
        return pd.Series(self._family.mean(self._predictor), self._index)

    @property
    def se_mean(self) -> pd.Series:
        """Its standard error, by the delta method."""
        return pd.Series(self._family.slope(self._predictor) * self._se, self._index)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the lower and upper limits of ``1 - alpha`` intervals."""
        margin = critical_value(alpha, self._df) * self._se
        ends = np.column_stack([self._predictor - margin, self._predictor + margin])
        return pd.DataFrame(self._family.mean(ends), self._index)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the means, their standard errors and their intervals in one table."""
        frame = self.conf_int(alpha).set_axis(["mean_ci_lower", "mean_ci_upper"], axis=1)
        frame.insert(0, "mean_se", self.se_mean.to_numpy())
        frame.insert(0, "mean", self.predicted_mean.to_numpy())
        return frame


def predict(
    results: Coefficients, data: Any, offset: Any, exposure: Any, intervals: bool
) -> Prediction:
    """Predict at new data, or at the rows of the fit if `data` is None."""
    model, estimate = results.model, results.estimate
    need_one_fit(results, "Prediction")
    if exposure is not None and model.family.link != "log":
        raise ValueError("exposure= needs the log link. For this family, pass offset=.")
    if data is not None:
        regressors, offset, index, complete = model.design.encoder.encode(data, offset, exposure)
        if offset is None and model.design.offset is not None:
            raise ValueError(
                "The model has an offset or exposure, so the new rows need one: pass offset= or "
                "exposure= (exposure=1 gives rates)."
            )
    elif offset is not None or exposure is not None:
        raise ValueError("An offset or exposure goes with new data; pass the data as well.")
    else:
        design = need_rows(results, "Fitted values")
        regressors, offset, index, complete = design.exog, design.offset, design.index, None
    if not estimate.converged:
        message = "The fit did not converge, so its predictions cannot be trusted."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)

    family: Family
    gradient = None
    if (knots := estimate.details.knots) is not None:
        family = Gaussian()
        gradient = spline_basis(knots.values, regressors.take(np.array([knots.column]))[:, 0])
        predictor = gradient @ estimate.params
    elif model.mean_at is not None:
        family = Gaussian()
        mean = partial(model.mean_at, regressors=regressors.take(), offset=offset)
        predictor = mean(estimate.params)
        if intervals:
            gradient = _differences(mean, results)
    else:
        family = model.family
        predictor = regressors.dot(estimate.params) + (0.0 if offset is None else offset)
        if intervals:
            gradient = read(regressors, estimate.support, np.zeros(len(estimate.support)))
    se = np.nan if gradient is None or estimate.cov is None else estimate.cov.errors(gradient)
    figures = np.full((2, regressors.nobs if complete is None else len(complete)), np.nan)
    rows = slice(None) if complete is None else complete
    figures[0, rows], figures[1, rows] = predictor, se
    return Prediction(figures[0], figures[1], family, index, results.df_inference)


def spline_basis(knots: Floats, points: Floats) -> Floats:
    """Return the matrix that takes a curve's values at its knots to those at other points.

    Rows for points outside the knots are NaN.
    """
    from scipy.interpolate import CubicSpline

    return CubicSpline(knots, np.eye(len(knots)), extrapolate=False)(points)


def _differences(mean: Callable[[Floats], Floats], results: Coefficients) -> Floats:
    """Differentiate a mean in the fitted coefficients, with steps set by their standard errors."""
    params, support = results.estimate.params, results.estimate.support
    places, errors = np.eye(len(params))[support], results.bse.to_numpy()[support]
    scale = np.where(errors > 0, 10 * errors, 10.0)
    return differences(lambda values: mean(values @ places), params[support], scale)
