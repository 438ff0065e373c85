"""Times to an event, with Cox's partial likelihood as their loss."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.elementary import capped_exp, positive_log
from mepenal.linalg.matrix import Matrix, cross_products, laid_out
from mepenal.outcomes.families import Cox, RowLoss
from mepenal.outcomes.outcome import Outcome
from mepenal.outcomes.risk_sets import FollowUp, RiskSets

# Columns are taken a few at a time, so that the steps between stay in the cache.
_CACHED_CELLS = 2**16


class PartialLoss(RowLoss):
    """The partial likelihood by row. The score is the martingale residual.

    The curvature is a row's expected number of events, and so takes the baseline as known.

    Attributes
    ----------
    relative : ndarray
        Each row's hazard, relative to the highest.
    hazard : ndarray
        Each slot's step in the cumulative hazard of a row with that highest one.
    """

    relative: Floats
    hazard: Floats


class _AtRisk(Cox):
    """The family of particular rows, whose losses depend on each other."""

    def __init__(self, sets: RiskSets) -> None:
        self.sets = sets

    def loss(self, y: Floats, eta: Floats) -> PartialLoss:
        sets, eta = self.sets, eta - eta.max()
        relative = capped_exp(eta)
        # With late entries the sum is a difference, which rounding can take below its own event.
        total = np.maximum(sets.risk(relative, sets.weights), 1e-200)
        hazard = sets.mass / total
        expected = relative * sets.cum(hazard)
        rows = PartialLoss(
            sets.own(positive_log(total)) - sets.events * eta, sets.events - expected, expected
        )
        rows.relative, rows.hazard = relative, hazard
        return rows

    def information(self, eta: Floats) -> Floats:
        return self.loss(self.sets.events, eta).curvature

    def least_loss(self, y: Floats) -> Floats:
        return self._least

    @cached_property
    def _least(self) -> Floats:
        sets = self.sets
        return sets.own(np.log(sets.mass * sets.sizes * (1 - sets.fraction)))


@dataclass(frozen=True)
class CoxOutcome(Outcome):
    """Events with their follow-up. The rows' weights are part of the risk sets."""

    family: _AtRisk

    @classmethod
    def of(
        cls, follow_up: FollowUp, events: Floats, offset: Floats | None, weights: Floats | None
    ) -> CoxOutcome:
        """Sort the rows into risk sets."""
        return cls(_AtRisk(RiskSets(follow_up, events, weights)), events, offset)

    @property
    def sets(self) -> RiskSets:
        """The risk sets."""
        return self.family.sets

    @property
    def classes(self) -> Floats:
        return self.endog

    @property
    def n_events(self) -> int:
        return len(self.sets.rows)

    def capacity(self, nobs: int) -> float:
        return self.n_events / 5

    def weighted(self, weights: Floats | None) -> CoxOutcome:
        if weights is None or weights is self.sets.weights:
            return self
        return replace(self, family=_AtRisk(RiskSets(self.sets.follow_up, self.endog, weights)))

    def take(self, rows: Ints) -> CoxOutcome:
        offset, sets = None if self.offset is None else self.offset[rows], self.sets
        return self.of(sets.follow_up.take(rows), self.endog[rows], offset, sets.weights[rows])

    def loss(self, eta: Floats) -> PartialLoss:
        return self.family.loss(self.endog, eta)

    def means(self, rows: RowLoss, values: Floats) -> Floats:
        """Average some columns over each slot's risk set, weighting the rows by their hazards."""
        assert isinstance(rows, PartialLoss)
        means = self.sets.risk(values, self.sets.weights * rows.relative)
        means *= (rows.hazard / self.sets.mass)[:, None]
        return means

    def hessian(
        self,
        rows: RowLoss,
        exog: Matrix,
        weights: Floats | None,
        other: Floats | None = None,
        *,
        rough: bool = False,
    ) -> Floats:
        """See `Outcome`. With `other`, the score of `exog` is differentiated along its columns."""
        sets, exog = self.sets, laid_out(exog)
        others = None if other is None else self.means(rows, other)
        between = cross_products(self.means(rows, exog), sets.mass, others)
        return cross_products(exog, sets.weights * rows.curvature, other) - between

    def curvatures(self, rows: RowLoss, exog: Matrix, weights: Floats | None) -> Floats:
        between = self.sets.mass @ self.means(rows, laid_out(exog)) ** 2
        return np.maximum(super().curvatures(rows, exog, weights) - between, 0.0)

    def scores(self, rows: RowLoss, exog: Matrix) -> Floats:
        assert isinstance(rows, PartialLoss)
        sets, exog = self.sets, laid_out(exog)
        scores, step = np.empty(exog.shape, order="F"), _CACHED_CELLS // len(exog) + 1
        for start in range(0, exog.shape[1], step):
            values, out = (each[:, start : start + step] for each in (exog, scores))
            means = self.means(rows, values)
            np.multiply(sets.cum(rows.hazard[:, None] * means), rows.relative[:, None], out)
            out += values * rows.score[:, None]
            out -= sets.own(means)
        return scores

    def score_products(self, rows: RowLoss, exog: Matrix, weights: Floats | None) -> Floats:
        return cross_products(self.scores(rows, exog), self.sets.weights**2, rough=True)

    def information(self, eta: Floats, exog: Matrix, weights: Floats) -> tuple[Floats, float]:
        return self.hessian(self.loss(eta), exog, weights), 1.0

    def separated_by(self, values: Floats) -> Flags:
        """Mark the columns in which every event has the largest value, or every one the least."""
        events = values[self.sets.rows]
        return (events == values.max(axis=0)).all(axis=0) | (events == values.min(axis=0)).all(0)
