"""What a first stage is: a law for each row's true values, and that law's own uncertainty."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.models.known.readings import Readings
from mepenal.models.known.size import ErrorSize


class Part(NamedTuple):
    """One normal component, or one point, of the law of the true values given the readings.

    Attributes
    ----------
    share : float or ndarray
        Its probability, by row.
    move : ndarray
        Its mean less the readings, of shape (k, n), in standard deviations of the readings.
    cov : callable or None
        Multiplies vectors (k, 1 or n) by its covariance in the same units; None for a point.
    """

    share: Any
    move: Floats
    cov: Callable[[Floats], Floats] | None = None


class Stage:
    """An estimate of the law of the true values, given the readings and the exact columns.

    That law is located by a regression, and shaped by a few further parameters.

    Attributes
    ----------
    label : str
        As the summary prints it.
    params, influence : ndarray
        The further parameters. Their error is the weighted sum of `influence` over its last axis.
    basis : RowVectors
        The regression's orthogonal regressors, with mean square 1.
    residual : ndarray
        Its residuals, of shape (k, n).
    """

    label: str

    def __init__(self, readings: Readings) -> None:
        self.readings = readings
        self.params, self.influence = np.empty(0), np.empty((0, readings.nobs))
        self.basis, self.residual = readings.exact, readings.residual

    def parts(self, params: Floats, size: ErrorSize, nudge: Floats) -> list[Part]:
        """Return the law, with `nudge` added to each row's fitted values in the regression."""
        raise NotImplementedError

    def estimate_cov(self, residual: Floats, inflation: float, rows: Any = 1.0) -> None:
        """Take as the parameters the covariance of residuals, which are zero outside `rows`."""
        weights = self.readings.weights
        first, second = np.triu_indices(len(residual))
        products, total = inflation * residual[first] * residual[second], np.sum(weights * rows)
        self.params = products @ weights / total
        self.influence = (products - self.params[:, None] * rows) / total


def symmetric(entries: Floats, k: int) -> Floats:
    """Lay out the entries of an upper triangle as a symmetric matrix."""
    matrix = np.empty((k, k))
    upper = np.triu_indices(k)
    matrix[upper] = matrix[upper[::-1]] = entries
    return matrix
