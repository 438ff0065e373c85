"""Nested models by backward elimination, with each step's gain in its own standard errors."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.linalg import blas

from mepenal.core.arrays import Flags, Floats, Ints
from mepenal.core.linalg import cholesky, invert_upper
from mepenal.core.loss import Fits, Loss
from mepenal.criteria import InformationCriterion, Setting
from mepenal.exceptions import EstimationError

# A term nested in one cluster has a cluster-robust variance of nil; it gets this share of the
# usual one.
_LEAST_CLUSTER_RATIO = 0.25


class Ladder(NamedTuple):
    """Nested models, from the free blocks up.

    Attributes
    ----------
    supports : ndarray
        One row a model.
    fits : Fits
        Their unpenalised fits.
    gains : ndarray
        For each step up, the fall in D over its design effect.
    effects : ndarray
        Those design effects.
    """

    supports: Flags
    fits: Fits
    gains: Floats
    effects: Floats


def climb(
    loss: Loss, support: Flags, coef: Floats, criterion: InformationCriterion, setting: Setting
) -> Ladder:
    """Order the blocks of a support, whose unpenalised fit is `coef`, and weigh each one."""
    supports, directions, steps = _eliminate(loss, support, coef)
    fits = loss.refit(supports)
    gains = np.maximum(-np.diff(criterion.misfit(fits.deviances, setting)), 0.0)
    # A score test uses the smaller model's residuals. Under clusters it could never exceed
    # their number, so there it is the Wald test, with the larger model's.
    clusters = loss.n_groups
    at = steps + (clusters is not None)
    ratios = loss.variance_ratios(directions, fits.coefs[at]) if len(steps) else None
    if ratios is None:
        return Ladder(supports, fits, gains, np.ones(len(gains)))
    sizes = np.bincount(steps)
    average, own, total = (np.bincount(steps, ratio) / sizes + 1e-300 for ratio in ratios)
    variances = fits.deviances / loss.nobs if loss.profiled else np.ones(len(supports))
    if clusters is None:
        effects = average * np.clip(own / average, 1.0, criterion.ceiling) * (total / own)
        effects = np.maximum(effects / variances[:-1], loss.least_effect)
        return Ladder(supports, fits, gains / effects, effects)
    total = np.maximum(total, _LEAST_CLUSTER_RATIO * average) * clusters / (clusters - 1)
    wald = np.maximum(-np.diff(fits.deviances), 0.0) / np.maximum(total, loss.least_effect)
    # As a likelihood ratio on the clusters, which allows for the tails of Student's t.
    gains = sizes * clusters * np.log1p(wald / (sizes * (clusters - 1)))
    return Ladder(supports, fits, gains, total / variances[1:])


def _eliminate(loss: Loss, support: Flags, coef: Floats) -> tuple[Flags, Floats, Ints]:
    """Drop, one by one, the block that the quadratic expansion at `coef` misses least.

    Returns the nested supports, smallest first; directions of unit curvature that span what
    each step adds to the model before it; and the step of each direction.
    """
    blocks, used = loss.basis.blocks, support.nonzero()[0]
    curvature = loss.curvature(used, coef)
    # The small ridge lets a duplicated column leave first, at no cost.
    factor = cholesky(curvature + np.diag(1e-10 * curvature.diagonal()))
    if factor is None:
        raise EstimationError("The loss has no minimum on the terms of the largest candidate.")
    inverse, coef = invert_upper(factor), coef[used]
    inverse = np.asfortranarray(inverse @ inverse.T)
    members, starts, sizes = np.unique(
        blocks.terms.of_column[used], return_index=True, return_counts=True
    )
    position = {block: i for i, block in enumerate(members.tolist())}
    parents = [[position[p] for p in blocks.terms.parents.get(block, ())] for block in position]
    runs = [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]
    # Zero for a block that may leave now; each child that remains adds one.
    held = np.where(blocks.weights[members] == 0, np.inf, 0.0)
    for lower in parents:
        held[lower] += 1
    several, n_steps = (sizes > 1).nonzero()[0], np.count_nonzero(blocks.weights[members])
    leaves, directions = np.full(len(used), -1), np.zeros((len(used), len(used)))
    for step in range(n_steps - 1, -1, -1):
        missed = coef[starts] ** 2 / np.maximum(inverse[starts, starts], 1e-300)
        for i in several[held[several] == 0]:
            own = coef[runs[i]]
            missed[i] = own @ np.linalg.solve(inverse[runs[i], runs[i]], own) / sizes[i]
        # Groups that need each other are never at zero, and then leave in turn.
        i = int(np.where(held == held.min(), missed, np.inf).argmin())
        run = runs[i]
        whitener = invert_upper(np.linalg.cholesky(inverse[run, run]).T)
        direction = inverse[:, run] @ whitener
        coef = coef - direction @ (coef[run] @ whitener)
        inverse = blas.dgemm(
            -1.0, direction, direction, 1.0, inverse, trans_b=True, overwrite_c=True
        )
        directions[run], leaves[run] = direction.T, step
        held[i] = np.inf
        held[parents[i]] -= 1
    supports = np.zeros((n_steps + 1, len(support)), dtype=bool)
    supports[:, used] = leaves < np.arange(n_steps + 1)[:, None]
    full = np.zeros((np.count_nonzero(leaves >= 0), len(support)))
    full[:, used] = directions[leaves >= 0]
    return supports, full, leaves[leaves >= 0]
