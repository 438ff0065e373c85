"""Any smooth loss: its path by the kernel on a quadratic model, and its refits by Newton."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mepenal.core import kernel
from mepenal.core.arrays import Flags, Floats, Ints
from mepenal.core.descent import Descent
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
EXACT, ENOUGH = 1e-14, 1e-5
# A step that still moves the predictor this far when the loss has stopped falling is running off.
_RUNAWAY_STEP, _FLAT = 0.05, 1e-9
_SATURATED = 1e-3


class Minimum(NamedTuple):
    """Where Newton's method stopped; `runaway` is its last step if no finite minimum exists."""

    point: Point
    converged: bool
    runaway: Floats | None = None


class SmoothLoss(Loss):
    """A loss given by `at`."""

    def at(self, coordinates: Ints, coef: Floats) -> Point:
        """Evaluate the loss where some coordinates take these values and the others are zero."""
        raise NotImplementedError

    def origin(self) -> Floats:
        """Return the coordinates from which a fit starts when nothing better is known."""
        return np.zeros(self.basis.width)

    def first_curvature(self, coordinates: Ints, point: Point) -> Floats:
        """Return the curvature with which to begin; a cheap guess will do."""
        return point.curvature()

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

    def minimize(self, coordinates: Ints, start: Floats, tolerance: float = EXACT) -> Minimum:
        """Descend by Newton's method, with secant updates while they make good progress."""
        point = self.at(coordinates, start)
        curvature, fresh = self.first_curvature(coordinates, point), False
        last_gain = np.inf
        for _ in range(MOST_STEPS):
            step = newton_step(curvature, point.score)
            gain = self.nobs * (step @ point.score)
            if not fresh and not gain < GOOD_PROGRESS**2 * last_gain:
                curvature, fresh = point.curvature(), True
                continue
            reached = self._line_search(coordinates, point, step)
            if reached is None:
                if fresh:
                    return Minimum(point, bool(gain < ENOUGH))
                last_gain = 0.0
                continue
            scale = max(1.0, curvature.diagonal().max(initial=0.0))
            if gain < max(tolerance, _FLAT) * scale:
                far = reached.distance(point) > _RUNAWAY_STEP
                if far and gain < _FLAT * scale:
                    return Minimum(reached, False, step)
                if not far and gain < tolerance * scale:
                    return Minimum(reached, True)
            curvature = secant(curvature, point, reached)
            point, fresh, last_gain = reached, False, gain
        return Minimum(point, False)

    def refit(self, supports: Flags, starts: Floats | None = None) -> Fits:
        coefs, start = np.zeros(supports.shape), self.origin()
        minima = []
        for row, support in enumerate(supports):
            used = support.nonzero()[0]
            start = start if starts is None else starts[row]
            minimum = self.minimize(used, start[used], ENOUGH if len(used) > 1 else EXACT)
            coefs[row, used] = minimum.point.coef
            start = coefs[row] if minimum.converged else self.origin()
            minima.append((minimum.point.value, minimum.converged, minimum.runaway is not None))
        values, converged, diverging = map(np.array, zip(*minima, strict=True))
        return Fits(coefs, 2 * self.nobs * values, converged, diverging)

    def trace(self, levels: Levels, start: Floats) -> Fits:
        blocks, (shrinkage, alphas, tolerances, most_columns, rough) = self.basis.blocks, levels
        working = (blocks.norms(start) > 0) | (shrinkage.weights == 0)
        descent, steps = Descent(self, shrinkage, working, start), []
        checked, checked_alpha = descent.point, alphas[0]
        scores, floor = blocks.norms(checked.full_score()), _SATURATED * self.null_value
        for alpha, tolerance in zip(alphas, tolerances, strict=True):
            while True:
                descent = descent.widened(scores, alpha, tolerance)
                solved = descent.solve(alpha, tolerance)
                # A strong rule: no score is likely to rise twice as fast as the level falls.
                near = max(3 * alpha - 2 * checked_alpha, 0.0) if rough else 0.0
                if (
                    descent.point is not checked
                    and descent.violators(scores, near, -tolerance).any()
                ):
                    checked, checked_alpha = descent.point, alpha
                    scores = blocks.norms(checked.full_score())
                if not solved or not descent.violators(scores, alpha, tolerance).any():
                    break
            coef, value = descent.coef, descent.point.value
            steps.append(Fits(coef[None], np.array([2 * self.nobs * value]), np.array([solved])))
            if not solved or value < floor or blocks.supports(coef).sum() > most_columns:
                break
        return Fits.stack(steps, len(start))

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
