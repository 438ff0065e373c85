"""What a Cox model's default errors allow for, if the times are grouped into few intervals."""

import numpy as np

from mepenal.error_size.occasions import MATERIAL
from mepenal.exceptions import Note, UnstableEstimateWarning
from mepenal.linalg.arrays import Floats
from mepenal.outcomes.cox import CoxOutcome

_MOST_ROUNDS, _SETTLED = 30, 1e-3
# One step finds nearly all the shrinkage among normal covariates, and under half among skewed ones.
_MARGIN = 2.0


def shrinkage(outcome: CoxOutcome, eta: Floats, variance: float = 0.0) -> float:
    """Return the share of the slopes that the rule for ties may have cost.

    It comes from one Newton step along the predictor `eta`, from the rule's score to that of
    grouped times (Prentice and Gloeckler 1978). The two differ by the spread of the hazards among
    tied events. If an error adds a `variance` to `eta`, that spread is narrowed to the true one.
    """
    sets, events, sizes = outcome.sets, outcome.sets.rows, outcome.sets.sizes
    if sizes.max() == 1:
        return 0.0

    def mean(values: Floats) -> Floats:
        """Average over the events that are tied, times their weights."""
        return sets.own(weights * values)[events]

    weights, true, along = sets.weights[events], eta - variance / 2, eta - variance
    gaps = eta[events] - mean(eta[events]) / sets.mass
    spread = mean(gaps**2) / sets.mass * sizes / np.maximum(sizes - 1, 1)
    kept = np.sqrt(1 - variance / np.maximum(spread, variance + 1e-300))
    true[events] = along[events] = eta[events] - (1 - kept) * gaps
    rows = outcome.loss(outcome.predictor(true))
    # A tie's first slot has the whole risk set.
    first = np.arange(len(events)) - np.rint(sets.fraction * sizes).astype(int)
    sums = sets.risk(np.vander(along, 3, True), sets.weights * rows.relative)[first].T
    centre, square = sums[1:] / sums[0]
    ratio = np.ones(len(events))
    for _ in range(_MOST_ROUNDS):  # u is a row's hazard over the tie's other slots.
        u = rows.relative[events] * (sizes - 1) * mean(ratio) / sums[0] + 1e-300
        before, ratio = ratio, u / -np.expm1(-u)
        if np.allclose(ratio, before, _SETTLED):
            break
    gaps, bend = along[events] - centre, ratio * (1 + u - ratio)
    information = weights @ (ratio * (square - centre**2) - bend * gaps**2)
    information -= np.sum(mean(bend * gaps) ** 2 / np.maximum(mean(ratio - bend), 1e-10))
    gain = weights @ (ratio * gaps) - sets.weights * rows.score @ along
    return _MARGIN * abs(gain) / information if information > 0 else 0.0


def tie_doubts(share: float) -> list[Note]:
    """Warn of a `shrinkage` that matters."""
    text = (
        f"So many events are tied that the true log hazard ratios may be up to {share:.0%} larger. "
        "The default errors allow for that. Give finer times if there are any; for a mismeasured "
        "covariate, Calibration has no such bias."
    )
    return [Note(text, UnstableEstimateWarning)] if share > _MARGIN * MATERIAL else []
