"""Conditional expectations from a kernel estimate of the readings' density."""

from collections.abc import Callable
from functools import cached_property
from math import comb
from typing import Any

import numpy as np
from scipy.linalg import solve_banded

from mepenal.exceptions import DataError
from mepenal.linalg.arrays import Floats
from mepenal.tweedie.bins import Bins
from mepenal.tweedie.density import Expectations, checked_power
from mepenal.tweedie.mixture import NormalMixture, standard_likelihood
from mepenal.tweedie.noise import Noise, checked_sample, finite

_STEPS = 32  # Grid points in a bandwidth.
_CUTOFF = 8  # Bandwidths at which the kernel is cut off.
_LARGEST_GRID = 4_000_000


class KernelEstimate(Expectations):
    """Tweedie-type formulas, with a Gaussian kernel estimate of the density g of the readings.

    Nothing is assumed about the distribution of X, at the price of noise where readings are
    sparse. The density of X that g implies can be negative, so a result can lie outside the
    range of the function; `deconvolved` has no such fault. The formulas are NaN more than six
    bandwidths from every reading.

    Parameters
    ----------
    z : array_like
        The readings.
    var : float
        The variance of the error. A Laplace error of scale b has variance ``2 b**2``.
    dist : {"normal", "laplace"}
        The law of the error.
    bandwidth : float, optional
        The kernel's standard deviation. The default is ``1.06 sd(z) n**(-1/5)``.

    Notes
    -----
    Under Laplace error of scale b, X has density ``f = g - b**2 g''``, and the expectation of
    m(X) is ``N / g``, where ``N - b**2 N'' = m f``. Under normal error of variance s2,
    ``E[exp(t X) | z] = exp(t z + t**2 s2 / 2) g(z + t s2) / g(z)``, and the powers are its
    derivatives in t.
    """

    def __init__(
        self, z: Any, var: float, dist: str = "normal", bandwidth: float | None = None
    ) -> None:
        self.noise = Noise.checked(var, dist)
        self.z = checked_sample(z, self.noise)
        if bandwidth is None:
            bandwidth = 1.06 * self.z.std() * len(self.z) ** -0.2
        if not 0 < bandwidth < np.inf:
            raise ValueError(f"bandwidth must be a positive number, not {bandwidth}.")
        self.bandwidth = float(bandwidth)
        self._step, self._origin = self.bandwidth / _STEPS, self.z.min()
        if np.ptp(self.z) > _LARGEST_GRID * self._step:
            raise DataError(
                f"The readings span more than {_LARGEST_GRID // _STEPS:,} bandwidths. "
                "Widen the bandwidth, or drop the outliers."
            )
        bins = Bins(self.z - self._origin, self._step, self.noise)
        cells = np.rint(bins.points / self._step).astype(int)
        self._shares = np.bincount(cells, bins.counts / len(self.z))
        self._density = self._derivative(0)
        self._grid = (np.arange(len(self._density)) - _CUTOFF * _STEPS) * self._step

    def power(self, z: Any, k: int) -> Floats:
        """Return ``E[X**k | Z = z]``, for a whole number ``k >= 0``."""
        if self.noise.dist == "laplace":
            return super().power(z, k)
        z, k, var = finite(z), checked_power(k), self.noise.var
        moments = [np.ones_like(z), z]
        for j in range(1, k):
            moments.append(z * moments[j] + j * var * moments[j - 1])
        return sum(  # type: ignore[return-value]
            comb(k, j) * var**j * self._over_density(self._derivative(j), z) * moments[k - j]
            for j in range(k + 1)
        )

    def exponential(self, z: Any, t: float = 1.0) -> Floats:
        """Return ``E[exp(t X) | Z = z]``."""
        if self.noise.dist == "laplace":
            return super().exponential(z, t)
        z, shift = finite(z), t * self.noise.var
        return np.exp(t * (z + shift / 2)) * self._over_density(self._density, z, shift)

    def expectation(self, z: Any, function: Callable[[Floats], Floats]) -> Floats:
        """Return ``E[function(X) | Z = z]``, for a smooth function that takes an array.

        Normal error has no formula in g for a general function, so there this is the
        expectation under `deconvolved`.
        """
        if self.noise.dist == "normal":
            return self.deconvolved.expectation(z, function)
        implied, bands = self._laplace
        product = implied * function(self._grid + self._origin)
        return self._over_density(
            solve_banded((1, 1), bands, product, check_finite=False), finite(z)
        )

    @cached_property
    def deconvolved(self) -> NormalMixture:
        """A kernel estimate of the density of X itself, which is never negative.

        Its kernels lie on a grid, and their weights maximise the readings' likelihood.
        """
        likelihood, centre, scale = standard_likelihood(self.z, self.noise)
        params = likelihood.kernels().params
        return NormalMixture.from_params(params, self.noise.var, self.noise.dist, centre, scale)

    @cached_property
    def _laplace(self) -> tuple[Floats, Floats]:
        """The implied density of X, and the bands of ``1 - b**2 d2/dx2`` on the grid."""
        ratio = self.noise.var / 2 / self._step**2
        bands = np.outer([-ratio, 1 + 2 * ratio, -ratio], np.ones(len(self._grid)))
        # Beyond the grid the solution decays geometrically.
        bands[1, [0, -1]] = (1 + 2 * ratio + np.sqrt(1 + 4 * ratio)) / 2
        return np.convolve(self._density, [-ratio, 1 + 2 * ratio, -ratio], "same"), bands

    def _derivative(self, order: int) -> Floats:
        """Return a derivative of g on the grid, up to a constant that all orders share."""
        # Binning has already done a little of the smoothing.
        width = np.sqrt(_STEPS**2 - 1 / 6)
        u = np.arange(-_CUTOFF * _STEPS, _CUTOFF * _STEPS + 1) / width
        kernel = np.polynomial.hermite_e.hermeval(u, [0] * order + [1]) * np.exp(-(u**2) / 2)
        return np.convolve(self._shares, kernel / (-width * self._step) ** order)

    def _over_density(self, values: Floats, z: Floats, shift: float = 0.0) -> Floats:
        """Return a function on the grid, at ``z + shift``, over g at z."""
        z = z - self._origin
        density = np.interp(z, self._grid, self._density, 0, 0)
        density = np.where(density > np.exp(-18) / len(self.z), density, np.nan)
        return np.interp(z + shift, self._grid, values, 0, 0) / density
