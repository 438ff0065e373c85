"""What an estimator supplies."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from mepenal.fitting.estimate import Details, Estimate
from mepenal.fitting.problem import Problem
from mepenal.linalg.arrays import Floats, Ints
from mepenal.selection.loss import Loss
from mepenal.selection.select import Selection, select
from mepenal.selection.validation import Fold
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
    reviews : list of callable
        Each takes the fit with its covariance, and returns robust sets, facts and warnings. They
        are called for the model as written, and not for a selection from it.
    bias : callable or None
        From the equations to a change in their sum that the default errors must allow for.
    """

    params: Floats
    support: Ints
    equations: Callable[[], Equations] | None = None
    converged: bool = True
    separating: Ints | None = None
    details: Details = field(default_factory=Details)
    reviews: list[Callable[[Estimate], Details]] = field(default_factory=list)
    bias: Callable[[Equations], Floats] | None = None

    @cached_property
    def solved(self) -> Equations:
        """The equations."""
        assert self.equations is not None
        return self.equations()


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
