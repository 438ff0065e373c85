"""Families whose mean is averaged over a normal error in the linear predictor.

With N standard normal, the mean is ``M0 = E g(eta + sqrt(s2) N)``. Its derivatives in eta are M1
and M2, and V is the outcome's variance. Each loss has the score ``a (y - M0)``, with
``a = M1 / V``, and the information ``a M1``.
"""

import copy
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from mepenal.linalg.arrays import Floats
from mepenal.linalg.runtime import compiled
from mepenal.outcomes.families import Family, Probit, RowLoss, capped_exp

#: The largest s2. At a standard deviation of 10 the outcome says nothing more about the slopes.
LARGEST_S2 = 100.0

# A least-squares fit of the logistic curve by a mixture of probits; its error is below 3e-8.
_SCALES = np.array([0.780344, 1.02225, 1.321263, 1.701308, 2.181712, 2.77936, 3.523186, 4.497959])
_SHARES = np.array([
    0.008490646079, 0.095811714796, 0.265815466212, 0.324274269620,
    0.215786134456, 0.077523335240, 0.011875247259, 0.000423186338,
])  # fmt: skip
# From a quintic's value and two derivatives at 0 and at 1, to its coefficients.
_HERMITE = np.array([
    [1, 0, 0, -10, 15, -6], [0, 1, 0, -6, 8, -3], [0, 0, 0.5, -1.5, 1.5, -0.5],
    [0, 0, 0, 10, -15, 6], [0, 0, 0, -4, 7, -3], [0, 0, 0, 0.5, -1, 0.5],
])  # fmt: skip


class AveragedDerivatives(NamedTuple):
    """What the Jacobian needs beyond a `RowLoss`.

    Attributes
    ----------
    score_s2, information_eta, information_s2 : ndarray
        The derivative of the first-named in the second.
    bend : ndarray
        ``a M2``.
    """

    score_s2: Floats
    information_eta: Floats
    information_s2: Floats
    bend: Floats


class Averaged(Family):
    """A family averaged over a normal error of variance `s2`, one number or one a row."""

    def __init__(self, family: Family, s2: Any) -> None:
        self.family, self.s2 = family, s2
        self.name, self.link, self.ratio = family.name, family.link, family.ratio
        self.has_dispersion = family.has_dispersion
        self.binary, self.counts = family.binary, family.counts

    def rows(self, index: Any) -> Averaged:
        """Return the family of some rows."""
        part = copy.copy(self)
        part.s2 = self.s2[index] if np.ndim(self.s2) else self.s2
        return part

    def variance(self, mean: Floats) -> Floats:
        return self.family.variance(mean)

    def gain(self, eta: Floats) -> Floats:
        """Return a, the multiplier of the residual in the score."""
        raise NotImplementedError

    def sensitivity(self, y: Floats, eta: Floats) -> AveragedDerivatives:
        """Return the derivatives that involve s2 or the information."""
        raise NotImplementedError


class AveragedBinomial(Averaged):
    """Binary outcomes. By symmetry, everything follows from the derivatives of log M0."""

    #: The error flattens the curve by about ``1 / sqrt(1 + flattening * s2)``.
    flattening: float

    def log_mean(self, eta: Floats, order: int = 3) -> Floats:
        """Return log M0 and its derivatives up to an order from 1 to 3, one a row."""
        raise NotImplementedError

    def mean(self, eta: Floats) -> Floats:
        return np.exp(self.log_mean(eta, 1)[0])

    def slope(self, eta: Floats) -> Floats:
        level, first = self.log_mean(eta, 1)
        return np.exp(level) * first

    def predictor(self, mean: Any) -> Any:
        """Return the linear predictor at a mean; for the logit, only nearly."""
        return self.family.predictor(mean) * np.sqrt(1 + self.flattening * np.mean(self.s2))

    def loss(self, y: Floats, eta: Floats) -> RowLoss:
        sign = 2 * y - 1
        level, first, second = self.log_mean(sign * eta, 2)
        first *= sign
        return RowLoss(np.negative(level, out=level), first, np.abs(second, out=second))

    def information(self, eta: Floats) -> Floats:
        return self.log_mean(eta, 1)[1] * self.log_mean(-eta, 1)[1]

    def gain(self, eta: Floats) -> Floats:
        return self.log_mean(eta, 1)[1] + self.log_mean(-eta, 1)[1]

    def sensitivity(self, y: Floats, eta: Floats) -> AveragedDerivatives:
        up, down = self.log_mean(eta), self.log_mean(-eta)
        # M0 solves the heat equation: its derivative in s2 is half its second in eta.
        up_s2, down_s2 = (side[3] / 2 + side[1] * side[2] for side in (up, down))
        return AveragedDerivatives(
            y * up_s2 - (1 - y) * down_s2,
            up[2] * down[1] - up[1] * down[2],
            up_s2 * down[1] + up[1] * down_s2,
            down[1] * (up[2] + up[1] ** 2),
        )


class AveragedProbit(AveragedBinomial):
    """The probit, which stays a probit."""

    flattening = 1.0

    def log_mean(self, eta: Floats, order: int = 3) -> Floats:
        r = 1 / (1 + self.s2)
        root = np.sqrt(r)
        value, hazard, curvature = Probit().loss(np.ones(1), eta * root)
        third = curvature * (2 * hazard + eta * root) - hazard
        return np.array([-value, hazard * root, -curvature * r, third * r * root][: order + 1])


class AveragedLogit(AveragedBinomial):
    """The logit, as a mixture of probits; read from a table when all rows share s2."""

    flattening = 0.346

    def log_mean(self, eta: Floats, order: int = 3) -> Floats:
        if np.ndim(self.s2):
            return _log_logistic_normal(eta, self.s2)[: order + 1]
        out = np.empty((order + 1, np.size(eta)))
        _read_table(*_table(float(self.s2)), np.ascontiguousarray(eta, dtype=float).ravel(), out)
        return out.reshape(order + 1, *np.shape(eta))


class AveragedLogLink(Averaged):
    """Means with the log link, which the error multiplies by ``exp(s2 / 2)``."""

    def mean(self, eta: Floats) -> Floats:
        return capped_exp(eta + self.s2 / 2)

    def slope(self, eta: Floats) -> Floats:
        return self.mean(eta)

    def predictor(self, mean: Any) -> Any:
        return np.log(mean) - np.mean(self.s2) / 2

    def least_loss(self, y: Floats) -> Floats:
        return self.loss(y, np.log(np.maximum(y, 1e-100)) - self.s2 / 2).value


class AveragedPoisson(AveragedLogLink):
    """Counts, with the negative binomial loss that has their mean and variance.

    Where s2 differs by row, the variance takes its mean and is held fixed in `sensitivity`. Any
    weights are consistent, and a row's own would put nearly all the weight on a few rows.
    """

    @cached_property
    def _dispersion(self) -> Any:
        return np.maximum(np.expm1(np.mean(self.s2)), 1e-14)

    def variance(self, mean: Floats) -> Floats:
        return mean * (1 + self._dispersion * mean)

    def loss(self, y: Floats, eta: Floats) -> RowLoss:
        size, level = 1 / self._dispersion, (eta + self.s2 / 2).clip(-300.0, 300.0)
        mean = capped_exp(level)
        level -= np.log(size)
        # Written so that counts in the billions cancel nothing.
        value = np.log1p(np.minimum(mean / size, size / mean)) * (y + size)
        value += np.maximum(size * level, -y * level, out=level)
        gain = size / (size + mean)
        return RowLoss(value, (y - mean) * gain, (y / size + 1) * mean * gain * gain)

    def information(self, eta: Floats) -> Floats:
        return 1 / (self._dispersion + capped_exp(-eta - self.s2 / 2))

    def gain(self, eta: Floats) -> Floats:
        return 1 / (1 + self._dispersion * self.mean(eta))

    def sensitivity(self, y: Floats, eta: Floats) -> AveragedDerivatives:
        _, score, curvature = self.loss(y, eta)
        information = self.information(eta)
        slope = self.gain(eta) * information
        damping = 0.0 if np.ndim(self.s2) else information * np.exp(self.s2)
        return AveragedDerivatives(
            -curvature / 2 - score * damping, slope, slope / 2 - information * damping, information
        )


class AveragedGamma(AveragedLogLink):
    """Positive outcomes, whose variance stays proportional to the squared mean."""

    def loss(self, y: Floats, eta: Floats) -> RowLoss:
        return self.family.loss(y, eta + self.s2 / 2)

    def information(self, eta: Floats) -> Floats:
        return np.ones_like(eta)

    def gain(self, eta: Floats) -> Floats:
        return capped_exp(-eta - self.s2 / 2)

    def sensitivity(self, y: Floats, eta: Floats) -> AveragedDerivatives:
        zero = np.zeros_like(eta)
        return AveragedDerivatives(-self.loss(y, eta).curvature / 2, zero, zero, zero + 1)


_AVERAGED = {
    ("binomial", "logit"): AveragedLogit,
    ("binomial", "probit"): AveragedProbit,
    ("poisson", "log"): AveragedPoisson,
    ("gamma", "log"): AveragedGamma,
}


def average(family: Family, s2: Any) -> Averaged:
    """Average a family over a normal error of variance `s2`, one number or one a row."""
    return _AVERAGED[family.name, family.link](family, s2)


def _log_logistic_normal(eta: Floats, s2: Any) -> Floats:
    """Return log M0 of the logit and its first three derivatives."""
    from scipy.special import ndtr

    # M0(eta) = exp(eta + s2 / 2) M0(-eta - s2) gives the lower tail its relative accuracy.
    low = eta < -s2 / 2
    precision = 1 / np.sqrt(_SCALES**2 + np.asarray(s2)[..., None])
    t = np.where(low, -eta - s2, eta)[..., None] * precision
    mean = ndtr(t) @ _SHARES
    density = np.exp(-(t**2) / 2) * precision / np.sqrt(2 * np.pi)
    first = density @ _SHARES / mean
    second = -(density * t * precision) @ _SHARES / mean - first**2
    third = (density * (t**2 - 1) * precision**2) @ _SHARES / mean - first * (3 * second + first**2)
    sign = 1 - 2 * low
    return np.array([np.log(mean) + low * (eta + s2 / 2), low + sign * first, second, sign * third])


@lru_cache(maxsize=8)
def _table(s2: float) -> tuple[Floats, float, float]:
    """Return quintic pieces of log M0, out to where it is straight; their start and width."""
    step = 0.2 * np.sqrt(1 + AveragedLogit.flattening * s2)
    count = int((30 + 6 * np.sqrt(s2) + s2 / 2) / step)
    knots = step * np.arange(-count, count + 1) - s2 / 2
    ends = _log_logistic_normal(knots, s2)[:3].T * [1, step, step**2]
    return np.hstack([ends[:-1], ends[1:]]) @ _HERMITE, knots[0], step


@compiled
def _read_table(pieces: Floats, start: float, step: float, eta: Floats, out: Floats) -> None:
    count, rate = len(pieces), 1 / step
    # Each row's piece and its place there wait in `out`: two short loops overlap better than one.
    for i in range(len(eta)):
        position = (eta[i] - start) * rate
        position = min(position, count - 1e-9) if position > 0 else 0.0
        out[0, i], out[1, i] = np.floor(position), position - np.floor(position)
    for i in range(len(eta)):
        k, t = np.uint32(np.int32(out[0, i])), out[1, i]
        # Horner's rule, again and again, gives the derivatives.
        a5 = pieces[k, 5]
        a4 = pieces[k, 4] + t * a5
        a3, b4 = pieces[k, 3] + t * a4, a4 + t * a5
        a2, b3, c4 = pieces[k, 2] + t * a3, a3 + t * b4, b4 + t * a5
        a1, b2, c3 = pieces[k, 1] + t * a2, a2 + t * b3, b3 + t * c4
        out[0, i] = pieces[k, 0] + t * a1 + (0.0 if eta[i] > start else eta[i] - start)
        out[1, i] = (a1 + t * b2) * rate
        if len(out) > 2:
            out[2, i] = (b2 + t * c3) * (2 * rate**2)
        if len(out) > 3:
            out[3, i] = (c3 + t * (c4 + t * a5)) * (6 * rate**3)
