"""Rows or clusters that carry a coefficient alone, which absorbed effects can disguise."""

from dataclasses import replace

import numpy as np

from mepenal.least_squares.sweeping import Sweep
from mepenal.linalg.arrays import Flags, Floats
from mepenal.linalg.matrix import row_squares
from mepenal.sampling.design import weights_of
from mepenal.variance.covariance import NO_RESIDUAL, Covariance
from mepenal.variance.leverage import Leverage, Regressors

# The sweep leaves such a unit about half of its leverage, if it is one of two rows, or else more.
HEAVY = 1 / 3
# If all the others hold less than this share of a direction, its variance is that one unit's.
_ALONE = 0.1


def allow_for_effects(found: Covariance, regressors: Regressors, leverage: Leverage) -> Covariance:
    """Correct a jackknife on swept columns in the directions that one unit carries.

    One treated state among year effects is an example. The sweep spreads its column over all the
    states, so the others seem to say more than they do. The jackknife's variance falls short in
    that proportion, and there is none if they say nothing.
    """
    sample, sampling = regressors.sample, leverage.sampling
    if sample.sampling.absorbed is None or (sweep := sample.rows.sweep) is None:
        return found
    assert found.adjustment is not None
    values = sample.row_values(regressors.combinations @ leverage.whitener)
    weights = weights_of(sampling) * (regressors.information() if regressors.information else 1.0)
    units = np.arange(sample.nobs) if sampling.clusters is None else sampling.clusters
    axes, hidden = found.axes, found.adjustment.hidden
    for unit in (np.bincount(units, weights * row_squares(values)) > HEAVY).nonzero()[0]:
        own = units == unit
        for share, direction in zip(*_left_without(own, values, weights, sweep), strict=True):
            along, seeming = (
                np.outer(direction, direction),
                weights * ~own @ (values @ direction) ** 2,
            )
            if share <= NO_RESIDUAL < seeming:
                hidden = along if hidden is None else hidden + along
            elif NO_RESIDUAL < share < _ALONE:
                axes = axes + (np.sqrt(seeming / share) - 1) * axes @ along
    return replace(found, axes=axes, adjustment=found.adjustment._replace(hidden=hidden))


def _left_without(
    own: Flags, values: Floats, weights: Floats, sweep: Sweep
) -> tuple[Floats, Floats]:
    """Return the shares that the other rows hold, swept afresh, of some directions, one a row."""
    _, sizes, directions = np.linalg.svd(values[own] * np.sqrt(weights[own, None]), False)
    if sizes[0] ** 2 <= HEAVY:
        return sizes[:0], directions[:0]
    others = Sweep(sweep.codes, weights * ~own)
    left = np.array([others.fit(values @ direction)[1] for direction in directions])
    shares, vectors = np.linalg.eigh((left * others.weights) @ left.T)
    return shares, vectors.T @ directions
