"""Folds, and the held-out loss along a path."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from mepenal.least_squares.rows import Rows, Tile
from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.dense import occupied
from mepenal.linalg.matrix import combined
from mepenal.outcomes.cox import CoxOutcome
from mepenal.sampling.design import weights_of
from mepenal.selection.glm import GLMLoss
from mepenal.selection.linear import LeastSquares, residual_combinations
from mepenal.selection.loss import Loss
from mepenal.selection.path import Candidates, PathTracer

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


def squares_fold(
    loss: LeastSquares, test: Rows, refit: Callable[[Flags], Floats] | None = None
) -> Fold:
    """Score a loss by its mean squared residual on other rows.

    `refit` turns rows of supports into the combinations that give their residuals.
    """
    basis = loss.basis
    weight = test.nobs if test.weights is None else test.weights.sum()

    def mean_squares(residuals: Floats) -> Floats:
        used = occupied(residuals.T)
        combinations = residuals[used]

        def squares(tile: Tile) -> Floats:
            values = combined(tile.values, combinations).T ** 2
            return values.sum(axis=1) if tile.weights is None else values @ tile.weights

        return test.reduce(squares, used, basis.sample.shift[used]) / weight

    def error(coefs: Floats) -> Floats:
        return mean_squares(residual_combinations(basis, loss.outcome, basis.params(coefs).T))

    return Fold(loss, weight, error, refit and (lambda supports: mean_squares(refit(supports))))


def deviance_fold(loss: GLMLoss, held_out: Ints, test: Rows) -> Fold:
    """Score a loss by its mean deviance on rows that it holds with a weight of zero."""
    outcome, weights = loss.outcome.take(held_out), weights_of(test)

    def error(coefs: Floats) -> Floats:
        used = occupied(coefs)
        predictors = outcome.predictor(combined(loss.values(used)[held_out], coefs[:, used].T).T)
        losses = np.array([outcome.loss(eta).value for eta in predictors])
        return 2 * (losses - outcome.least_loss()) @ weights / weights.sum()

    return Fold(loss, weights.sum(), error)


def partial_likelihood_fold(loss: GLMLoss, whole: CoxOutcome, held_out: Ints) -> Fold:
    """Score a loss by what some rows add to the partial likelihood of the others.

    Their own risk sets would be too small (Verweij and van Houwelingen 1993).
    """
    weights = whole.sets.weights.copy()
    weight, weights[held_out] = weights[held_out].sum(), 0.0
    train = whole.weighted(weights)

    def deviance(outcome: CoxOutcome, eta: Floats) -> float:
        return 2 * outcome.sets.weights @ (outcome.loss(eta).value - outcome.least_loss())

    def error(coefs: Floats) -> Floats:
        added = [deviance(whole, eta) - deviance(train, eta) for eta in map(loss.predictor, coefs)]
        return np.array(added) / weight

    return Fold(loss, weight, error)


def levels_to_validate(candidates: Candidates, shortcut: bool) -> Iterator[float]:
    """Advance the path for a first try, and then for a last.

    Once far less fit is left to gain than noise alone would give the remaining columns, the path
    has taken in more noise than any signal that remains could repay. The first try stops there,
    and yields how far the held-out loss must have risen by then to bear that out.
    """
    tracer, loss = candidates.tracer, candidates.tracer.loss
    width, selects = loss.basis.width, tracer.shrinkage.shape > 0
    roomy = width > 1.5 * _FIRST_STRETCH and candidates.most_columns == width
    if shortcut and selects and roomy and loss.full_fit.converged[0]:
        # A rough size will do: a small one stops later, and a large one demands more of a rise.
        least = loss.full_fit.deviances[0]
        noise = least / loss.nobs
        while not tracer.finished:
            candidates.advance(tracer.sizes[-1] * 5 // 4 if len(tracer) else _FIRST_STRETCH)
            left = width - tracer.sizes[-1]
            if candidates.deviances[-1] - least < _EXHAUSTED * noise * left:
                yield _MARGIN * noise * np.sqrt(2 * left) / loss.nobs
                break
    candidates.finish()
    yield 0.0


def held_out_errors(
    folds: Iterable[Fold], start: Callable[[Loss], PathTracer], refit: bool, n_levels: int
) -> tuple[Floats, Floats]:
    """Return the mean held-out deviance at each of the first levels, and its standard error."""
    errors, weights = [], []
    for fold in folds:
        tracer = start(fold.loss)
        tracer.alphas = tracer.alphas[:n_levels]
        errors.append(_fold_errors(fold, tracer, refit, n_levels))
        weights.append(fold.weight)
    shares, table = np.array(weights) / sum(weights), np.array(errors)
    mean = shares @ table
    return mean, np.sqrt(shares @ (table - mean) ** 2 / (len(shares) - 1))


def _fold_errors(fold: Fold, tracer: PathTracer, refit: bool, n_levels: int) -> Floats:
    errors, most = np.full(n_levels, np.nan), fold.loss.nobs - 2
    by_support = fold.support_error is not None
    candidates = Candidates(tracer, refit and not by_support, most)
    candidates.advance(most if refit or by_support else fold.loss.basis.width)
    if not len(candidates.fits.coefs):
        return errors
    if fold.support_error is not None:
        changes = tracer.changes()
        distinct = fold.support_error(tracer.supports[changes])[changes.cumsum() - 1]
    else:
        distinct = fold.error(candidates.fits.coefs)[candidates.of_level]
    # A level that is separated in this fold alone still predicts, and pays for its misses.
    scored = ~np.isnan(candidates.deviances) | candidates.fits.runs_off[candidates.of_level]
    errors[: len(tracer)] = np.where(scored, distinct, np.nan)
    return errors
