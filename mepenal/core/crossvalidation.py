"""Folds, and the held-out loss along a path."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from mepenal.core.arrays import Flags, Floats, Ints
from mepenal.core.candidates import Candidates
from mepenal.core.loss import Loss
from mepenal.core.path import Walk

_FIRST_STRETCH = 16
# As a share of the fit that noise gives a column; one that repays its noise gives 2.
_EXHAUSTED = 0.6
# In standard deviations of the fit that noise gives the remaining columns.
_MARGIN = 3.0


class Fold(NamedTuple):
    """The model on the training rows, and how to score it on the others.

    Attributes
    ----------
    loss : Loss
        On the training rows.
    weight : float
        The held-out rows' total weight.
    error : callable
        From rows of coordinates to their mean held-out deviances.
    support_error : callable, optional
        The same from rows of supports, for a model whose refit is not the loss's own.
    """

    loss: Loss
    weight: float
    error: Callable[[Floats], Floats]
    support_error: Callable[[Flags], Floats] | None = None


def random_folds(
    count: int, nobs: int, groups: Ints | None, classes: Floats | None, seed: int
) -> list[Ints]:
    """Deal rows, or whole clusters, into folds with like shares of a binary outcome."""
    units = np.arange(nobs) if groups is None else groups
    n_units = int(units.max()) + 1
    if count > n_units:
        kind = "rows" if groups is None else "clusters"
        raise ValueError(f"{count} folds need as many {kind}, and there are {n_units}.")
    order = np.random.default_rng(seed).permutation(n_units)
    if classes is not None:
        shares = np.bincount(units, classes) / np.bincount(units)
        order = order[np.argsort(shares[order], kind="stable")]
    labels = np.empty(n_units, dtype=int)
    labels[order] = np.arange(n_units) % count
    return folds_of(labels[units])


def folds_of(labels: Ints) -> list[Ints]:
    """Return the rows that carry each label."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.diff(labels[order]).nonzero()[0] + 1)


def levels_to_validate(candidates: Candidates, shortcut: bool) -> Iterator[float]:
    """Advance the path for a first try, and then for a last.

    Once far less fit is left to gain than noise alone would give the remaining columns, the path
    has taken in more noise than any signal that remains could repay. The first try stops there,
    and yields how far the held-out loss must have risen by then to bear that out.
    """
    walk, loss = candidates.walk, candidates.walk.loss
    width, selects = loss.basis.width, walk.shrinkage.shape > 0
    roomy = width > 1.5 * _FIRST_STRETCH and candidates.most_columns == width
    if shortcut and selects and roomy and loss.full_fit.converged[0]:
        # A rough size will do: a small one stops later, and a large one demands more of a rise.
        least = loss.full_fit.deviances[0]
        noise = least / loss.nobs
        while not walk.finished:
            candidates.advance(walk.sizes[-1] * 5 // 4 if len(walk) else _FIRST_STRETCH)
            left = width - walk.sizes[-1]
            if candidates.deviances[-1] - least < _EXHAUSTED * noise * left:
                yield _MARGIN * noise * np.sqrt(2 * left) / loss.nobs
                break
    candidates.finish()
    yield 0.0


def held_out_errors(
    folds: Iterable[Fold], start: Callable[[Loss], Walk], refit: bool, n_levels: int
) -> tuple[Floats, Floats]:
    """Return the mean held-out deviance at each of the first levels, and its standard error."""
    errors, weights = [], []
    for fold in folds:
        walk = start(fold.loss)
        walk.alphas = walk.alphas[:n_levels]
        errors.append(_fold_errors(fold, walk, refit, n_levels))
        weights.append(fold.weight)
    shares, table = np.array(weights) / sum(weights), np.array(errors)
    mean = shares @ table
    return mean, np.sqrt(shares @ (table - mean) ** 2 / (len(shares) - 1))


def _fold_errors(fold: Fold, walk: Walk, refit: bool, n_levels: int) -> Floats:
    errors, most = np.full(n_levels, np.nan), fold.loss.nobs - 2
    by_support = fold.support_error is not None
    candidates = Candidates(walk, refit and not by_support, most)
    candidates.advance(most if refit or by_support else fold.loss.basis.width)
    if not len(candidates.fits.coefs):
        return errors
    if fold.support_error is not None:
        changes = walk.changes()
        distinct = fold.support_error(walk.supports[changes])[changes.cumsum() - 1]
    else:
        distinct = fold.error(candidates.fits.coefs)[candidates.of_level]
    # A level that is separated in this fold alone still predicts, and pays for its misses.
    scored = ~np.isnan(candidates.deviances) | candidates.fits.runs_off[candidates.of_level]
    errors[: len(walk)] = np.where(scored, distinct, np.nan)
    return errors
