"""Nodes and weights for integrals over a true value, given its reading."""

from collections.abc import Callable
from functools import cache

import numpy as np

from mepenal.linalg.arrays import Floats
from mepenal.tweedie.noise import Noise

#: Standard deviations at which to cut a bell-shaped integrand into panels.
NORMAL_BREAKS = np.array([-15, -9.5, -6.5, -4, -2, 0, 2, 4, 6.5, 9.5, 15])
_LAPLACE_BREAKS = np.array([-26, -15, -8, -4, -1.7, 0, 1.7, 4, 8, 15, 26])
# A far outlier's true value lies between the bulk of the density and the reading.
_BETWEEN = np.array([0.2, 0.35, 0.5, 0.65, 0.8])
_legendre = cache(np.polynomial.legendre.leggauss)


@cache
def normal_rule(size: int, count: int = 1) -> tuple[Floats, Floats]:
    """Return the weights and nodes (rows) of a product Gauss rule for some standard normals."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(size)
    choices = np.indices((size,) * count).reshape(count, -1).T
    return (weights / weights.sum())[choices].prod(axis=1), nodes[choices]


def posterior_rule(
    logpdf: Callable[[Floats], Floats], breaks: Floats, noise: Noise, z: Floats, order: int = 7
) -> tuple[Floats, Floats]:
    """Return nodes and weights for X given ``Z = z``, one row a value of z.

    The panels end at the density's `breaks` and at multiples of the error's size from z. So
    both factors are resolved, whichever is narrower, and the Laplace kink falls on an edge. Each
    panel has `order` nodes: 7 give about nine digits, and 4 about five.
    """
    z, (unit_nodes, unit_weights) = z[:, None], _legendre(order)
    centre = breaks[len(breaks) // 2]
    near = z + noise.sd * (NORMAL_BREAKS if noise.dist == "normal" else _LAPLACE_BREAKS)
    fixed = np.broadcast_to(breaks, (len(z), len(breaks)))
    edges = np.sort(np.hstack([fixed, near, centre + _BETWEEN * (z - centre)]))
    half = np.diff(edges)[:, :, None] / 2
    nodes = (edges[:, :-1, None] + half * (1 + unit_nodes)).reshape(len(z), -1)
    widths = (half * unit_weights).reshape(len(z), -1)
    logs = logpdf(nodes) + noise.log_kernel(z - nodes)
    # A density may be infinite at the end of its support, where panels have no width.
    logs[(widths == 0) | (logs == np.inf)] = -np.inf
    weights = widths * np.exp(logs - logs.max(axis=1, keepdims=True))
    return nodes, weights / weights.sum(axis=1, keepdims=True)


def gauss_rule(nodes: Floats, weights: Floats, size: int) -> tuple[Floats, Floats]:
    """Shorten each row's rule to `size` nodes, keeping its first ``2 size - 1`` moments.

    The recurrence of the orthonormal polynomials (Stieltjes) gives the Jacobi matrix, whose
    eigenvalues are the nodes.
    """
    jacobi = np.zeros((len(nodes), size, size))
    previous, current, coupling = np.zeros_like(nodes), np.sqrt(weights), np.zeros(len(nodes))
    for k in range(size):
        following = nodes * current
        jacobi[:, k, k] = np.einsum("ij,ij->i", following, current)
        if k + 1 < size:
            following -= jacobi[:, k, k, None] * current + coupling[:, None] * previous
            coupling = np.sqrt(np.einsum("ij,ij->i", following, following))
            jacobi[:, k + 1, k] = coupling
            previous, current = current, following / np.maximum(coupling, 1e-150)[:, None]
    points, vectors = np.linalg.eigh(jacobi)
    return points, vectors[:, 0] ** 2
