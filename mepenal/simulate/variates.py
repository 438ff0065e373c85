"""The random variables that the designs are built from."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from mepenal.core.arrays import Floats

Sampler = Callable[[np.random.Generator, tuple[int, ...]], Floats]

# Each has mean 0 and variance 1. "skewed" is a chi-squared on 4 degrees of freedom.
_DISTRIBUTIONS: dict[str, Sampler] = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "laplace": lambda rng, shape: rng.laplace(scale=np.sqrt(0.5), size=shape),
    "skewed": lambda rng, shape: (rng.chisquare(4, shape) - 4) / np.sqrt(8),
}


def autoregression(variables: Floats, rho: float) -> Floats:
    """Turn independent rows into a first-order autoregression, in place."""
    variables[1:] *= np.sqrt(1 - rho**2)
    for previous, current in pairwise(variables):
        current += rho * previous
    return variables


def sampler(dist: str | Sampler) -> Sampler:
    """Return the function that draws from a named distribution."""
    if callable(dist):
        return dist
    if dist not in _DISTRIBUTIONS:
        raise ValueError(
            f"Unknown distribution {dist!r}: use {list(_DISTRIBUTIONS)} or a callable."
        )
    return _DISTRIBUTIONS[dist]


def outcome_quantile(family: str, mean: Floats, dispersion: float, normal: Floats) -> Floats:
    """Return the outcomes that stand where some normal scores stand in their distribution."""
    from scipy import stats

    level = stats.norm.cdf(normal)
    if family == "binomial":
        return (level > 1 - mean).astype(float)
    if dispersion == 0:
        return mean if family == "gamma" else stats.poisson.ppf(level, mean)
    if family == "gamma":
        return stats.gamma.ppf(level, 1 / dispersion, scale=mean * dispersion)
    return stats.nbinom.ppf(level, 1 / dispersion, 1 / (1 + mean * dispersion))
