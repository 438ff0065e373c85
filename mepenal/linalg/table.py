"""Several arrays read as one matrix, without copying them."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import compress, groupby
from typing import Any, NamedTuple

import numpy as np

from mepenal.exceptions import DataError
from mepenal.linalg.arrays import Flags, Floats, Ints, Sparse
from mepenal.linalg.strided import by_column, gather, pick

#: The most memory that columns which the user did not supply may take.
MOST_BYTES = 4 * 2**30
# So many numbers stay in the second-level cache, and so many rows repay a matrix product.
_TILE_CELLS, _FEWEST_ROWS = 2**16, 1024
_ZERO = np.zeros(1)


class SparsePart(NamedTuple):
    """A table's sparse columns, and each of the table's columns' place among them, or -1."""

    matrix: Sparse
    places: Ints


class Table:
    """Columns held in several arrays and read as one float matrix.

    Parameters
    ----------
    nobs : int
        The number of rows.
    blocks : iterable
        One- or two-dimensional arrays of any memory layout; those of float64 are not copied.
        The indicators of a large factor come as a sparse array.
    """

    def __init__(self, nobs: int, blocks: Iterable[Floats | Sparse] = ()) -> None:
        self.nobs = nobs
        self.blocks = [_as_block(block, nobs) for block in blocks]
        self.width = sum(block.shape[1] for block in self.blocks)

    def __reduce__(self) -> tuple[Any, ...]:
        # Addresses mean nothing in another process.
        return Table, (self.nobs, self.blocks)

    @cached_property
    def sparse(self) -> SparsePart | None:
        """The sparse blocks side by side, if there are any."""
        kinds = [not isinstance(block, np.ndarray) for block in self.blocks]
        if not any(kinds):
            return None
        from scipy.sparse import hstack

        blocks = list(compress(self.blocks, kinds))
        held = np.repeat(kinds, [block.shape[1] for block in self.blocks])
        matrix = hstack(blocks, format="csr") if blocks[1:] else blocks[0]
        return SparsePart(matrix, np.where(held, held.cumsum() - 1, -1))

    @cached_property
    def layout(self) -> Ints:
        """Each column's first address and its step between rows, in bytes; sparse ones read 0."""
        layout = np.empty((self.width, 2), dtype=np.int64)
        facts = [
            (block.ctypes.data, *block.strides, block.shape[1])
            if isinstance(block, np.ndarray)
            else (_ZERO.ctypes.data, 0, 0, block.shape[1])
            for block in self.blocks
        ]
        by_column(np.array(facts, dtype=np.int64).reshape(-1, 4), layout)
        return layout

    def take(
        self, columns: Ints | None = None, shift: Floats | None = None, rows: slice = slice(None)
    ) -> Floats:
        """Copy some columns (all by default), less `shift`, into a column-major array."""
        chosen = slice(None) if columns is None else columns
        layout, (first, last, _) = self.layout[chosen], rows.indices(self.nobs)
        if (sparse := self.sparse) is not None:
            held = (sparse.places[chosen] >= 0).nonzero()[0]
            require_room(last - first, len(held))
        out = np.empty((len(layout), last - first))
        gather(layout, first, last - first, np.zeros(len(layout)) if shift is None else shift, out)
        if sparse is not None and len(held):
            entries = sparse.matrix[rows][:, sparse.places[chosen][held]].tocoo()
            out[held[entries.col], entries.row] += entries.data
        return out.T

    def tiles(self, columns: Ints | None, shift: Floats) -> Iterator[tuple[slice, Floats]]:
        """Yield runs of rows, each with what `take` gives for it."""
        height = max(_TILE_CELLS // max(len(shift), 1), _FEWEST_ROWS, len(shift))
        for start in range(0, self.nobs, height):
            yield (rows := slice(start, start + height)), self.take(columns, shift, rows)

    def columns(self, columns: Ints) -> Table:
        """Copy some columns; sparse ones stay so."""
        if self.sparse is None:
            return Table(self.nobs, [self.take(columns)])
        matrix, places = self.sparse
        runs = groupby(columns.tolist(), lambda column: places[column] >= 0)
        blocks = (
            matrix[:, places[list(run)]] if held else self.take(np.array(list(run)))
            for held, run in runs
        )
        return Table(self.nobs, blocks)

    def rows(self, index: Ints | Flags) -> Table:
        """Copy the rows at some positions, or under a mask."""
        index = index.nonzero()[0] if index.dtype == bool else index
        if self.sparse is not None:
            return Table(len(index), [block[index] for block in self.blocks])
        out = np.empty((self.width, len(index)))
        pick(self.layout, self.nobs, index, out)
        return Table(len(index), [out.T])

    def dot(self, coef: Floats) -> Floats:
        """Multiply by a vector of coefficients."""
        total = np.zeros(self.nobs)
        start = 0
        for block in self.blocks:
            part = coef[start : start + block.shape[1]]
            if 4 * len(used := part.nonzero()[0]) >= len(part):
                total += block @ part
            elif len(used):
                total += block[:, used] @ part[used]
            start += block.shape[1]
        return total


def ones(nobs: int) -> Floats:
    """Return the intercept's column, which takes no memory."""
    return np.ndarray((nobs, 1), buffer=np.ones(1), strides=(0, 0))


def require_room(nobs: int, width: int) -> None:
    """Refuse to lay out so many columns that are held in less memory."""
    if 8 * nobs * width > MOST_BYTES:
        raise DataError(
            f"This needs {width:,} columns in full for {nobs:,} rows, which would take "
            f"{8 * nobs * width / 2**30:,.1f} GiB; the limit is {MOST_BYTES / 2**30:g} GiB. "
            "Merge levels, or use fewer rows."
        )


def _as_block(block: Floats | Sparse, nobs: int) -> Floats | Sparse:
    if block.shape[0] != nobs:
        raise ValueError(f"A block has {block.shape[0]} rows, and the table {nobs}.")
    if hasattr(block, "indptr"):
        return block
    block = np.asarray(block, dtype=np.float64)
    if not block.flags.aligned:
        block = block.copy()
    return block[:, None] if block.ndim == 1 else block
