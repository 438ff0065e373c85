"""Gaussian fits, with or without a first stage."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from mepenal.core.arrays import Flags, Floats, Ints
from mepenal.core.basis import Basis, stand_in_columns
from mepenal.core.blocks import Blocks
from mepenal.core.crossvalidation import Fold
from mepenal.core.estimate import Estimate
from mepenal.core.first_stage import FirstStage
from mepenal.core.least_squares import LeastSquares
from mepenal.core.linalg import occupied, orthonormalize
from mepenal.core.linear_scores import linear_meat, residual_combinations
from mepenal.core.matrices import combined
from mepenal.core.rows import Rows, Tile
from mepenal.core.selection import Selection
from mepenal.models.covariance import TOO_DENSE, covariance
from mepenal.models.regression import Regression

#: A model's loss on training rows and, if it has a refit of its own, a function from rows of
#: supports to the combinations that give their residuals.
Trained = tuple[LeastSquares, Callable[[Flags], Floats] | None]


def linear_estimate(
    regression: Regression, selection: Selection | None, columns: Ints, stage: FirstStage | None
) -> Estimate:
    """Fit some columns by least squares, or keep the penalised fit, and add the sandwich."""
    options, outcome = regression.options, regression.outcome
    sample = regression.sample if stage is None else stage.sample
    penalised = selection if selection is not None and not options.refit else None
    if penalised is not None and not regression.can_cover(penalised):
        return regression.report(selection, columns, penalised.params, None, [TOO_DENSE])
    span, upper = orthonormalize(stand_in_columns(sample, columns, stage))
    params = np.zeros(sample.width) if penalised is None else penalised.params
    if penalised is None:
        params[columns] = upper @ (sample.root[:, outcome] @ span)
    if not options.covariance:
        return regression.report(selection, columns, params, None)
    basis = Basis.dense(sample, Blocks.single(columns), stage, columns, upper)
    meat = linear_meat(basis, outcome, params, options.cov_type)
    penalty = None if penalised is None else penalised.curvature
    cov, notes = covariance(basis, np.eye(len(columns)), meat, options.cov_type, penalty)
    return regression.report(selection, columns, params, cov, notes)


def linear_folds(regression: Regression, train: Callable[[Regression], Trained]) -> Iterator[Fold]:
    """Train a model without each fold in turn, and score it on that fold."""
    for held_out in regression.held_out():
        sample, test = regression.sample.without(held_out)
        loss, refit = train(replace(regression, sample=sample))
        if loss.basis.sample is not sample:  # Instruments were generated from the training rows.
            test = replace(test, table=loss.basis.sample.rows.table.rows(held_out))
        yield held_out_fold(loss, test, refit)


def held_out_fold(
    loss: LeastSquares, test: Rows, refit: Callable[[Flags], Floats] | None = None
) -> Fold:
    """Score a loss by its mean squared residual on other rows."""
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
