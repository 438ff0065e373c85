"""A few rows that are predicted perfectly must not cost what the other rows determine."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mepenal.exceptions import Note, SeparationWarning
from mepenal.fitting.estimate import NOTICEABLE, Estimate, Limit
from mepenal.fitting.estimator import Estimator
from mepenal.fitting.fit import estimate
from mepenal.fitting.problem import Problem
from mepenal.linalg.arrays import Floats, Ints
from mepenal.selection.basis import Basis
from mepenal.selection.glm import GLMLoss
from mepenal.selection.select import MANY_COLUMNS

# Beyond this share, the rows that remain no longer stand for the sample.
_MOST_SEPARATED = 0.2


class Unseparated(NamedTuple):
    """The problem on the other rows, the columns that run off, and their directions, one a row."""

    problem: Problem
    columns: Ints
    directions: Floats


def estimate_unseparated(estimator_for: Callable[[Problem], Estimator], whole: Problem) -> Estimate:
    """Estimate; and if separation spoils that, estimate again without the rows that cause it."""
    result, design = estimate(estimator_for(whole)), whole.design
    if result.converged and not result.fell_back:
        return result
    few = len(whole.regressors) <= MANY_COLUMNS * design.nobs
    problem, columns, directions = unseparated(whole, whole.regressors if few else result.support)
    if problem is whole or not (rest := estimate(estimator_for(problem))).converged:
        return result
    text = (
        "Separation: some outcomes are predicted perfectly by "
        f"{whole.listing(columns[columns >= design.intercept])}. Those rows say nothing of the "
        f"other terms, so the fit is of the other {problem.design.nobs:,}."
    )
    rest.details.notes.insert(0, Note(text, SeparationWarning))
    rest.design = problem.design
    if np.isin(columns, problem.regressors).all():  # The other rows determine them.
        return rest
    for fit in filter(None, (rest, rest.reference)):
        fit.limit, fit.params = Limit(fit.params, directions), fit.params.copy()
        fit.params[columns] = np.nan
    return rest


def unseparated(problem: Problem, among: Ints) -> Unseparated:
    """Leave out the rows that the exact ones among some columns predict perfectly.

    That is the limit of the fit as their coefficients grow, so their terms must be kept.
    """
    family, least = problem.outcome.family, (1 - _MOST_SEPARATED) * problem.design.nobs
    columns, directions = among[:0], np.empty((0, len(problem.design.names)))
    while family.binary or family.counts:
        design, used = problem.design, np.intersect1d(among, problem.regressors)
        loss = GLMLoss(Basis.orthonormal(problem.sample, used), problem.outcome)
        minimum = loss.minimize(np.arange(len(used)), loss.origin())
        if (runaway := minimum.runaway) is None:
            break
        direction, found = problem.unshift(loss.basis.params(runaway)), loss.columns_along(runaway)
        direction /= np.abs(design.exog.dot(direction)).max()
        # Absorbed effects move with the slopes, and only the loss's predictor holds them.
        moves = np.abs(loss.predictor(minimum.coef) - loss.predictor(minimum.coef - runaway))
        rows = (moves <= NOTICEABLE * moves.max()).nonzero()[0]
        if not (len(found) and problem.is_exact[found].all() and len(rows) >= least):
            break
        if design.intercept and abs(direction[0]) > NOTICEABLE:
            found = np.append(0, found)
        columns, directions = np.union1d(columns, found), np.vstack([directions, direction])
        keep = {*problem.options.keep, *design.terms.of_column[found].tolist()}
        options = replace(problem.options, keep=tuple(sorted(keep)), defers=False)
        problem = Problem.of(design.take(rows), options, family)
    return Unseparated(problem, columns, directions)
