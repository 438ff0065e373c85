"""Selection round a corrected estimate: fit all the columns, penalise, and fit those chosen."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mepenal.design.design import Design
from mepenal.error_size.freedom import require_few_columns
from mepenal.error_size.size import ErrorSize
from mepenal.estimators.glm import MaximumLikelihood
from mepenal.estimators.known.problem import Correction, ErrorProblem
from mepenal.estimators.known.wald import Wald
from mepenal.exceptions import ConvergenceWarning, EstimationError, Note, SeparationWarning
from mepenal.fitting.estimate import Details
from mepenal.fitting.estimator import Estimator, Solution
from mepenal.fitting.problem import Problem
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.dense import squared_norms
from mepenal.selection.basis import Basis
from mepenal.selection.loss import Loss
from mepenal.selection.options import Options
from mepenal.selection.select import MANY_COLUMNS, Selection
from mepenal.selection.validation import Fold
from mepenal.variance.equations import Equations


class Corrector(NamedTuple):
    """A method for an error of known size.

    Attributes
    ----------
    solve : callable
        Fits a problem's columns with no penalty.
    measure : callable
        Finds the error's size in a design.
    allows_for_columns : callable
        Whether the method stays consistent among many columns.
    """

    solve: Callable[[ErrorProblem], Correction]
    measure: Callable[[Design], ErrorSize]
    allows_for_columns: Callable[[ErrorProblem], bool]

    def estimator(self, problem: Problem, size: ErrorSize) -> Estimator:
        """Return the estimator for a problem, whose error has this size."""
        whole = ErrorProblem(problem, size, problem.regressors)
        self.require_rows(whole)
        rest, separating = self.unseparated(whole)
        if not rest.has_naive_fit:
            return _NoFiniteFit(replace(problem, options=problem.options.unpenalised()))
        if rest is not whole:
            self.require_rows(rest)
        return CorrectedEstimator(self, rest, separating, len(rest.columns) < len(whole.columns))

    def require_rows(self, problem: ErrorProblem) -> None:
        """Refuse more columns than selection can start from, or the reported fit can bear."""
        design, options, count = problem.design, problem.options, len(problem.columns)
        kept = count if options.penalty is None else int(problem.whole.basis().blocks.free.sum())
        if count - kept > MANY_COLUMNS * (design.nobs - kept + design.intercept):
            raise EstimationError(
                "This estimator selects round a fit with all the columns, and "
                f"{count} are too many for {design.nobs} rows. Use fewer, "
                "or CorrectedGLM with the Gaussian family, which takes wide data."
            )
        if options.penalty is None:
            problem.whole.support(None)
        if not self.allows_for_columns(problem):
            require_few_columns(design, kept if options.refit else count)

    def unseparated(self, problem: ErrorProblem) -> tuple[ErrorProblem, Ints]:
        """Leave out the rows that exact columns predict perfectly, and return those columns.

        That is the limit of the fit as their coefficients grow, so their terms must be kept.
        """
        columns = problem.columns[:0]
        while (found := problem.separated()) is not None:
            columns, options = np.union1d(columns, found[1]), problem.options
            keep = {*options.keep, *problem.design.terms.of_column[columns].tolist()}
            options = replace(options, keep=tuple(sorted(keep)))
            problem = self.without(problem, found[0].nonzero()[0], options)
        return problem, columns

    def without(self, problem: ErrorProblem, rows: Ints, options: Options) -> ErrorProblem:
        """Pose the problem afresh on all but some rows."""
        design = problem.design.take(np.delete(np.arange(problem.design.nobs), rows))
        whole = Problem.of(design, options, problem.family)
        return ErrorProblem(whole, self.measure(design), whole.regressors)


class CorrectedEstimator(Estimator):
    """Selects by the Wald distance from the corrected fit of all the columns.

    `separating` columns predict the rows that were left out of `full`. They are `undetermined`
    unless the other rows give them a finite estimate.
    """

    def __init__(
        self, method: Corrector, full: ErrorProblem, separating: Ints, undetermined: bool
    ) -> None:
        super().__init__(full.whole)
        self.method, self.full = method, full
        self.undetermined = separating if undetermined else separating[:0]
        if len(separating):
            names = self.problem.listing(separating[separating >= full.design.intercept])
            text = (
                f"Separation: some outcomes are predicted perfectly by {names}. Those rows say "
                f"nothing of the other terms, so the fit is of the other {full.design.nobs:,}."
            )
            self.details.notes.append(Note(text, SeparationWarning))

    @cached_property
    def correction(self) -> Correction:
        """The fit with all the columns."""
        return self.method.solve(self.full)

    @cached_property
    def wald(self) -> Wald:
        """The distance from it."""
        return Wald(self.full, self.correction)

    def loss(self) -> Loss:
        return self.wald

    def solve(self, columns: Ints, selection: Selection | None) -> Solution:
        part = self.full
        if not self.method.allows_for_columns(part) and selection is not None:
            require_few_columns(part.design, len(columns))
        if not len(columns):
            return self.solution(columns, np.zeros(part.sample.width))
        if len(columns) < len(part.columns):
            part = ErrorProblem(self.problem, part.size, columns)
            part.start = None if selection is None else part.coordinates(selection.params)
        found = self.correction if part is self.full else self.method.solve(part)

        def equations() -> Equations:
            return part.in_basis(found)

        return self._solution(columns, part.basis.params(found.coef), equations, found.details)

    def penalised(self, selection: Selection) -> Solution:
        def equations() -> Equations:
            basis = Basis.orthonormal(self.full.sample, selection.columns)
            return self.problem.in_basis(self.wald.equations(basis), basis)

        details = self.correction.details
        return self._solution(selection.columns, selection.params, equations, details)

    def fold(self, held_out: Ints) -> Fold:
        """Score a fold by the distance from the estimate that its own rows imply."""
        method, full, whole = self.method, self.full, self.wald
        train = method.unseparated(method.without(full, held_out, full.options))[0]
        found = method.solve(train)
        loss, weight = Wald(train, found), full.weights[held_out].sum()

        def place(params: Floats) -> Floats:
            moved, params = train.sample.shift - full.sample.shift, params.copy()
            level = moved[train.whole.response] if train.family.linear else 0.0
            params[..., 0] -= params @ moved - level
            return whole.root(params)

        trained = place(train.basis.params(found.coef))
        implied = trained + (whole.target - trained) * full.design.nobs / weight

        def error(coefs: Floats) -> Floats:
            return squared_norms((place(loss.basis.params(coefs)) - implied).T)

        return Fold(loss, weight, error)

    def _solution(
        self, columns: Ints, params: Floats, equations: Callable[[], Equations], details: Details
    ) -> Solution:
        solution = self.solution(columns, params, equations=equations, details=details)
        solution.params[self.undetermined] = np.nan
        return solution


class _NoFiniteFit(MaximumLikelihood):
    """Says why not even the uncorrected model has an estimate, and gives no numbers."""

    def solve(self, columns: Ints, selection: Selection | None) -> Solution:
        solution = replace(super().solve(columns, selection), converged=False)
        solution.params[columns] = np.nan
        if solution.separating is None and not solution.details.notes:
            text = "Part of the rows has no finite fit even without the correction."
            solution.details.notes.append(Note(text, ConvergenceWarning))
        return solution
