"""Who is at risk at each event, and the four sums over rows and events that Cox models need."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.runtime import compiled

TIES = ("efron", "breslow")


@dataclass(frozen=True)
class FollowUp:
    """When each row is at risk: after its entry and up to its exit, within its stratum.

    Attributes
    ----------
    exit : ndarray
        The time of the event or of censoring.
    entry : ndarray or None
        None if every row is at risk from the start.
    strata : ndarray or None
        Codes from 0 up.
    ties : str
        One of `TIES`.
    """

    exit: Floats
    entry: Floats | None = None
    strata: Ints | None = None
    ties: str = "efron"

    def take(self, rows: Ints) -> FollowUp:
        """Keep the rows at some positions."""
        entry, strata = (v if v is None else v[rows] for v in (self.entry, self.strata))
        return replace(self, exit=self.exit[rows], entry=entry, strata=strata)

    @cached_property
    def codes(self) -> Ints:
        """Each row's stratum, which is 0 if there are none."""
        return np.zeros(len(self.exit), dtype=int) if self.strata is None else self.strata

    @cached_property
    def ranks(self) -> Ints:
        """The rank by stratum and then time of each exit, and after those of each entry."""
        times = self.exit if self.entry is None else np.concatenate([self.exit, self.entry])
        ranks = np.unique(times, return_inverse=True)[1]
        if self.strata is None:
            return ranks
        keys = np.resize(self.strata, len(times)).astype(np.int64) * len(times) + ranks
        return np.unique(keys, return_inverse=True)[1]

    def centred(self, values: Floats, weights: Floats) -> Floats:
        """Subtract from some columns their weighted means in each stratum."""
        totals = np.bincount(self.codes, weights) + 1e-300
        means = np.array([np.bincount(self.codes, weights * column) for column in values.T])
        return values - (means.reshape(-1, len(totals)) / totals)[:, self.codes].T


class RiskSets:
    """The events in order of stratum and time. Each is a *slot*, even among ties.

    Every sum takes a vector, or a matrix column by column, in time proportional to its size.

    Parameters
    ----------
    follow_up : FollowUp
        The times.
    events : ndarray
        Whether each row ends in an event.
    weights : ndarray, optional
        The rows' weights. An event of weight zero is none.

    Attributes
    ----------
    rows : ndarray
        The row of each slot's event.
    events : ndarray
        1 in those rows, and 0 in the others.
    weights : ndarray
        The rows' weights; ones if there are none.
    mass : ndarray
        For each slot, the mean weight of the events that are tied with it.
    fraction : ndarray
        The share of those events that has left its risk set: j / k for slot j of k under Efron's
        rule, and 0 under Breslow's.
    sizes : ndarray
        Each slot's k.
    """

    def __init__(self, follow_up: FollowUp, events: Floats, weights: Floats | None = None) -> None:
        nobs, ranks, codes = len(events), follow_up.ranks, follow_up.codes
        self.follow_up, self.weights = follow_up, np.ones(nobs) if weights is None else weights
        happened = (events > 0) & (self.weights > 0)
        self.events, rows = 1.0 * happened, happened.nonzero()[0]
        self.rows = rows = rows[np.argsort(ranks[rows])]
        counts = np.bincount(ranks[rows], minlength=ranks.max() + 1)
        self._ties = counts[counts > 0]
        self._starts = self._ties.cumsum() - self._ties
        self.sizes = self._ties.repeat(self._ties)
        gone = np.arange(len(rows)) - self._starts.repeat(self._ties)
        self._gone = gone * float(follow_up.ties == "efron")
        self.fraction, self._efron = self._gone / self.sizes, bool(self._gone.any())
        self.mass = self.tied(self.weights)

        # The last slot up to each exit and entry. One past the end stands for none in the stratum.
        reached, in_stratum = (
            counts.cumsum()[ranks],
            np.bincount(codes[rows], None, codes.max() + 1),
        )
        first = np.resize((in_stratum.cumsum() - in_stratum)[codes], len(ranks))
        last = np.where(reached > first, reached - 1, len(rows))
        if follow_up.entry is not None:
            last[np.tile(last[:nobs] == last[nobs:], 2)] = len(rows)
        self._last, self._before = np.split(last.astype(np.uint32), [nobs])
        self._opens = np.diff(codes[rows], prepend=-1) > 0

    def risk(self, values: Floats, factor: Floats | None = None) -> Floats:
        """Sum values, times a factor for each row, over each slot's risk set."""
        factor = np.ones(len(self.events)) if factor is None else factor
        sums = _sum_at_risk(_by_column(values), factor, self._last, self._before, self._opens)
        sums = sums.reshape(*values.shape[1:], sums.shape[1])
        if self._efron:
            sums -= self._gone * self.tied(values, factor).T
        return sums.T

    def tied(self, values: Floats, factor: Floats | None = None) -> Floats:
        """Average the rows' values, times a factor, over the events tied with each slot."""
        values = values.T.take(self.rows, -1)
        return self._means(values if factor is None else values * factor[self.rows]).T

    def cum(self, values: Floats) -> Floats:
        """Sum the slots' values over those where each row is at risk: the transpose of `risk`."""
        sums = _sum_while_at_risk(_by_column(values), self._last, self._before, self._opens)
        sums = sums.reshape(*values.shape[1:], sums.shape[1])
        if self._efron:
            sums[..., self.rows] -= self._means(self._gone * values.T)
        return sums.T

    def own(self, values: Floats) -> Floats:
        """Average the slots' values over those at each row's own event; zero if it has none."""
        means = np.zeros((*values.shape[1:], len(self.events)))
        means[..., self.rows] = self._means(values.T)
        return means.T

    def running(self, values: Floats) -> Floats:
        """Sum the slots' values up to each slot, within its stratum."""
        every = np.arange(len(self.rows), dtype=np.uint32)
        sums = _sum_while_at_risk(_by_column(values), every, every[:0], self._opens)
        return sums.reshape(values.T.shape).T

    def _means(self, values: Floats) -> Floats:
        """Replace values, along the last axis, by their means among tied slots."""
        if len(self._ties) == len(self.rows):
            return values
        return (np.add.reduceat(values, self._starts, -1) / self._ties).repeat(self._ties, -1)


def _by_column(values: Floats) -> Floats:
    return np.require(np.atleast_2d(values.T), float, ["C", "W"])


# Both loops start afresh in each stratum, so that one of high risk costs the others no digits.
@compiled
def _sum_at_risk(values: Floats, factor: Floats, last: Ints, before: Ints, opens: Flags) -> Floats:
    count = len(opens)
    sums, changes = np.empty((len(values), count)), np.empty(count + 1)
    for column in range(len(values)):
        for slot in range(count + 1):
            changes[slot] = 0.0
        for row in range(len(last)):
            changes[last[row]] += factor[row] * values[column, row]
        for row in range(len(before)):
            changes[before[row]] -= factor[row] * values[column, row]
        total = 0.0
        for slot in range(count - 1, -1, -1):
            total += changes[slot]
            sums[column, slot] = total
            if opens[slot]:
                total = 0.0
    return sums


@compiled
def _sum_while_at_risk(values: Floats, last: Ints, before: Ints, opens: Flags) -> Floats:
    count = len(opens)
    sums, totals = np.empty((len(values), len(last))), np.empty(count + 1)
    totals[count] = 0.0
    for column in range(len(values)):
        total = 0.0
        for slot in range(count):
            total = values[column, slot] + (0.0 if opens[slot] else total)
            totals[slot] = total
        for row in range(len(last)):
            sums[column, row] = totals[last[row]]
        for row in range(len(before)):
            sums[column, row] -= totals[before[row]]
    return sums
