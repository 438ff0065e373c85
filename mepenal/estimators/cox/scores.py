"""The conditional score and the corrected score of a Cox model."""

from functools import cached_property

import numpy as np

from mepenal.error_size.size import ErrorSize
from mepenal.estimators.cox.baseline import Inflation, outcome_of
from mepenal.estimators.known.problem import Correction, ErrorProblem
from mepenal.estimators.known.roots import Scores, solve_score
from mepenal.exceptions import EstimationError
from mepenal.fitting.estimate import Details
from mepenal.linalg.arrays import Floats
from mepenal.linalg.matrix import RowVectors, cross_products, laid_out

_USE_RIV = " With an instrument or a second reading, RIV needs no law for the error."


class ConditionalScore:
    """Condition each risk set on ``x* + d D b`` (Tsiatis and Davidian 2001), for normal error.

    Attributes
    ----------
    rows : RowVectors
        Rows that add up to the equations. They lack each row's effect on the risk sets, which
        sums to zero, and which `whole` has.
    """

    name = "conditional score"

    def __init__(self, problem: ErrorProblem, size: ErrorSize, coef: Floats) -> None:
        self.problem, self.size = problem, size
        self.sets = sets = outcome_of(problem).sets
        self.shift, variance = size.along(problem.loadings.slopes(coef))
        half, eta, weights = variance / 2, problem.predictor(coef), sets.weights
        eta -= eta.max()
        # A row's hazard in the risk sets of others, and at its own event.
        self.other, self.own = np.exp(eta - half), np.exp(eta + half)
        self.total = sets.risk(self.other, weights) + sets.tied(self.own - self.other, weights)
        self.hazard = sets.mass / self.total
        step = sets.own(self.hazard)
        self.before = self.other * (sets.cum(self.hazard) - step)
        self.at_event = self.own * step
        residual = sets.events - self.at_event
        self.rows = self._moved(residual - self.before, residual)

    def jacobian(self) -> Floats:
        """Return minus the derivative of the summed equations."""
        weights, loadings, sets = self.sets.weights, self.problem.loadings, self.sets
        total = self._moved(1.0, 0.0).products(weights * self.before, self._moved(1.0, -1.0))
        total += self._moved(1.0, 1.0).products(weights * self.at_event)
        total += loadings.total(weights * (self.at_event - sets.events), self.size.entries)
        others = sets.risk(self._pieces, weights * self.other)
        others -= sets.tied(self._pieces, weights * self.other)
        tilt = cross_products(self._means, sets.mass / self.total, others) @ loadings.matrix
        return total - cross_products(self._means, sets.mass) + tilt

    def whole(self) -> Floats:
        """Return each row's influence on the equations."""
        sets, steps = self.sets, self.hazard[:, None] * self._means
        rows = self.other[:, None] * sets.cum(steps) - sets.own(self._means)
        return rows + (self.own - self.other)[:, None] * sets.own(steps) + self.rows.take()

    def _moved(self, level: Floats | float, share: Floats | float) -> RowVectors:
        return self.problem.loadings.back(self.problem.exog, level, (share * self.shift.T).T)

    @cached_property
    def _pieces(self) -> Floats:
        """Times the loadings' matrix, these are each row's ``D b``."""
        return self._moved(0.0, 1.0).amounts.T

    @cached_property
    def _means(self) -> Floats:
        sets, exog, weights = self.sets, laid_out(self.problem.exog), self.sets.weights
        sums = sets.risk(exog, weights * self.other)
        sums += sets.tied(exog, weights * (self.own - self.other))
        sums += (self.problem.loadings.matrix.T @ sets.tied(self._pieces, weights * self.own).T).T
        return sums / self.total[:, None]


class CorrectedScore:
    """Divide each hazard by the error's factor (Nakamura 1992). See `ConditionalScore`."""

    name = "corrected score"

    def __init__(self, problem: ErrorProblem, size: ErrorSize, coef: Floats) -> None:
        self.problem, self.size, self.outcome = problem, size, outcome_of(problem)
        self.slopes, loadings = problem.loadings.slopes(coef), problem.loadings
        level, self.gradient = size.cumulant(self.slopes)
        self.loss = self.outcome.loss(problem.predictor(coef) - level)
        self.columns = loadings.back(problem.exog, 1.0, -self.gradient)
        tilt = (self.loss.curvature * self.gradient.T).T
        self.rows = loadings.back(problem.exog, self.loss.score, tilt)

    def jacobian(self) -> Floats:
        """Return minus the derivative of the summed equations."""
        problem, expected = self.problem, self.problem.weights * self.loss.curvature
        entries, outer = self.size.cumulant_curvature(self.slopes)
        total = self.outcome.hessian(self.loss, self.columns, None)
        if outer is not None:
            total -= self._factor.products(expected * outer)
        return total - problem.loadings.total(expected, entries)

    def whole(self) -> Floats:
        """Return each row's influence on the equations."""
        own = self._factor.times(self.outcome.sets.events).take()
        return self.outcome.scores(self.loss, self.columns) + own

    @property
    def _factor(self) -> RowVectors:
        return self.problem.loadings.back(self.problem.exog, 0.0, self.gradient)


def solve_cox_score(problem: ErrorProblem, conditional: bool) -> Correction:
    """Follow the root of one of the two scores from the naive fit."""
    kind = ConditionalScore if conditional else CorrectedScore

    def score(size: ErrorSize, coef: Floats) -> Scores:
        found = kind(problem, size, coef)
        return Scores(found.rows, found.jacobian, influence=found.whole)

    try:
        found = solve_score(score, kind.name, problem)
    except EstimationError as error:
        raise EstimationError(f"{error}{_USE_RIV}") from None
    inflation = Inflation.of_error(problem, found.coef)
    assert inflation is not None
    found.details = Details(notes=inflation.doubts("Compare it with Calibration."), risk=inflation)
    return found
