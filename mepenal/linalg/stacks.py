"""A small symmetric matrix for each row of the data.

The rows lie along the last axis, so that the same step for many of them is one vector operation.
"""

from collections.abc import Callable

import numpy as np

from mepenal.linalg.arrays import Floats
from mepenal.linalg.runtime import compiled

# A pivot below this share of its diagonal entry marks a direction with no variance.
_SINGULAR = 1e-10


@compiled
def factorize(matrices: Floats) -> None:
    """Overwrite the lower triangles of positive semi-definite matrices with Cholesky factors."""
    size, _, count = matrices.shape
    scale = np.empty(count)
    for j in range(size):
        for i in range(count):
            scale[i] = _SINGULAR * matrices[j, j, i]
        for row in range(j, size):
            for column in range(j):
                for i in range(count):
                    matrices[row, j, i] -= matrices[row, column, i] * matrices[j, column, i]
        for i in range(count):
            pivot = matrices[j, j, i]
            scale[i] = 0.0 if pivot <= scale[i] else 1 / np.sqrt(pivot)
        for row in range(j, size):
            for i in range(count):
                matrices[row, j, i] *= scale[i]


@compiled
def solve(factors: Floats, vectors: Floats) -> None:
    """Overwrite each row's vector with the solution of its system, given `factorize`'s result."""
    size, count = vectors.shape
    for j in range(size):
        for other in range(j):
            for i in range(count):
                vectors[j, i] -= factors[j, other, i] * vectors[other, i]
        for i in range(count):
            vectors[j, i] *= 1 / factors[j, j, i] if factors[j, j, i] else 0.0
    for back in range(size):
        j = size - 1 - back
        for other in range(j + 1, size):
            for i in range(count):
                vectors[j, i] -= factors[other, j, i] * vectors[other, i]
        for i in range(count):
            vectors[j, i] *= 1 / factors[j, j, i] if factors[j, j, i] else 0.0


def solver(matrices: Floats) -> tuple[Callable[[Floats], Floats], Floats]:
    """Factor 1 or n matrices in place, and return what solves for vectors of shape (k, 1 or n).

    With it come numbers (1 or n, k) whose product is the square root of each determinant.
    """
    if matrices.shape[2] == 1:
        inverse = np.linalg.inv(matrices[..., 0])
        return inverse.dot, np.sqrt(np.abs(np.linalg.eigvalsh(matrices.T)))
    factorize(matrices)

    def solved(vectors: Floats) -> Floats:
        vectors = np.broadcast_to(vectors, matrices.shape[1:]).copy()
        solve(matrices, vectors)
        return vectors

    return solved, matrices.diagonal()
