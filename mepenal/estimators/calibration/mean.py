"""The outcome's mean under a law of the true values given the readings."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mepenal.estimators.calibration.stage import Part
from mepenal.estimators.known.readings import Readings
from mepenal.exceptions import DataError
from mepenal.linalg.arrays import Floats
from mepenal.outcomes.averaged import AveragedBinomial, average
from mepenal.outcomes.families import Family
from mepenal.tweedie.quadrature import normal_rule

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
                variance, value = np.zeros(1), family.mean(eta + shift)
            else:
                spread, variance = self.along(cov, coef)
                value, first, second = _averaged(family, eta + shift, variance, self.tilt)
            mean = mean + share * value
            if gradient:
                first = share * (family.slope(eta + shift) if cov is None else first)
                slope, pull = slope + first, pull + first * move
                if cov is not None:
                    pull = pull + share * second * problem.change_by(spread)
                level, square = level + share * shift, square + share * (shift**2 + variance)
        return Fitted(mean, slope, pull, np.maximum(square - level**2, 0))

    def along(self, cov: Callable[[Floats], Floats], coef: Floats) -> tuple[Floats, Floats]:
        """Return a normal part's covariances with the linear predictor, and that one's variance."""
        direction = self.problem.loadings.slopes(coef).T * self.scale
        spread = cov(direction)
        return spread * self.scale, np.maximum((spread * direction).sum(axis=0), 0)


def _points(part: Part) -> list[Part]:
    """Replace a normal component by the nodes of a product Gauss rule."""
    if part.cov is None:
        return [part]
    k = len(part.move)
    values, vectors = np.linalg.eigh(np.array([part.cov(unit[:, None]) for unit in np.eye(k)]).T)
    root = (vectors * np.sqrt(values.clip(0))[:, None]) @ vectors.swapaxes(1, 2)
    rule = zip(*normal_rule(CURVED_NODES[k], k), strict=True)
    return [Part(part.share * share, part.move + (root @ node).T) for share, node in rule]


def _averaged(family: Family, eta: Floats, variance: Floats, tilt: int) -> tuple[Any, Any, Any]:
    """Return the mean over a normal error in eta, and its slopes in eta and half the variance."""
    if tilt:  # The odds are the mean of exp(eta) among non-cases (Armstrong and others 1989).
        slope = family.slope(eta := eta + tilt * variance / 2)
        return family.mean(eta), slope, tilt * slope
    if family.linear:
        return eta, 1.0, 0.0
    averaged = average(family, variance[0] if len(variance) == 1 else variance)
    if isinstance(averaged, AveragedBinomial):
        level, first, second, _ = averaged.log_mean(eta)
        mean = np.exp(level)
        return mean, mean * first, mean * (second + first**2)
    return (averaged.mean(eta),) * 3
