"""A family's own score, modified for Laplace error."""

from __future__ import annotations

from functools import partial

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.models.known.laplace.stencil import stencil, step_sizes
from mepenal.models.known.problem import Problem, Solution
from mepenal.models.known.roots import Scores, solve_score
from mepenal.models.known.size import ErrorSize


def solve_modified_score(problem: Problem) -> Solution:
    """Follow the root of the modified log-likelihood's gradient from the naive fit.

    Only the mismeasured columns differ between the stencil's points, so the sums over those
    points are made before any product with the other columns.
    """
    weights, gaussian, p = problem.weights, problem.outcome is not None, len(problem.columns)
    steps = step_sizes(problem.measured.T, problem.error)
    # The solver's tolerances suit coefficients near 1.
    unit = (problem.sample.spread[problem.outcome] or 1.0) if gaussian else 1.0
    y, offset = problem.endog / unit, 0.0 if gaussian else problem.offset

    def score(size: ErrorSize, coef: Floats) -> Scores:
        eta, slopes = problem.exog @ coef + offset, problem.mixing @ coef
        level, bend = np.zeros((2, len(eta)))
        pull, tilt = np.zeros((2, len(slopes), len(eta)))
        own = np.zeros((len(slopes), len(slopes)))
        for place, weight in stencil(size, steps).items():
            change = problem.change_by((steps * place)[:, None])
            loss = problem.family.loss(y, eta + np.dot(slopes, change))
            residual, curvature = weight * loss.score, weight * loss.curvature
            level += residual
            bend += curvature
            pull += residual * change
            tilt += (curved := curvature * change)
            own += (weights * curved) @ change.T
        jacobian = partial(problem.moved_products, weights * bend, weights * tilt, own)
        return Scores(problem.vectors(level, pull), jacobian)

    attenuation = np.zeros((p, p)) if problem.curved else problem.attenuation
    start = None if problem.start is None else problem.start / unit
    size = None if problem.curved else problem.left.subset(problem.variables)
    path = problem.naive / unit, attenuation, start
    found = solve_score(score, "modified score", problem, *path, size)
    solution = Solution(unit * found.coef, None if found.cov is None else unit**2 * found.cov)
    if gaussian:
        solution.dispersion = problem.mean_square(solution.coef)
    return solution
