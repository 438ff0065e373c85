"""Any smooth loss: its path by the kernel on a quadratic model, and its refits by Newton."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mepenal.core import kernel
from mepenal.core.arrays import Flags, Floats, Ints
from mepenal.core.descent import Descent
from mepenal.core.linalg import occupied
from mepenal.core.loss import Fits, Levels, Loss
from mepenal.core.newton import (
    GOOD_PROGRESS,
    MOST_HALVINGS,
    MOST_STEPS,
    Point,
    newton_step,
    no_worse,
    secant,
)

# Falls in the deviance that count as nothing: for a reported fit, and for a candidate.
EXACT, ENOUGH = 1e-14, 1e-3
# A step that still moves the predictor this far when the loss has stopped falling is running off.
_RUNAWAY_STEP, _FLAT = 0.05, 1e-9
_SATURATED, _STALLED = 1e-3, 1e-5
# A quadratic expansion is a good start this far off, in standard deviations of the predictor.
_NEAR = 0.5


class Minimum(NamedTuple):
    """Where Newton's method stopped; `runaway` is its last step if no finite minimum exists."""

    coef: Floats
    value: float
    converged: bool
    runaway: Floats | None = None


class _Expansion:
    """The quadratic that matches a loss at one point."""

    def __init__(self, point: Point) -> None:
        self.centre, self.curvature = point.coef, point.curvature()
        self.linear = point.score + self.curvature @ point.coef

    def minimum(self, free: Flags) -> tuple[Floats, Floats] | None:
        """Return its minimum over some coordinates and their curvature, unless that is far off."""
        curvature, move = self.curvature[free][:, free], -self.centre
        coef = newton_step(curvature, self.linear[free])
        move[free] += coef
        return (coef, curvature) if move @ move < _NEAR**2 else None


class SmoothLoss(Loss):
    """A loss given by `at`."""

    def at(self, coordinates: Ints, coef: Floats) -> Point:
        """Evaluate the loss where some coordinates take these values and the others are zero."""
        raise NotImplementedError

    def origin(self) -> Floats:
        """Return the coordinates from which a fit starts when nothing better is known."""
        return np.zeros(self.basis.width)

    def check_penalty(self, code: int, label: str) -> None:
        if code > kernel.BRIDGE:
            raise ValueError(
                f"The {label} is defined for least squares, so it needs the Gaussian family. "
                "Use penalty='lasso'."
            )

    def score(self, coef: Floats) -> Floats:
        used = coef.nonzero()[0]
        return self.at(used, coef[used]).full_score()

    def curvature(self, coordinates: Ints, coef: Floats) -> Floats:
        return self.at(coordinates, coef[coordinates]).curvature()

    def first_curvature(self, coordinates: Ints, point: Point) -> Floats:
        """Return the curvature with which to begin; a cheap guess will do."""
        return point.curvature()

    def minimize(
        self,
        coordinates: Ints,
        start: Floats,
        tolerance: float = EXACT,
        curvature: Floats | None = None,
    ) -> Minimum:
        """Descend by Newton's method, with secant updates while they make good progress."""
        point, fresh, last_gain = self.at(coordinates, start), False, np.inf
        if curvature is None:
            curvature = self.first_curvature(coordinates, point)
        for _ in range(MOST_STEPS):
            step = newton_step(curvature, point.score)
            gain = self.nobs * (step @ point.score)
            if not fresh and not gain < GOOD_PROGRESS**2 * last_gain:
                curvature, fresh = point.curvature(), True
                continue
            scale = curvature.diagonal().max(initial=1.0)
            if gain < max(tolerance, _FLAT * scale):
                end = point.coef + step, point.value - gain / (2 * self.nobs)
                far = point.reach(step) > _RUNAWAY_STEP
                if far and gain < _FLAT * scale:
                    return Minimum(*end, False, step)
                if not far and gain < max(tolerance, EXACT * scale):
                    return Minimum(*end, True)
            reached = self._line_search(coordinates, point, step)
            if reached is None:
                if fresh:
                    return Minimum(point.coef, point.value, bool(gain < _STALLED))
                last_gain = 0.0
                continue
            curvature = secant(curvature, point, reached)
            point, fresh, last_gain = reached, False, gain
        return Minimum(point.coef, point.value, False)

    def refit(self, supports: Flags, starts: Floats | None = None) -> Fits:
        coefs, minima = np.zeros(supports.shape), []
        union, expansion = occupied(supports), None
        # The last support is usually the largest, and an expansion round its fit serves the rest.
        for row in reversed(range(len(supports))):
            used, curvature = supports[row].nonzero()[0], None
            start = (self.origin() if starts is None else starts[row])[used]
            if expansion is not None and (near := expansion.minimum(supports[row, union])):
                start, curvature = near
            minimum = self.minimize(used, start, ENOUGH if len(used) > 1 else EXACT, curvature)
            coefs[row, used] = minimum.coef
            minima.append((minimum.value, minimum.converged, minimum.runaway is not None))
            if expansion is None and minimum.converged and row:
                expansion = _Expansion(self.at(union, coefs[row, union]))
        values, converged, diverging = map(np.array, zip(*minima[::-1], strict=True))
        return Fits(coefs, 2 * self.nobs * values, converged, diverging)

    def trace(self, levels: Levels, start: Floats) -> Fits:
        blocks, (shrinkage, alphas, tolerances, most_columns, rough) = self.basis.blocks, levels
        working = (blocks.norms(start) > 0) | (shrinkage.weights == 0)
        descent, steps = Descent(self, shrinkage, working, start), []
        checked_alpha, floor, last = alphas[0], _SATURATED * self.null_value, None
        for alpha, tolerance in zip(alphas.tolist(), tolerances.tolist(), strict=True):
            while True:
                if descent.next_entry > alpha:
                    descent.widen(alpha)
                solved = descent.solve(alpha, tolerance)
                # A strong rule: no score is likely to rise twice as fast as the level falls.
                near = max(3 * alpha - 2 * checked_alpha, 0.0) if rough else 0.0
                if descent.point is not descent.checked and descent.next_entry >= near:
                    descent.check()
                    checked_alpha = alpha
                if not solved or not descent.next_entry > alpha:
                    break
            if descent.point is not last:
                last, coef = descent.point, descent.coef
                ends = last.value < floor or np.count_nonzero(blocks.supports(coef)) > most_columns
            steps.append((coef, 2 * self.nobs * descent.point.value, solved))
            if ends or not solved:
                break
        return Fits(*map(np.array, zip(*steps, strict=True)))

    @property
    def null_value(self) -> float:
        """The loss of the null model, if a fit is saturated when its own is a speck of that."""
        return -np.inf

    def _line_search(self, coordinates: Ints, point: Point, step: Floats) -> Point | None:
        for _ in range(MOST_HALVINGS):
            reached = self.at(coordinates, point.coef + step)
            if no_worse(reached, point, 0.0):
                return reached
            step = step / 2
        return None
