"""A matrix with a row for each observation: an array, or a form that is never laid out whole."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mepenal.linalg import sparse
from mepenal.linalg.arrays import Floats, Ints, Sparse
from mepenal.linalg.dense import cholesky, squared_norms
from mepenal.linalg.products import products, thin_product, weighted_products
from mepenal.linalg.table import Table, require_room

#: Up to this many columns, a matrix is quicker to use laid out.
FEW_COLUMNS = 32
# Rows with more than this share of their entries are quicker to square laid out.
_SPARSE_SHARE = 0.1
# Single precision leaves four digits to a column with this share of its square all its own.
_OWN_SHARE = 1e-3
# Fewer numbers than this do not repay that check.
_FEW_CELLS = 2**16
_ALL = slice(None)


@dataclass(frozen=True)
class RowVectors:
    """A vector for each row: ``level[i] * exog[i] @ frame + amounts[:, i] @ directions``.

    That serves two ends. An error touches only a few columns, so a correction adds only a few
    directions to a multiple of the row itself. And with the indicators of a large factor as a
    sparse `exog`, and the other columns as `amounts`, a row costs no more for its many levels.

    No `frame` stands for the identity. The operators act as on the matrix itself.
    """

    exog: Floats | Sparse
    level: Floats
    amounts: Floats
    directions: Floats
    frame: Floats | Sparse | None = None

    # So that NumPy leaves its operators to this class.
    __array_ufunc__ = None

    @classmethod
    def of(cls, matrix: Floats | RowVectors) -> RowVectors:
        """Wrap the rows of a matrix."""
        if isinstance(matrix, RowVectors):
            return matrix
        nobs, width = matrix.shape
        return cls(matrix, np.broadcast_to(1.0, nobs), np.empty((0, nobs)), np.empty((0, width)))

    @property
    def width(self) -> int:
        """The length of each vector."""
        return self.directions.shape[1]

    @property
    def shape(self) -> tuple[int, int]:
        """That of the matrix."""
        return len(self), self.width

    @property
    def is_sparse(self) -> bool:
        """Whether `exog` is."""
        return not isinstance(self.exog, np.ndarray)

    def __len__(self) -> int:
        return self.exog.shape[0]

    def times(self, values: Floats | float) -> RowVectors:
        """Multiply each row's vector by a number."""
        return replace(self, level=self.level * values, amounts=self.amounts * values)

    def plus(self, amounts: Floats, directions: Floats) -> RowVectors:
        """Add multiples, of shape (m, 1 or n), of further directions."""
        amounts = np.broadcast_to(amounts, (len(amounts), len(self)))
        directions = np.concatenate([self.directions, directions])
        return replace(self, amounts=np.concatenate([self.amounts, amounts]), directions=directions)

    def beside(self, values: Floats) -> RowVectors:
        """Lengthen the vectors by some values, of shape (m, 1 or n)."""
        padding = np.zeros((self.exog.shape[1], len(values)))
        frame = np.hstack([self._whole_frame, padding])
        directions = np.hstack([self.directions, np.zeros((len(self.directions), len(values)))])
        longer = replace(self, frame=frame, directions=directions)
        return longer.plus(values, np.eye(len(values), longer.width, self.width))

    def __mul__(self, column: Floats) -> RowVectors:
        return self.times(column.squeeze(axis=1))

    def __add__(self, other: Floats | RowVectors) -> RowVectors:
        from scipy.sparse import hstack

        other = RowVectors.of(other)
        if other.is_sparse > self.is_sparse:
            return other + self
        total = self.plus(other.amounts, other.directions)
        if not other.is_sparse:
            return total.plus(other.exog.T * other.level, other._whole_frame)
        exog = hstack([sparse.scaled(each.exog, each.level) for each in (self, other)], "csr")
        frame = np.concatenate([self._whole_frame, other._whole_frame])
        return replace(total, exog=exog, level=np.broadcast_to(1.0, len(self)), frame=frame)

    __radd__ = __add__

    def __matmul__(self, matrix: Floats) -> Any:
        frame = matrix if self.frame is None else self.frame @ matrix
        if matrix.ndim == 1:
            return self.level * (self.exog @ frame) + self.directions @ matrix @ self.amounts
        return replace(self, directions=self.directions @ matrix, frame=frame)

    def __rmatmul__(self, weights: Floats) -> Floats:
        return self.total(weights)

    def __getitem__(self, key: Any) -> Any:
        rows, columns = key if isinstance(key, tuple) else (key, _ALL)
        frame, directions = self._whole_frame[:, columns], self.directions[:, columns]
        part = replace(self, directions=directions, frame=frame)
        if part.width <= FEW_COLUMNS:
            return part.take(rows if isinstance(rows, slice) else np.arange(len(self))[rows])
        level, amounts = self.level[rows], self.amounts[:, rows]
        return replace(part, exog=_some_rows(self.exog, rows), level=level, amounts=amounts)

    def take(self, rows: Ints | slice = _ALL) -> Floats:
        """Lay out the vectors of the rows at some positions, one a row."""
        return self.add_up([self], rows)

    @staticmethod
    def add_up(parts: Sequence[RowVectors], rows: Ints | slice) -> Floats:
        """Lay out the sum of several parts in some rows."""
        directions = np.concatenate([part.directions for part in parts])
        amounts = [part.amounts[:, rows] for part in parts]
        amount = np.concatenate(amounts) if parts[1:] else amounts[0]
        if held := any(part.is_sparse for part in parts):
            require_room(amount.shape[1], parts[0].width)
        by_row = held and parts[0].width > FEW_COLUMNS
        values = np.dot(amount.T, directions) if by_row else np.dot(directions.T, amount).T
        for part in parts:
            level = part.level[rows]
            if part.is_sparse:
                index = np.arange(*rows.indices(len(part))) if isinstance(rows, slice) else rows
                sparse.add_combinations(part.exog, index, level, part._whole_frame, values)
            else:
                own = _some_rows(part.exog, rows).T
                own = own.copy("K") if part.frame is None else part.frame.T @ own
                values += np.multiply(own, level, out=own).T
        return values

    def total(self, weights: Floats) -> Floats:
        """Return the weighted sum over the rows; for several rows of weights, one for each."""
        own = self._framed(self._summed(self.level, weights))
        return own + (weights @ self.amounts.T) @ self.directions

    def products(
        self, weights: Floats, other: RowVectors | None = None, rough: bool = False
    ) -> Floats:
        """Return the weighted sum of each row's vector times its own, or `other`'s, transposed."""
        other, weights = self if other is None else other, np.broadcast_to(weights, len(self))
        level = weights * self.level
        mixed = back = self._summed(level, other.amounts)
        if other is self and len(self.amounts):
            corner = weighted_products(self.amounts.T, weights)
        else:
            back = other._summed(weights * other.level, self.amounts)
            corner = (self.amounts * weights) @ other.amounts.T
        upper = other._framed(self._crossed(level * other.level, other, rough))
        upper += mixed.T @ other.directions
        lower = other._framed(back) + corner @ other.directions
        return self._framed(upper.T).T + self.directions.T @ lower

    def squares(self) -> Floats:
        """Return the squared length of each vector."""
        if not self.is_sparse:
            return squared_norms(self.take().T)
        frame, directions, amounts = self._whole_frame, self.directions, self.amounts
        forms = frame @ frame.T, 2 * frame @ directions.T
        dense = np.einsum("mi,mi->i", directions @ directions.T @ amounts, amounts)
        return dense + sparse.row_forms(self.exog, self.level, *forms, amounts)

    def compressed(self, rows: Ints) -> Matrix:
        """Return few rows with the cross-products of some, if `exog` is sparse."""
        exog: Sparse = self.exog[rows]
        used = np.unique(exog.indices)
        if len(rows) <= len(used) + len(self.amounts):
            return self[rows]
        raw = np.hstack([exog[:, used].toarray() * self.level[rows, None], self.amounts[:, rows].T])
        own, amounts = np.hsplit(np.linalg.qr(raw, mode="r"), [len(used)])
        if len(used) > _SPARSE_SHARE * exog.shape[1]:
            return own @ self._whole_frame[used] + amounts @ self.directions
        entries = own.ravel(), np.tile(used, len(own)), len(used) * np.arange(len(own) + 1)
        exog = type(exog)(entries, (len(own), exog.shape[1]))
        return replace(self, exog=exog, level=np.ones(len(own)), amounts=amounts.T)

    def summed_by(self, members: Sparse) -> RowVectors:
        """Return a vector for each column of `members`: the rows' sum with those weights."""
        exog = (sparse.scaled(members, self.level).T @ self.exog).tocsr()
        amounts = sparse.sums(members, np.ones(len(self)), self.amounts)
        return replace(self, exog=exog, level=np.ones(members.shape[1]), amounts=amounts)

    @property
    def _whole_frame(self) -> Floats:
        frame = np.eye(self.width) if self.frame is None else self.frame
        return frame if isinstance(frame, np.ndarray) else frame.toarray()

    def _summed(self, weights: Floats, values: Floats) -> Floats:
        """Return ``values @ diag(weights) @ exog``."""
        if values.ndim == 1:
            return values * weights @ self.exog
        if self.is_sparse:
            return sparse.sums(self.exog, weights, values)
        return thin_product(values * weights, self.exog)

    def _crossed(self, weights: Floats, other: RowVectors, rough: bool) -> Floats:
        """Return the weighted products of the two `exog`."""
        if self.is_sparse and other.is_sparse:
            return sparse.products(self.exog, weights, other.exog)
        if self.exog is other.exog:
            return cross_products(self.exog, weights, rough=rough)
        # The dense one is copied to be weighted, or of two the narrower.
        if (self.is_sparse, self.exog.shape[1]) > (other.is_sparse, other.exog.shape[1]):
            return other._crossed(weights, self, rough).T
        return other._summed(weights, self.exog.T)

    def _framed(self, values: Floats) -> Floats:
        return values if self.frame is None else values @ self.frame


def _some_rows(matrix: Floats | Sparse, rows: Ints | slice) -> Any:
    return matrix if isinstance(rows, slice) and rows == _ALL else matrix[rows]


#: An array, or `RowVectors` where the data hold a large factor.
type Matrix = Any


def read(table: Table, columns: Ints | None, shift: Floats, rows: slice = slice(None)) -> Matrix:
    """Return what `Table.take` would, but leave any sparse columns so."""
    if table.sparse is None:
        return table.take(columns, shift, rows)
    from scipy.sparse import csr_array

    columns = np.arange(table.width) if columns is None else columns
    exog, places = table.sparse.matrix, table.sparse.places[columns]
    held, others = (places >= 0).nonzero()[0], (places < 0).nonzero()[0]
    plain = table.take(columns[others], shift[others], rows)
    if not len(held):
        return plain
    frame = csr_array((np.ones(len(held)), (places[held], held)), (exog.shape[1], len(columns)))
    # One more amount, of 1, shifts the sparse columns.
    directions, ones = np.zeros((len(others) + 1, len(columns))), np.ones(len(plain))
    directions[np.arange(len(others)), others], directions[-1, held] = 1.0, -shift[held]
    exog = exog if len(plain) == table.nobs else exog[rows]
    return RowVectors(exog, ones, np.vstack([plain.T, ones]), directions, frame)


def laid_out(matrix: Matrix) -> Floats:
    """Return a matrix as an array."""
    return matrix.take() if isinstance(matrix, RowVectors) else matrix


def quickest(matrix: RowVectors) -> Matrix:
    """Lay out sparse rows if they have so many entries that products are quicker that way."""
    exog: Sparse = matrix.exog
    return matrix if exog.nnz < _SPARSE_SHARE * np.prod(exog.shape) else matrix.take()


def stored_cells(matrix: Matrix) -> int:
    """Return how many numbers hold a matrix's rows."""
    return matrix.exog.size + matrix.amounts.size if isinstance(matrix, RowVectors) else matrix.size


def rows_of(matrix: Matrix, rows: Ints | slice) -> Floats:
    """Lay out the rows at some positions."""
    return matrix.take(rows) if isinstance(matrix, RowVectors) else matrix[rows]


def concatenated(parts: Sequence[Matrix]) -> Matrix:
    """Put arrays, or some rows of the same sparse vectors, one below another."""
    if not isinstance(parts[0], RowVectors):
        return np.concatenate(parts)
    from scipy.sparse import vstack

    level, amounts = (np.hstack([getattr(p, name) for p in parts]) for name in ("level", "amounts"))
    exog = vstack([part.exog for part in parts], "csr")
    return quickest(replace(parts[0], exog=exog, level=level, amounts=amounts))


def row_squares(matrix: Matrix) -> Floats:
    """Return the sum of squares of each row."""
    return matrix.squares() if isinstance(matrix, RowVectors) else squared_norms(matrix.T)


def combined(matrix: Matrix, combinations: Floats) -> Floats:
    """Return ``matrix @ combinations`` as a column-major array."""
    if isinstance(matrix, RowVectors):
        return (matrix @ combinations).take()
    return (combinations.T @ matrix.T).T


def with_multiples(matrix: Matrix, amounts: Floats, directions: Floats) -> Matrix:
    """Add ``amounts.T @ directions`` to a matrix; to an array, in place."""
    if isinstance(matrix, RowVectors):
        return matrix.plus(amounts, directions)
    matrix += (directions.T @ amounts).T
    return matrix


def cross_products(
    left: Matrix, weights: Floats, right: Matrix | None = None, rough: bool = False
) -> Floats:
    """Return ``left.T @ diag(weights) @ right``, where `right` defaults to `left`.

    With `rough`, four digits in every direction will do, which can halve the time.
    """
    if isinstance(left, RowVectors) or isinstance(right, RowVectors):
        other = None if right is None else RowVectors.of(right)
        return RowVectors.of(left).products(weights, other, rough)
    if right is not None:
        return (left.T * weights) @ right
    if rough and left.size > _FEW_CELLS and weights.min() >= 0:
        table = Table(len(left), [left])
        found = products(table, np.zeros(table.width), np.sqrt(weights), dtype=np.float32)
        least = _OWN_SHARE * found.diagonal() + np.finfo(np.float32).tiny ** 0.5
        if (factor := cholesky(found)) is not None and (factor.diagonal() ** 2 > least).all():
            return found
    return weighted_products(left, weights)
