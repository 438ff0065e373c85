"""Corrected scores for labels that are wrong at known rates.

A row labelled j takes each true level k with the weight ``inv(M)[k, j]``, whose expectation marks
the true level (Akazawa and others 1998; Zucker and Spiegelman 2008).
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from mepenal.estimators.cox.baseline import outcome_of
from mepenal.estimators.known.nodes import Nodes
from mepenal.estimators.known.problem import Correction, ErrorProblem
from mepenal.estimators.known.roots import Scores, stable_root
from mepenal.exceptions import EstimationError
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.matrix import RowVectors, laid_out
from mepenal.solvers.roots import Evaluation
from mepenal.variance.equations import Equations

#: Keys of `Design.extra`: each row's label, and its mismeasured columns by level.
LABEL, BY_LEVEL = "label code", "regressors by level"


def labels_of(problem: ErrorProblem) -> Ints:
    """Return the level that each row was given."""
    return problem.design.extra[LABEL].astype(int)


def at_levels(problem: ErrorProblem, shares: Floats) -> Nodes:
    """Return each row's working columns at each true level."""
    design, listed = problem.design, problem.involved[1]
    values = design.extra[BY_LEVEL].transpose(1, 2, 0)[:, listed]
    return Nodes(problem, np.ascontiguousarray(values - design.measured.take(listed).T), shares)


def solve_corrected(problem: ErrorProblem, matrix: Floats) -> Correction:
    """Solve the corrected score of a misclassified covariate."""
    shares = np.linalg.inv(matrix)[:, labels_of(problem)]
    levels, weights = at_levels(problem, shares), problem.weights

    def score(coef: Floats) -> Scores:
        loss = problem.family.loss(problem.design.endog, levels.predictors(coef))
        return Scores(
            levels.vectors(shares * loss.score),
            lambda: levels.products(shares * weights * loss.curvature),
        )

    return solved(problem, partial(_cox_score, levels) if problem.family.survival else score)


def _cox_score(levels: Nodes, coef: Floats) -> Scores:
    sets, eta = outcome_of(levels.problem).sets, levels.predictors(coef)
    relative = levels.shares * np.exp(eta - eta.max())
    total = sets.risk(relative.sum(axis=0), sets.weights)
    hazard = sets.mass / np.where(total > 0, total, np.nan)
    means = sets.risk(laid_out(levels.vectors(relative)), sets.weights) / total[:, None]
    expected = relative * sets.cum(hazard)
    rows = laid_out(levels.vectors(levels.shares * sets.events - expected)) - sets.own(means)
    rows += relative.sum(axis=0)[:, None] * sets.cum(hazard[:, None] * means)
    return Scores(
        RowVectors.of(rows),
        lambda: levels.products(sets.weights * expected) - (means.T * sets.mass) @ means,
    )


def solve_outcome(problem: ErrorProblem, matrix: Floats) -> Correction:
    """Maximise the likelihood of a misclassified binary outcome (Neuhaus 1999)."""
    family, exog, false = problem.family, RowVectors.of(problem.exog), matrix[1, 0]
    gain = matrix[1, 1] - false

    def score(coef: Floats) -> Scores:
        eta = problem.predictor(coef)
        mean, slope = false + gain * family.mean(eta), gain * family.slope(eta)
        ratio = slope / np.maximum(mean * (1 - mean), 1e-300)
        rows = exog.times(ratio * (problem.endog - mean))
        return Scores(rows, lambda: exog.products(problem.weights * ratio * slope))

    return solved(problem, score)


def solved(problem: ErrorProblem, score: Callable[[Floats], Scores]) -> Correction:
    """Find the root nearest the naive fit, at which the equations fall in every direction."""
    linear = problem.family.linear
    unit = float(np.sqrt(problem.mean_square(0 * problem.naive))) if linear else 1.0
    latest: list[Scores] = []

    def evaluate(coef: Floats) -> Evaluation:
        latest[:] = [found := score(unit * coef)]
        return found.rows.total(problem.weights) / unit, found.jacobian

    if (coef := stable_root(evaluate, problem.guess / unit, problem.design.nobs)) is None:
        raise EstimationError(
            "These rates of misclassification leave no finite estimate: they imply more mistakes "
            "than some group of rows has labels. Check the rates, or fit fewer terms. For a "
            "covariate, Calibration needs fewer rows than CorrectedGLM."
        )
    last = latest[0]  # It lies within the tolerance of the root.
    return Correction(
        unit * coef, lambda: Equations.of_rows([last.rows], last.jacobian()), problem.dispersion
    )
