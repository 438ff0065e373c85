"""Any smooth loss: its path by the kernel on a quadratic model, and its refits by Newton."""

from typing import NamedTuple

import numpy as np

from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.dense import cholesky, occupied
from mepenal.selection.blocks import Terms
from mepenal.selection.loss import Levels, Loss, Minima, Shrinkage, largest_eigenvalues
from mepenal.solvers import kernel
from mepenal.solvers.newton import (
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
    """Where Newton's method stopped; `runaway` is its last step if no finite minimum exists.

    If it converged, `hessian` is the approximation that it was working with.
    """

    coef: Floats
    value: float
    converged: bool
    runaway: Floats | None = None
    hessian: Floats | None = None


class _Expansion:
    """The quadratic that matches a loss at one point."""

    def __init__(self, point: Point) -> None:
        self.centre, self.hessian = point.coef, point.hessian()
        self.linear = point.score + self.hessian @ point.coef

    def minimum(self, free: Flags) -> tuple[Floats, Floats] | None:
        """Return its minimum over some coordinates and their Hessian, unless that is far off."""
        hessian, move = self.hessian[free][:, free], -self.centre
        coef = newton_step(hessian, self.linear[free])
        move[free] += coef
        return (coef, hessian) if move @ move < _NEAR**2 else None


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

    def hessian(self, coordinates: Ints, coef: Floats) -> Floats:
        return self.at(coordinates, coef[coordinates]).hessian()

    def first_hessian(self, coordinates: Ints, point: Point) -> Floats:
        """Return the Hessian with which to begin; a cheap guess will do."""
        return point.hessian()

    def minimize(
        self,
        coordinates: Ints,
        start: Floats,
        tolerance: float = EXACT,
        hessian: Floats | None = None,
    ) -> Minimum:
        """Descend by Newton's method, with secant updates while they make good progress."""
        point, fresh, last_gain = self.at(coordinates, start), False, np.inf
        if hessian is None:
            hessian, origin = self.first_hessian(coordinates, point), self.origin()[coordinates]
            floor = _FLAT * hessian.diagonal().max(initial=0.0) * np.eye(len(start))
            # A start that has run off until the loss is flat would pass for a minimum.
            if (start != origin).any() and cholesky(hessian - floor) is None:
                return self.minimize(coordinates, origin, tolerance)
        for _ in range(MOST_STEPS):
            step = newton_step(hessian, point.score)
            gain = self.nobs * (step @ point.score)
            progress = gain / last_gain if gain < last_gain else 1.0
            soon = gain * progress**point.hessian_cost < tolerance < gain
            if not (fresh or soon or progress < GOOD_PROGRESS**2):
                hessian, fresh = point.hessian(), True
                continue
            scale = hessian.diagonal().max(initial=1.0)
            if gain < max(tolerance, _FLAT * scale):
                end = point.coef + step, point.value - gain / (2 * self.nobs)
                far = point.reach(step) > _RUNAWAY_STEP
                if far and gain < _FLAT * scale:
                    return Minimum(*end, False, step)
                if not far and gain < max(tolerance, EXACT * scale):
                    return Minimum(*end, True, hessian=hessian)
            reached = self._line_search(coordinates, point, step)
            if reached is None:
                if fresh:
                    return Minimum(point.coef, point.value, bool(gain < _STALLED))
                last_gain = 0.0
                continue
            hessian = secant(hessian, point, reached)
            point, fresh, last_gain = reached, False, gain
        return Minimum(point.coef, point.value, False)

    def refit(self, supports: Flags, starts: Floats | None = None) -> Minima:
        coefs, minima = np.zeros(supports.shape), []
        union, expansion = occupied(supports), None
        # The last support is usually the largest, and an expansion round its fit serves the rest.
        for row in reversed(range(len(supports))):
            used, hessian = supports[row].nonzero()[0], None
            start = (self.origin() if starts is None else starts[row])[used]
            if expansion is not None and (near := expansion.minimum(supports[row, union])):
                start, hessian = near
            minimum = self.minimize(used, start, ENOUGH if len(used) > 1 else EXACT, hessian)
            coefs[row, used] = minimum.coef
            minima.append((minimum.value, minimum.converged, minimum.runaway is not None))
            if expansion is None and minimum.converged and row:
                expansion = _Expansion(self.at(union, coefs[row, union]))
        values, converged, diverging = map(np.array, zip(*minima[::-1], strict=True))
        return Minima(coefs, 2 * self.nobs * values, converged, diverging)

    def trace(self, levels: Levels, start: Floats) -> Minima:
        blocks, (shrinkage, alphas, tolerances, most_columns, rough) = self.basis.blocks, levels
        working = (blocks.norms(start) > 0) | (shrinkage.weights == 0)
        descent = Descent(self, shrinkage, working, start)
        steps: list[tuple[Floats, float, bool]] = []
        checked_alpha, floor = alphas[0], _SATURATED * self.null_value
        for alpha, tolerance in zip(alphas.tolist(), tolerances.tolist(), strict=True):
            while True:
                if descent.next_entry > alpha:
                    descent.widen(alpha)
                solved = descent.solve(alpha, tolerance, rough)
                # A strong rule: no score is likely to rise twice as fast as the level falls.
                near = max(3 * alpha - 2 * checked_alpha, 0.0) if rough else 0.0
                if descent.point is not descent.checked and descent.next_entry >= near:
                    descent.check()
                    checked_alpha = alpha
                if not solved or not descent.next_entry > alpha:
                    break
            coef = descent.coef
            if not steps or coef.tobytes() != steps[-1][0].tobytes():
                size = np.count_nonzero(blocks.supports(coef))
                ends = descent.point.value < floor or size > most_columns
            steps.append((coef, 2 * self.nobs * descent.point.value, solved))
            if ends or not solved:
                break
        return Minima(*map(np.array, zip(*steps, strict=True)))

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


# Columns that hold this many numbers in all cost less than the step that admits them.
_CHEAP_CELLS = 2**13


class Descent:
    """The penalised minimisation over a working set of blocks.

    Attributes
    ----------
    next_entry : float
        The level at which another block would leave zero, as of the last `check`; -1 if all are in.
    """

    point: Point
    hessian: Floats
    eigenvalues: Floats
    next_entry: float

    def __init__(
        self, loss: SmoothLoss, shrinkage: Shrinkage, working: Flags, coef: Floats
    ) -> None:
        self.loss, self.shrinkage = loss, shrinkage
        self._work_on(working, coef)
        self.check()

    @property
    def coef(self) -> Floats:
        coef = np.zeros(self.loss.basis.width)
        coef[self.used] = self._latest
        return coef

    def check(self) -> None:
        """Find the level at which each block outside the working set would leave zero."""
        self.checked, self._entries = self.point, np.full(len(self.working), -1.0)
        if not self.working.all():
            scores = self.loss.basis.blocks.norms(self.point.full_score())
            eigenvalues = self.eigenvalues.mean() if len(self.eigenvalues) else 1.0
            self._entries = np.where(
                self.working, -1, self.shrinkage.entry_level(scores, eigenvalues)
            )
        self.next_entry = self._entries.max()

    def widen(self, alpha: float) -> None:
        """Admit the blocks that should leave zero, and as many more as make such growth rare."""
        working = self.working | (self._entries > alpha)
        more = max(3 + len(self.terms) // 3, _CHEAP_CELLS // self.loss.nobs)
        working[np.argsort(self._entries)[-more:]] = True
        self._work_on(working, self.coef)
        self._entries[working] = -1.0
        self.next_entry = self._entries.max()

    def solve(self, alpha: float, tolerance: float, rough: bool) -> bool:
        """Step to the minimum of the quadratic model until the optimality conditions hold.

        With `rough`, a step that must meet them at the last one's rate is taken on trust.
        """
        code, shape, _ = self.shrinkage
        bounds, levels = self.terms.bounds, alpha * self._weights
        last_miss, stiffness = np.inf, 1.0
        for _ in range(MOST_STEPS):
            point = self.point
            model = (bounds, levels, stiffness * self.eigenvalues, code, shape, self._every)
            miss = kernel.violation(point.score, point.coef, *model)
            if miss <= tolerance:
                return True
            if miss > GOOD_PROGRESS * last_miss:
                self._refresh()
            progress = miss / last_miss if rough and miss < last_miss < np.inf else np.inf
            last_miss, before = miss, kernel.total_penalty(point.coef, bounds, levels, code, shape)
            # Where the model overshoots, more curvature shortens the step and keeps its zeros.
            for halvings in range(MOST_HALVINGS):
                coef, damping = point.coef.copy(), 2.0**halvings
                model = (bounds, levels, damping * self.eigenvalues, code, shape, self._every)
                precision = max(tolerance / 4, miss / 1000)
                kernel.solve(damping * self.hessian, point.score.copy(), coef, model, precision)
                moved = np.abs(coef - point.coef).max() * self.eigenvalues.max()
                if max(moved, miss) * progress < tolerance:
                    self._latest = coef
                    return True
                reached = self.loss.at(self.used, coef)
                added = kernel.total_penalty(coef, bounds, levels, code, shape) - before
                if no_worse(reached, point, added):
                    break
            else:
                return False
            stiffness = max(stiffness, damping)  # A bridge's block enters only where that pays.
            self.hessian, self.point = secant(self.hessian, point, reached), reached
            self.eigenvalues, self._latest = largest_eigenvalues(self.hessian, self.terms), coef
        return False

    def _work_on(self, working: Flags, coef: Floats) -> None:
        blocks = self.loss.basis.blocks
        self.working, self.used = working, blocks.spread_over(working).nonzero()[0]
        self.terms = Terms((), np.append(0, blocks.terms.sizes[working].cumsum()))
        self._weights, self._every = self.shrinkage.weights[working], np.arange(len(self.terms))
        self._latest = coef[self.used]
        self.point = self.loss.at(self.used, self._latest)
        self._refresh()

    def _refresh(self) -> None:
        self.hessian = np.ascontiguousarray(self.point.hessian())
        self.eigenvalues = largest_eigenvalues(self.hessian, self.terms)
