"""The exact likelihood of a count or a gamma outcome whose log mean has a normal error."""

from typing import Any

import numpy as np

from mepenal.linalg.arrays import Floats
from mepenal.outcomes.averaged import AveragedLogLink
from mepenal.outcomes.families import Family, RowLoss

# Each integral runs to where the log of its integrand has fallen by this much.
_DROP = 25.0
#: Below this variance the derivatives, which are divided by it, lose their digits.
SMALLEST_S2 = 1e-4
_TILE = 2048


class PoissonLognormal(AveragedLogLink):
    """Counts whose log mean is ``eta + sqrt(s2) N``."""

    def loss(self, y: Floats, eta: Floats) -> RowLoss:
        return poisson_lognormal(y, eta, self.s2)

    def information(self, eta: Floats) -> Floats:
        """Return the curvature at the median count, which is near its expectation."""
        return self.loss(self.family.mean(eta), eta).curvature


class GammaLognormal(AveragedLogLink):
    """Gamma outcomes of a given shape, whose log mean is ``eta + sqrt(s2) N``."""

    def __init__(self, family: Family, s2: Any, shape: float) -> None:
        super().__init__(family, s2)
        self.shape = shape

    def loss(self, y: Floats, eta: Floats) -> RowLoss:
        # As a function of eta, the gamma density is that of a Poisson count equal to the shape.
        count = np.full(len(y), self.shape)
        value, score, curvature = poisson_lognormal(count, np.log(count * y) - eta, self.s2)
        return RowLoss(value, -score, curvature)

    def shape_score(self, y: Floats, eta: Floats) -> Floats:
        """Return the derivative of each row's log-likelihood in the log of the shape."""
        from scipy.special import digamma

        score = self.loss(y, eta).score
        error = np.maximum(self.s2, SMALLEST_S2) * score
        return self.shape * (np.log(self.shape * y) - eta - error - digamma(self.shape)) - score


def poisson_lognormal(y: Floats, eta: Floats, s2: Any) -> RowLoss:
    """Return minus the log-likelihood, less the saturated Poisson's, and its derivatives."""
    s2 = np.broadcast_to(np.maximum(s2, SMALLEST_S2), y.shape)
    grid = np.linspace(-1, 1, 24 + int(12 * np.sqrt(s2.max())))
    powers = np.vander(grid, 3, increasing=True)
    tiles = (slice(start, start + _TILE) for start in range(0, len(y), _TILE))
    return RowLoss(*np.hstack([_integrate(y[t], eta[t], s2[t], powers) for t in tiles]))


def _integrate(y: Floats, eta: Floats, s2: Floats, powers: Floats) -> Floats:
    """Integrate by trapezoids fitted round each row's mode.

    At a zero count the integrand is too skewed for Gauss-Hermite nodes. The nodes are a shifted
    and stretched grid on [-1, 1], so its first `powers` give all that is polynomial in them.
    """
    from scipy.special import wrightomega

    mean = np.maximum(wrightomega(np.log(s2) + eta + s2 * y) / s2, 1e-200)
    mode = np.where(mean > 1, np.log(mean) - eta, s2 * (y - mean))
    reach = np.sqrt(2 * _DROP / mean) + _DROP / mean
    left = np.minimum(np.sqrt(2 * _DROP * s2), reach)
    right = np.minimum(np.sqrt(2 * _DROP / (1 / s2 + mean)), np.log1p(reach))
    middle, half = (right - left) / 2, (right + left) / 2
    height = powers[:, :2] @ np.array([middle, half])
    np.expm1(height, out=height)
    height *= -mean
    pull = middle / s2
    height += powers @ np.array(
        [middle * (mean - pull / 2), half * (mean - pull), half**2 / -2 / s2]
    )
    total, first, second = powers.T @ np.exp(height, out=height)
    first /= total
    centre, spread = middle + half * first, half**2 * (second / total - first**2)
    ratio = eta + mode - np.log(np.where(y > 0, y, 1))
    misfit = np.where(y > 0, y * (np.expm1(ratio) - ratio), mean)
    mass = total * 2 * half / (len(powers) - 1) / np.sqrt(2 * np.pi * s2)
    value = misfit + mode**2 / (2 * s2) - np.log(mass)
    return np.array([value, (mode + centre) / s2, np.abs(1 - spread / s2) / s2])
