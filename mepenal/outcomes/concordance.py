"""Harrell's concordance, in one sweep from the last time to the first."""

import numpy as np

from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.runtime import compiled
from mepenal.outcomes.risk_sets import RiskSets

# What happens at one time, in order. Tied events are compared with the censored, not each other.
_LEAVE, _CENSORED, _COMPARE, _EVENT = range(4)


def concordance(sets: RiskSets, predictor: Floats) -> float:
    """Return the weighted share of comparable pairs in which the higher hazard ends first."""
    nobs, follow_up = len(predictor), sets.follow_up
    exits, entries = np.split(follow_up.ranks, [nobs])
    if follow_up.entry is None:
        first = np.full(follow_up.codes.max() + 1, nobs)
        np.minimum.at(first, follow_up.codes, exits)
        entries = first[follow_up.codes] - 1
    rows = np.concatenate([np.arange(nobs), np.arange(nobs), sets.rows])
    joins = np.where(sets.events > 0, _EVENT, _CENSORED)
    kinds = np.concatenate([np.full(nobs, _LEAVE), joins, np.full(len(sets.rows), _COMPARE)])
    order = np.argsort(kinds - 4 * np.concatenate([entries, exits, exits[sets.rows]]))
    ranks, rows = np.unique(predictor, return_inverse=True)[1] + 1, rows[order]
    agreeing, total = _sweep(kinds[order], ranks[rows], sets.weights[rows], nobs)
    return agreeing / total if total > 0 else np.nan


@compiled
def _sweep(kinds: Ints, ranks: Ints, weights: Floats, size: int) -> tuple[float, float]:
    """Keep the weights at risk by the predictor's rank, in a Fenwick tree."""
    tree, at_risk, agreeing, total = np.zeros(size + 1), 0.0, 0.0, 0.0
    for i in range(len(kinds)):
        if kinds[i] == _COMPARE:
            total += weights[i] * at_risk
            for place in (ranks[i] - 1, ranks[i]):  # Their mean counts a tie as a half.
                while place > 0:
                    agreeing += weights[i] * tree[place] / 2
                    place -= place & -place
        else:
            change, place = -weights[i] if kinds[i] == _LEAVE else weights[i], ranks[i]
            at_risk += change
            while place <= size:
                tree[place] += change
                place += place & -place
    return agreeing, total
