"""The likelihood of a Cox model, averaged over the true values that each row may have."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mepenal.estimators.cox.baseline import outcome_of
from mepenal.estimators.known.problem import ErrorProblem
from mepenal.exceptions import EstimationError
from mepenal.linalg.arrays import Floats
from mepenal.linalg.matrix import RowVectors, laid_out
from mepenal.solvers.newton import MOST_HALVINGS, MOST_STEPS, newton_step

# The most that one step moves the working coefficients, and the log of a baseline hazard.
_LONGEST_STEP, _LONGEST_BASELINE_STEP = 0.5, 1.5
# The fit stops once its next step is shorter than this many standard errors.
_TOLERANCE = 1e-4
# The share of their size that conjugate gradients leave of the residuals.
_LEFT = 1e-4


class Nodes(NamedTuple):
    """The values that each row's mismeasured columns may have.

    Attributes
    ----------
    shares : ndarray
        Their probabilities, by node and row.
    changes : ndarray
        The values less the readings, by node, mismeasured column and row.
    """

    shares: Floats
    changes: Floats


class Likelihood:
    """The likelihood at some coefficients, and a step of the baseline hazard for each slot.

    Means are over a row's nodes, given its outcome too.

    Attributes
    ----------
    value : float
        The log likelihood.
    risk : ndarray
        Each row's mean relative hazard.
    rows : RowVectors
        Each row's score for the coefficients, given the baseline.
    """

    def __init__(self, problem: ErrorProblem, nodes: Nodes, coef: Floats, hazard: Floats) -> None:
        self.problem, self.nodes, self.coef, self.hazard = problem, nodes, coef, hazard
        self.sets = sets = outcome_of(problem).sets
        eta = np.einsum("c,kci->ki", problem.mixing @ coef, nodes.changes)
        eta += problem.exog @ coef + problem.offset
        self.relative, self.cumulative = np.exp(eta), sets.cum(hazard)
        self.residual = sets.events - self.cumulative * self.relative
        eta *= sets.events
        eta += self.residual
        top = eta.max(axis=0)
        self.posterior = nodes.shares * np.exp(eta - top)
        total = self.posterior.sum(axis=0)
        self.posterior /= total
        self.value = sets.weights @ (np.log(total) + top) + sets.mass @ np.log(hazard)
        self.risk, self.rows = self._mean(self.relative), self._mean_times_columns(self.residual)

    def step(self) -> tuple[Floats, Floats, float]:
        """Return Newton's step in the coefficients and the log hazards, and twice its gain."""
        gap = self.sets.mass - self._diagonal
        score = self.rows.total(self.sets.weights) - gap @ self.follows
        step, own = newton_step(self.jacobian, score), self._solve(gap[:, None])[:, 0]
        return step, own - self.follows @ step, step @ score + abs(own @ gap)

    @cached_property
    def follows(self) -> Floats:
        """How far the best log hazards fall as each coefficient rises."""
        return self._solve(self._crossed)

    @cached_property
    def jacobian(self) -> Floats:
        """The information in the profile likelihood."""
        weights, changes = self.sets.weights, self.nodes.changes
        levels = self.posterior * weights * (self.cumulative * self.relative - self.residual**2)
        tilts = levels[:, None] * changes
        own = (tilts @ changes.swapaxes(1, 2)).sum(axis=0)
        total = self.problem.moved_products(levels.sum(axis=0), tilts.sum(axis=0), own)
        return total + self.rows.products(weights) - self._crossed.T @ self.follows

    @cached_property
    def pull(self) -> Floats:
        """What a unit of each row's hazard adds to the profile score, through the baseline."""
        return self.sets.cum(self.hazard[:, None] * self.follows)

    def scores(self, fitted: Likelihood) -> Floats:
        """Return each row's profile score, with the baseline's response that of another point."""
        return self.rows.take() - self.sets.own(fitted.follows) + self.risk[:, None] * fitted.pull

    def _mean(self, values: Floats) -> Floats:
        return np.einsum("ki,ki->i", self.posterior, values)

    def _mean_times_columns(self, values: Floats) -> RowVectors:
        values = self.posterior * values
        changes = np.einsum("ki,kci->ci", values, self.nodes.changes)
        return self.problem.vectors(values.sum(axis=0), changes)

    @cached_property
    def _diagonal(self) -> Floats:
        return self.hazard * self.sets.risk(self.risk, self.sets.weights)

    @cached_property
    def _crossed(self) -> Floats:
        values = self.relative + (self.relative - self.risk) * self.residual
        columns = laid_out(self._mean_times_columns(values))
        return self.hazard[:, None] * self.sets.risk(columns, self.sets.weights)

    def _solve(self, right: Floats) -> Floats:
        """Divide by the information in the log hazards, by conjugate gradients.

        That matrix has a row for each event, so it is applied and never formed.
        """
        sets, hazard, diagonal = self.sets, self.hazard[:, None], self._diagonal[:, None]
        spread = sets.weights * self._mean((self.relative - self.risk) ** 2)
        solution, left = np.zeros_like(right), right.copy(order="K")
        direction = left / diagonal
        size = first = np.einsum("sp,sp->p", left, direction)
        for _ in range(MOST_STEPS):
            if not (size > _LEFT**2 * first).any():
                break
            pushed = diagonal * direction - hazard * sets.risk(sets.cum(hazard * direction), spread)
            length = size / np.abs(np.einsum("sp,sp->p", direction, pushed) + 1e-300)
            solution += length * direction
            left -= length * pushed
            scaled, last = left / diagonal, size
            size = np.einsum("sp,sp->p", left, scaled)
            direction = scaled + size / (last + 1e-300) * direction
        return solution


def maximise(problem: ErrorProblem, nodes_at: Callable[[Floats], Nodes]) -> Likelihood:
    """Climb from regression calibration; `nodes_at` gives nodes that suit some coefficients."""
    coef, sets = problem.naive if problem.start is None else problem.start, outcome_of(problem).sets
    shares, changes = nodes_at(coef)
    means = problem.vectors(1.0, (shares[:, None] * changes).sum(axis=0)).take()
    coef = problem.glm(means, coef).coef
    with np.errstate(all="ignore"):
        hazard = sets.mass / sets.risk(np.exp(means @ coef + problem.offset), sets.weights)
        point = Likelihood(problem, nodes_at(coef), coef, hazard)
        for _ in range(MOST_STEPS):
            if not np.isfinite(point.value):
                break
            step, baseline, gain = point.step()
            longest = np.abs(step).max() / _LONGEST_STEP
            if gain < _TOLERANCE**2 and longest < 0.01:
                return point
            length = 1 / max(longest, np.abs(baseline).max() / _LONGEST_BASELINE_STEP, 1)
            for share in length * 0.5 ** np.arange(MOST_HALVINGS):
                coef, hazard = point.coef + share * step, point.hazard * np.exp(share * baseline)
                reached = Likelihood(problem, nodes_at(coef), coef, hazard)
                if reached.value >= point.value - 1e-12 * abs(point.value):
                    break
            else:
                break
            point = reached
    raise EstimationError(
        "The calibrated likelihood has no finite optimum within reach: the readings predict the "
        "events better than an error of this size allows. Check the error's size, or fit fewer "
        "terms; integrate=False gives the approximate fit."
    )
