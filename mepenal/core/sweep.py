"""Least squares on many similar supports, by the sweep operator."""

import numpy as np

from mepenal.core.arrays import Flags, Floats
from mepenal.core.compiled import compiled

# A column with less than this share of its variance left is a combination of the others.
_COLLINEAR = 1e-11


def sweep_fits(products: Floats, supports: Flags) -> tuple[Floats, Floats]:
    """Regress some targets on each of several sets of predictors.

    Each column that enters or leaves between one set and the next costs one pass over
    `products`. A predictor that adds nothing to the others gets a zero.

    Parameters
    ----------
    products : ndarray
        The cross-products of the predictors and then the targets. It is overwritten.
    supports : ndarray
        One row a set, one column a predictor.

    Returns
    -------
    coefs : ndarray
        By set, target and predictor.
    residuals : ndarray
        By set, the cross-products of the targets' residuals.
    """
    count, width = supports.shape
    n_targets = len(products) - width
    coefs, residuals = np.zeros((count, n_targets, width)), np.empty((count, n_targets, n_targets))
    floors, inside = _COLLINEAR * products.diagonal(), np.zeros(width, dtype=bool)
    products, supports = np.ascontiguousarray(products), np.ascontiguousarray(supports)
    done = 0
    while done < count:  # The compiled loop pauses now and then, so that Ctrl-C is heard.
        done = _sweep_through(products, supports, floors, inside, done, coefs, residuals)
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
    products: Floats,
    supports: Flags,
    floors: Floats,
    inside: Flags,
    first: int,
    coefs: Floats,
    residuals: Floats,
) -> int:
    size, width = len(products), len(inside)
    line, work = np.empty(size), 0.0
    for s in range(first, len(supports)):
        for entering in (False, True):
            for k in range(width):
                due = supports[s, k] == entering and inside[k] != entering
                if due and (not entering or products[k, k] > floors[k]):
                    _sweep(products, k, 1.0 if entering else -1.0, line)
                    inside[k] = entering
                    work += size * size
        for t in range(size - width):
            for k in range(width):
                if inside[k]:
                    coefs[s, t, k] = products[width + t, k]
            for u in range(t + 1):
                residuals[s, t, u] = residuals[s, u, t] = products[width + t, width + u]
        if work > 1e9:
            return s + 1
    return len(supports)
