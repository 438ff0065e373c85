"""A smooth loss at one point, and the steps that take it to the next."""

import numpy as np

from mepenal.linalg.arrays import Floats
from mepenal.linalg.dense import cholesky, cholesky_solve

MOST_STEPS, MOST_HALVINGS = 100, 30
# The Hessian is computed afresh only when a step fails to cut the error to this share.
GOOD_PROGRESS = 0.25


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
    hessian_cost : float
        How many evaluations take as long as `hessian`.
    """

    coef: Floats
    value: float
    score: Floats
    magnitude = hessian_cost = 0.0

    def hessian(self) -> Floats:
        """Return the second derivatives in these coordinates, or a positive stand-in."""
        raise NotImplementedError

    def full_score(self) -> Floats:
        """Return the score of every coordinate."""
        raise NotImplementedError

    def reach(self, step: Floats) -> float:
        """Return how far a step moves the fit."""
        return np.abs(step).max(initial=0.0)


def no_worse(reached: Point, point: Point, added_penalty: float) -> bool:
    """Whether a step lowered the objective, or stayed within its rounding error."""
    rise = reached.value - point.value + added_penalty
    return rise <= 1e-13 * (abs(point.value) + point.magnitude)


def newton_step(hessian: Floats, score: Floats) -> Floats:
    """Solve for the step, adding to the diagonal as little as makes the matrix positive."""
    factor, ridge = cholesky(hessian), 1e-14 * np.abs(hessian.diagonal()).max(initial=0.0)
    while factor is None and 0 < ridge < np.inf:
        factor, ridge = cholesky(hessian + ridge * np.eye(len(score))), 100 * ridge
    return score if factor is None else cholesky_solve(factor, score)


def secant(hessian: Floats, point: Point, reached: Point) -> Floats:
    """Return the BFGS update of the Hessian after a step."""
    step, change = reached.coef - point.coef, point.score - reached.score
    pushed = hessian @ step
    expected, observed = step @ pushed, step @ change
    if not (0.1 * expected < observed < 10 * expected):
        return hessian
    sides = np.array([change, pushed])
    return hessian + (sides.T / (observed, -expected)) @ sides
