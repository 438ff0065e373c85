"""What is done alike to an array of rows, and to the `RowVectors` that can stand in for one."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from mepenal.core.arrays import Floats, Ints
from mepenal.core.products import weighted_products
from mepenal.core.table import Table
from mepenal.core.vectors import RowVectors

#: An array, or `RowVectors` where the data hold a large factor.
Matrix: TypeAlias = Any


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


def cross_products(left: Matrix, weights: Floats, right: Matrix | None = None) -> Floats:
    """Return ``left.T @ diag(weights) @ right``, where `right` defaults to `left`."""
    if isinstance(left, RowVectors) or isinstance(right, RowVectors):
        other = None if right is None else RowVectors.of(right)
        return RowVectors.of(left).products(weights, other)
    return weighted_products(left, weights) if right is None else (left.T * weights) @ right
