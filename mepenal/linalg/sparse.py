"""Products with a tall sparse matrix whose rows carry weights.

SciPy would copy the weighted rows, and transpose the other factor, which costs more than the sums.
"""

import numpy as np

from mepenal.linalg.arrays import Floats, Ints, Sparse
from mepenal.linalg.runtime import compiled

_Compressed = tuple[Ints, Ints, Floats]


def scaled(matrix: Sparse, factors: Floats) -> Sparse:
    """Multiply each row by a number."""
    entries = matrix.data * factors.repeat(np.diff(matrix.indptr))
    return type(matrix)((entries, matrix.indices, matrix.indptr), matrix.shape)


def products(left: Sparse, weights: Floats, right: Sparse) -> Floats:
    """Return ``left.T @ diag(weights) @ right`` as an array."""
    out = np.zeros((left.shape[1], right.shape[1]))
    _add_products(_compressed(left), _vector(weights), _compressed(right), out)
    return out


def sums(matrix: Sparse, weights: Floats, values: Floats) -> Floats:
    """Return ``values @ diag(weights) @ matrix``."""
    out = np.zeros((matrix.shape[1], len(values)))
    _add_sums(_compressed(matrix), _vector(weights), np.ascontiguousarray(values), out)
    return out.T


def add_combinations(
    matrix: Sparse, rows: Ints, weights: Floats, frame: Floats, out: Floats
) -> None:
    """Add ``diag(weights) @ matrix[rows] @ frame`` to `out`."""
    frame = np.ascontiguousarray(frame)
    _add_combinations(_compressed(matrix), rows, _vector(weights), frame, out)


def row_forms(
    matrix: Sparse, weights: Floats, own: Floats, mixed: Floats, values: Floats
) -> Floats:
    """Return ``x @ own @ x + x @ mixed @ values[:, i]`` for each weighted row x."""
    own, mixed, values = map(np.ascontiguousarray, (own, mixed, values))
    _add_forms(_compressed(matrix), _vector(weights), own, mixed, values, out := 0.0 * weights)
    return out


def _compressed(matrix: Sparse) -> _Compressed:
    # Unsigned positions spare the compiled loops a check for negative ones.
    starts, columns = (part.view(f"u{part.itemsize}") for part in (matrix.indptr, matrix.indices))
    return starts, columns, matrix.data


def _vector(weights: Floats) -> Floats:
    return np.require(weights, float, ["C", "W"])


@compiled
def _add_products(left: _Compressed, weights: Floats, right: _Compressed, out: Floats) -> None:
    (starts, columns, entries), (other_starts, other_columns, other_entries) = left, right
    for i in range(len(weights)):
        for a in range(starts[i], starts[i + 1]):
            j, factor = columns[a], weights[i] * entries[a]
            for b in range(other_starts[i], other_starts[i + 1]):
                out[j, other_columns[b]] += factor * other_entries[b]


@compiled
def _add_sums(matrix: _Compressed, weights: Floats, values: Floats, out: Floats) -> None:
    starts, columns, entries = matrix
    for i in range(len(weights)):
        for a in range(starts[i], starts[i + 1]):
            j, factor = columns[a], weights[i] * entries[a]
            for k in range(len(values)):
                out[j, k] += factor * values[k, i]


@compiled
def _add_forms(
    matrix: _Compressed, weights: Floats, own: Floats, mixed: Floats, values: Floats, out: Floats
) -> None:
    starts, columns, entries = matrix
    for i in range(len(weights)):
        for a in range(starts[i], starts[i + 1]):
            j, total = columns[a], 0.0
            for b in range(starts[i], starts[i + 1]):
                total += own[j, columns[b]] * weights[i] * entries[b]
            for k in range(len(values)):
                total += mixed[j, k] * values[k, i]
            out[i] += weights[i] * entries[a] * total


@compiled
def _add_combinations(
    matrix: _Compressed, rows: Ints, weights: Floats, frame: Floats, out: Floats
) -> None:
    starts, columns, entries = matrix
    for i in range(len(rows)):
        for a in range(starts[rows[i]], starts[rows[i] + 1]):
            j, factor = columns[a], weights[i] * entries[a]
            for k in range(out.shape[1]):
                out[i, k] += factor * frame[j, k]
