"""The law of the true values given the readings, and the outcome's mean under it."""

from __future__ import annotations

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from mepenal.error_size.size import ErrorSize
from mepenal.estimators.known.problem import Readings
from mepenal.exceptions import DataError, Note
from mepenal.linalg.arrays import Floats
from mepenal.linalg.matrix import Matrix, RowVectors
from mepenal.outcomes.averaged import AveragedBinomial, average
from mepenal.outcomes.families import Family
from mepenal.variance.equations import Nuisance, stacked

# The effect of an outside estimate is found over this share of its standard error.
_STEP = 0.01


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


class Effects(NamedTuple):
    """How the outcome's summed equations (the last axis) depend on the first stage.

    Attributes
    ----------
    of_params : ndarray
        Their derivatives in its `params`.
    of_fits : list of ndarray
        For each variable, those in the coefficients of its `basis`.
    at_size : callable
        Their change under another size of error.
    """

    of_params: Floats
    of_fits: list[Floats]
    at_size: Callable[[ErrorSize], Floats]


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

    def start(self) -> Floats:
        """Return coefficients from which to fit the outcome."""
        return self.readings.problem.guess

    def widest(self) -> Floats | None:
        """Return the `params` of the widest law that the data allow, if they do not settle it."""
        return None

    def review(self, coef: Floats) -> list[Note]:
        """Refuse coefficients that this stage would bias; otherwise say what it assumed."""
        return []

    def stack(self, scores: RowVectors, effects: Effects) -> tuple[list[Matrix], Floats | None]:
        """Add each row's effect through this stage to its scores; and give `Equations.outside`."""
        size, nobs = self.readings.size, self.readings.nobs
        nuisances = [Nuisance(self.influence.T, effects.of_params)]
        for residual, effect in zip(self.residual, effects.of_fits, strict=False):
            nuisances.append(Nuisance(self.basis.times(residual / nobs), effect))
        outside = None
        if size.outside is not None:
            moved = (size.at(size.params + _STEP * change) for change in size.outside)
            outside = np.array([effects.at_size(each) for each in moved]) / _STEP
        return stacked(size.stack(scores, effects.at_size), nuisances), outside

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


#: By the number of variables, the nodes for each in integrating terms that are not linear.
CURVED_NODES = {1: 24, 2: 8, 3: 5}
_MOST_CELLS = 2**28


class Fitted(NamedTuple):
    """The mean at some coefficients.

    Attributes
    ----------
    mean : ndarray
        One value a row.
    slope, pull : ndarray
        Its gradient in the working coefficients is ``problem.vectors(slope, pull)``.
    eta_variance : ndarray
        The variance of the linear predictor given the readings.
    """

    mean: Floats
    slope: Floats
    pull: Floats
    eta_variance: Floats


class CalibratedMean:
    """The family's mean averaged over a law of the true values.

    Parameters
    ----------
    readings : Readings
    parts : list of Part
        The law.
    integrate : bool
        False puts each column's conditional mean in the linear predictor.
    tilt : int
        As in `TrueValues`.
    """

    def __init__(
        self, readings: Readings, parts: list[Part], integrate: bool, tilt: int = 0
    ) -> None:
        self.problem, self.scale, self.tilt = readings.problem, readings.scale[:, None], tilt
        if self.problem.curved:
            parts = [point for part in parts for point in _points(part)]
            if len(parts) * len(self.problem.mixing) * readings.nobs > _MOST_CELLS:
                raise DataError(
                    "Integrating these nonlinear terms over so many rows would take too much "
                    "memory. Use fewer such terms, or SIMEX."
                )
        # From here on, a part's `move` is that of the mismeasured columns, in the user's units.
        self.parts = [p._replace(move=self.problem.change_by(p.move * self.scale)) for p in parts]
        if not integrate:
            self.parts = [Part(1.0, np.asarray(sum(p.move * p.share for p in self.parts)))]

    def __call__(self, family: Family, eta: Floats, coef: Floats, gradient: bool = True) -> Fitted:
        """Evaluate it, given the linear predictor at the readings."""
        problem, slopes = self.problem, self.problem.mixing @ coef
        mean = slope = pull = level = square = np.zeros(1)
        for share, move, cov in self.parts:
            shift = np.dot(slopes, move)
            if cov is None:
                variance, value = 0.0, family.mean(eta + shift)
            else:
                direction = problem.loadings.slopes(coef).T * self.scale
                spread = cov(direction)
                variance = np.maximum((spread * direction).sum(axis=0), 0)
                value, first, second = _averaged(family, eta + shift, variance, self.tilt)
            mean = mean + share * value
            if gradient:
                first = share * (family.slope(eta + shift) if cov is None else first)
                slope, pull = slope + first, pull + first * move
                if cov is not None:
                    pull = pull + share * second * problem.change_by(spread * self.scale)
                level, square = level + share * shift, square + share * (shift**2 + variance)
        return Fitted(mean, slope, pull, np.maximum(square - level**2, 0))


def _points(part: Part) -> list[Part]:
    """Replace a normal component by the nodes of a product Gauss rule."""
    if part.cov is None:
        return [part]
    k = len(part.move)
    nodes, weights = np.polynomial.hermite_e.hermegauss(CURVED_NODES[k])
    values, vectors = np.linalg.eigh(np.array([part.cov(unit[:, None]) for unit in np.eye(k)]).T)
    root = (vectors * np.sqrt(values.clip(0))[:, None]) @ vectors.swapaxes(1, 2)
    choices = map(list, product(range(len(nodes)), repeat=k))
    weights = weights / weights.sum()
    return [Part(part.share * weights[c].prod(), part.move + (root @ nodes[c]).T) for c in choices]


def _averaged(family: Family, eta: Floats, variance: Floats, tilt: int) -> tuple[Any, Any, Any]:
    """Return the mean over a normal error in eta, and its slopes in eta and half the variance."""
    if tilt:  # The odds are the mean of exp(eta) among non-cases (Armstrong and others 1989).
        slope = family.slope(eta := eta + tilt * variance / 2)
        return family.mean(eta), slope, tilt * slope
    averaged = average(family, variance[0] if len(variance) == 1 else variance)
    if isinstance(averaged, AveragedBinomial):
        level, first, second, _ = averaged.log_mean(eta)
        mean = np.exp(level)
        return mean, mean * first, mean * (second + first**2)
    return (averaged.mean(eta),) * 3
