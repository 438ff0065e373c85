"""What an estimator supplies, and the one function that runs every fit."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mepenal.exceptions import CovarianceWarning, Note, SeparationWarning
from mepenal.fitting.estimate import Details, Estimate
from mepenal.fitting.problem import Problem
from mepenal.linalg.arrays import Floats, Ints
from mepenal.selection.loss import Loss
from mepenal.selection.select import Selection, select
from mepenal.selection.validation import Fold
from mepenal.variance.covariance import Covariance, NoCovariance, covariance
from mepenal.variance.equations import Equations


@dataclass
class Solution:
    """What an estimator finds for some columns.

    Attributes
    ----------
    params, support : ndarray
        As in `Estimate`.
    equations : callable or None
        Returns the estimating equations there. It is called only if a covariance is wanted.
    converged : bool
        Whether `params` solve them.
    separating : ndarray or None
        The columns that have no finite estimate.
    details : Details
        What else the estimator has to report.
    """

    params: Floats
    support: Ints
    equations: Callable[[], Equations] | None = None
    converged: bool = True
    separating: Ints | None = None
    details: Details = field(default_factory=Details)


class Estimator:
    """The mathematics of one method, bound to one problem.

    A subclass supplies `solve`. To select terms it supplies `loss` too, then `penalised` for
    ``refit=False``, and `fold` for cross-validation.

    Attributes
    ----------
    problem : Problem
        The data and the options.
    details : Details
        What is to be reported whichever columns are fitted.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.details = problem, Details()

    def solve(self, columns: Ints, selection: Selection | None) -> Solution:
        """Fit some columns with no penalty. If they were selected, that fit is a good start."""
        raise NotImplementedError

    def loss(self) -> Loss:
        """Return the loss whose penalised path supplies the candidates."""
        raise NotImplementedError

    def penalised(self, selection: Selection) -> Solution:
        """Keep a penalised minimiser, with the equations of the loss on its columns."""
        raise NotImplementedError

    def fold(self, held_out: Ints) -> Fold:
        """Train without some rows, and say how to score a fit on them."""
        raise NotImplementedError

    def select(self) -> Selection:
        """Choose a model from the path of `loss`."""
        return select(self.loss(), self.problem.options, self.folds)

    def folds(self) -> Iterable[Fold]:
        """Train without each fold in turn."""
        return map(self.fold, self.problem.held_out())

    def solution(self, columns: Ints, params: Floats, **fields: Any) -> Solution:
        """Wrap coefficients on the sample's shifted columns."""
        return Solution(self.problem.unshift(params), columns, **fields)


class OwnParameters(Estimator):
    """An estimator whose parameters are not the coefficients of columns; `find` solves for them."""

    def __init__(self, problem: Problem, find: Callable[[], Solution]) -> None:
        super().__init__(problem)
        self.find = find

    def solve(self, columns: Ints, selection: Selection | None) -> Solution:
        return self.find()


def estimate(estimator: Estimator) -> Estimate:
    """Select terms if there is a penalty, fit them, and find their covariance."""
    problem = estimator.problem
    selection = None if problem.options.penalty is None else estimator.select()
    if selection is None or problem.options.refit:
        solution = estimator.solve(problem.support(selection), selection)
    else:
        solution = estimator.penalised(selection)
    solution.details = estimator.details | solution.details
    return conclude(problem, solution, selection)


def conclude(problem: Problem, solution: Solution, selection: Selection | None = None) -> Estimate:
    """Add to a solution its covariance, or the reason that it has none."""
    details = replace(solution.details, notes=[*problem.notes, *solution.details.notes])
    result = Estimate(solution.params, solution.support, None, solution.converged, details=details)
    separating = solution.separating
    if selection is not None:
        result.alpha, result.criterion = selection.alpha, selection.criterion
        result.converged &= selection.converged
        details.notes += selection.notes
        separating = selection.separating if separating is None else separating
        if (path := selection.path) is not None:
            result.path = replace(path, params=problem.unshift(path.params))
    if separating is not None and len(separating):
        _report_separation(problem, result, separating)
    elif problem.options.covariance and result.converged:
        try:
            result.cov = _covariance(problem, solution, selection)
        except NoCovariance as reason:
            text = f"There are no standard errors: {reason}."
            details.notes.append(Note(text, CovarianceWarning))
    return result


def _covariance(problem: Problem, solution: Solution, selection: Selection | None) -> Covariance:
    penalty = None
    if selection is not None and not problem.options.refit:
        penalty, columns = selection.hessian, selection.columns
        if penalty is None or len(problem.independent(columns)) < len(columns):
            raise NoCovariance("the model has more columns than the rows can support")
    if not len(solution.support):
        return Covariance(np.empty((0, 0)))
    assert solution.equations is not None
    has_dispersion = problem.outcome.family.has_dispersion
    return covariance(solution.equations(), problem.sampling, has_dispersion, penalty)


def _report_separation(problem: Problem, result: Estimate, separating: Ints) -> None:
    """Name the columns that have no finite estimate, and give no number for those in the model."""
    design = problem.design
    culprits = separating[problem.outcome.separated_by(design.exog.take(separating))]
    text = (
        f"Separation: some outcomes are predicted perfectly by "
        f"{problem.listing(culprits if len(culprits) else separating)}, so no finite estimate "
        "exists. Merge sparse levels, remove the term, or use penalty='lasso' with refit=False."
    )
    result.details.notes.append(Note(text, SeparationWarning))
    result.converged = False
    if np.isin(separating, result.support).all():
        result.params[separating] = result.params[: int(design.intercept)] = np.nan
