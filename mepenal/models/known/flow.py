"""Selection round a corrected estimate: fit all the columns, penalise, and fit those chosen."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from mepenal.core.arrays import Floats, Ints
from mepenal.core.basis import Basis
from mepenal.core.crossvalidation import Fold
from mepenal.core.estimate import Estimate, Note
from mepenal.core.linalg import squared_norms
from mepenal.core.options import Options
from mepenal.core.sandwich import Meat
from mepenal.core.selection import MANY_COLUMNS, Selection, select
from mepenal.design.design import Design
from mepenal.exceptions import (
    ConvergenceWarning,
    CovarianceWarning,
    EstimationError,
    SeparationWarning,
)
from mepenal.models.covariance import TOO_DENSE, covariance
from mepenal.models.generalized import glm_estimate
from mepenal.models.known.freedom import require_few_columns
from mepenal.models.known.problem import NoNaiveFit, Problem, Solution
from mepenal.models.known.size import ErrorSize
from mepenal.models.known.wald import Wald
from mepenal.models.regression import Regression

Solver = Callable[[Problem], Solution]


@dataclass(frozen=True)
class Flow:
    """Carries an estimator from its unpenalised fit to a selected model.

    Attributes
    ----------
    solve : callable
        The estimator.
    measure : callable
        Finds the error's size in a design.
    allows_for_columns : callable
        Whether the estimator stays consistent among many columns.
    """

    solve: Solver
    measure: Callable[[Design], ErrorSize]
    allows_for_columns: Callable[[Problem], bool]

    def estimate(self, problem: Problem) -> Estimate:
        """Select among the problem's columns, as its options ask, and fit."""
        try:
            self._require_rows(problem)
            rest, columns = self._unseparated(problem)
            if rest is problem:
                return self._estimate(problem)
            self._require_rows(rest)
            estimate = self._estimate(rest)
            if len(rest.columns) < len(problem.columns):  # Else the other rows determine them all.
                estimate.params[columns] = np.nan
            names = problem.regression.listing(columns[columns >= problem.design.intercept])
            text = (
                f"Separation: some outcomes are predicted perfectly by {names}. Those rows say "
                f"nothing of the other terms, so the fit is of the other {rest.design.nobs:,}."
            )
            estimate.notes.append(Note(text, SeparationWarning))
            return estimate
        except NoNaiveFit:
            regression = replace(problem.regression, options=replace(problem.options, refit=True))
            estimate = glm_estimate(regression, problem.family, None, problem.columns)
            estimate.params[estimate.support], estimate.converged = np.nan, False
            estimate.cov = None
            if not any(note.category for note in estimate.notes):
                text = "Part of the rows has no finite fit even without the correction."
                estimate.notes.append(Note(text, ConvergenceWarning))
            return estimate

    def _require_rows(self, problem: Problem) -> None:
        """Refuse more columns than selection can start from, or the reported fit can bear."""
        design, options, count = problem.design, problem.options, len(problem.columns)
        kept = (
            count if options.penalty is None else int(problem.regression.basis().blocks.free.sum())
        )
        if count - kept > MANY_COLUMNS * (design.nobs - kept + design.intercept):
            raise EstimationError(
                "This estimator selects round a fit with all the columns, and "
                f"{count} are too many for {design.nobs} rows. Use fewer, "
                "or CorrectedGLM with the Gaussian family, which takes wide data."
            )
        if options.penalty is None:
            problem.regression.support(None)
        if not self.allows_for_columns(problem):
            require_few_columns(design, kept if options.refit else count)

    def _unseparated(self, problem: Problem) -> tuple[Problem, Ints]:
        """Leave out the rows that exact columns predict perfectly, and return those columns.

        That is the limit of the fit as their coefficients grow, so their terms must be kept.
        """
        columns = problem.columns[:0]
        while (found := problem.separated()) is not None:
            columns, options = np.union1d(columns, found[1]), problem.options
            keep = {*options.keep, *problem.design.terms.of_column[columns].tolist()}
            options = replace(options, keep=tuple(sorted(keep)))
            problem = self._without(problem, found[0].nonzero()[0], options)
        return problem, columns

    def _without(self, problem: Problem, rows: Ints, options: Options) -> Problem:
        design = problem.design.take(np.delete(np.arange(problem.design.nobs), rows))
        regression = Regression.of(design, options)
        return Problem(regression, problem.family, self.measure(design), regression.regressors)

    def _estimate(self, problem: Problem) -> Estimate:
        regression, options = problem.regression, problem.options
        if options.penalty is None:
            return _report(problem, None, self.solve(problem))
        problem = problem.with_options(replace(options, covariance=True))
        full = self.solve(problem)
        loss = Wald(problem, full, regression.basis())
        selection = select(loss, options, lambda: self._folds(loss, full))
        if not options.refit:
            return _penalised(loss, selection, full)
        if not self.allows_for_columns(problem):
            require_few_columns(problem.design, len(selection.columns))
        if len(selection.columns) == len(problem.columns):
            return _report(problem.with_options(options), selection, full)
        if not len(selection.columns):
            return regression.report(
                selection, selection.columns, selection.params, np.empty((0, 0))
            )
        chosen = Problem(regression, problem.family, problem.size, selection.columns)
        chosen.start = chosen.coordinates(selection.params)
        return _report(chosen, selection, self.solve(chosen))

    def _folds(self, loss: Wald, full: Solution) -> Iterator[Fold]:
        problem = loss.problem
        for held_out in problem.regression.held_out(stratify=problem.family.name == "binomial"):
            yield self._fold(loss, full, held_out)

    def _fold(self, whole: Wald, full: Solution, held_out: Ints) -> Fold:
        """Score a fold by the distance from the estimate that its own rows imply."""
        problem = whole.problem
        train = self._unseparated(self._without(problem, held_out, problem.options))[0]
        regression, solution = train.regression, self.solve(train)
        loss = Wald(train, solution, regression.basis())
        weight = problem.weights[held_out].sum()

        def place(params: Floats) -> Floats:
            moved = regression.sample.shift - problem.sample.shift
            params = params.copy()
            params[..., 0] -= params @ moved - (
                0.0 if train.outcome is None else moved[train.outcome]
            )
            return whole.root(params)

        trained = place(train.basis.params(solution.coef))
        implied = trained + (whole.target - trained) * problem.design.nobs / weight

        def error(coefs: Floats) -> Floats:
            return squared_norms((place(loss.basis.params(coefs)) - implied).T)

        return Fold(loss, weight, error)


def _report(problem: Problem, selection: Selection | None, solution: Solution) -> Estimate:
    cov, notes = None, list(solution.notes)
    if problem.options.covariance and solution.cov is not None:
        cov = problem.whiten @ solution.cov @ problem.whiten.T
    elif problem.options.covariance:
        text = "There are no standard errors: their estimate is singular or negative."
        notes.append(Note(text, CovarianceWarning))
    params, gaussian = problem.basis.params(solution.coef), problem.outcome is not None
    estimate = problem.regression.report(selection, problem.columns, params, cov, notes, gaussian)
    estimate.facts, estimate.extras = dict(solution.facts), dict(solution.extras)
    return estimate


def _penalised(loss: Wald, selection: Selection, full: Solution) -> Estimate:
    problem, columns = loss.problem, selection.columns
    cov, notes = None, [TOO_DENSE]
    if selection.curvature is not None and full.cov is not None:
        basis = Basis.orthonormal(problem.sample, columns)
        root = loss.root(basis.params(np.eye(len(columns))))
        passed = root @ loss.whiten.T * loss.nobs
        meat = Meat.expected(passed @ full.cov @ passed.T, loss.nobs)
        cov, notes = covariance(basis, root @ root.T, meat, "HC0", selection.curvature)
    gaussian = problem.outcome is not None
    notes = [*full.notes, *notes]
    estimate = problem.regression.report(selection, columns, selection.params, cov, notes, gaussian)
    estimate.facts, estimate.extras = dict(full.facts), dict(full.extras)
    return estimate
