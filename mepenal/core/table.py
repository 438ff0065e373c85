"""Several arrays read as one matrix, without copying them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from mepenal.core.arrays import Flags, Floats, Ints
from mepenal.core.strided import by_column, gather, pick


class Table:
    """Columns held in several arrays and read as one float matrix.

    Parameters
    ----------
    nobs : int
        The number of rows.
    blocks : iterable of ndarray
        One- or two-dimensional arrays of any memory layout. Those of float64 are not copied.
    """

    def __init__(self, nobs: int, blocks: Iterable[Floats] = ()) -> None:
        self.nobs = nobs
        self.blocks = [_as_block(block, nobs) for block in blocks]
        self.width = sum(block.shape[1] for block in self.blocks)

    def __reduce__(self) -> tuple[Any, ...]:
        # Addresses mean nothing in another process.
        return Table, (self.nobs, self.blocks)

    @cached_property
    def layout(self) -> Ints:
        """Each column's first address and its step between rows, in bytes."""
        layout = np.empty((self.width, 2), dtype=np.int64)
        facts = [(block.ctypes.data, *block.strides, block.shape[1]) for block in self.blocks]
        by_column(np.array(facts, dtype=np.int64).reshape(-1, 4), layout)
        return layout

    def take(
        self, columns: Ints | None = None, shift: Floats | None = None, rows: slice = slice(None)
    ) -> Floats:
        """Copy some columns (all by default), less `shift`, into a column-major array."""
        layout = self.layout if columns is None else self.layout[columns]
        first, last, _ = rows.indices(self.nobs)
        out = np.empty((len(layout), last - first))
        gather(layout, first, last - first, np.zeros(len(layout)) if shift is None else shift, out)
        return out.T

    def rows(self, index: Ints | Flags) -> Table:
        """Copy the rows at some positions, or under a mask."""
        index = index.nonzero()[0] if index.dtype == bool else index
        out = np.empty((self.width, len(index)))
        pick(self.layout, self.nobs, index, out)
        return Table(len(index), [out.T])

    def dot(self, coef: Floats) -> Floats:
        """Multiply by a vector of coefficients."""
        total = np.zeros(self.nobs)
        start = 0
        for block in self.blocks:
            part = coef[start : start + block.shape[1]]
            if part.any():
                total += block @ part
            start += block.shape[1]
        return total


def ones(nobs: int) -> Floats:
    """Return the intercept's column, which takes no memory."""
    return np.ndarray((nobs, 1), buffer=np.ones(1), strides=(0, 0))


def _as_block(block: Floats, nobs: int) -> Floats:
    block = np.asarray(block, dtype=np.float64)
    if len(block) != nobs:
        raise ValueError(f"A block has {len(block)} rows, and the table {nobs}.")
    if not block.flags.aligned:
        block = block.copy()
    return block[:, None] if block.ndim == 1 else block
