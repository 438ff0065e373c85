"""Least squares on many similar supports, by the sweep operator."""

import numpy as np

from mepenal.linalg.arrays import Flags, Floats
from mepenal.linalg.runtime import compiled

# A column with less than this share of its variance left is a combination of the others.
_COLLINEAR = 1e-11


def sweep_fits(
    gram: Floats, crosses: Floats, totals: Floats, supports: Flags
) -> tuple[Floats, Floats]:
    """Regress some targets on each of several sets of predictors.

    Each column that enters or leaves between one set and the next costs one pass over the
    products of those that are ever used. A predictor that adds nothing to the others gets a zero.

    Parameters
    ----------
    gram, crosses, totals : ndarray
        The products of the predictors, of the targets (rows) with them, and of the targets.
    supports : ndarray
        One row a set, one column a predictor.

    Returns
    -------
    coefs : ndarray
        By set, target and predictor.
    residuals : ndarray
        By set, the cross-products of the targets' residuals.
    """
    count, done = len(supports), 0
    coefs, residuals = np.zeros((count, *crosses.shape)), np.empty((count, *totals.shape))
    given = [np.ascontiguousarray(array) for array in (gram, crosses, totals, supports)]
    while done < count:  # The compiled loop pauses now and then, so that Ctrl-C is heard.
        done = _sweep_through(*given, done, coefs, residuals)
    return coefs, residuals


@compiled
def _sweep(products: Floats, k: int, sign: float, line: Floats) -> None:
    """Sweep the lower triangle on a pivot: in with sign 1, and out again with -1."""
    size, pivot = len(products), products[k, k]
    for i in range(size):
        line[i] = products[max(i, k), min(i, k)]
    for i in range(size):
        factor = line[i] / pivot
        for j in range(i + 1):
            products[i, j] -= factor * line[j]
    for i in range(size):
        products[max(i, k), min(i, k)] = sign * line[i] / pivot
    products[k, k] = -1.0 / pivot


@compiled
def _sweep_through(
    gram: Floats,
    crosses: Floats,
    totals: Floats,
    supports: Flags,
    first: int,
    coefs: Floats,
    residuals: Floats,
) -> int:
    used, inside, width = np.empty(len(gram), np.int64), np.zeros(len(gram), np.int64), 0
    for k in range(len(gram)):
        for s in range(first, len(supports)):
            if supports[s, k]:
                used[width], width = k, width + 1
                break
    size, work = width + len(totals), 0.0
    products, line = np.empty((size, size)), np.empty(size)
    for i in range(size):
        for j in range(min(i + 1, width)):
            products[i, j] = gram[used[i], used[j]] if i < width else crosses[i - width, used[j]]
        for j in range(width, i + 1):
            products[i, j] = totals[i - width, j - width]
    for s in range(first, len(supports)):
        for entering in range(2):
            for k in range(width):
                due = supports[s, used[k]] == entering and inside[k] != entering
                if due and (not entering or products[k, k] > _COLLINEAR * gram[used[k], used[k]]):
                    _sweep(products, k, 1.0 if entering else -1.0, line)
                    inside[k] = entering
                    work += size * size * (s > first)
        for t in range(len(totals)):
            for k in range(width):
                if inside[k]:
                    coefs[s, t, used[k]] = products[width + t, k]
            for u in range(t + 1):
                residuals[s, t, u] = residuals[s, u, t] = products[width + t, width + u]
        if work > max(1e9, 2.0 * size**3):  # Resuming sweeps every column in again.
            return s + 1
    return len(supports)
