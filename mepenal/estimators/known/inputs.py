"""The doubt that an estimate inherits from inputs that were estimated apart from it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from mepenal.estimators.known.problem import with_outside
from mepenal.fitting.estimator import Estimator, Solution
from mepenal.linalg.arrays import Ints
from mepenal.selection.select import Selection
from mepenal.variance.equations import Equations

#: Estimators with one input moved, each after the number of standard errors that it has moved by.
Moved = Sequence[tuple[float, Estimator]]


class UncertainInputs(Estimator):
    """Another estimator, whose covariance allows for inputs that are independent of its scores.

    Each input's effect is found by fitting again with it moved, so any method is served.
    """

    def __init__(self, inner: Estimator, inputs: Callable[[], Iterable[Moved]]) -> None:
        super().__init__(inner.problem)
        self.inner, self.details, self._inputs = inner, inner.details, inputs

    def select(self) -> Selection:
        return self.inner.select()

    def solve(self, columns: Ints, selection: Selection | None) -> Solution:
        solution = self.inner.solve(columns, selection)
        return self._allowing(solution, lambda: solution)

    def penalised(self, selection: Selection) -> Solution:
        solution = self.inner.penalised(selection)
        return self._allowing(solution, lambda: self.inner.solve(selection.columns, None))

    @cached_property
    def _moved(self) -> list[Moved]:
        return list(self._inputs())

    def _allowing(self, solution: Solution, unpenalised: Callable[[], Solution]) -> Solution:
        def equations() -> Equations:
            found, columns, base = solution.solved, solution.support, unpenalised().params
            slopes = [
                np.mean([(e.solve(columns, None).params - base) / by for by, e in moved], axis=0)
                for moved in self._moved
            ]
            changes = np.nan_to_num(np.array(slopes)[:, columns].T)
            if found.axes is not None:
                changes = np.linalg.solve(found.axes, changes)
            return with_outside(found, changes)

        return solution if solution.equations is None else replace(solution, equations=equations)
