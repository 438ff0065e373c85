"""Sums over the rows of a table, one tile at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mepenal.least_squares.absorbed import Absorbed
from mepenal.least_squares.sweeping import Sweep
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.matrix import Matrix, cross_products, read
from mepenal.linalg.products import Scaled, products
from mepenal.linalg.table import Table
from mepenal.sampling.design import Sampling, weights_of

# A tile of this many numbers stays in the second-level cache.
_TILE_SIZE = 2**16
_FEWEST_ROWS = 512
# A tile of a sparse table takes longer to set up.
_SPARSE_ROWS, _SPARSE_SIZE = 2**14, 2**23


class Tile(NamedTuple):
    """Some consecutive rows. `values` is a copy that the reader may overwrite."""

    values: Matrix
    weights: Floats | None
    groups: Ints | None


@dataclass(frozen=True)
class Rows:
    """A table with its sampling design.

    Linear models read their rows through `reduce` and `products` alone, so any object with
    these members can stand in for rows that are held elsewhere. `sweep` is what took absorbed
    effects out of the table, if anything did.
    """

    table: Table
    sampling: Sampling
    sweep: Sweep | None = None

    def swept(self, absorbed: Absorbed | None, weights: Floats | None) -> Rows:
        """Take any absorbed effects out of every column."""
        if absorbed is None:
            return self
        sweep = absorbed.sweep(weights)
        return Rows(sweep.table(self.table), self.sampling, sweep)

    @property
    def nobs(self) -> int:
        """The number of rows."""
        return self.table.nobs

    @property
    def width(self) -> int:
        """The number of columns."""
        return self.table.width

    @property
    def weights(self) -> Floats | None:
        """The sampling weights, if there are any."""
        return self.sampling.weights

    @property
    def is_sparse(self) -> bool:
        """Whether some columns are."""
        return self.table.sparse is not None

    def head(self, count: int) -> Floats:
        """Copy the first rows."""
        return self.table.take(rows=slice(count))

    def reduce(
        self,
        function: Callable[[Tile], Any],
        columns: Ints | None,
        shift: Floats,
        whole: bool = False,
    ) -> Any:
        """Add up a function of each tile of some columns (None for all), less their `shift`.

        With `whole`, a table with sparse columns is one tile.
        """
        height = max(_TILE_SIZE // max(len(shift), 1), _FEWEST_ROWS, len(shift))
        # Sums by cluster are merged after each tile, which its rows must repay.
        height = max(height, min(2 * (self.sampling.n_clusters or 0), _SPARSE_SIZE // self.width))
        if self.is_sparse:
            height = self.nobs if whole else min(_SPARSE_ROWS, _SPARSE_SIZE // self.width + 1)
        total, clusters = None, self.sampling.clusters
        for start in range(0, self.nobs, height):
            rows = slice(start, start + height)
            weights = None if self.weights is None else self.weights[rows]
            groups = None if clusters is None else clusters[rows]
            part = function(Tile(read(self.table, columns, shift, rows), weights, groups))
            total = part if total is None else total + part
        return total

    def products(
        self, shift: Floats, parts: Sequence[Scaled] = (), dtype: Any = np.float64
    ) -> Floats:
        """Return the weighted cross-products of the shifted columns.

        With `parts`, return the products of those scores, in which weights enter squared.
        """
        if self.is_sparse and not parts:
            return cross_products(read(self.table, None, shift), weights_of(self))
        factors = self.weights if parts or self.weights is None else np.sqrt(self.weights)
        return products(self.table, shift, factors, parts, dtype)

    def take(self, index: Ints) -> Rows:
        """Copy the rows at some positions."""
        return Rows(self.table.rows(index), self.sampling.take(index))

    def under(self, sampling: Sampling) -> Rows:
        """Return the same rows under another design."""
        return self if sampling is self.sampling else replace(self, sampling=sampling)

    def over_partitions(self, function: Callable[[Rows], Any]) -> Any:
        """Add up a function of the partitions of the rows. In memory there is one."""
        return function(self)

    def reweighted(self, factors: Callable[[Rows], Floats]) -> Sampling:
        """Return the design whose weights are multiplied by a function of the rows."""
        return replace(self.sampling, weights=weights_of(self) * factors(self), factors=None)

    def settled(self) -> Rows:
        """Apply the factors that the design of a partition has waiting."""
        factors = self.sampling.factors
        return self if factors is None else self.under(self.reweighted(factors))
