"""The symmetric multivariate Laplace distribution."""

from typing import Any

import numpy as np

from mepenal.linalg.arrays import Floats


class FrozenLaplace:
    """A multivariate Laplace distribution with fixed `mean` and `cov`."""

    def __init__(self, mean: Any = None, cov: Any = 1, seed: Any = None) -> None:
        cov = np.asarray(cov, dtype=float)
        if mean is None:
            mean = np.zeros(len(cov) if cov.ndim else 1)
        self.mean = np.atleast_1d(np.asarray(mean, dtype=float))
        self.dim = len(self.mean)
        if self.mean.ndim != 1 or cov.shape not in ((), (self.dim,), (self.dim, self.dim)):
            raise ValueError(f"mean has the shape {self.mean.shape}, and cov {cov.shape}.")
        self.cov = cov if cov.ndim == 2 else cov * np.eye(self.dim)
        if not np.allclose(self.cov, self.cov.T, atol=1e-12 * np.abs(self.cov).max()):
            raise ValueError("cov must be finite and symmetric.")
        # LinAlgError, a ValueError, says that cov is not positive definite.
        self._root = np.linalg.cholesky(self.cov)
        self._rng = np.random.default_rng(seed)

    def logpdf(self, x: Any) -> Floats:
        """Return the log density at points along the last axis of `x`."""
        from scipy.special import kve

        x = np.asarray(x, dtype=float)
        if self.dim == 1 and (x.ndim < 2 or x.shape[-1] != 1):
            x = x[..., None]
        if x.shape[-1:] != (self.dim,):
            raise ValueError(f"The last axis of x must have length {self.dim}; x is {x.shape}.")
        whitened = (x - self.mean) @ np.linalg.inv(self._root).T
        radius = np.sqrt(2 * (whitened**2).sum(axis=-1))
        log_scale = np.log(self._root.diagonal()).sum()
        if self.dim == 1:
            return -radius - np.log(2) / 2 - log_scale
        order = self.dim / 2 - 1
        # kve is NaN past 1e9, where the exponential factor alone matters.
        safe = np.where(radius == 0, 1, np.minimum(radius, 1e9))
        bessel = np.log(kve(order, safe)) - radius - order * np.log(safe / 2)
        constant = np.log(2) - self.dim / 2 * np.log(2 * np.pi) - log_scale
        return np.where(radius == 0, np.inf, bessel + constant)[()]

    def pdf(self, x: Any) -> Floats:
        """Return the density at points along the last axis of `x`."""
        return np.exp(self.logpdf(x))

    def rvs(self, size: int | tuple[int, ...] = 1, random_state: Any = None) -> Floats:
        """Draw points; as in SciPy, axes of length 1 are dropped."""
        rng = self._rng if random_state is None else np.random.default_rng(random_state)
        normal = rng.standard_normal((*np.atleast_1d(size), self.dim)) @ self._root.T
        mixing = rng.standard_exponential((*normal.shape[:-1], 1))
        return (self.mean + np.sqrt(mixing) * normal).squeeze()[()]


class MultivariateLaplace:
    """The law with characteristic function ``exp(i mean'u) / (1 + u' cov u / 2)``.

    It is a normal vector times the square root of an exponential variable, so a diagonal `cov`
    does not make its components independent. In two or more dimensions the density is infinite
    at the mean. Use it as you would `scipy.stats.multivariate_normal`: call its methods with
    `mean` and `cov`, or call it to fix them.

    Examples
    --------
    >>> from mepenal.errors import multivariate_laplace
    >>> law = multivariate_laplace([0, 0], [[1, 0.4], [0.4, 0.8]])
    >>> print(f"{law.pdf([0.5, -0.3]):.6f}")
    0.139158
    """

    def __call__(self, mean: Any = None, cov: Any = 1, seed: Any = None) -> FrozenLaplace:
        return FrozenLaplace(mean, cov, seed)

    def logpdf(self, x: Any, mean: Any = None, cov: Any = 1) -> Floats:
        """Return the log density at points along the last axis of `x`."""
        return FrozenLaplace(mean, cov).logpdf(x)

    def pdf(self, x: Any, mean: Any = None, cov: Any = 1) -> Floats:
        """Return the density at points along the last axis of `x`."""
        return FrozenLaplace(mean, cov).pdf(x)

    def rvs(
        self,
        mean: Any = None,
        cov: Any = 1,
        size: int | tuple[int, ...] = 1,
        random_state: Any = None,
    ) -> Floats:
        """Draw points."""
        return FrozenLaplace(mean, cov).rvs(size, random_state)


multivariate_laplace = MultivariateLaplace()
