"""Readings moved onto a grid, so that the work grows with the grid and not with the sample."""

import numpy as np

from mepenal.linalg.arrays import Floats, Ints
from mepenal.tweedie.noise import Noise

# Rows whose error variances differ by less than this ratio, in logs, may share a grid.
_VARIANCE_STEP = 0.15


class Bins:
    """Each reading shared between the two grid points beside it, one grid an error law.

    Only points that hold a reading are kept.

    Parameters
    ----------
    z : ndarray
        The readings.
    step : float
        The spacing of the grid.
    noise : Noise
        The error of each reading.
    weights : ndarray, optional
        Sampling weights.

    Attributes
    ----------
    points, counts : ndarray
        The grid, and the weight on each of its points. With sampling weights, the counts add
        up to the effective sample size.
    lower, share : ndarray
        The point below each reading, and how far the reading lies towards the next.
    """

    def __init__(self, z: Floats, step: float, noise: Noise, weights: Floats | None = None) -> None:
        self.step, self.noise = step, noise
        position = z / step
        cell = np.floor(position).astype(np.int64)
        self.share = position - cell
        first = cell.min()
        span = cell.max() - first + 2
        self._law = _laws(noise, len(z))
        key = self._law * span + (cell - first)
        used = np.zeros(key.max() + 2, dtype=bool)
        used[key] = used[key + 1] = True
        self.lower = (np.cumsum(used) - 1)[key]
        self._point_law, cell = np.divmod(np.flatnonzero(used), span)
        self.points = (cell + first) * step
        if weights is None:
            self.counts = self.total(np.ones(len(z)))
        else:
            self.counts = self.total(weights) * (weights.sum() / (weights @ weights))

    @classmethod
    def fine(cls, z: Floats, noise: Noise, weights: Floats | None = None) -> Bins:
        """Choose a step that is small beside both the readings' spread and their error."""
        sd = z.std()
        step = np.clip(np.sqrt(np.mean(noise.var)) / 8, sd / 200, sd / 20)
        return cls(z, step, noise, weights)

    def noise_at_points(self, noise: Noise) -> Noise:
        """Return the error law of each point: the average over the rows on its grid."""
        sizes = np.bincount(self._law)
        var, readings = (
            (np.bincount(self._law, value) / sizes)[self._point_law] if np.ndim(value) else value
            for value in (noise.var, noise.readings)
        )
        return Noise(var, noise.dist, readings)

    def total(self, values: Floats) -> Floats:
        """Share out one value a reading, and return the sum at each point."""
        upper, size = values * self.share, len(self.points)
        return np.bincount(self.lower, values - upper, size) + np.bincount(
            self.lower + 1, upper, size
        )

    def interpolate(self, table: Floats) -> Floats:
        """Carry values at the points (the last axis) to the readings."""
        result = np.diff(table).take(self.lower, axis=-1)
        result *= self.share
        result += table.take(self.lower, axis=-1)
        return result


def _laws(noise: Noise, nobs: int) -> Ints:
    """Number the rows by their error law, from 0 with no gaps."""
    if np.ndim(noise.var) == 0:
        return np.zeros(nobs, dtype=np.int64)
    level = np.round(np.log(noise.var / noise.var.max()) / _VARIANCE_STEP)
    return np.unique(level * (np.max(noise.readings) + 1) + noise.readings, return_inverse=True)[1]
