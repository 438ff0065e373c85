"""The fitted mean at given covariates, with its interval."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mepenal.exceptions import ConvergenceWarning
from mepenal.fitting.estimate import Estimate
from mepenal.inference.coefficients import Coefficients, need_all_terms, need_one_fit, need_rows
from mepenal.inference.contrasts import Contrasts
from mepenal.linalg.arrays import Flags, Floats
from mepenal.linalg.table import Table
from mepenal.outcomes.families import Family, Gaussian
from mepenal.report.levels import absorbed_part
from mepenal.solvers.roots import differences

_TILE_ROWS = 4096


@dataclass(frozen=True)
class Prediction:
    """Fitted means with their uncertainty.

    Intervals are for the mean, not for a new outcome. They are formed on the scale of the linear
    predictor, so they stay within the outcome's range.
    """

    _predictor: Floats
    _tiles: Callable[[], Iterator[Contrasts]]
    _family: Family
    _index: Any
    _complete: Flags | None

    @property
    def predicted_mean(self) -> pd.Series:
        """The mean of the outcome."""
        return pd.Series(self._by_row(self._family.mean(self._predictor)), self._index)

    @property
    def se_mean(self) -> pd.Series:
        """Its standard error, by the delta method."""
        errors = np.concatenate([np.empty(0), *(tile.bse for tile in self._tiles())])
        return pd.Series(self._by_row(self._family.slope(self._predictor) * errors), self._index)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the lower and upper limits of ``1 - alpha`` intervals."""
        ends = np.concatenate([np.empty((0, 2)), *(tile.limits(alpha) for tile in self._tiles())])
        return pd.DataFrame(self._by_row(self._family.mean(ends)), self._index)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the means, their standard errors and their intervals in one table."""
        frame = self.conf_int(alpha).set_axis(["mean_ci_lower", "mean_ci_upper"], axis=1)
        frame.insert(0, "mean_se", self.se_mean.to_numpy())
        frame.insert(0, "mean", self.predicted_mean.to_numpy())
        return frame

    def _by_row(self, values: Floats) -> Floats:
        if self._complete is None:
            return values
        figures = np.full((len(self._complete), *values.shape[1:]), np.nan)
        figures[self._complete] = values
        return figures


def predict(
    results: Coefficients, data: Any, offset: Any, exposure: Any, which: str = "mean"
) -> Prediction:
    """Predict at new data, or at the rows of the fit if `data` is None."""
    model, estimate = results.model, results.estimate.finite
    need_one_fit(results, "Prediction")
    if which not in ("mean", "linear"):
        raise ValueError(f"which must be 'mean' or 'linear', not {which!r}.")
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

    offset = np.zeros(regressors.nobs) if offset is None else offset
    offset = offset + absorbed_part(results, data, complete)
    if estimate.limit is not None:
        offset = np.where(estimate.limit.determined(regressors), offset, np.nan)
    if (knots := estimate.details.knots) is not None:
        points = regressors.take(np.array([knots.column]))[:, 0]
        predictor = spline_basis(knots.values, points) @ estimate.params
    elif model.mean_at is not None:
        predictor = model.mean_at(estimate.params, regressors.take(), offset)
    else:
        predictor = regressors.dot(estimate.params) + offset
        if (structural := estimate.details.structural) is not None:
            predictor = structural.predictor(model.family, predictor)[0]
    unlinked = which == "linear" or knots is not None or model.mean_at is not None
    family = Gaussian() if unlinked else model.family
    tiles = partial(_tiles, results, regressors, offset)
    return Prediction(predictor, tiles, family, index, complete)


def _tiles(results: Coefficients, regressors: Table, offset: Floats) -> Iterator[Contrasts]:
    if results.model.design.absorbed is not None:
        raise ValueError(
            "Absorbed effects have no standard errors, so neither has a predicted mean. Use "
            "predict(), or C() in place of absorb=."
        )
    need_all_terms(results, "A predicted mean")
    for start in range(0, regressors.nobs, _TILE_ROWS):
        rows = slice(start, start + _TILE_ROWS)
        yield Contrasts.of(
            results.estimate.finite, partial(_predictor, results, regressors, offset, rows)
        )


def _predictor(
    results: Coefficients, regressors: Table, offset: Floats, rows: slice, fit: Estimate
) -> tuple[Floats, Floats]:
    """Return one fit's predictor in some rows, and its derivatives."""
    if (knots := results.estimate.details.knots) is not None:
        points = regressors.take(np.array([knots.column]), rows=rows)[:, 0]
        return (basis := spline_basis(knots.values, points)) @ fit.params, basis
    if (mean_at := results.model.mean_at) is None:
        values = regressors.take(fit.support, rows=rows)
        eta = values @ fit.params[fit.support] + offset[rows]
        if (structural := fit.details.structural) is None:
            return eta, values
        eta, by_eta, by_control = structural.predictor(results.model.family, eta)
        return eta, np.column_stack([by_eta[:, None] * values, by_control])
    places, values = np.eye(len(fit.params))[fit.support], regressors.take(rows=rows)

    def mean(params: Floats) -> Floats:
        return mean_at(params @ places, values, offset[rows])

    errors = np.zeros(len(places)) if fit.cov is None else fit.cov.bse
    params = fit.params[fit.support]
    return mean(params), differences(mean, params, np.where(errors > 0, 10 * errors, 10.0))


def spline_basis(knots: Floats, points: Floats) -> Floats:
    """Return the matrix that takes a curve's values at its knots to those at other points.

    Rows for points outside the knots are NaN.
    """
    from scipy.interpolate import CubicSpline

    return CubicSpline(knots, np.eye(len(knots)), extrapolate=False)(points)
