"""Conditional expectations when the density of the true values is given."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from mepenal.linalg.arrays import Floats
from mepenal.tweedie.noise import Noise, finite
from mepenal.tweedie.quadrature import posterior_rule

# Values of z integrated at once, so that the nodes stay in the cache.
_CHUNK = 256


class Expectations:
    """What every source of conditional expectations offers.

    Each method takes a number or an array `z`, and returns values of the same shape.
    """

    noise: Noise

    def mean(self, z: Any) -> Floats:
        """Return ``E[X | Z = z]``."""
        return self.power(z, 1)

    def power(self, z: Any, k: int) -> Floats:
        """Return ``E[X**k | Z = z]``, for a whole number ``k >= 0``."""
        k = checked_power(k)
        return self.expectation(z, lambda x: x**k)

    def exponential(self, z: Any, t: float = 1.0) -> Floats:
        """Return ``E[exp(t X) | Z = z]``."""
        return self.expectation(z, lambda x: np.exp(t * x))

    def expectation(self, z: Any, function: Callable[[Floats], Floats]) -> Floats:
        """Return ``E[function(X) | Z = z]``, for a smooth function that takes an array."""
        raise NotImplementedError


class Density(Expectations):
    """Expectations by quadrature over a density of X.

    Attributes
    ----------
    breaks : ndarray
        Increasing points between which the density is smooth.
    """

    breaks: Floats

    def logpdf(self, x: Floats) -> Floats:
        """Return the log density of X."""
        raise NotImplementedError

    def expectation(self, z: Any, function: Callable[[Floats], Floats]) -> Floats:
        """Return ``E[function(X) | Z = z]``, for a smooth function that takes an array."""
        z = finite(z)
        flat, result = z.ravel(), np.empty(z.size)
        for start in range(0, z.size, _CHUNK):
            rows = slice(start, start + _CHUNK)
            nodes, weights = posterior_rule(self.logpdf, self.breaks, self.noise, flat[rows])
            # The function need not be defined where X has no mass.
            live = weights > 1e-100
            weights[live] *= function(nodes[live])
            result[rows] = weights.sum(axis=1, where=live)
        return result.reshape(z.shape)[()]


class KnownDensity(Density):
    """Conditional expectations when the distribution of X is known.

    Parameters
    ----------
    density : frozen continuous distribution of scipy.stats
        The distribution of X, such as ``stats.norm(0, 1)`` or ``stats.gamma(2)``.
    var : float
        The variance of the error. A Laplace error of scale b has variance ``2 b**2``.
    dist : {"normal", "laplace"}
        The law of the error.
    """

    def __init__(self, density: Any, var: float, dist: str = "normal") -> None:
        if not all(hasattr(density, name) for name in ("logpdf", "ppf", "isf")):
            raise TypeError(
                "density must be a continuous distribution of scipy.stats, such as "
                f"stats.norm(0, 1), not {density!r}."
            )
        self.density, self.noise = density, Noise.checked(var, dist)
        tails = np.array([1e-30, 1e-15, 1e-9, 1e-6, 1e-4, 3e-3, 0.03, 0.2])
        breaks = np.r_[density.ppf([0, *tails, 0.5]), density.isf([*tails[::-1], 0])]
        self.breaks = np.unique(breaks[np.isfinite(breaks)])
        if len(self.breaks) < 2:
            raise ValueError("density has no quantiles. Check its parameters.")

    def logpdf(self, x: Floats) -> Floats:
        """Return the log density of X."""
        return self.density.logpdf(x)


def checked_power(k: int) -> int:
    """Return a whole number that is not negative."""
    if operator.index(k) < 0:
        raise ValueError(f"k must be 0 or more, not {k}. For other powers use expectation().")
    return int(k)
