"""The corrected score and the conditional score."""

from functools import partial

import numpy as np

from mepenal.error_size.size import ErrorSize
from mepenal.estimators.known.problem import NO_SCATTER, Correction, ErrorProblem
from mepenal.estimators.known.roots import Scores, solve_score, with_differences
from mepenal.exceptions import EstimationError
from mepenal.linalg.arrays import Floats
from mepenal.linalg.matrix import RowVectors


def corrected_score(problem: ErrorProblem, size: ErrorSize, coef: Floats) -> Scores:
    """Divide exp(eta), or exp(-eta) for gamma, by the error's factor (Nakamura 1990)."""
    y, exog, loadings = problem.endog, problem.exog, problem.loadings
    eta, slopes = problem.predictor(coef), loadings.slopes(coef)
    cumulant, gradient = size.cumulant(slopes)
    if problem.family.counts:
        sign, term = 1, np.exp(eta - cumulant)
        residual = y - term
    else:
        sign, term = -1, y * np.exp(-eta - cumulant)
        residual = term - 1

    def jacobian() -> Floats:
        weights = problem.weights * term
        entries, outer = size.cumulant_curvature(slopes)
        total = loadings.back(exog, 1.0, -sign * gradient).products(weights)
        if outer is not None:
            total -= loadings.back(exog, 0.0, gradient).products(weights * outer)
        return total - loadings.total(weights, entries)

    return Scores(loadings.back(exog, residual, (term * gradient.T).T), jacobian)


def conditional_score(problem: ErrorProblem, size: ErrorSize, coef: Floats) -> Scores:
    """Condition a logistic outcome on ``x* + y D b`` (Stefanski and Carroll 1987)."""
    y, exog, loadings = problem.endog, problem.exog, problem.loadings
    shift, variance = size.along(loadings.slopes(coef))
    mean = problem.family.mean(problem.predictor(coef) + (y - 0.5) * variance)
    given, weights = loadings.back(exog, 1.0, (y * shift.T).T), problem.weights * mean * (1 - mean)

    def jacobian() -> Floats:
        gradient = loadings.back(exog, 1.0, ((2 * y - 1) * shift.T).T)
        own = loadings.total(problem.weights * (y - mean) * y, size.entries)
        return given.products(weights, gradient) - own

    return Scores(given.times(y - mean), jacobian, lambda: given.products(weights))


def solve_gaussian_conditional(problem: ErrorProblem) -> Correction:
    """Solve the Gaussian conditional score, from corrected least squares.

    The two agree unless ``b'Db`` varies by row; this one then gives precise rows more weight.
    The last parameter is the log of the equation's variance.
    """
    loadings, exog = problem.loadings, problem.exog
    naive, start, scatter = problem.naive, problem.calibrated, problem.dispersion
    dispersion = scatter - (start - naive) @ naive
    if not dispersion > 0:
        raise EstimationError(NO_SCATTER + " Check its size, or leave out method=.")
    unit = np.sqrt(dispersion)

    def rows(size: ErrorSize, eta: Floats, params: Floats) -> RowVectors:
        coef, dispersion = params[:-1], np.exp(params[-1])
        shift, variance = size.along(loadings.slopes(coef))
        shift, inflation = shift / dispersion, 1 + variance / dispersion
        residual = (problem.endog / unit - eta) / inflation
        # T = x* + y shift, less a multiple of shift that is a function of T: the best predictor
        # of x, which leaves the equations free of the origin of y.
        given = loadings.back(exog, residual, (residual**2 * shift.T).T)
        return given.beside((residual**2 / dispersion - 1 / inflation)[None])

    def score(size: ErrorSize, params: Floats) -> Scores:
        return with_differences(problem, partial(rows, size), params)

    naive, start = np.append(naive / unit, np.log(scatter / dispersion)), np.append(start / unit, 0)
    path = naive, np.pad(problem.attenuation, (0, 1)), start
    found = solve_score(score, "conditional score", problem, path)
    variance = np.exp(found.coef[-1]) * dispersion
    return Correction(found.coef[:-1], found.equations, variance).scaled(unit)
