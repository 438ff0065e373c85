"""Rows or clusters that are fitted exactly, but only with the help of absorbed effects."""

from __future__ import annotations

import numpy as np

from mepenal.least_squares.sweeping import Sweep
from mepenal.linalg.arrays import Flags, Floats
from mepenal.linalg.matrix import row_squares
from mepenal.sampling.design import Sampling, weights_of
from mepenal.variance.covariance import NO_RESIDUAL, Adjustment, Covariance
from mepenal.variance.equations import Equations

# The sweep leaves such a unit about half of its leverage, if it is one of two rows, or else more.
_HEAVY = 1 / 3


def hidden_by_effects(equations: Equations, sampling: Sampling) -> list[Covariance]:
    """Return a floor that marks the contrasts which rest on such units, if there are any.

    One treated state among year effects is an example. The sweep spreads its column over all the
    states, so the leverages of the swept columns do not show that nothing is left without it.
    """
    assert equations.regressors is not None
    sample, weights = equations.regressors.sample, weights_of(sampling)
    if sample.sampling.absorbed is None or (sweep := sample.rows.sweep) is None:
        return []
    values = sample.row_values(equations.regressors.combinations) / np.sqrt(sample.nobs)
    units = np.arange(sample.nobs) if sampling.clusters is None else sampling.clusters
    leverages, width = np.bincount(units, weights * row_squares(values)), values.shape[1]
    heavy = (leverages > _HEAVY).nonzero()[0]
    lost = [_lost_without(units == unit, values, weights, sweep) for unit in heavy]
    directions = np.concatenate([np.empty((0, width)), *lost])
    if not len(directions):
        return []
    df = np.full(width, np.inf)
    adjustment = Adjustment(np.eye(width), directions.T @ directions, df, len(leverages))
    return [Covariance(np.zeros((width, width)), equations.axes, np.inf, adjustment)]


def _lost_without(own: Flags, values: Floats, weights: Floats, sweep: Sweep) -> Floats:
    """Return the directions, one a row, that the effects explain in all other rows."""
    _, sizes, directions = np.linalg.svd(values[own] * np.sqrt(weights[own, None]), False)
    if sizes[0] ** 2 <= _HEAVY:
        return directions[:0]
    others = Sweep(sweep.codes, weights * ~own)
    left = np.array([others.fit(values @ direction)[1] for direction in directions])
    roots, vectors = np.linalg.eigh((left * others.weights) @ left.T)
    return vectors[:, roots <= NO_RESIDUAL].T @ directions
