"""Any smooth loss: its path by the kernel on a quadratic model, and its refits by Newton."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mepenal.core import kernel
from mepenal.core.arrays import Flags, Floats, Ints
from mepenal.core.linalg import cholesky, cholesky_solve
from mepenal.core.loss import Fits, Loss, Shrinkage, block_steepness
from mepenal.core.terms import Terms

_MOST_STEPS, _MOST_HALVINGS = 100, 30
# The curvature is computed afresh only when a step fails to cut the error to this share.
_GOOD_PROGRESS = 0.25
# Falls in the deviance that count as nothing: for a reported fit, and for a candidate.
EXACT, ENOUGH = 1e-14, 1e-5
# A step that still moves the predictor this far when the loss has stopped falling is running off.
_RUNAWAY_STEP, _FLAT = 0.05, 1e-9
_SATURATED = 1e-3


class Point:
    """A loss at one value of some coordinates, all others being zero.

    Attributes
    ----------
    coef : ndarray
        Those coordinates.
    value : float
        The mean loss.
    score : ndarray
        Minus its gradient in them.
    magnitude : float
        The size of any terms that cancel in `value`, which sets its rounding error.
    """

    coef: Floats
    value: float
    score: Floats
    magnitude = 0.0

    def curvature(self) -> Floats:
        """Return the second derivatives in these coordinates, or a positive stand-in."""
        raise NotImplementedError

    def full_score(self) -> Floats:
        """Return the score of every coordinate."""
        raise NotImplementedError

    def distance(self, other: Point) -> float:
        """Return how far the fit differs from that at another point."""
        return np.abs(self.coef - other.coef).max(initial=0.0)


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
        for _ in range(_MOST_STEPS):
            step = _newton_step(curvature, point.score)
            gain = self.nobs * (step @ point.score)
            if not fresh and not gain < _GOOD_PROGRESS**2 * last_gain:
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
            curvature = _secant(curvature, point, reached)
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

    def trace(
        self,
        shrinkage: Shrinkage,
        alphas: Floats,
        tolerances: Floats,
        start: Floats,
        most_columns: int,
    ) -> Fits:
        blocks, weights = self.basis.blocks, shrinkage.weights
        descent = _Descent(self, shrinkage, (blocks.norms(start) > 0) | (weights == 0), start)
        scores, steps = blocks.norms(descent.point.full_score()), []
        floor = _SATURATED * self.null_value
        for alpha, tolerance in zip(alphas, tolerances, strict=True):
            while True:
                descent = descent.widened(scores, alpha, tolerance)
                before = descent.point
                solved = descent.solve(alpha, tolerance)
                if descent.point is not before and not descent.working.all():
                    scores = blocks.norms(descent.point.full_score())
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
        for _ in range(_MOST_HALVINGS):
            reached = self.at(coordinates, point.coef + step)
            if _no_worse(reached, point, 0.0):
                return reached
            step = step / 2
        return None


class _Descent:
    """The penalised minimisation over a working set of blocks."""

    curvature: Floats
    steepness: Floats

    def __init__(
        self, loss: SmoothLoss, shrinkage: Shrinkage, working: Flags, coef: Floats
    ) -> None:
        blocks = loss.basis.blocks
        self.loss, self.shrinkage, self.working = loss, shrinkage, working
        self.used = blocks.spread_over(working).nonzero()[0]
        self.terms = Terms((), np.append(0, blocks.terms.sizes[working].cumsum()))
        self.point = loss.at(self.used, coef[self.used])
        self._refresh()

    @property
    def coef(self) -> Floats:
        coef = np.zeros(self.loss.basis.width)
        coef[self.used] = self.point.coef
        return coef

    def violators(self, scores: Floats, alpha: float, tolerance: float) -> Flags:
        """Mark the blocks outside the working set that should leave zero."""
        entry = self.shrinkage.entry(alpha, self.steepness.mean() if len(self.steepness) else 1.0)
        return ~self.working & (scores > entry + tolerance)

    def widened(self, scores: Floats, alpha: float, tolerance: float) -> _Descent:
        """Admit the violators, and as many likely ones as make such growth rare."""
        violators = self.violators(scores, alpha, tolerance)
        if not violators.any():
            return self
        promise = np.where(self.working, 0.0, scores / np.maximum(self.shrinkage.weights, 1e-100))
        working = self.working | violators
        working[np.argsort(promise)[-(3 + len(self.terms) // 3) :]] = True
        return _Descent(self.loss, self.shrinkage, working, self.coef)

    def solve(self, alpha: float, tolerance: float) -> bool:
        """Step to the minimum of the quadratic model until the optimality conditions hold."""
        code, shape, weights = self.shrinkage
        bounds, levels = self.terms.bounds, alpha * weights[self.working]
        every, last_miss, stiffness = np.arange(len(levels)), np.inf, 1.0
        for _ in range(_MOST_STEPS):
            point = self.point
            model = (bounds, levels, stiffness * self.steepness, code, shape, every)
            miss = kernel.violation(point.score, point.coef, *model)
            if miss <= tolerance:
                return True
            if miss > _GOOD_PROGRESS * last_miss:
                self._refresh()
            last_miss, before = miss, kernel.total_penalty(point.coef, bounds, levels, code, shape)
            # Where the model overshoots, more curvature shortens the step and keeps its zeros.
            for damping in 2.0 ** np.arange(_MOST_HALVINGS):
                coef, model = (
                    point.coef.copy(),
                    (bounds, levels, damping * self.steepness, code, shape, every),
                )
                precision = max(tolerance / 4, miss / 1000)
                kernel.solve(damping * self.curvature, point.score.copy(), coef, *model, precision)
                reached = self.loss.at(self.used, coef)
                added = kernel.total_penalty(coef, bounds, levels, code, shape) - before
                if _no_worse(reached, point, added):
                    break
            else:
                return False
            stiffness = max(stiffness, damping)  # A bridge's block enters only where that pays.
            self.curvature, self.point = _secant(self.curvature, point, reached), reached
            self.steepness = block_steepness(self.curvature, self.terms)
        return False

    def _refresh(self) -> None:
        self.curvature = np.ascontiguousarray(self.point.curvature())
        self.steepness = block_steepness(self.curvature, self.terms)


def _no_worse(reached: Point, point: Point, added_penalty: float) -> bool:
    """Whether a step lowered the objective, or stayed within its rounding error."""
    rise = reached.value - point.value + added_penalty
    return rise <= 1e-13 * (abs(point.value) + point.magnitude)


def _newton_step(curvature: Floats, score: Floats) -> Floats:
    """Solve for the step, adding to the diagonal as little as makes the matrix positive."""
    factor, ridge = cholesky(curvature), 1e-14 * np.abs(curvature.diagonal()).max(initial=0.0)
    while factor is None and 0 < ridge < np.inf:
        factor, ridge = cholesky(curvature + ridge * np.eye(len(score))), 100 * ridge
    return score if factor is None else cholesky_solve(factor, score)


def _secant(curvature: Floats, point: Point, reached: Point) -> Floats:
    """Return the BFGS update of the curvature after a step."""
    step, change = reached.coef - point.coef, point.score - reached.score
    pushed = curvature @ step
    expected, observed = step @ pushed, step @ change
    if not (0.1 * expected < observed < 10 * expected):
        return curvature
    return curvature + np.outer(change, change / observed) - np.outer(pushed, pushed / expected)
