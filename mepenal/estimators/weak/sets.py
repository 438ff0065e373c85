"""Confidence sets for the mismeasured slopes, and the intervals that they give any contrast."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mepenal.estimators.weak.reduced import Reduced
from mepenal.fitting.estimate import Estimate
from mepenal.linalg.arrays import Flags, Floats
from mepenal.variance.intervals import Claim, RobustSet, invert_limits
from mepenal.variance.wald import critical_value, wald_pvalue

#: Evenly spaced angles, whose tangents reach any slope.
ANGLES = np.linspace(-np.pi / 2, np.pi / 2, 121)
# At these levels a set's ends are solved for. At others they are interpolated.
_USUAL_LEVELS, _REFINEMENTS = np.array([0.1, 0.05, 0.01]), 4
_LEAST_PVALUE = 1e-300
# Close together as far as p-values are read, since a set can turn infinite at any level.
_DEVIATES = np.union1d(
    np.r_[np.arange(0.02, 4, 0.02), np.geomspace(4, 30, 30)], critical_value(_USUAL_LEVELS)
)


@dataclass(frozen=True)
class SlopeSet(RobustSet):
    """A set for the mismeasured slopes.

    On each side, a contrast's margin joins in quadrature its Wald margin with the slopes held, and
    its move as they go to the edge of the set.

    Attributes
    ----------
    name : str
        The test that was inverted.
    moves : ndarray
        The derivative of every coefficient (rows) in the slopes, as the exact ones are refitted.
    axes : ndarray
        The slopes' rows in the axes of the fit's covariance.
    holds_wald : bool
        Whether each interval also holds Wald's.
    """

    name: str
    moves: Floats
    axes: Floats
    holds_wald: bool

    @property
    def label(self) -> str:
        return self.name

    def reach(self, slopes: Floats, alpha: Floats) -> tuple[Floats, Floats]:
        """Return how far below and above its estimate each combination of slopes goes."""
        raise NotImplementedError

    def limits(self, claim: Claim, alpha: Any) -> tuple[Floats, Floats]:
        return self._limits(claim, *self._split(claim), np.broadcast_to(alpha, claim.effect.shape))

    def pvalues(self, claim: Claim, null: Floats) -> Floats:
        return invert_limits(partial(self._limits, claim, *self._split(claim)), claim.effect, null)

    def joint_pvalue(self, claim: Claim, null: Floats) -> float:
        """Split Wald's statistic in two, and test by the set the part that the slopes can move."""
        from scipy.special import chdtri

        joint, slopes = claim.cov.joint, self._split(claim)[0]
        if joint is None or not self._moved(slopes).any():
            return 0.0
        moves = joint.whitener.T @ slopes * np.linalg.norm(self.axes, axis=1)
        basis, sizes, _ = np.linalg.svd(moves, full_matrices=False)
        turn = (joint.whitener @ basis[:, sizes > 1e-8 * sizes[0]]).T
        part = Claim(turn @ claim.effect, claim.cov.of(turn), turn @ claim.rows)
        gap = claim.effect - null
        wald = np.sum((turn @ gap) ** 2)
        rest = max(np.sum((gap @ joint.whitener) ** 2) - wald, 0.0)
        own = chdtri(len(turn), super().joint_pvalue(part, turn @ null))
        # The residuals at the null's slopes may be far larger than the fit's. That shrinks the
        # set's statistic from Wald's, and must shrink the rest too, unless one contrast rejects.
        shares = np.array([1.0, own / max(wald, own, 1e-300)])
        plain, shrunk = wald_pvalue(shares * rest + own, len(moves), joint.df)
        return float(max(plain, min(shrunk, super().joint_pvalue(claim, null))))

    def _moved(self, slopes: Floats) -> Flags:
        return np.logical_or.reduce(slopes, axis=1, dtype=bool)

    def _limits(
        self, claim: Claim, slopes: Floats, held: Floats, alpha: Floats
    ) -> tuple[Floats, Floats]:
        wald, moved = claim.wald_margin(alpha), self._moved(slopes)
        margins = np.zeros((2, len(held)))
        margins[:, moved] = self.reach(slopes[moved], alpha[moved])
        below, above = np.maximum(np.hypot(margins, wald * held), wald * (self.holds_wald | ~moved))
        return claim.effect - below, claim.effect + above

    def _split(self, claim: Claim) -> tuple[Floats, Floats]:
        """Return how contrasts move with the slopes, and the share of their errors beside those."""
        assert claim.cov.axes is not None
        slopes, lengths = claim.rows @ self.moves, np.linalg.norm(claim.cov.axes, axis=1)
        # In a balanced design a move is only rounding error, which an infinite end would magnify.
        slopes *= np.abs(slopes) * np.linalg.norm(self.axes, axis=1) > 1e-10 * lengths[:, None]
        held = replace(claim.cov, axes=claim.cov.axes - slopes @ self.axes).bse
        return slopes, np.nan_to_num(held / (claim.cov.bse + 1e-300), nan=1.0)


@dataclass(frozen=True)
class TabulatedSet(SlopeSet):
    """The set for one slope, from a table of a test's p-values.

    Attributes
    ----------
    unit : float
        A slope is its estimate plus this times the tangent of an angle.
    angles : ndarray
        Increasing from -pi/2 to pi/2, with 0 among them.
    deviates : ndarray
        The p-value at each, as a normal deviate.
    """

    unit: float
    angles: Floats
    deviates: Floats

    def reach(self, slopes: Floats, alpha: Floats) -> tuple[Floats, Floats]:
        edges = _edges(self.angles, self.deviates, critical_value(alpha))
        ends = np.where(edges < np.pi / 2, self.unit * np.tan(edges), np.inf)
        below, above = np.where(slopes[:, 0] > 0, ends, ends[::-1]) * np.abs(slopes[:, 0])
        return below, above


def _edges(angles: Floats, deviates: Floats, levels: Floats) -> Floats:
    """Return the furthest angles below and above 0 that are kept at some levels."""
    edges = []
    for side in (-1, 1):
        own = (side * angles >= 0).nonzero()[0][::side]
        least = np.minimum.accumulate(deviates[own[::-1]])[::-1]
        edges.append(np.interp(levels, least, side * angles[own]))
    return np.array(edges)


def tabulate(
    test: Callable[[Floats], Floats], reduced: Reduced, slope: float, unit: float
) -> tuple[Floats, Floats]:
    """Return a `TabulatedSet`'s angles and deviates, for a test of contrasts."""
    naive, scale, sampling = reduced.naive[0], reduced.units[0], reduced.sample.sampling
    # A survey's variance is centred, so unlike the others it does not grow with the score.
    df = np.inf if sampling.clustering is None else sampling.df(len(reduced.moments))

    def deviates_at(angles: Floats) -> Floats:
        turned = np.arctan((slope + unit * np.tan(angles) - naive) / scale)
        deviates = critical_value(test(contrasts_at(turned)).clip(_LEAST_PVALUE, 1.0))
        return critical_value(wald_pvalue(deviates**2, 1, df).clip(_LEAST_PVALUE, 1.0))

    # One grid is fine near the estimate, and the other in every direction that the data can take.
    slopes = np.append(naive + scale * np.tan(ANGLES[1:-1:2]), 0.0)
    angles = np.unique(np.concatenate([ANGLES[::2], [0.0], np.arctan((slopes - slope) / unit)]))
    deviates = deviates_at(angles)
    for _ in range(_REFINEMENTS):
        added = (_edges(angles, deviates, critical_value(_USUAL_LEVELS)) * [[-1], [1]]).ravel()
        angles, order = np.unique(np.append(angles, added), return_index=True)
        deviates = np.append(deviates, deviates_at(added))[order]
    return angles, deviates


def contrasts_at(angles: Floats) -> Floats:
    """Return the contrasts of a reduced form whose scaled slopes are the tangents of angles."""
    return np.column_stack([np.cos(angles), -np.sin(angles)])


@dataclass(frozen=True)
class QuadricSet(SlopeSet):
    """The Anderson-Rubin set for a combination of several slopes, the others being free.

    The statistic divides the squared moments by their average variance, so the set is a quadric,
    and its ends have a closed form for any contrast. Unequal variances enter through the critical
    value, by Satterthwaite's rule. Each free slope costs a degree of freedom (Guggenberger,
    Kleibergen, Mavroeidis and Chen 2012).

    Attributes
    ----------
    weak : ndarray
        Marks the slopes that need the set.
    turn : ndarray
        Gives the slopes' errors from coordinates in which both quadratic forms are diagonal.
    signal, noise : ndarray
        The squared moments and their average variance, over the residual and those coordinates.
    along : ndarray
        The covariance of the residual's moments along each coordinate, relative to the average.
    spare : ndarray
        In the other directions, the trace of that covariance, and of its square.
    share : float
        One over the number of ways to select the instruments, which divides the level.
    """

    weak: Flags
    turn: Floats
    signal: Floats
    noise: Floats
    along: Floats
    spare: Floats
    share: float

    @staticmethod
    def forms(reduced: Reduced, slopes: Floats) -> dict[str, Floats]:
        """Return the fields that come from the data."""
        from scipy.linalg import eigh

        residual, moments = reduced.contrast(slopes), reduced.moments

        def sums(shares: Floats, _: Floats) -> list[Floats]:
            own = residual @ shares
            return [np.tensordot(shares, shares, ([0, 2], [0, 2])), own.T @ own]

        if reduced.sample.sampling.clustering is None:
            noise, own = reduced.over_units(sums)
            noise *= reduced.factor
        else:
            noise, own = np.trace(reduced.noise), reduced.noise @ residual @ residual
        noise, own = noise / len(own), own * (len(own) / np.trace(own))
        noise += 1e-14 * np.diag(noise.diagonal())
        turn = eigh(moments[:, 1:].T @ moments[:, 1:], noise[1:, 1:])[1]
        contrasts = np.column_stack([residual, np.vstack([np.zeros(len(turn)), -turn])])
        moments, count = moments @ contrasts, len(turn)
        basis, upper = np.linalg.qr(moments[:, 1:], mode="complete")
        basis[:, :count] *= np.sign(upper.diagonal())
        own = basis.T @ own @ basis
        return {
            "turn": turn * reduced.units[:, None],
            "signal": moments.T @ moments,
            "noise": contrasts.T @ noise @ contrasts,
            "along": own[:count, :count],
            "spare": np.array([np.trace(own[count:, count:]), np.sum(own[count:, count:] ** 2)]),
        }

    def reach(self, slopes: Floats, alpha: Floats) -> tuple[Floats, Floats]:
        from scipy.special import chdtri

        turned, strengths = slopes @ self.turn, self.signal.diagonal()[1:]
        direction = turned / np.sqrt(strengths)
        # A weak fit's residual is not the true one, so a variance below the average is not trusted.
        own = np.maximum((direction @ self.along * direction).sum(1) / (direction**2).sum(1), 1.0)
        mean, squares = own + self.spare[0], own**2 + self.spare[1]
        critical = squares / mean * chdtri(mean**2 / squares, alpha * self.share)
        bounded = critical < strengths.min()
        critical = np.where(bounded, critical, 0.0)[:, None]
        first, curvature = self.signal[0] - critical * self.noise[0], strengths - critical
        centre = -first[:, 1:] / curvature
        radius = (centre**2 * curvature).sum(axis=1) - first[:, 0]
        half = np.sqrt(np.maximum(radius, 0.0) * (turned**2 / curvature).sum(axis=1))
        middle = (turned * centre).sum(axis=1)
        below, above = np.where(bounded, np.maximum([half - middle, half + middle], 0.0), np.inf)
        return below, above

    def _moved(self, slopes: Floats) -> Flags:
        return super()._moved(slopes[:, self.weak])


@dataclass(frozen=True)
class SeparateSets(RobustSet):
    """The intervals of coefficients that each come from a fit of their own.

    Attributes
    ----------
    name : str
        What the summary calls them.
    stretches : ndarray
        By coefficient, side and level, the arctangent of the margin's ratio to Wald's.
    """

    name: str
    stretches: Floats

    @staticmethod
    def tabulate(fit: Estimate, place: int) -> Floats:
        """Return the stretches of the coefficient at one place in a fit's support."""
        assert fit.cov is not None
        if not fit.details.sets:
            return np.full((2, len(_DEVIATES)), np.pi / 4)
        places, alpha = np.full(len(_DEVIATES), place), wald_pvalue(_DEVIATES**2, 1)
        rows = np.eye(1, len(fit.support), place).repeat(len(places), axis=0)
        effect = fit.params[fit.support[places]]
        claim = Claim(effect, fit.cov.take(places), rows, fit.details.sets)
        margins = (np.array(claim.limits(alpha)) - effect) * [[-1], [1]]
        return np.arctan2(margins, critical_value(alpha, claim.cov.df) * claim.cov.bse)

    @property
    def label(self) -> str:
        return self.name

    def limits(self, claim: Claim, alpha: Any) -> tuple[Floats, Floats]:
        places, each = np.abs(claim.rows).argmax(axis=1), np.arange(len(claim.rows))
        position = np.interp(critical_value(alpha), _DEVIATES, np.arange(len(_DEVIATES)))
        low, high = np.floor(position).astype(int), np.ceil(position).astype(int)
        share = position - low
        angles = self.stretches[places, :, low].T * (1 - share)
        angles += self.stretches[places, :, high].T * share
        ratios = np.where(angles < np.pi / 2 - 1e-12, np.tan(angles), np.inf)
        below, above = np.where(claim.rows[each, places] > 0, ratios, ratios[::-1])
        wald = claim.wald_margin(alpha)
        return claim.effect - below * wald, claim.effect + above * wald
