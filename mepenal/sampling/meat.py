"""Sums of squares of scores, gathered one tile of rows at a time."""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.codes import renumbered
from mepenal.linalg.dense import squared_norms
from mepenal.linalg.matrix import FEW_COLUMNS, Matrix, RowVectors, laid_out, quickest
from mepenal.linalg.products import thin_product

_TILE_ROWS = 2048
# A sparse tile costs some products of square matrices, which this many rows a column repay.
_ROWS_PER_COLUMN = 100
# Sparse parts are squared side by side, unless the products of all their columns exceed this.
_MOST_CELLS = 2**27


class Meat:
    """The middle of a sandwich: the squares of weighted scores, or their sums by cluster.

    Pieces for disjoint rows add up with ``+``, so the rows need never be held at once.
    `Sampling.total` turns the whole into a matrix.

    Parameters
    ----------
    scores : ndarray or RowVectors
        The unweighted equations, one row an observation.
    weights : ndarray, optional
        Sampling weights.
    groups : ndarray, optional
        Cluster codes.
    diagonal : bool
        Whether only the variances are wanted.
    """

    def __init__(
        self,
        scores: Matrix,
        weights: Floats | None = None,
        groups: Ints | None = None,
        diagonal: bool = False,
    ) -> None:
        if weights is not None:
            scores = scores * weights[:, None]
        self.diagonal = diagonal
        self.pieces = [] if groups is None else [cluster_sums(scores, groups)]
        self.squares: Any = self.square(scores) if groups is None else 0.0

    @classmethod
    def of_sum(cls, parts: Sequence[Matrix], weights: Floats | None, groups: Ints | None) -> Meat:
        """Square the sum of several parts of the scores, without laying it out whole."""
        if len(parts) == 1 and isinstance(parts[0], np.ndarray):
            return cls(parts[0], weights, groups)
        parts = [RowVectors.of(part) for part in parts]
        (nobs, width), sparse = parts[0].shape, [part for part in parts if part.is_sparse]
        cells = sum(part.exog.shape[1] for part in sparse) ** 2
        few = len(sparse) <= 2 or cells <= min(nobs * width, _MOST_CELLS)
        stays = bool(sparse) and few and width > FEW_COLUMNS
        whole = groups is not None or len(parts) == 1
        height = _TILE_ROWS if not stays else nobs if whole else _ROWS_PER_COLUMN * width

        def tile(start: int) -> Meat:
            rows = slice(start, start + height)
            own_weights, own_groups = (v if v is None else v[rows] for v in (weights, groups))
            if stays:
                return cls(reduce(add, (part[rows] for part in parts)), own_weights, own_groups)
            return cls(RowVectors.add_up(parts, rows), own_weights, own_groups)

        return reduce(add, map(tile, range(0, nobs, height)))

    @classmethod
    def of_squares(cls, squares: Floats) -> Meat:
        """Wrap the squares of independent rows, which were summed elsewhere."""
        meat = cls(np.empty((0, 0)))
        meat.squares = squares
        return meat

    def __add__(self, other: Meat) -> Meat:
        self.squares = self.squares + other.squares
        self.pieces += other.pieces
        # Merging once the new pieces outweigh the first keeps time and memory linear.
        if self.pieces and sum(len(codes) for codes, _ in self.pieces) > 3 * len(self.pieces[0][0]):
            self.by_cluster()
        return self

    def by_cluster(self) -> tuple[Ints, Matrix]:
        """Return the clusters that occur, and the sum of the scores in each."""
        if len(self.pieces) > 1:
            codes, sums = zip(*self.pieces, strict=True)
            stacked = np.concatenate([laid_out(part) for part in sums])
            self.pieces = [cluster_sums(stacked, np.concatenate(codes))]
        return self.pieces[0]

    def square(self, scores: Matrix) -> Floats:
        """Return the summed products of some rows of scores, or only their diagonal."""
        if isinstance(scores, RowVectors):
            squares = scores.products(np.ones(len(scores)))
            return squares.diagonal() if self.diagonal else squares
        return squared_norms(scores) if self.diagonal else thin_product(scores.T, scores)


def cluster_sums(values: Matrix, groups: Ints) -> tuple[Ints, Matrix]:
    """Return the clusters that occur, and the sum of the rows in each."""
    codes, position = renumbered(groups)
    if isinstance(values, np.ndarray) and 0 < values.shape[1] <= FEW_COLUMNS:
        return codes, np.array([np.bincount(position, column) for column in values.T]).T
    from scipy.sparse import csr_array

    count = len(groups)
    members = csr_array((np.ones(count), position, np.arange(count + 1)), (count, len(codes)))
    if isinstance(values, RowVectors):
        return codes, quickest(values.summed_by(members))
    return codes, members.T @ values
