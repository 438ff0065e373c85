"""Nested models by backward elimination, with each step's gain in its own standard errors."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import blas

from mepenal.criteria import InformationCriterion, Setting
from mepenal.exceptions import EstimationError
from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.dense import cholesky, invert_upper
from mepenal.linalg.matrix import FEW_COLUMNS
from mepenal.selection.blocks import Blocks
from mepenal.selection.loss import Loss, Minima, VarianceRatios

# A term nested in one cluster has a cluster-robust variance of nil; it gets this share of the
# usual one. Without that floor, nearly every such term would be selected.
_LEAST_CLUSTER_RATIO = 0.25
# A quadratic expansion is renewed once the standardised coefficients have moved this far.
_TRUSTED_MOVE = 0.05
_NO_MINIMUM = "The loss has no minimum on the terms of the largest candidate."


class NestedModels(NamedTuple):
    """Nested models, from the free blocks up.

    Attributes
    ----------
    supports : ndarray
        One row a model.
    fits : Minima
        Their unpenalised fits.
    gains : ndarray
        For each step up, the fall in D over its design effect.
    effects : ndarray
        Those design effects.
    """

    supports: Flags
    fits: Minima
    gains: Floats
    effects: Floats

    def up_to(self, last: int) -> NestedModels:
        """Keep the models up to one of them."""
        models, steps = slice(last + 1), slice(last)
        return NestedModels(
            self.supports[models], self.fits.take(models), self.gains[steps], self.effects[steps]
        )


def eliminate_backward(
    loss: Loss,
    top: Minima,
    support: Flags,
    criterion: InformationCriterion,
    setting: Setting,
    effect: float | None = None,
) -> NestedModels:
    """Order the blocks of a support, whose unpenalised fit is `top`, and weigh each one.

    Each has a design effect of its own, unless one is given for all.
    """
    used = support.nonzero()[0]
    leaves, coefs, deviances, directions = _eliminate(loss, used, top)
    steps = np.sort(leaves[leaves >= 0])
    full = np.zeros((len(coefs), len(support)))
    supports = np.zeros(full.shape, dtype=bool)
    supports[:, used], full[:, used] = leaves < np.arange(len(coefs))[:, None], coefs
    fits = Minima(full, deviances, np.ones(len(coefs), dtype=bool))
    gains = np.maximum(-np.diff(criterion.misfit(fits.deviances, setting)), 0.0)
    if effect is not None:
        return NestedModels(supports, fits, gains / effect, np.full(len(gains), effect))
    # A score test uses the smaller model's residuals. Under clusters it could never exceed
    # their number, so there it is the Wald test, with the larger model's.
    clusters = loss.sampling.n_clusters
    directions = directions[np.argsort(leaves, kind="stable")[len(used) - len(steps) :]]
    ratios = _ratios(loss, used, directions, steps, coefs[int(clusters is not None) :])
    if ratios is None:
        return NestedModels(supports, fits, gains, np.ones(len(gains)))
    sizes = np.bincount(steps)
    average, own, total = (np.bincount(steps, ratio) / sizes + 1e-300 for ratio in ratios)
    variances = fits.deviances / loss.nobs if loss.profiled else np.ones(len(supports))
    if clusters is None:
        effects = average * np.clip(own / average, 1.0, criterion.ceiling) * (total / own)
        effects *= loss.nobs / loss.basis.sample.room  # Absorbed effects shrink the residuals.
        effects = np.maximum(effects / variances[:-1], loss.least_effect)
        return NestedModels(supports, fits, gains / effects, effects)
    total = np.maximum(total, _LEAST_CLUSTER_RATIO * average) * clusters / (clusters - 1)
    wald = np.maximum(-np.diff(fits.deviances), 0.0) / np.maximum(total, loss.least_effect)
    # As a likelihood ratio on the clusters, which allows for the tails of Student's t.
    gains = sizes * clusters * np.log1p(wald / (sizes * (clusters - 1)))
    return NestedModels(supports, fits, gains, total / variances[1:])


def _ratios(
    loss: Loss, used: Ints, directions: Floats, steps: Ints, coefs: Floats
) -> Floats | None:
    """Return the three `VarianceRatios` of each direction, at the coefficients of its step."""
    ratios, sizes = np.empty((len(VarianceRatios._fields), len(steps))), np.bincount(steps)
    # The many directions of a large term share their residuals, and so most of the work.
    batches = [(steps == step, np.array([step])) for step in (sizes > FEW_COLUMNS).nonzero()[0]]
    if (small := sizes[steps] <= FEW_COLUMNS).any():
        batches.append((small, steps[small]))
    for batch, at in batches:
        if (found := loss.variance_ratios(used, directions[batch], coefs[at])) is None:
            return None
        ratios[:, batch] = found
    return ratios if batches else None


def _eliminate(loss: Loss, used: Ints, top: Minima) -> tuple[Ints, Floats, Floats, Floats]:
    """Drop, one by one, the block that the fit misses least.

    Returns, over the coordinates `used`: the step at which each enters (-1 if free); the nested
    fits, smallest first, and their deviances; and for each coordinate a direction of unit
    hessian in what its step adds to the model before.
    """
    runs, parents, held = _structure(loss.basis.blocks, used)
    starts = np.array([run.start for run in runs], dtype=int)
    several = [i for i, run in enumerate(runs) if run.stop > run.start + 1]
    n_steps = int(np.isfinite(held).sum())
    leaves, directions = np.full(len(used), -1), np.zeros((len(used), len(used)))
    coefs, deviances = np.empty((n_steps + 1, len(used))), np.empty(n_steps + 1)
    coefs[-1], deviances[-1] = top.coefs[0, used], top.deviances[0]
    anchor, inverse = coefs[-1], _inverse_hessian(loss, used, leaves < 0, top.coefs[0])
    for step in range(n_steps - 1, -1, -1):
        coef = coefs[step + 1]
        missed = (coef * coef / np.maximum(inverse.diagonal(), 1e-150))[starts]
        for i in several:
            if held[i] < np.inf:
                own = coef[runs[i]]
                missed[i] = own @ np.linalg.solve(inverse[runs[i], runs[i]], own) / len(own)
        # Groups that need each other are never unheld, and then leave in turn.
        i = (missed + 1e280 * (held - held.min())).argmin()
        run, held[i] = runs[i], np.inf
        if parents[i]:
            held[parents[i]] -= 1
        factor = cholesky(inverse[run, run])
        if factor is None:
            raise EstimationError(_NO_MINIMUM)
        whitener = invert_upper(factor)
        direction, size = inverse[:, run] @ whitener, coef[run] @ whitener
        directions[run], leaves[run] = direction.T, step
        coefs[step] = (coef - direction @ size) * (leaves < 0)
        deviances[step] = deviances[step + 1] + loss.nobs * (size @ size)
        inverse = blas.dgemm(-1.0, direction, direction, 1.0, inverse, 0, 1, overwrite_c=True)
        if not loss.quadratic and np.linalg.norm(coefs[step] - anchor) > _TRUSTED_MOVE:
            support, start = np.zeros((1, loss.basis.width), dtype=bool), np.zeros(top.coefs.shape)
            support[0, used], start[0, used] = leaves < 0, coefs[step]
            fit = loss.refit(support, start)
            coefs[step], deviances[step] = fit.coefs[0, used], fit.deviances[0]
            anchor, inverse = coefs[step], _inverse_hessian(loss, used, leaves < 0, fit.coefs[0])
    return leaves, coefs, deviances, directions


def _structure(blocks: Blocks, used: Ints) -> tuple[list[slice], list[list[int]], Floats]:
    """Return the blocks among some coordinates, their parents, and how many children hold each."""
    members, starts, sizes = np.unique(
        blocks.terms.of_column[used], return_index=True, return_counts=True
    )
    position = {block: i for i, block in enumerate(members.tolist())}
    lower = (blocks.terms.parents.get(block, ()) for block in position)
    parents = [[position[p] for p in needed if p in position] for needed in lower]
    held = np.where(blocks.weights[members] == 0, np.inf, 0.0)
    for positions in filter(None, parents):
        held[positions] += 1
    return list(map(slice, starts.tolist(), (starts + sizes).tolist(), strict=True)), parents, held


def _inverse_hessian(loss: Loss, used: Ints, present: Flags, coef: Floats) -> Floats:
    """Invert the Hessian among the `present` of some coordinates; the rest get zeros."""
    hessian = loss.hessian(used[present], coef)
    # The small ridge lets a duplicated column leave first, at no cost.
    factor = cholesky(hessian + np.diag(1e-10 * hessian.diagonal()))
    if factor is None:
        raise EstimationError(_NO_MINIMUM)
    root = np.zeros((len(used), len(factor)))
    root[present] = invert_upper(factor)
    return (root @ root.T).T
