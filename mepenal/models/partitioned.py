"""The rows of a linear model, summed where a Dask DataFrame holds them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mepenal.core.arrays import Floats, Ints
from mepenal.core.products import Scaled
from mepenal.core.rows import Rows, Tile
from mepenal.design.design import Design
from mepenal.design.partitioned import Elsewhere


@dataclass(frozen=True)
class PartitionedRows(Elsewhere):
    """Stands in for `Rows`, by adding up those of the partitions.

    Attributes
    ----------
    design : Design
        The data.
    lay_out : callable
        Gives the `Rows` of a design in memory.
    first : Rows
        A few of the rows.
    """

    design: Design
    lay_out: Callable[[Design], Rows]
    first: Rows
    width: int

    @property
    def nobs(self) -> int:
        """The number of rows."""
        return self.design.nobs

    @property
    def clustered(self) -> bool:
        """Whether the rows have clusters."""
        return self.first.clustered

    @property
    def n_groups(self) -> int | None:
        """The number of clusters, if there are any."""
        return self.design.n_groups if self.clustered else None

    @property
    def is_sparse(self) -> bool:
        """Whether some columns may be, which each partition decides for itself."""
        return self.design.encoder.has_large_factors

    def head(self, count: int) -> Floats:
        """Copy the first rows."""
        return self.first.head(count)

    def reduce(
        self,
        function: Callable[[Tile], Any],
        columns: Ints | None,
        shift: Floats,
        whole: bool = False,
    ) -> Any:
        """Add up `Rows.reduce`."""
        return self._sum(lambda rows: rows.reduce(function, columns, shift, whole))

    def products(
        self, shift: Floats, parts: Sequence[Scaled] = (), dtype: Any = np.float64
    ) -> Floats:
        """Add up `Rows.products`."""
        return self._sum(lambda rows: rows.products(shift, parts, dtype))

    def _sum(self, function: Callable[[Rows], Any]) -> Any:
        lay_out = self.lay_out  # The workers are sent this, and not the design.
        return self.design.reduce(lambda part: function(lay_out(part)))
