"""The corrected score and the conditional score."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.core.differences import differences
from mepenal.core.products import weighted_products
from mepenal.core.roots import Evaluation
from mepenal.core.sandwich import Meat, sandwich
from mepenal.exceptions import EstimationError
from mepenal.models.known.covariance import with_error
from mepenal.models.known.loadings import Loadings
from mepenal.models.known.problem import Problem, Solution
from mepenal.models.known.roots import follow_root

NO_SCATTER = (
    "The measurement error accounts for all the scatter about the line, and leaves none for the "
    "equation's error."
)


class Scores(NamedTuple):
    """Equations whose row i is ``residual[i] * exog[i] + G_i' pull[i]``.

    `jacobian` returns minus their derivative, and `variance` their variance if the model gives it.
    """

    residual: Floats
    pull: Floats
    jacobian: Callable[[], Floats]
    variance: Callable[[], Floats] | None = None


def corrected_score(problem: Problem, loadings: Loadings, coef: Floats) -> Scores:
    """Divide exp(eta), or exp(-eta) for gamma, by the error's factor (Nakamura 1990)."""
    y, size = problem.design.endog, loadings.size
    eta = problem.exog @ coef + problem.offset
    slopes = loadings.slopes(coef)
    cumulant, gradient = size.cumulant(slopes)
    if problem.family.name == "poisson":
        sign, term = 1, np.exp(eta - cumulant)
        residual = y - term
    else:
        sign, term = -1, y * np.exp(-eta - cumulant)
        residual = term - 1

    def jacobian() -> Floats:
        weights, tilt = problem.weights * term, loadings.back(gradient)
        rooted = (problem.exog - sign * tilt) * np.sqrt(weights)[:, None]
        entries, outer = size.cumulant_curvature(slopes)
        total = rooted.T @ rooted - loadings.total(weights, entries)
        if outer is not None:
            tilt = np.broadcast_to(tilt, rooted.shape)
            total -= (tilt.T * (weights * outer)) @ tilt
        return total

    return Scores(residual, term[:, None] * gradient, jacobian)


def conditional_score(problem: Problem, loadings: Loadings, coef: Floats) -> Scores:
    """Condition a logistic outcome on ``x* + y D b`` (Stefanski and Carroll 1987)."""
    y, slopes = problem.design.endog, loadings.slopes(coef)
    shift = loadings.size.times(slopes)
    eta = problem.exog @ coef + problem.offset + (y - 0.5) * (shift * slopes).sum(axis=1)
    mean = problem.family.mean(eta)
    residual = y - mean

    def jacobian() -> Floats:
        root = np.sqrt(problem.weights * mean * (1 - mean))
        pieces = loadings.pieces(shift).T * root
        rooted, matrix = problem.exog * root[:, None], loadings.matrix
        # The equations multiply exog + y G'Db, and eta moves with exog + (2y - 1) G'Db.
        left, right = pieces * y, pieces * (2 * y - 1)
        total = rooted.T @ rooted + (right @ rooted).T @ matrix
        total += matrix.T @ (left @ rooted + (left @ right.T) @ matrix)
        return total - loadings.total(problem.weights * residual * y)

    def variance() -> Floats:
        given = problem.exog + loadings.back(y[:, None] * shift)
        return weighted_products(given, problem.weights * mean * (1 - mean))

    return Scores(residual, (residual * y)[:, None] * shift, jacobian, variance)


def solve_score(
    score: Callable[[Problem, Loadings, Floats], Scores], name: str, problem: Problem
) -> Solution:
    """Find the root of one of this module's scores, and its covariance."""
    loadings, weights = problem.loadings, problem.weights

    def total(scores: Scores) -> Floats:
        pulled = weights @ loadings.pieces(scores.pull) @ loadings.matrix
        return (weights * scores.residual) @ problem.exog + pulled

    def evaluate(share: float, coef: Floats) -> Evaluation:
        scores = score(problem, loadings.at(share * loadings.size.params), coef)
        return total(scores), scores.jacobian

    start = problem.calibrated if problem.start is None else problem.start
    coef = follow_root(evaluate, problem.naive, problem.attenuation, start, name)
    if not problem.options.covariance:
        return Solution(coef)
    scores = score(problem, loadings, coef)
    rows = problem.exog * scores.residual[:, None] + loadings.back(scores.pull)
    stacked = with_error(
        rows, loadings.size, lambda at: total(score(problem, loadings.at(at), coef))
    )
    if problem.options.cov_type != "nonrobust":
        return Solution(coef, problem.sandwich(stacked, scores.jacobian()))
    assert scores.variance is not None
    # An estimated D keeps its robust share.
    squares = scores.variance() + Meat(stacked, weights).total() - Meat(rows, weights).total()
    return Solution(coef, sandwich(scores.jacobian(), Meat.expected(squares, len(rows))))


def solve_gaussian_conditional(problem: Problem) -> Solution:
    """Solve the Gaussian conditional score, from corrected least squares.

    The two agree unless ``b'Db`` varies by row; this one then gives precise rows more weight.
    """
    loadings, weights, exog = problem.loadings, problem.weights, problem.exog
    y = problem.design.endog - problem.offset
    start = problem.calibrated
    dispersion = weights @ y**2 / len(y) - start @ problem.naive
    if not dispersion > 0:
        raise EstimationError(NO_SCATTER + " Check its size, or leave out method=.")
    unit = np.sqrt(dispersion)

    def parts(loadings: Loadings, params: Floats) -> tuple[Floats, Floats, Floats]:
        coef, dispersion = params[:-1], np.exp(params[-1])
        slopes = loadings.slopes(coef)
        shift = loadings.size.times(slopes) / dispersion
        inflation = 1 + (shift * slopes).sum(axis=1)
        eta = exog @ coef
        residual = (y / unit - eta) / inflation
        # T = x* + y shift, less a multiple of shift that is a function of T: the best predictor
        # of x, which leaves the equations free of the origin of y.
        pull = (residual**2)[:, None] * shift
        return residual, pull, residual**2 / dispersion - 1 / inflation

    def total(loadings: Loadings, params: Floats) -> Floats:
        residual, pull, spread = parts(loadings, params)
        pulled = weights @ loadings.pieces(pull) @ loadings.matrix
        return np.append((weights * residual) @ exog + pulled, weights @ spread)

    def evaluate(share: float, params: Floats) -> Evaluation:
        scaled = loadings.at(share * loadings.size.params)
        return total(scaled, params), lambda: -differences(lambda at: total(scaled, at), params)

    naive = problem.naive / unit
    spread = np.log(weights @ (y / unit - exog @ naive) ** 2 / len(y))
    attenuation = np.pad(problem.attenuation, (0, 1))
    guess = np.append(start / unit, 0.0)
    params = follow_root(
        evaluate, np.append(naive, spread), attenuation, guess, "conditional score"
    )
    solution = Solution(params[:-1] * unit, dispersion=np.exp(params[-1]) * unit**2)
    if problem.options.covariance:
        residual, pull, spread = parts(loadings, params)
        rows = np.column_stack([exog * residual[:, None] + loadings.back(pull), spread])
        rows = with_error(rows, loadings.size, lambda at: total(loadings.at(at), params))
        solution.cov = problem.sandwich(rows * unit, evaluate(1.0, params)[1]())
    return solution
