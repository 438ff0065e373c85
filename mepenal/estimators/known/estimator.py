"""Selection round a corrected estimate: fit all the columns, penalise, and fit those chosen."""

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
from mepenal.estimators.ties import shrinkage, tie_doubts
from mepenal.exceptions import ConvergenceWarning, EstimationError, Note
from mepenal.fitting.estimate import Details
from mepenal.fitting.estimator import Estimator, Solution
from mepenal.fitting.problem import Problem
from mepenal.fitting.separation import unseparated
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.dense import squared_norms
from mepenal.outcomes.cox import CoxOutcome
from mepenal.selection.basis import Basis
from mepenal.selection.loss import Loss
from mepenal.selection.select import MANY_COLUMNS, Selection
from mepenal.selection.validation import Fold
from mepenal.variance.equations import Equations
from mepenal.variance.leverage import Leverage

# For a method that needs no size of error.
_NO_SIZE = ErrorSize((), np.empty(0, int), np.empty(0, int), np.empty(0))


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
    measure: Callable[[Design], ErrorSize] = lambda _: _NO_SIZE
    allows_for_columns: Callable[[ErrorProblem], bool] = lambda _: True

    def estimator(self, problem: Problem, size: ErrorSize = _NO_SIZE) -> Estimator:
        """Return the estimator for a problem, whose error has this size."""
        whole = ErrorProblem(problem, size, problem.regressors)
        self.require_rows(whole)
        if not whole.has_naive_fit:
            return _NoFiniteFit(replace(problem, options=problem.options.unpenalised()))
        return CorrectedEstimator(self, whole)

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

    def without(self, problem: Problem, rows: Ints) -> ErrorProblem:
        """Pose the problem afresh on all but some rows, and those that are then separated."""
        design = problem.design.take(np.delete(np.arange(problem.design.nobs), rows))
        options = replace(problem.options, covariance=False)  # It is judged as a resample is.
        rest = Problem.of(design, options, problem.outcome.family)
        rest = unseparated(rest, rest.regressors).problem
        return ErrorProblem(rest, self.measure(rest.design), rest.regressors)


class CorrectedEstimator(Estimator):
    """Selects by the Wald distance from the corrected fit of all the columns."""

    def __init__(self, method: Corrector, full: ErrorProblem) -> None:
        super().__init__(full.whole)
        self.method, self.full = method, full

    @cached_property
    def correction(self) -> Correction:
        """The fit with all the columns."""
        return self.method.solve(self.full)

    @cached_property
    def equations(self) -> Equations:
        """Its equations, which both the selection and the default errors need.

        Without clusters or leverage the two take the same sandwich, so its meat is passed on.
        """
        found, sampling = self.full.in_basis(self.correction), self.problem.sampling
        plain = sampling.adjusts and not (sampling.is_conventional or sampling.n_clusters)
        if not plain or found.meat is None:
            return found
        assert found.regressors is not None
        if not Leverage(found.regressors, sampling).is_negligible():
            return found
        meat = found.meat(sampling)
        return replace(found, meat=lambda _: meat, regressors=None)

    @cached_property
    def wald(self) -> Wald:
        """The distance from it."""
        return Wald(self.full, self.correction, self.equations)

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
        if self.problem.sampling.adjusts:
            found = _with_ties(part, found if found.bias is None else found.allowing(found.bias))

        def equations() -> Equations:
            if part is not self.full:
                return part.in_basis(found)
            return replace(self.equations, outside=found.solved.outside)

        params = part.basis.params(found.coef)
        return self.solution(columns, params, equations=equations, details=found.details)

    def penalised(self, selection: Selection) -> Solution:
        def equations() -> Equations:
            basis = Basis.orthonormal(self.full.sample, selection.columns)
            return self.problem.in_basis(self.wald.equations(basis), basis)

        details = self.correction.details
        return self.solution(
            selection.columns, selection.params, equations=equations, details=details
        )

    def fold(self, held_out: Ints) -> Fold:
        """Score a fold by the distance from the estimate that its own rows imply."""
        method, full, whole = self.method, self.full, self.wald
        train = method.without(self.problem, held_out)
        found = method.solve(train)
        loss, weight = Wald(train, found, train.in_basis(found)), full.weights[held_out].sum()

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


def _with_ties(problem: ErrorProblem, found: Correction) -> Correction:
    """Allow for the bias of a Cox model's rule for ties."""
    outcome = problem.whole.outcome
    if not isinstance(outcome, CoxOutcome) or found.grouped or not problem.options.covariance:
        return found
    eta, risk = problem.exog @ np.linalg.solve(found.from_fitted, found.coef), found.details.risk
    if not (share := shrinkage(outcome, eta, max(2 * risk.level.mean(), 0) if risk else 0.0)):
        return found
    details = found.details | Details(notes=tie_doubts(share))
    return replace(found.allowing(lambda: share * found.coef[:, None]), details=details)


class _NoFiniteFit(MaximumLikelihood):
    """Says why not even the uncorrected model has an estimate, and gives no numbers."""

    def solve(self, columns: Ints, selection: Selection | None) -> Solution:
        solution = replace(super().solve(columns, selection), converged=False)
        solution.params[columns] = np.nan
        if solution.separating is None and not solution.details.notes:
            text = "Part of the rows has no finite fit even without the correction."
            solution.details.notes.append(Note(text, ConvergenceWarning))
        return solution
