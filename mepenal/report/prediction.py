"""The fitted mean at given covariates, with its interval."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mepenal.core.arrays import Floats
from mepenal.core.families import Family, Gaussian
from mepenal.exceptions import ConvergenceWarning
from mepenal.inference.reference import critical_value

if TYPE_CHECKING:
    from mepenal.report.results import Results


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


def predict(results: Results, data: Any, offset: Any, exposure: Any, intervals: bool) -> Prediction:
    """Predict at new data, or at the rows of the fit if `data` is None."""
    model, estimate = results.model, results.estimate
    if data is not None:
        regressors, offset, index = model.design.encoder.encode(data, offset, exposure)
    elif offset is not None or exposure is not None:
        raise ValueError("An offset or exposure goes with new data; pass the data as well.")
    else:
        design = results.require_rows("Fitted values")
        regressors, offset, index = design.exog, design.offset, design.index
    if not estimate.converged:
        message = "The fit did not converge, so its predictions cannot be trusted."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)

    family, se = model.family, None
    if hasattr(model, "predict_mean"):
        family = Gaussian()
        predictor, se = model.predict_mean(estimate, regressors.take())
    else:
        predictor = regressors.dot(estimate.params) + (0.0 if offset is None else offset)
        if intervals:
            used = regressors.take(estimate.support)
            variance = np.einsum("ij,ij->i", used @ results.cov_params().to_numpy(), used)
            se = np.sqrt(np.maximum(variance, 0))
    if se is None:
        se = np.full(len(predictor), np.nan)
    return Prediction(predictor, se, family, index, results.df_inference)
