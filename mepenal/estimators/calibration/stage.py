"""What a first stage supplies, and its share of the outcome's equations."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mepenal.error_size.size import ErrorSize
from mepenal.estimators.known.readings import Readings
from mepenal.exceptions import Note
from mepenal.linalg.arrays import Floats
from mepenal.linalg.matrix import RowVectors
from mepenal.variance.equations import Equations, Nuisance, stacked

# The effect of an outside estimate is found over this share of its standard error.
_OUTSIDE_STEP = 0.01
# The first stage's parameters are in standard units.
_STEP = 1e-4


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


#: From another law of the true values to the change in each row's equations.
Change = Callable[[list[Part]], RowVectors]


class TrueValues:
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
    tilt : int
        1 if the law is that of a logistic model's non-cases, -1 if of its cases, and otherwise 0.
    """

    label: str
    tilt = 0

    def __init__(self, readings: Readings) -> None:
        self.readings = readings
        self.params, self.influence = np.empty(0), np.empty((0, readings.nobs))
        self.basis, self.residual = readings.exact, readings.residual

    def parts(self, params: Floats, size: ErrorSize, fit_change: Floats) -> list[Part]:
        """Return the law, with `fit_change` added to each row's fitted values in the regression."""
        raise NotImplementedError

    def law(self, params: Floats | None = None, size: ErrorSize | None = None) -> list[Part]:
        """Return the law as estimated, or at other parameters or another size of error."""
        params, still = self.params if params is None else params, np.zeros(len(self.residual))
        return self.parts(params, size or self.readings.size, still)

    def start(self) -> Floats:
        """Return coefficients from which to fit the outcome."""
        return self.readings.problem.guess

    def widest(self) -> Floats | None:
        """Return the `params` of the widest law that the data allow, if they do not settle it."""
        return None

    def review(self, coef: Floats) -> list[Note]:
        """Refuse coefficients that this stage would bias; otherwise say what it assumed."""
        return []

    def equations(self, scores: RowVectors, jacobian: Floats, change: Change) -> Equations:
        """Return the outcome's equations, with each row's effect on them through this stage."""
        size, nobs, outside = self.readings.size, self.readings.nobs, None
        of_fits, of_params = self.effects(change, len(jacobian))
        nuisances = [Nuisance(self.influence.T, of_params)]
        for residual, effect in zip(self.residual, of_fits, strict=False):
            nuisances.append(Nuisance(self.basis.times(residual / nobs), effect))

        def total(other: ErrorSize) -> Floats:
            return change(self.law(size=other)).total(self.readings.weights)

        if size.outside is not None:
            moved = (size.at(size.params + _OUTSIDE_STEP * each) for each in size.outside)
            outside = np.array([total(each) for each in moved]) / _OUTSIDE_STEP
        parts = stacked(size.stack(scores, total), nuisances)
        return replace(Equations.of_rows(parts, jacobian), outside=outside)

    def effects(self, change: Change, count: int) -> tuple[list[Floats], Floats]:
        """Return some summed equations' slopes in each variable's regression, and in `params`."""
        weights, size = self.readings.weights / _STEP, self.readings.size
        steps = _STEP * np.eye(len(self.residual)) if self.basis.width else ()
        changes = (change(self.parts(self.params, size, step)) for step in steps)
        moved = self.params + _STEP * np.eye(len(self.params))
        of_params = np.reshape(
            [change(self.law(each)).total(weights) for each in moved], (-1, count)
        )
        return [self.basis.products(weights, each) for each in changes], of_params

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
