"""The reduced form: what the instruments say of the outcome and of the mismeasured columns."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from mepenal.design.design import Design
from mepenal.least_squares.first_stage import FirstStage, instrument_directions
from mepenal.least_squares.moments import row_products
from mepenal.least_squares.rows import Tile
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.dense import occupied, squared_norms
from mepenal.linalg.matrix import combined, laid_out, row_squares
from mepenal.variance.covariance import NO_RESIDUAL


def pooled_stage(stage: FirstStage, columns: Ints, exact: Ints, instruments: Ints) -> FirstStage:
    """Regress some of a stage's sample on one set of predictors, less any that others imply."""
    predictors = np.concatenate([exact, instruments])
    usable = stage.sample.independent(predictors, np.ones(len(predictors), dtype=bool))
    exact, instruments = exact[usable[: len(exact)]], instruments[usable[len(exact) :]]
    return FirstStage.fit(stage.sample, stage.names, columns, exact, instruments)


def with_products(design: Design, stage: FirstStage, given: Ints) -> tuple[FirstStage, Ints]:
    """Add to some instruments their products with each modifier that has no instrument.

    A fit's own instruments for such an interaction are estimated, and so share the errors.
    """
    roles, sample = design.mismeasured, stage.sample
    modifiers = [v for column, v in roles.modifiers.items() if column not in roles.instrumented]
    if not modifiers:
        return stage, given
    values = design.instruments.take(given - design.exog.width, sample.shift[given])
    products = np.hstack([values * modifier[:, None] for modifier in modifiers])
    added = sample.width + np.arange(products.shape[1])
    return replace(stage, sample=sample.extended(products)), np.append(given, added)


class Reduced:
    """The outcome and the mismeasured columns, with the exact columns swept out.

    Each has unit spread, and a *contrast* weights them. The outcome is taken less its least-squares
    fit on the others, so that a close fit loses no digits.

    Parameters
    ----------
    stage : FirstStage
        Of the outcome and then the mismeasured columns, on one set of predictors.

    Attributes
    ----------
    directions : ndarray
        Combinations that span the instruments, orthonormal and free of the exact columns.
    swept : ndarray
        The combinations that give the columns.
    naive : ndarray
        The slopes of that fit.
    scale : ndarray
        The spread of each column before it was scaled.
    moments : ndarray
        The mean products of the directions (rows) and the columns.
    products : ndarray
        Those of the columns with each other.
    factor : float
        Makes up for the shrinking of residuals by the sweep.
    """

    def __init__(self, stage: FirstStage) -> None:
        self.stage, self.sample, (projection,) = stage, stage.sample, stage.projections
        self.directions = instrument_directions(stage)
        swept = stage.residuals + self.directions @ projection.loadings
        values, turn = self.sample.values(swept), np.eye(len(stage.columns))
        spread = np.sqrt(squared_norms(values[:, 1:]))
        self.naive = np.linalg.lstsq(values[:, 1:] / spread, values[:, 0], rcond=None)[0] / spread
        turn[1:, 0] = -self.naive
        self.scale = np.sqrt(squared_norms(values @ turn)) + 1e-150
        turn /= self.scale
        self.swept, self.moments, values = swept @ turn, projection.loadings @ turn, values @ turn
        self.products = values.T @ values
        sampling, nobs = self.sample.sampling, self.sample.nobs
        lost = sampling.unnested if sampling.n_clusters else sampling.absorbed or 0
        self.factor = nobs / max(nobs - len(stage.exact) - lost, 1)

    @property
    def units(self) -> Floats:
        """What one unit of each scaled slope is in the user's."""
        return self.scale[0] / self.scale[1:]

    @property
    def is_perfect(self) -> bool:
        """Whether the regressors leave nothing of the outcome but rounding error."""
        return bool(self.scale[0] <= 1e-12 * self.sample.spread[self.stage.columns[0]] + 1e-150)

    def contrast(self, slopes: Floats) -> Floats:
        """Return the contrast that gives the residual at some slopes."""
        return np.append(1.0, (self.naive - slopes) / self.units)

    @cached_property
    def noise(self) -> Floats:
        """The robust covariance of the moments, by two directions and then two columns."""
        count, width = self.moments.shape
        squares = self.sample.meat([self.directions, self.swept], row_products)
        squares *= self.factor / self.sample.nobs**2
        return squares.reshape(width, count, width, count).transpose(1, 3, 0, 2)

    def over_units(self, function: Callable[[Floats, Floats], Sequence[Floats]]) -> Any:
        """Add up some arrays that are functions of the rows or clusters.

        `function` receives the shares of a batch of them in the moments, by unit, column and
        direction, and one less each row's leverage on the exact columns (1 for a cluster).
        """
        sample, (count, width), nobs = self.sample, self.moments.shape, self.sample.nobs
        if sample.sampling.n_clusters:
            meat = sample.gather(sample.sampling, [self.directions, self.swept], row_products)
            shares = laid_out(meat.by_cluster()[1]).reshape(-1, width, count) / nobs
            return function(shares, np.ones(len(shares)))
        (projection,), n_exact = self.stage.projections, len(self.stage.exact)
        exact = projection.combinations(np.eye(n_exact + count)[:, :n_exact], sample.width)
        both, sparse = np.hstack([self.directions, self.swept]), sample.stays_sparse(exact)
        used = occupied(np.hstack([exact, both]).T)
        exact, both, most = exact[used], both[used], sample.room / nobs

        def of_tile(tile: Tile) -> Any:
            weights = (np.ones(len(tile.values)) if tile.weights is None else tile.weights) / nobs
            spanned = tile.values @ exact if sparse else combined(tile.values, exact)
            spare = np.maximum(most - weights * row_squares(spanned), NO_RESIDUAL)
            values = combined(tile.values, both)
            shares = (values[:, count:] * weights[:, None])[:, :, None] * values[:, None, :count]
            return np.fromiter(function(shares, spare), object)

        return sample.rows.reduce(of_tile, used, sample.shift[used])
