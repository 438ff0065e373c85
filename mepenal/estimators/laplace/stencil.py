"""The operator that undoes a Laplace error, as weights on a function's nearby values.

For a smooth m, ``E[m(Z) - sum S_jl d2m/dz_j dz_l / 2] = E m(X)`` under a multivariate Laplace
error of covariance S. Independent errors take the product of one such operator a variable, and
the mean of r readings takes the operator for ``S / r``, r times over.
"""

from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from mepenal.error_size.size import ErrorSize
from mepenal.estimators.known.problem import Correction, ErrorProblem
from mepenal.estimators.known.roots import Scores, solve_score
from mepenal.exceptions import DataError
from mepenal.linalg.arrays import Floats

#: From an offset, in steps of each variable, to its weight in all rows or in each.
Stencil = dict[tuple[int, ...], Any]

_MOST_POINTS = 1000


def require_laplace(size: ErrorSize, model: str) -> None:
    """Refuse an error that the operator would not undo."""
    size.require_classical()
    if size.dist == "normal":
        raise ValueError(
            f"{model} is exact for Laplace error alone. State that law with dist='laplace' in "
            "errors=; for normal error use Calibration or SIMEX."
        )


def step_sizes(measured: Floats, size: ErrorSize) -> Floats:
    """Return each variable's step, which widens with the order of the highest derivative.

    Rounding error then grows no more than a million times.
    """
    order = np.max(np.atleast_2d(size.readings), axis=0).sum()
    order *= len(size.names) if size.dist == "laplace" and size.counts is None else 1
    spread = measured.std(axis=0)
    return np.where(spread > 0, spread, 1) * max(0.01, 1e-3 ** (1 / max(order, 1)))


def stencil(size: ErrorSize, steps: Floats) -> Stencil:
    """Return the operator by central differences. Its offsets do not depend on S."""
    k = len(size.names)
    entries = size.entries / (steps[size.first] * steps[size.second])
    blocks = np.arange(k)[:, None] if size.dist == "laplace" else np.arange(len(size.params))[None]
    result: Stencil = {(0,) * k: 1.0}
    for block, readings in zip(blocks, (np.ones((1, len(blocks))) * size.readings).T, strict=True):
        for reading in range(int(readings.max())):
            factor: Stencil = defaultdict(float, {(0,) * k: 1.0})
            for entry in block:
                weight = entries[:, entry] * (reading < readings) / readings
                for offset, multiple in _curvature(k, size.first[entry], size.second[entry]):
                    factor[offset] = factor[offset] - multiple * weight
            result = _compose(result, factor)
    return result


def _curvature(k: int, first: int, second: int) -> list[tuple[tuple[int, ...], float]]:
    """Return the differences that one entry of S multiplies; a covariance counts twice."""
    a, b = np.eye(k, dtype=int)[[first, second]]
    if first == second:
        pairs = [(a, 0.5), (-a, 0.5), (0 * a, -1.0)]
    else:
        pairs = [(a + b, 0.25), (-a - b, 0.25), (a - b, -0.25), (b - a, -0.25)]
    return [(tuple(offset.tolist()), multiple) for offset, multiple in pairs]


def _compose(left: Stencil, right: Stencil) -> Stencil:
    result: Stencil = defaultdict(float)
    for a, first in left.items():
        for b, second in right.items():
            offset = tuple(i + j for i, j in zip(a, b, strict=True))
            result[offset] = result[offset] + first * second
        if len(result) > _MOST_POINTS:
            raise DataError(
                f"So many mismeasured variables or readings need the moments at more than "
                f"{_MOST_POINTS:,} points a row. Use CorrectedGLM or SIMEX."
            )
    return result


def solve_modified_score(problem: ErrorProblem) -> Correction:
    """Follow the root of the modified log-likelihood's gradient from the naive fit.

    Only the mismeasured columns differ between the stencil's points, so the sums over those
    points are made before any product with the other columns.
    """
    weights, gaussian, p = problem.weights, problem.family.linear, len(problem.columns)
    steps = step_sizes(problem.measured.T, problem.error)
    # The solver's tolerances suit coefficients near 1.
    unit = (problem.sample.spread[problem.whole.response] or 1.0) if gaussian else 1.0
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
    solution = solve_score(score, "modified score", problem, path, size).scaled(unit)
    if gaussian:
        solution.dispersion = problem.mean_square(solution.coef)
    return solution
