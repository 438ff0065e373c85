"""Intervals that allow for the uncertain size of the latent error.

A binary coefficient is ``a / sqrt(r)``, where r is the share of its variance that the link's own
noise has. Under the log link the intercept is ``a - 1 / (2 r)``, with ``r = 1 / (1 + s2)``. The
estimates of a and r are nearly normal and these functions are not, so an interval is the function's
range over their confidence ellipse.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mepenal.estimators.iv_glm.iterated import row_dots
from mepenal.linalg.arrays import Floats, Ints
from mepenal.variance.intervals import Claim, RobustSet, envelope

# A search tries this many points, and then as many again round the best.
_POINTS, _ROUNDS = 17, 4
_ANGLES = np.linspace(0, np.pi, 65)[:, None]


class _Ellipses(NamedTuple):
    """For independent standard normal s and t, ``a + along s + across t`` and ``r + spread s``.

    Each field has a row for each centre and a column for each contrast. r is in units of its
    estimate, and a contrast is ``level + a / sqrt(r)``.
    """

    level: Floats
    a: Floats
    along: Floats
    across: Floats
    r: Floats
    spread: Floats

    def highest(self, radius: Floats) -> Floats:
        """Return the largest ratio on the part of each ellipse where r is not negative."""
        reach = self.spread * radius
        last = np.arccos(np.maximum(-self.r / reach, -1.0))

        def ratio(angle: Floats) -> Floats:
            cosine = np.cos(angle)
            r = reach * np.maximum(cosine - np.cos(last), 0) + np.maximum(self.r - reach, 0)
            a = self.a + radius * (self.along * cosine + self.across * np.sin(angle))
            return np.where(a == 0, 0.0, a / np.sqrt(r))

        return _largest(ratio, 0 * last, last).max(axis=0)

    def distance(self, ratio: Floats) -> Floats:
        """Return the squared radius at which each ellipse first holds some ratio."""

        def closeness(s: Floats) -> Floats:
            wanted = ratio * np.sqrt(np.maximum(self.r + self.spread * s, 0))
            return -(s**2) - ((wanted - self.a - self.along * s) / self.across) ** 2

        most = np.sqrt(-closeness(0 * self.a))
        return -_largest(closeness, np.maximum(-self.r / self.spread, -most), most).max(axis=0)


@dataclass(frozen=True)
class AttenuationSet(RobustSet):
    """Two ellipses: round the solution without the prior, and round one Newton step from there.

    That step undoes the floor under r.

    Attributes
    ----------
    params, plain : ndarray
        The reported coefficients, and those without the prior.
    axes : ndarray
        Their derivatives in the coordinates.
    inner : ndarray
        The sandwich of the coordinates, and then of r in units of its estimate.
    step : ndarray
        The Newton step in the same.
    """

    params: Floats
    plain: Floats
    axes: Floats
    inner: Floats
    step: Floats

    @property
    def label(self) -> str:
        return "allowing for the uncertain attenuation"

    def limits(self, claim: Claim, alpha: Any) -> tuple[Floats, Floats]:
        # The whole ellipse grows as the jackknife makes the contrast's own interval grow.
        with np.errstate(divide="ignore", invalid="ignore"):
            up, errors = self._ellipses(claim)
            radius = np.maximum(claim.wald_margin(alpha) / errors, 1e-12)
            down = up._replace(a=-up.a, along=-up.along)
            return up.level[0] - down.highest(radius), up.level[0] + up.highest(radius)

    def pvalues(self, claim: Claim, null: Floats) -> Floats:
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            each, errors = self._ellipses(claim)
            ratio = null - each.level[0]
            pvalues = claim.wald_pvalues(claim.effect + errors * np.sqrt(each.distance(ratio)))
        sides = np.vstack([each.a - ratio * np.sqrt(each.r), claim.effect - null])
        return np.where((sides.min(axis=0) < 0) & (sides.max(axis=0) > 0), 1.0, pvalues)

    def joint_pvalue(self, claim: Claim, null: Floats) -> float:
        # Whether coefficients are zero does not depend on r, so Wald's test of that stands.
        gap = null - claim.effect + claim.rows @ self.params
        scale_free = (np.abs(gap) <= 1e-6 * claim.cov.bse).all()
        return 0.0 if scale_free else super().joint_pvalue(claim, null)

    def _ellipses(self, claim: Claim) -> tuple[_Ellipses, Floats]:
        """Return the contrasts' ellipses, and their standard errors by the same sandwich."""
        rows, value = claim.rows @ self.axes, claim.rows @ self.plain
        errors, shared, across, spread = _split(rows, self.inner)
        moved = value + rows @ self.step[:-1] + value * self.step[-1] / 2
        fields = (
            claim.effect - claim.rows @ self.params,
            np.array([value, moved]),
            shared + value * spread / 2,
            across,
            np.array([[1.0], [max(1 + self.step[-1], 0.0)]]),
            spread,
        )
        return _Ellipses(*np.broadcast_arrays(*fields)), errors


@dataclass(frozen=True)
class LevelSet(RobustSet):
    """Under the log link, Wald's intervals stretched towards a larger latent error.

    Attributes
    ----------
    level : ndarray
        How far the coefficients fall as ``1 / r`` grows by its estimate.
    axes, inner : ndarray
        As for `AttenuationSet`.
    """

    level: Floats
    axes: Floats
    inner: Floats

    @property
    def label(self) -> str:
        return "allowing for the uncertain latent error"

    def limits(self, claim: Claim, alpha: Any) -> tuple[Floats, Floats]:
        lower, upper = claim.wald_limits(alpha)
        places = self._moved(claim)
        rows, effect = claim.rows[places], claim.effect[places]
        errors, along, across, spread = _split(rows @ self.axes, self.inner)
        load, radius = rows @ self.level, (upper[places] - effect) / errors
        s, t = radius * np.cos(_ANGLES), radius * np.sin(_ANGLES)
        with np.errstate(divide="ignore"):
            bend = (spread * s) ** 2 / np.maximum(1 + spread * s, 0)
        reach = (across * t - np.sign(load) * along * s + np.abs(load) * bend).max(axis=0)
        end = effect - np.sign(load) * reach
        lower[places], upper[places] = envelope([(lower[places], upper[places]), (end, end)])
        return lower, upper

    def pvalues(self, claim: Claim, null: Floats) -> Floats:
        pvalues, places = claim.wald_pvalues(null), self._moved(claim)
        if len(places):
            part = Claim(claim.effect[places], claim.cov.take(places), claim.rows[places])
            pvalues[places] = super().pvalues(part, null[places])
        return pvalues

    def joint_pvalue(self, claim: Claim, null: Floats) -> float:
        return super().joint_pvalue(claim, null) if len(self._moved(claim)) else 0.0

    def _moved(self, claim: Claim) -> Ints:
        """Return the contrasts that hold more of the level than rounding error."""
        return (np.abs(claim.rows @ self.level) > 1e-6 * claim.cov.bse).nonzero()[0]


def _split(rows: Floats, inner: Floats) -> tuple[Floats, Floats, Floats, float]:
    """Return some contrasts' standard errors, their parts along and across r's, and r's own."""
    variance = np.maximum(row_dots(rows @ inner[:-1, :-1], rows), 1e-300)
    spread = np.sqrt(max(inner[-1, -1], 1e-24))
    along = rows @ inner[:-1, -1] / spread
    across = np.sqrt(np.maximum(variance - along**2, 1e-12 * variance))
    return np.sqrt(variance), along, across, spread


def _largest(function: Callable[[Floats], Floats], low: Floats, high: Floats) -> Floats:
    """Maximise many smooth functions at once, each between its own bounds."""
    shares = np.linspace(0, 1, _POINTS)[:, None, None]
    for _ in range(_ROUNDS):
        points = low * (1 - shares) + high * shares
        values = function(points)
        best = values.argmax(axis=0)[None]
        low, high = (
            np.take_along_axis(points, (best + side).clip(0, _POINTS - 1), 0)[0] for side in (-1, 1)
        )
    return values.max(axis=0)
