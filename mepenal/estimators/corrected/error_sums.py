"""The sums over the rows that corrected least squares needs, one tile at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mepenal.design.design import Design
from mepenal.error_size.loadings import Loadings
from mepenal.error_size.size import ErrorSize
from mepenal.fitting.problem import Problem, rows_of
from mepenal.least_squares.rows import Tile
from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.matrix import RowVectors, combined, laid_out, with_multiples
from mepenal.linalg.table import Table
from mepenal.sampling.design import Sampling, weights_of
from mepenal.sampling.meat import Meat


@dataclass(frozen=True)
class ErrorSums:
    """The error's share of a linear model's cross-products and scores.

    Coefficients are on the sample's shifted columns, one set a row. Only the columns that they
    use are read, so thousands of mismeasured columns cost no more than a few.
    """

    regression: Problem
    size: ErrorSize

    def products(self, params: Floats) -> Floats:
        """Multiply coefficients by the error's part of the mean cross-products."""
        columns = self._linked(np.asarray(params.any(axis=0)))

        def multiply(loadings: Loadings, weights: Floats) -> Floats:
            return (
                params[:, columns] @ loadings.matrix.T @ loadings.middle(weights) @ loadings.matrix
            )

        products = np.zeros(params.shape)
        products[:, columns] = self._sum(columns, multiply) / self.regression.design.nobs
        return products

    def meat(
        self, directions: Floats, params: Floats, sampling: Sampling, diagonal: bool = False
    ) -> Meat:
        """Square each row's corrected score along some directions, with its effect through D.

        `params` holds one set of coefficients for all the directions, or one for each.
        """
        regression = self.regression
        active = np.asarray(directions.any(axis=0) | params.any(axis=0))
        columns = self._linked(active)
        left, right = directions[:, columns].T, params[:, columns].T
        effect = None
        if self.size.influence is not None and len(columns):
            effect = self._sum(
                columns, lambda loadings, weights: loadings.effect(weights, left, right)
            )
        used = np.append(active.nonzero()[0], regression.response)
        residuals = -params[:, used].T
        residuals[-1] = 1.0
        along, shift = directions[:, used].T, regression.sample.shift[used]
        compact = len(params) == 1 and regression.sample.stays_sparse(directions.T)

        def part_meat(part: Design, size: ErrorSize) -> Meat:
            loadings = Loadings.of(part, size, columns, np.eye(len(columns)))
            size, modifiers = loadings.size, loadings.modifiers
            # Rows in memory take the sampling's own weights, which may allow for leverage.
            if part is regression.design:
                rows = regression.sample.rows.under(sampling)
            else:
                rows = rows_of(part, sampling.within(part))[0]
            by_row = [
                values
                if values is not None and len(values) == part.nobs
                else np.empty((part.nobs, 0))
                for values in (modifiers, size.entries, size.influence)
            ]
            bounds = np.cumsum([by_row[0].shape[1], by_row[1].shape[1]])
            fixed = loadings.products(modifiers, left, right)[0] if len(modifiers) == 1 else None
            whole = compact and fixed is not None

            def tile_meat(tile: Tile) -> Meat:
                values, rest = tile.values[:, : len(used)], laid_out(tile.values[:, len(used) :])
                own_modifiers, entries, influence = np.split(rest.T, bounds)
                entries = entries if len(entries) else size.entries[:1].T
                sparse = whole and isinstance(values, RowVectors)
                scores = values @ along if sparse else combined(values, along)
                scores *= combined(values, residuals)
                added = [] if fixed is None else [(entries, fixed)]
                if fixed is None:
                    products = loadings.products(own_modifiers.T, left, right)
                    scores += (products * entries.T[:, :, None]).sum(axis=1)
                if effect is not None and len(influence):
                    added.append((influence, effect))
                if added:
                    amounts, along_each = zip(*added, strict=True)
                    amounts = [np.broadcast_to(a, (len(a), len(scores))) for a in amounts]
                    scores = with_multiples(scores, np.vstack(amounts), np.vstack(along_each))
                return Meat(scores, tile.weights, tile.groups, diagonal)

            table = Table(part.nobs, [*rows.table.blocks, *by_row])
            wanted = np.append(used, np.arange(rows.width, table.width))
            padded = np.append(shift, np.zeros(table.width - rows.width))
            return replace(rows, table=table).reduce(tile_meat, wanted, padded, whole)

        return self._over_rows(part_meat)

    def _linked(self, used: Flags) -> Ints:
        """Return the mismeasured columns whose error is correlated with that of some columns."""
        roles, size = self.regression.design.mismeasured, self.size
        direct = np.zeros(len(size.names), dtype=bool)
        direct[roles.variable[used[roles.columns]]] = True
        linked = direct.copy()
        linked[size.second[direct[size.first]]] = linked[size.first[direct[size.second]]] = True
        return roles.columns[linked[roles.variable]]

    def _sum(self, columns: Ints, function: Callable[[Loadings, Floats], Floats]) -> Floats:
        """Add up something that is linear in the rows' D, given their loadings and weights."""
        design, identity = self.regression.design, np.eye(len(columns))
        if not design.mismeasured.modifiers:  # Then the mean D serves, and no row is read.
            mean = replace(self.size, multipliers=None, influence=None, counts=None)
            return function(Loadings.of(design, mean, columns, identity), np.full(1, design.nobs))

        def part_sum(part: Design, size: ErrorSize) -> Floats:
            return function(Loadings.of(part, size, columns, identity), weights_of(part))

        return self._over_rows(part_sum)

    def _over_rows(self, function: Callable[[Design, ErrorSize], Any]) -> Any:
        design, size = self.regression.design, self.size
        if design.head is design:
            return function(design, size)
        return design.reduce(lambda part: function(part, size.sizer(part)))
