"""What a jackknife on swept columns misses of the absorbed effects."""

from dataclasses import replace

import numpy as np

from mepenal.least_squares.sweeping import Sweep
from mepenal.linalg.arrays import Flags, Floats
from mepenal.linalg.matrix import laid_out, row_squares
from mepenal.sampling.design import weights_of
from mepenal.sampling.meat import cluster_sums
from mepenal.variance.covariance import NO_RESIDUAL, Covariance
from mepenal.variance.leverage import Leverage, Regressors

# The sweep leaves such a unit about half of its leverage, if it is one of two rows, or else more.
HEAVY = 1 / 3
# If all the others hold less than this share of a direction, its variance is that one unit's.
_ALONE = 0.1
# Less of a variance moves an interval by under 1%.
# The factors' shares overlap, so their sum is capped.
_SLIGHT, _MOST_SHARED = 0.02, 0.75


def shared_effects(regressors: Regressors, leverage: Leverage) -> Floats | None:
    """Return the share of the clusters' variance that effects which they share take, if any.

    It is a half if pairs of clusters have an effect each, as in a paired trial.
    """
    sample, sampling = regressors.sample, leverage.sampling
    if sample.sampling.unnested <= _SLIGHT * (sampling.n_clusters or np.inf):
        return None  # A level then spans so many clusters that each has little of it.
    assert sample.rows.sweep is not None
    assert sampling.clusters is not None
    values, weights = _orthonormal(regressors, leverage)
    lost = np.zeros((values.shape[1],) * 2)
    for codes in sample.rows.sweep.codes:
        scaled = values * (weights / np.sqrt(np.bincount(codes, weights)[codes] + 1e-300))[:, None]
        cells = sampling.clusters.astype(np.int64) * (codes.max() + 1) + codes
        sums = laid_out(cluster_sums(scaled, cells)[1])
        lost += sums.T @ sums
    return lost if np.linalg.eigvalsh(lost)[-1] > _SLIGHT else None


def allow_for_sharing(found: Covariance, lost: Floats | None) -> Covariance:
    """Take a share of the variance, and of the degrees of freedom, as `shared_effects` found it."""
    if lost is None:
        return found
    assert found.adjustment is not None
    assert found.axes is not None
    half, df = _root(found.adjustment.inflation, 0.0), found.adjustment.df
    root = _root(np.eye(len(lost)) - half @ lost @ half, 1 - _MOST_SHARED)
    inflation = half @ root @ root @ half
    adjustment = found.adjustment._replace(inflation=inflation, df=(df * row_squares(root)).clip(1))
    kept = row_squares(found.axes @ root) / row_squares(found.axes)
    return replace(found, df=(found.df * kept).clip(1), adjustment=adjustment)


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
    values, weights = _orthonormal(regressors, leverage)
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


def _orthonormal(regressors: Regressors, leverage: Leverage) -> tuple[Floats, Floats]:
    """Return the regressors' rows, and the weights under which they are orthonormal."""
    values = regressors.sample.row_values(regressors.combinations @ leverage.whitener)
    information = regressors.information() if regressors.information else 1.0
    return values, weights_of(leverage.sampling) * information


def _root(matrix: Floats, least: float) -> Floats:
    """Return the symmetric square root, once the eigenvalues are at least so much."""
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.sqrt(values.clip(least)) @ vectors.T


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
