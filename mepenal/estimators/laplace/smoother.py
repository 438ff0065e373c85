"""Local polynomial regression on binned readings, and its bandwidth."""

from functools import cache
from typing import NamedTuple

import numpy as np

from mepenal.exceptions import EstimationError
from mepenal.linalg.arrays import Floats
from mepenal.tweedie import NormalMixture
from mepenal.tweedie.bins import Bins
from mepenal.tweedie.likelihood import MixtureLikelihood
from mepenal.tweedie.noise import Noise

# In standard deviations of the readings.
_STEP = 0.02
_BANDWIDTHS = np.geomspace(0.04, 4, 31)
# Squared bias is charged this many times over, which holds it to about a tenth of the variance.
_BIAS_COST = 8.0
_PILOT_SIZES = (2, 3, 4, 5, 6, 8, 10, 13, 17)


class LocalFit(NamedTuple):
    """The curve at the knots.

    A reading at a point of the bins, with outcome y, moves it by ``gain * y - level``. Both have
    one row a knot and one column a point.
    """

    curve: Floats
    gain: Floats
    level: Floats


class Smoother:
    """Fits at some knots, from readings and an outcome in standard units.

    A `bandwidth` that is known beforehand narrows the bins if need be.
    """

    def __init__(
        self,
        z: Floats,
        y: Floats,
        weights: Floats,
        noise: Noise,
        knots: Floats,
        degree: int,
        bandwidth: float | None,
    ) -> None:
        step = np.clip((bandwidth or np.inf) / 8, _STEP / 20, _STEP)
        self.bins, self.knots, self.degree = Bins(z, step, noise, weights), knots, degree
        self.noise = self.bins.noise_at_points(noise)
        self.sums = np.array([self.bins.total(weights * y**k) for k in range(2)])
        self.squares = np.array([self.bins.total(weights**2 * y**k) for k in range(3)])

    def fit(self, bandwidth: float, noise: Noise | None = None) -> LocalFit | None:
        """Return the corrected fit, or None unless each local sum of squares has a minimum."""
        noise = self.noise if noise is None else noise
        return self._fit(self.bins.points, self.sums[0], self.sums[1], bandwidth, noise)

    def best_bandwidth(self) -> float:
        """Minimise the estimated variance plus a multiple of the squared bias of a pilot curve."""
        grid, mass, pilot = self._pilot()
        truth, exact = np.interp(self.knots, grid, pilot), Noise(0.0)
        importance = np.interp(self.knots, grid, mass)
        risks: dict[float, float] = {}
        for bandwidth in _BANDWIDTHS[::-1]:
            fit, ideal = self.fit(bandwidth), self._fit(grid, mass, mass * pilot, bandwidth, exact)
            if fit is None or ideal is None:
                continue
            products = np.array([fit.level**2, -2 * fit.level * fit.gain, fit.gain**2])
            variance = np.einsum("jkp,jp->k", products, self.squares)
            if importance @ variance > 2 * min(risks.values(), default=np.inf):
                break
            risks[bandwidth] = importance @ (variance + _BIAS_COST * (ideal.curve - truth) ** 2)
        if not risks:
            raise EstimationError(
                "At no bandwidth does the corrected local fit have a minimum everywhere. Check the "
                "error's size, lower the degree, or narrow the grid."
            )
        return float(min(risks, key=risks.__getitem__))

    def _fit(
        self, points: Floats, counts: Floats, totals: Floats, bandwidth: float, noise: Noise
    ) -> LocalFit | None:
        width = self.degree + 1
        kernels = _kernels(
            (points - self.knots[:, None]) / bandwidth, self.degree, noise, bandwidth
        )
        orders = np.add.outer(np.arange(width), np.arange(width))
        moments = (kernels @ counts).T[:, orders]
        values = np.linalg.eigvalsh(moments)
        if not (values[:, 0] > 1e-11 * values[:, -1].clip(1e-6 * counts.sum())).all():
            return None
        inverse = np.linalg.inv(moments)
        coef = np.einsum("kab,bk->ka", inverse, kernels[:width] @ totals)
        gain = np.einsum("ka,akp->kp", inverse[:, 0], kernels[:width])
        level = np.einsum("kab,abkp->kp", inverse[:, 0, :, None] * coef[:, None], kernels[orders])
        return LocalFit(coef[:, 0], gain, level)

    def _pilot(self) -> tuple[Floats, Floats, Floats]:
        """Return a grid of true values, their density, and a spline fitted by calibration."""
        points, (counts, totals) = self.bins.points, self.sums
        params = MixtureLikelihood(self.bins, self.bins.noise).by_bic().params
        mixture = NormalMixture.from_params(params, 1.0, "normal")
        inflation = self.squares[0].sum() / counts.sum()
        low, high = np.interp([0.01, 0.99], np.cumsum(counts) / counts.sum(), np.sort(points))
        ends = min(low, self.knots[0]), max(high, self.knots[-1])
        grid = np.linspace(ends[0] - 2, ends[1] + 2, 200)
        log_mass = mixture.logpdf(grid)
        logs = log_mass + self.noise.log_kernel(points[:, None] - grid)
        shares, fits = np.exp(logs - logs.max(axis=1, keepdims=True)), {}
        shares /= shares.sum(axis=1, keepdims=True)
        for size in _PILOT_SIZES:
            spline = _natural_spline(grid, ends, size)
            basis = shares @ spline
            coef = np.linalg.lstsq((basis.T * counts) @ basis, totals @ basis, rcond=1e-12)[0]
            unexplained = max(1 - totals @ basis @ coef / counts.sum(), 1e-12)
            fits[counts.sum() / inflation * np.log(unexplained) + 3 * size] = spline @ coef
        return grid, np.exp(log_mass), fits[min(fits)]


def _natural_spline(x: Floats, ends: tuple[float, float], size: int) -> Floats:
    """Return a basis of the cubic splines that run on as straight lines beyond their knots."""
    from scipy.interpolate import CubicSpline

    spline = CubicSpline(np.linspace(*ends, size), np.eye(size), bc_type="natural")
    inside = x.clip(*ends)
    return spline(inside) + spline(inside, 1) * (x - inside)[..., None]


def _kernels(u: Floats, degree: int, noise: Noise, bandwidth: float) -> Floats:
    """Apply ``(1 - var / (2 m) d2/dz2)**m``, for m readings, to each ``u**j phi(u)``."""
    u, most = u.clip(-25, 25), int(np.max(noise.readings)) * bool(np.any(noise.var))
    powers = np.empty((2 * (degree + most) + 1, *u.shape))
    powers[0] = np.exp(-(u**2) / 2)
    for j in range(1, len(powers)):
        np.multiply(powers[j - 1], u, out=powers[j])
    total, factor = powers[: 2 * degree + 1].copy(), 1.0
    ratio = noise.var / (2 * noise.readings * bandwidth**2)
    for order in range(1, most + 1):
        factor = factor * ratio * (order - 1 - noise.readings) / order
        polynomials = _derivatives(degree, 2 * order)
        total += factor * np.tensordot(polynomials.T, powers[: len(polynomials)], 1)
    return total


@cache
def _derivatives(degree: int, order: int) -> Floats:
    """Return the polynomials, one a column, before phi in a derivative of ``u**j phi(u)``."""
    if order == 0:
        return np.eye(2 * degree + 1)
    lower = _derivatives(degree, order - 1)
    result = np.vstack([np.zeros(lower.shape[1]), -lower])
    result[: len(lower) - 1] += lower[1:] * np.arange(1, len(lower))[:, None]
    return result
