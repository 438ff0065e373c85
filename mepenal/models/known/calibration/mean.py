"""The outcome's mean given the readings, as a function of the coefficients."""

from __future__ import annotations

from itertools import product
from typing import Any, NamedTuple

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.core.averaged import AveragedBinomial, average
from mepenal.core.families import Family
from mepenal.exceptions import DataError
from mepenal.models.known.calibration.stage import Part, Readings, times
from mepenal.models.known.problem import linear_variables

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
        Its gradient in the working coefficients is ``slope * exog + pull @ to_slopes``.
    blur : ndarray
        The variance of the linear predictor given the readings.
    """

    mean: Floats
    slope: Floats
    pull: Floats
    blur: Floats


class CalibratedMean:
    """The family's mean averaged over a law of the true values.

    Parameters
    ----------
    readings : Readings
    parts : list of Part
        The law.
    curved : bool
        Whether some column is not linear in one variable.
    integrate : bool
        False puts each column's conditional mean in the linear predictor.

    Attributes
    ----------
    to_slopes : ndarray
        From the working coefficients to those of the mismeasured columns.
    """

    def __init__(
        self, readings: Readings, parts: list[Part], curved: bool, integrate: bool
    ) -> None:
        self.readings, self.problem = readings, readings.problem
        here, self.listed = self.problem.involved
        self.columns, self.to_slopes = self.problem.columns[here], self.problem.mixing
        # From here on, a part's `move` is that of the mismeasured columns, in the user's units.
        self.parts = self._curved(parts) if curved else self._linear(parts)
        if not integrate:
            self.parts = [Part(1.0, np.transpose(sum(p.move.T * p.share for p in self.parts)))]

    def __call__(self, family: Family, eta: Floats, coef: Floats, gradient: bool = True) -> Fitted:
        """Evaluate it, given the linear predictor at the readings."""
        slopes = self.to_slopes @ coef
        mean = slope = pull = level = square = np.zeros(1)
        for share, move, cov in self.parts:
            shift = np.dot(move, slopes)
            if cov is None:
                variance, value = 0.0, family.mean(eta + shift)
            else:
                direction = (self.loadings * slopes) @ self.membership
                spread = times(cov, direction)
                variance = np.maximum((spread * direction).sum(axis=1), 0)
                value, first, second = _averaged(family, eta + shift, variance)
            mean = mean + share * value
            if gradient:
                first = share * (family.slope(eta + shift) if cov is None else first)
                slope, pull = slope + first, pull + first * move.T
                if cov is not None:
                    pull = pull + share * second * (self.loadings * (spread @ self.membership.T)).T
                level, square = level + share * shift, square + share * (shift**2 + variance)
        return Fitted(mean, slope, pull.T, np.maximum(square - level**2, 0))

    def _linear(self, parts: list[Part]) -> list[Part]:
        design, readings = self.problem.design, self.readings
        variable = linear_variables(design, self.problem.size)[self.listed]
        variable = np.searchsorted(readings.variables, variable)
        self.membership = np.eye(len(readings.variables))[variable]
        modifiers = [design.mismeasured.modifiers.get(column, [1.0]) for column in self.columns]
        self.loadings = np.atleast_2d(np.transpose(np.broadcast_arrays(*modifiers)))
        self.loadings = self.loadings * readings.scale[variable]
        return [part._replace(move=part.move.T[variable].T * self.loadings) for part in parts]

    def _curved(self, parts: list[Part]) -> list[Part]:
        problem, points = self.problem, (point for part in parts for point in _points(part))
        moved: list[Part] = []
        for share, move, _ in points:
            moved.append(
                Part(share, problem.change_at(problem.measured + move * self.readings.scale))
            )
            if len(moved) * moved[0].move.size > _MOST_CELLS:
                raise DataError(
                    "Integrating these nonlinear terms over so many rows would take too much "
                    "memory. Use fewer such terms, or SIMEX."
                )
        return moved


def _points(part: Part) -> list[Part]:
    """Replace a normal component by the nodes of a product Gauss rule."""
    if part.cov is None:
        return [part]
    k = part.move.shape[1]
    nodes, weights = np.polynomial.hermite_e.hermegauss(CURVED_NODES[k])
    values, vectors = np.linalg.eigh(part.cov)
    root = (vectors * np.sqrt(values.clip(0))[:, None]) @ vectors.swapaxes(1, 2)
    choices = map(list, product(range(len(nodes)), repeat=k))
    weights = weights / weights.sum()
    return [Part(part.share * weights[c].prod(), part.move + root @ nodes[c]) for c in choices]


def _averaged(family: Family, eta: Floats, variance: Floats) -> tuple[Any, Any, Any]:
    """Return the mean over a normal error in eta, and its first two derivatives."""
    averaged = average(family, variance[0] if len(variance) == 1 else variance)
    if isinstance(averaged, AveragedBinomial):
        level, first, second, _ = averaged.log_mean(eta)
        mean = np.exp(level)
        return mean, mean * first, mean * (second + first**2)
    return (averaged.mean(eta),) * 3
