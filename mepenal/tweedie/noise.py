"""The law of one variable's error."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mepenal.exceptions import DataError
from mepenal.linalg.arrays import Floats

# The mean of more Laplace readings than this is given the shape of the mean of this many.
_MOST_READINGS = 25


@dataclass(frozen=True)
class Noise:
    """A normal error, or the mean of some Laplace errors.

    Attributes
    ----------
    var : float or ndarray
        Its variance, which may differ by row.
    dist : {"normal", "laplace"}
        The law of one reading's error.
    readings : int or ndarray
        The number of readings averaged.
    """

    var: Any
    dist: str = "normal"
    readings: Any = 1

    @classmethod
    def checked(cls, var: float, dist: str) -> Noise:
        """Check a user's arguments."""
        if dist not in ("normal", "laplace"):
            raise ValueError(f"dist must be 'normal' or 'laplace', not {dist!r}.")
        if np.ndim(var) or not 0 < var < np.inf:
            raise ValueError(f"var, the error's variance, must be one positive number, not {var}.")
        return cls(float(var), dist)

    @classmethod
    def by_row(cls, var: Floats, dist: str, readings: Any) -> Noise:
        """Describe 1 or n rows, with variances in units of the readings' own; zero is allowed."""
        var, readings = np.maximum(var, 1e-10), np.ravel(readings)
        dist = "normal" if dist == "normal" else "laplace"
        if dist == "normal" or np.ptp(readings) == 0:
            readings = readings[0]
        if len(var) == 1 and np.ndim(readings) == 0:
            return cls(var[0], dist, readings)
        return cls(var * np.ones_like(readings), dist, readings)

    @property
    def sd(self) -> Floats:
        """The standard deviation, as a column."""
        return np.sqrt(self.var).reshape(-1, 1)

    def log_kernel(self, errors: Floats) -> Floats:
        """Return the log density of a matrix of errors, up to a constant in each row."""
        if self.dist == "normal":
            return errors**2 / (-2 * self.sd**2)
        # A mean of m Laplace errors has the density exp(-u) times a Bessel polynomial in u.
        shape = self._shape()
        u = np.abs(errors) * (np.sqrt(2 * shape) / self.sd)
        if shape.max() == 1:
            return -u
        lower, polynomial = np.ones(()), 1 + u * (shape > 1)
        for m in range(3, int(shape.max()) + 1):
            added = u**2 * lower * ((shape >= m) / ((2 * m - 3) * (2 * m - 5)))
            lower, polynomial = polynomial, polynomial + added
        return np.log(polynomial) - u

    def scale_mixture(self) -> tuple[Floats, Floats]:
        """Return the variances and weights (last axis) of normals that mix to this law.

        The mean of m Laplace errors is normal given a variance that is gamma of shape m.
        """
        if self.dist == "normal":
            return self.sd**2, np.ones((1, 1))
        shape = self._shape()
        logs = np.arange(3.3, -5.0, -0.6 / np.sqrt(shape.max()))
        scales = np.exp(logs)
        weights = np.exp(shape * (logs - scales))
        # The last node stands for the geometric tail beyond it.
        weights[:, -1:] /= -np.expm1(shape * (logs[1] - logs[0]))
        weights /= weights.sum(axis=1, keepdims=True)
        return self.sd**2 * scales / (weights @ scales)[:, None], weights

    def _shape(self) -> Floats:
        return np.minimum(self.readings, _MOST_READINGS).reshape(-1, 1)


def finite(values: Any, name: str = "z") -> Floats:
    """Return a user's numbers as floats."""
    values = np.asarray(values, dtype=float)
    if not np.isfinite(values).all():
        raise DataError(f"{name} holds missing or infinite values. Drop them first.")
    return values


def checked_sample(z: Any, noise: Noise) -> Floats:
    """Return readings that have more spread than their error."""
    z = finite(z)
    if z.ndim != 1 or len(z) < 3:
        raise DataError("z must be a one-dimensional sample of at least 3 readings.")
    if z.var() <= noise.var:
        raise DataError(
            f"The error's variance, {noise.var:.4g}, is no less than that of the readings, "
            f"{z.var():.4g}, so none is left for the true values. Check var and its units."
        )
    return z
