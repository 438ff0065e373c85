"""Dense linear algebra through LAPACK itself, whose wrappers cost more than a small fit."""

import numpy as np
from scipy.linalg import blas, lapack

from mepenal.exceptions import EstimationError
from mepenal.linalg.arrays import Flags, Floats, Ints

_SMALL = 100
# Columns whose variance inflation is under this lose no digits that matter when they are squared.
_MILD_INFLATION = 1e3


def cholesky(matrix: Floats) -> Floats | None:
    """Return the upper Cholesky factor, or None unless the matrix is positive definite."""
    if not len(matrix):
        return matrix
    lower, failed = lapack.dpotrf(matrix.T, True)  # OpenBLAS is quicker at the lower one.
    return None if failed or not lower[-1, -1] > 0 else lower.T


def cholesky_solve(factor: Floats, right: Floats) -> Floats:
    """Solve a system, given the upper Cholesky factor of its matrix."""
    return lapack.dpotrs(factor.T, right, True)[0] if len(factor) else right


def invert_upper(factor: Floats) -> Floats:
    """Invert an upper triangular matrix."""
    return lapack.dtrtri(factor)[0] if len(factor) else factor


def invert(matrix: Floats) -> Floats | None:
    """Invert a square matrix, or return None if it is singular."""
    if np.count_nonzero(matrix) == np.count_nonzero(diagonal := matrix.diagonal()):
        return np.diag(1 / diagonal) if diagonal.all() else None  # As for orthonormal regressors.
    _, _, inverse, failed = lapack.dgesv(matrix, np.eye(len(matrix)))
    return None if failed else inverse


def trace_of_ratio(matrix: Floats, factor: Floats) -> float:
    """Return the trace of ``inv(H) @ matrix``, given the upper Cholesky factor of H."""
    upper = lapack.dpotri(factor.T, True)[0].T
    return 2 * np.vdot(upper, matrix) - upper.diagonal() @ matrix.diagonal()


def largest_eigenvalue(matrix: Floats) -> float:
    """Return that of a positive matrix; for a large one, a power iteration's generous estimate."""
    if len(matrix) <= _SMALL:
        return np.linalg.eigvalsh(matrix)[-1]
    vector = matrix[matrix.diagonal().argmax()] + matrix.mean(axis=0)
    for _ in range(12):
        vector = matrix @ (vector / (np.linalg.norm(vector) or 1.0))
    return 1.1 * float(np.linalg.norm(vector))


def orthonormalize(matrix: Floats) -> tuple[Floats, Floats]:
    """Return Q and the upper triangular U for which ``matrix @ U = Q`` has orthonormal columns."""
    width = matrix.shape[1]
    if not width:
        return matrix, np.empty((0, 0))
    if width > len(matrix):
        raise EstimationError(f"{width} columns cannot be fitted with no penalty to so few rows.")
    if width > _SMALL / 2 and (factor := cholesky(gram := matrix.T @ matrix)) is not None:
        upper = invert_upper(factor)
        if (gram.diagonal() * squared_norms(upper.T)).max() < _MILD_INFLATION:
            return blas.dtrmm(1.0, upper, matrix, side=1), upper
    packed, reflectors, _, _ = lapack.dgeqrf(matrix, lwork=32 * width)
    order = np.arange(width)
    upper = invert_upper(packed[:width] * (order[:, None] <= order))
    return lapack.dorgqr(packed, reflectors, lwork=32 * width)[0], upper


def independent(matrix: Floats, floors: Floats) -> Flags:
    """Mark the columns that lie further than their floor from the span of the earlier ones."""
    kept = np.zeros(matrix.shape[1], dtype=bool)
    first = 0
    if 0 < len(kept) <= len(matrix):  # LAPACK settles those before the first that fails.
        matrix = np.triu(lapack.dgeqrf(matrix, lwork=32 * len(kept))[0][: len(kept)])
        first = int(np.append(np.abs(matrix.diagonal()) > floors, False).argmin())
        kept[:first], matrix = True, matrix[first:, first:]
    basis, rank = np.empty((min(matrix.shape), len(matrix))), 0
    for j, column in enumerate(matrix.T, first):
        for _ in range(2):  # The second pass removes the rounding error of the first.
            column = column - (basis[:rank] @ column) @ basis[:rank]
        distance = np.sqrt(column @ column)
        if distance > floors[j] and rank < len(basis):
            basis[rank], kept[j] = column / distance, True
            rank += 1
    return kept


def occupied(matrix: Floats) -> Ints:
    """Return the positions of the columns that are not all zero."""
    return np.logical_or.reduce(matrix, axis=0, dtype=bool).nonzero()[0]


def squared_norms(matrix: Floats) -> Floats:
    """Return the sum of squares of each column."""
    return np.einsum("ij,ij->j", matrix, matrix)
