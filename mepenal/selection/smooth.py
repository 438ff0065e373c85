"""An outcome's loss: its path by the kernel on a quadratic model, and its refits by Newton."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.dense import cholesky, occupied
from mepenal.linalg.matrix import Matrix, stored_cells
from mepenal.outcomes.outcome import Outcome
from mepenal.selection.basis import Basis
from mepenal.selection.blocks import Terms
from mepenal.selection.loss import Levels, Loss, Minima, Shrinkage, largest_eigenvalues
from mepenal.solvers import kernel
from mepenal.solvers.newton import GOOD_PROGRESS, MOST_HALVINGS, MOST_STEPS, newton_step, secant

# Falls in the deviance that count as nothing: for a reported fit, and for a candidate.
EXACT, ENOUGH = 1e-14, 1e-3
# A step that still moves the predictor this far when the loss has stopped falling is running off.
_RUNAWAY_STEP, _FLAT = 0.05, 1e-9
_SATURATED, _STALLED = 1e-3, 1e-5
# A quadratic expansion is a good start this far off, in standard deviations of the predictor.
_NEAR = 0.5
# Measured: a Hessian takes as long as one evaluation for each so many numbers in a row.
_CELLS_PER_EVALUATION = 20


class Minimum(NamedTuple):
    """Where Newton's method stopped; `runaway` is its last step if no finite minimum exists.

    If it converged, `hessian` is the approximation that it was working with.
    """

    coef: Floats
    value: float
    converged: bool
    runaway: Floats | None = None
    hessian: Floats | None = None


class Point:
    """A mean loss and its score, where some columns have these coefficients and the rest none."""

    def __init__(self, loss: SmoothLoss, values: Matrix, coef: Floats) -> None:
        self.loss, self.values, self.coef = loss, values, coef
        self.eta = loss.outcome.predictor(values @ coef)
        self.rows = loss.outcome.loss(self.eta)
        self.value = float(loss.mean(self.rows.value) - loss.least_loss)
        self.score = self.score_of(values)

    def score_of(self, columns: Matrix) -> Floats:
        """Return minus the gradient in the coefficients of any columns."""
        return self.loss.weigh(self.rows.score) @ columns / self.loss.nobs

    @cached_property
    def swept(self) -> Matrix:
        """The columns, less any absorbed effects."""
        return self.loss.outcome.swept(self.rows, self.values)

    def hessian(self) -> Floats:
        """Return the second derivatives, to a few digits."""
        loss = self.loss
        return loss.outcome.hessian(self.rows, self.swept, loss.weights, rough=True) / loss.nobs

    def no_worse(self, start: Point, added_penalty: float = 0.0) -> bool:
        """Whether a step to here lowered the objective, or stayed within its rounding error."""
        rise = self.value - start.value + added_penalty
        return rise <= 1e-13 * (abs(start.value) + abs(float(self.loss.least_loss)))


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
    """Half the mean deviance, with the weights and clusters of the basis's sample.

    Parameters
    ----------
    basis : Basis
        The regressors.
    outcome : Outcome
        What they predict.
    matrix : ndarray or RowVectors, optional
        The standardised rows, if not ``basis.matrix()``.
    """

    def __init__(self, basis: Basis, outcome: Outcome, matrix: Matrix | None = None) -> None:
        self.basis, self.outcome = basis, outcome.weighted(basis.sample.sampling.weights)
        self.family = self.outcome.family
        self.matrix = basis.matrix() if matrix is None else matrix
        self.weights = self.sampling.weights
        self.least_effect = 1.0 if self.family.binary or self.family.survival else 0.0
        self.least_loss = self.mean(self.outcome.least_loss())
        self._gathered = (b"", np.empty((len(outcome.endog), 0)))

    def mean(self, values: Floats) -> Floats:
        """Average over the rows, with their weights."""
        return (values.sum(axis=0) if self.weights is None else self.weights @ values) / self.nobs

    def weigh(self, values: Floats) -> Floats:
        """Multiply each row's value by its weight."""
        return values if self.weights is None else self.weights * values

    def values(self, coordinates: Ints) -> Matrix:
        """Return the rows of some coordinates, given in order."""
        if len(coordinates) == self.basis.width:
            return self.matrix
        if coordinates.tobytes() != self._gathered[0]:
            self._gathered = (coordinates.tobytes(), self.matrix[:, coordinates])
        return self._gathered[1]

    def predictor(self, coef: Floats) -> Floats:
        """Return each row's linear predictor, the offset included."""
        used = coef.nonzero()[0]
        return self.outcome.predictor(self.values(used) @ coef[used])

    def at(self, coordinates: Ints, coef: Floats) -> Point:
        """Evaluate the loss where some coordinates take these values and the others are zero."""
        return Point(self, self.values(coordinates), coef)

    def origin(self) -> Floats:
        """Return the coordinates from which a fit starts when nothing better is known."""
        return np.append(self._level, np.zeros(self.basis.width))[: self.basis.width]

    @cached_property
    def _level(self) -> float:
        if not self.basis.sample.intercept:
            return 0.0
        return self.outcome.null_predictor(self.weights) / self.matrix[:1, :1].item()

    def check_penalty(self, code: int, label: str) -> None:
        if code > kernel.BRIDGE:
            raise ValueError(
                f"The {label} is defined for least squares, so it needs the Gaussian family. "
                "Use penalty='lasso'."
            )

    def score(self, coef: Floats) -> Floats:
        used = coef.nonzero()[0]
        return self.at(used, coef[used]).score_of(self.matrix)

    def hessian(self, coordinates: Ints, coef: Floats) -> Floats:
        return self.at(coordinates, coef[coordinates]).hessian()

    def _first_hessian(self, point: Point) -> Floats:
        """Return the Hessian with which to begin. Where the slopes are zero, it needs no rows."""
        basis = self.basis
        if len(point.coef) < basis.width or point.coef[1:].any():
            return point.hessian()
        orthonormal = basis.covers is None and not basis.scale.any()
        products = np.eye(basis.width) if orthonormal else basis.products()
        return self.mean(point.rows.curvature) * products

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
            hessian, origin = self._first_hessian(point), self.origin()[coordinates]
            floor = _FLAT * hessian.diagonal().max(initial=0.0) * np.eye(len(start))
            # A start that has run off until the loss is flat would pass for a minimum.
            if (start != origin).any() and cholesky(hessian - floor) is None:
                return self.minimize(coordinates, origin, tolerance)
        cost, stalled = stored_cells(point.values) / len(point.eta) / _CELLS_PER_EVALUATION, False
        for _ in range(MOST_STEPS):
            step = newton_step(hessian, point.score)
            gain = self.nobs * (step @ point.score)
            progress = gain / last_gain if gain < last_gain else 1.0
            soon = gain * progress**cost < tolerance < gain  # Sooner than a new Hessian is made.
            if not (fresh or soon or progress < GOOD_PROGRESS**2):
                hessian, fresh = point.hessian(), True
                continue
            scale = hessian.diagonal().max(initial=1.0)
            if gain < max(tolerance, _FLAT * scale):
                end = point.coef + step, point.value - gain / (2 * self.nobs)
                far = np.abs(self.weigh(point.values @ step)).max() > _RUNAWAY_STEP
                if far and gain < _FLAT * scale:
                    return Minimum(*end, False, step)
                if not far and gain < max(tolerance, EXACT * scale):
                    return Minimum(*end, True, hessian=hessian)
            reached = self._line_search(coordinates, point, step)
            if reached is None:
                if fresh:
                    stalled = bool(gain < _STALLED)
                    break
                last_gain = 0.0
                continue
            hessian = secant(hessian, reached.coef - point.coef, point.score - reached.score)
            point, fresh, last_gain = reached, False, gain
        # Cox's loss is convex, but hazards that run off can underflow before it is flat.
        runaway = point.coef if self.family.survival and not stalled else None
        return Minimum(point.coef, point.value, stalled, runaway)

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
        checked_alpha = alphas[0]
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
                ends = descent.point.value < self._saturated or size > most_columns
            steps.append((coef, 2 * self.nobs * descent.point.value, solved))
            if ends or not solved:
                break
        return Minima(*map(np.array, zip(*steps, strict=True)))

    @cached_property
    def _saturated(self) -> float:
        """The loss below which a path ends: a speck of the null model's."""
        if not (self.family.binary or self.family.survival):
            return -np.inf
        return _SATURATED * self.at(np.arange(1), self.origin()[:1]).value

    def _line_search(self, coordinates: Ints, point: Point, step: Floats) -> Point | None:
        for _ in range(MOST_HALVINGS):
            reached = self.at(coordinates, point.coef + step)
            if reached.no_worse(point):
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
            scores = self.loss.basis.blocks.norms(self.point.score_of(self.loss.matrix))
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
                if reached.no_worse(point, added):
                    break
            else:
                return False
            stiffness = max(stiffness, damping)  # A bridge's block enters only where that pays.
            self.point, self._latest = reached, coef
            self.hessian = secant(self.hessian, coef - point.coef, point.score - reached.score)
            self.eigenvalues = largest_eigenvalues(self.hessian, self.terms)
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
