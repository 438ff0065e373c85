"""The doubt that an estimate inherits from inputs that were estimated apart from it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from mepenal.error_size.size import ErrorSize
from mepenal.estimators.known.problem import with_outside
from mepenal.exceptions import FAILURES, EstimationError
from mepenal.fitting.estimate import Details, Estimate
from mepenal.fitting.estimator import Estimator, Solution
from mepenal.linalg.arrays import Floats, Ints
from mepenal.selection.select import Selection
from mepenal.variance.equations import Equations
from mepenal.variance.intervals import SubstudySet

#: Estimators with one input moved, each after the number of standard errors that it has moved by.
Moved = Sequence[tuple[float, Estimator]]
# In standard errors, and long enough for a fit that moves in small jumps. A larger error may leave
# no solution, and the second is then taken.
_STEPS = 0.5, -0.5


class UncertainInputs(Estimator):
    """Another estimator, whose covariance allows for inputs that are independent of its scores.

    Each input's effect is found by fitting again with it moved, so any method is served. The
    `reviews` are added to each solution's.
    """

    def __init__(
        self,
        inner: Estimator,
        inputs: Callable[[], Iterable[Moved]],
        reviews: Sequence[Callable[[Estimate], Details]],
    ) -> None:
        super().__init__(inner.problem)
        self.inner, self.details, self._inputs = inner, inner.details, inputs
        self._reviews = reviews

    def select(self) -> Selection:
        return self.inner.select()

    def solve(self, columns: Ints, selection: Selection | None) -> Solution:
        solution = self.inner.solve(columns, selection)
        solution.reviews += self._reviews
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
            if not self._moved:
                return found
            slopes = [
                np.mean([(e.solve(columns, None).params - base) / by for by, e in moved], axis=0)
                for moved in self._moved
            ]
            changes = np.nan_to_num(np.array(slopes)[:, columns].T)
            if found.axes is not None:
                changes = np.linalg.solve(found.axes, changes)
            return with_outside(found, changes)

        return solution if solution.equations is None else replace(solution, equations=equations)


def review_substudies(
    size: ErrorSize, correct: Callable[[ErrorSize], Estimator], fit: Estimate
) -> Details:
    """Stretch a fit's intervals for the variances that rest on few rows, by moving each in turn."""

    def change(name: str) -> Floats:
        for step in _STEPS:
            with suppress(*FAILURES):
                moved = correct(size.shifted(step * size.growth(name))).solve(fit.support, None)
                if moved.converged:
                    return (moved.params - fit.params)[fit.support] / step
        raise EstimationError(
            f"The {size.few[name].rows} rows that give the error of {name} leave its size in such "
            "doubt that the fit has no solution close by. Measure more rows again."
        )

    if fit.cov is None or not len(fit.support):
        return Details()
    *_, counted, df = np.array(list(size.few.values())).T
    return Details(
        sets=[SubstudySet(np.transpose([change(name) for name in size.few]), counted, df)]
    )
