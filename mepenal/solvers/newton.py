"""The steps of Newton's method."""

import numpy as np

from mepenal.linalg.arrays import Floats
from mepenal.linalg.dense import cholesky, cholesky_solve

MOST_STEPS, MOST_HALVINGS = 100, 30
# The Hessian is computed afresh only when a step fails to cut the error to this share.
GOOD_PROGRESS = 0.25


def newton_step(hessian: Floats, score: Floats) -> Floats:
    """Solve for the step, adding to the diagonal as little as makes the matrix positive."""
    factor, ridge = cholesky(hessian), 1e-14 * np.abs(hessian.diagonal()).max(initial=0.0)
    while factor is None and 0 < ridge < np.inf:
        factor, ridge = cholesky(hessian + ridge * np.eye(len(score))), 100 * ridge
    return score if factor is None else cholesky_solve(factor, score)


def secant(hessian: Floats, step: Floats, change: Floats) -> Floats:
    """Return the BFGS update of the Hessian, after a step that changed the gradient so much."""
    pushed = hessian @ step
    expected, observed = step @ pushed, step @ change
    if not (0.1 * expected < observed < 10 * expected):
        return hessian
    sides = np.array([change, pushed])
    return hessian + (sides.T / (observed, -expected)) @ sides
