"""The factor by which error inflates the readings' hazards, and so deflates the baseline."""

from typing import NamedTuple

import numpy as np

from mepenal.error_size.size import ErrorSize
from mepenal.estimators.known.problem import ErrorProblem
from mepenal.exceptions import Note, UnstableEstimateWarning
from mepenal.linalg.arrays import Floats
from mepenal.linalg.matrix import RowVectors
from mepenal.outcomes.cox import CoxOutcome

# The effect of an estimate is found over this share of its standard error.
_STEP = 1e-3


class Inflation(NamedTuple):
    """What to take from the predictor at the readings, to put true hazards in the risk sets.

    Attributes
    ----------
    params : ndarray
        The coefficients at which it was found.
    level : ndarray
        The log of the factor: one for all the rows, or one for each.
    gradient : ndarray or None
        The derivative of its mean in the fitted coefficients. None if the factor depends on the
        outcomes, which leaves the baseline with no standard error.
    influence : ndarray or None
        Each row's unweighted effect on that mean, given the coefficients.
    outside, few : ndarray
        The same effect of one standard error in each source outside the rows, and in each variance
        from a small substudy.
    """

    params: Floats
    level: Floats
    gradient: Floats | None = None
    influence: Floats | None = None
    outside: Floats = np.empty(0)
    few: Floats = np.empty(0)

    @classmethod
    def of(
        cls, problem: ErrorProblem, coef: Floats, level: Floats, gradient: Floats, influence: Floats
    ) -> Inflation:
        """Convert from working coefficients."""
        gradient = np.linalg.solve(problem.whiten.T, gradient)
        return cls(problem.params(coef), level, gradient, influence)

    @classmethod
    def of_error(cls, problem: ErrorProblem, coef: Floats) -> Inflation | None:
        """Take the moment generating function of a classical error, if the terms are linear."""
        if problem.curved:
            return None
        loadings, shares = problem.loadings, problem.weights / problem.design.nobs
        slopes = loadings.slopes(coef)
        level, gradient = problem.error.cumulant(slopes)

        def mean(size: ErrorSize) -> Floats:
            return np.array([np.sum(shares * size.cumulant(slopes)[0])])

        influence = problem.error.stack(RowVectors.of(np.zeros((len(shares), 1))), mean)
        gradient = loadings.back(problem.exog, 0.0, gradient).total(shares)
        size, base = problem.error, mean(problem.error)
        outside, few = (
            np.ravel([mean(size.at(size.params + _STEP * each)) - base for each in changes]) / _STEP
            for changes in (
                () if size.outside is None else size.outside,
                map(size.growth, size.few),
            )
        )
        found = cls.of(problem, coef, level, gradient, influence.take()[:, 0])
        return found._replace(outside=outside, few=few)

    def doubts(self, remedy: str) -> list[Note]:
        """Warn where the error's factor varies so much that a few readings carry each risk set.

        At a variance of 1 and 500 rows, the conditional score is a quarter too high on average.
        """
        if (variance := 2 * self.level.mean()) < 1:
            return []
        text = (
            f"The error adds a variance of {variance:.3g} to the log hazard. From 1 on, this "
            f"estimate can be far too large unless the rows are many. {remedy}"
        )
        return [Note(text, UnstableEstimateWarning)]


def outcome_of(problem: ErrorProblem) -> CoxOutcome:
    """Return a problem's survival outcome."""
    assert isinstance(problem.whole.outcome, CoxOutcome)
    return problem.whole.outcome
