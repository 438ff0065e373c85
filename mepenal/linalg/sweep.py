"""Least squares on many similar supports, by the sweep operator."""

import numpy as np

from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.dense import occupied
from mepenal.linalg.runtime import compiled, inner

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
    count, done, used = len(supports), 0, occupied(supports)
    coefs, residuals = np.zeros((count, *crosses.shape)), np.empty((count, *totals.shape))
    width, size = len(used), len(used) + len(totals)
    products, line, inside = np.zeros((size, size)), np.empty(size), np.zeros(width, dtype=bool)
    products[:width, :width] = gram if width == len(gram) else gram.take(used, 0).take(used, 1)
    products[width:, :width], products[width:, width:] = crosses[:, used], totals
    given = used, _COLLINEAR * products.diagonal(), supports.take(used, 1), inside, line
    while done < count:  # The compiled loop pauses now and then, so that Ctrl-C is heard.
        done = _sweep_through(products, *given, done, coefs, residuals)
    return coefs, residuals


@inner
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
    products: Floats,
    used: Ints,
    floors: Floats,
    supports: Flags,
    inside: Flags,
    line: Floats,
    first: int,
    coefs: Floats,
    residuals: Floats,
) -> int:
    width, work = len(used), 0
    for s in range(first, len(supports)):
        for entering in range(2):
            for k in range(width):
                due = supports[s, k] == entering and inside[k] != entering
                if due and (not entering or products[k, k] > floors[k]):
                    _sweep(products, k, 2.0 * entering - 1.0, line)
                    inside[k] = entering
                    work += products.size
        for t in range(len(products) - width):
            for k in range(width):
                if inside[k]:
                    coefs[s, t, used[k]] = products[width + t, k]
            for u in range(t + 1):
                residuals[s, t, u] = residuals[s, u, t] = products[width + t, width + u]
        if work > 1e9:
            return s + 1
    return len(supports)
