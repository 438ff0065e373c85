"""Data from a generalised linear model whose covariates are measured with error."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike
from scipy.special import gammaincinv, ndtr

from mepenal.linalg.arrays import Floats, Ints
from mepenal.outcomes.families import get_family
from mepenal.simulate.draw import Draw

Sampler = Callable[[Generator, tuple[int, ...]], Floats]

# Each has mean 0 and variance 1. "skewed" is a chi-squared on 4 degrees of freedom.
_DISTRIBUTIONS: dict[str, Sampler] = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "laplace": lambda rng, shape: rng.laplace(scale=np.sqrt(0.5), size=shape),
    "skewed": lambda rng, shape: (rng.chisquare(4, shape) - 4) / np.sqrt(8),
}


@dataclass(frozen=True, kw_only=True)
class MeasurementError:
    """A generalised linear model in which some covariates are measured with error.

    Calling it with a seed or generator gives a `Draw`. The exact covariates z and the
    instruments w are standard normal, and::

        x  = w @ loadings + z @ leak + u
        x* = x + error
        E(y | x, z) = g(intercept + x @ x_params + z @ z_params)

    For ``family="cox"`` that mean is a constant hazard, rows are censored uniformly between 0.5
    and 1, and the intercept only sets the share of events.

    Under Berkson error the first line gives x*, and ``x = x* + error``.

    Parameters
    ----------
    n : int, default 200
        The number of rows.
    family : str or family, default "gaussian"
        As the models take it.
    intercept : float or None, default 0
        None leaves it out of the model.
    x_params : sequence of float, default (1,)
        One slope for each mismeasured covariate.
    z_params : sequence of float
        The slopes of the first exact covariates; the rest are zero.
    n_exact, n_instruments : int, optional
        By default, as many as `z_params` and `x_params` have entries.
    rho : float, default 0
        The exact covariates form a chain with the correlations ``rho ** abs(i - j)``.
    positions : sequence of int, optional
        Where in that chain each instrument stands, counting from 0. By default the instruments
        are independent of z and of each other.
    flipped : bool, default False
        Whether to change the instruments' sign, and so that of their correlation with z.
    loadings : float or array_like, default 1
        One row an instrument and one column a mismeasured covariate; missing rows are zero.
        A number is the effect of the first instrument on the first covariate, and so on.
    leak : array_like
        The effect of the first exact covariates (rows) on x; a vector acts on every x alike.
    u_var, error_var : float or array_like, default 1
        A variance, one for each mismeasured covariate, or a covariance matrix.
    u_dist, error_dist : {"normal", "laplace", "skewed"} or callable, default "normal"
        A callable takes a generator and a shape, and draws with mean 0 and variance 1.
    berkson : bool, default False
        Whether the error is of Berkson's kind.
    dispersion : float, optional
        Gaussian: the error's variance (1 by default). Gamma: the squared coefficient of variation
        (0.5). Poisson: the variance is ``mean + dispersion * mean**2`` (0).
    clusters : int, optional
        The number of clusters, of about equal size.
    icc : float, default 0.5
        With clusters, the correlation within them of z, w, u and the outcome's noise (through a
        normal copula, so that the model for the mean still holds).

    Examples
    --------
    >>> from mepenal.simulate import MeasurementError
    >>> design = MeasurementError(family="poisson", x_params=[0.5], z_params=[0.3, 0])
    >>> list(design(rng=1).frame())
    ['y', 'x1', 'z1', 'z2', 'w1', 'true_x1']
    """

    n: int = 200
    family: Any = "gaussian"
    intercept: float | None = 0.0
    x_params: Sequence[float] = (1.0,)
    z_params: Sequence[float] = ()
    n_exact: int | None = None
    n_instruments: int | None = None
    rho: float = 0.0
    positions: Sequence[int] | None = None
    flipped: bool = False
    loadings: ArrayLike = 1.0
    leak: ArrayLike = ()
    u_var: ArrayLike = 1.0
    error_var: ArrayLike = 1.0
    u_dist: str | Sampler = "normal"
    error_dist: str | Sampler = "normal"
    berkson: bool = False
    dispersion: float | None = None
    clusters: int | None = None
    icc: float = 0.5

    def __post_init__(self) -> None:
        p, k, q = self._widths
        places = set(range(k + q)).intersection(() if self.positions is None else self.positions)
        checks = {
            "n must be at least 1": self.n >= 1,
            "rho must lie between -1 and 1": abs(self.rho) <= 1,
            "icc must lie between 0 and 1": 0 <= self.icc <= 1,
            "clusters must lie between 1 and n": self.clusters is None
            or 1 <= self.clusters <= self.n,
            "dispersion must not be negative": (self.dispersion or 0) >= 0,
            "binary and survival outcomes have no dispersion": self.dispersion is None
            or _OUTCOMES[get_family(self.family).name] not in (_binary, _survival),
            "z_params and leak need at most n_exact entries": k
            >= max(len(self.z_params), len(np.asarray(self.leak))),
            "loadings needs at most n_instruments rows": np.ndim(self.loadings) == 0
            or len(np.asarray(self.loadings)) <= q,
            f"positions needs {q} different places below {k + q}": self.positions is None
            or len(places) == len(self.positions) == q,
        }
        for requirement, met in checks.items():
            if not met:
                raise ValueError(f"Invalid design: {requirement}.")
        get_family(self.family)
        for variance, dist in (self.u_var, self.u_dist), (self.error_var, self.error_dist):
            _root(variance, p)
            _sampler(dist)

    @property
    def _widths(self) -> tuple[int, int, int]:
        """The numbers of mismeasured covariates, exact covariates and instruments."""
        p = len(self.x_params)
        k = len(self.z_params) if self.n_exact is None else self.n_exact
        return p, k, p if self.n_instruments is None else self.n_instruments

    def __call__(self, rng: int | Generator | None = None) -> Draw:
        """Draw one data set."""
        rng = np.random.default_rng(rng)
        p, k, q = self._widths
        groups = None if self.clusters is None else np.arange(self.n) * self.clusters // self.n
        z, w = self._covariates(rng, groups)
        loadings = np.asarray(self.loadings, dtype=float)
        if loadings.ndim == 0:
            loadings = loadings * np.eye(q, p)
        u = self._noise(rng, groups, p, self.u_dist).T @ _root(self.u_var, p)
        latent = _effect(w, loadings) + _effect(z, self.leak) + u
        error_root = _root(self.error_var, p)
        measured = latent + self._noise(rng, None, p, self.error_dist).T @ error_root
        if self.berkson:
            latent, measured = measured, latent
        eta = (self.intercept or 0) + latent @ self.x_params + _effect(z, self.z_params)[:, 0]
        fitted = self.intercept is not None and not get_family(self.family).survival
        constant = [self.intercept or 0] * fitted
        padding = np.zeros(k - len(self.z_params))
        return Draw(
            endog=self._outcome(rng, groups, eta),
            params=np.concatenate([constant, self.x_params, self.z_params, padding]),
            exog=z if k else None,
            mismeasured=measured if p else None,
            instruments=w if q else None,
            latent=latent if p else None,
            error_var=(error_root**2).sum(axis=0),
            groups=groups,
            family=self.family,
            intercept=fitted,
        )

    def _noise(
        self,
        rng: Generator,
        groups: Ints | None,
        count: int,
        dist: str | Sampler = "normal",
    ) -> Floats:
        """Draw independent variables of variance 1, one a row."""
        sample = _sampler(dist)
        own = sample(rng, (count, self.n))
        if groups is None:
            return own
        shared = sample(rng, (count, groups[-1] + 1))[:, groups]
        return np.sqrt(1 - self.icc) * own + np.sqrt(self.icc) * shared

    def _covariates(self, rng: Generator, groups: Ints | None) -> tuple[Floats, Floats]:
        _, k, q = self._widths
        variables = self._noise(rng, groups, k + q)
        if self.positions is None:
            z, w = autoregression(variables[:k], self.rho), variables[k:]
        else:
            places = list(self.positions)
            chain = autoregression(variables, self.rho)
            z, w = np.delete(chain, places, axis=0), chain[places]
        return z.T, -w.T if self.flipped else w.T

    def _outcome(self, rng: Generator, groups: Ints | None, eta: Floats) -> Floats:
        family = get_family(self.family)
        normal = None if groups is None else self._noise(rng, groups, 1)[0]
        dispersion = () if self.dispersion is None else (self.dispersion,)
        return _OUTCOMES[family.name](rng, family.mean(eta), normal, *dispersion)


# Each of these draws outcomes round their means. In clusters the outcomes are instead the quantiles
# at some correlated `normal` scores.


def _gaussian(rng: Generator, mean: Floats, normal: Floats | None, dispersion: float = 1) -> Floats:
    return mean + np.sqrt(dispersion) * (rng.normal(size=len(mean)) if normal is None else normal)


def _binary(rng: Generator, mean: Floats, normal: Floats | None) -> Floats:
    events = rng.random(len(mean)) < mean if normal is None else ndtr(normal) > 1 - mean
    return events.astype(float)


def _gamma(rng: Generator, mean: Floats, normal: Floats | None, dispersion: float = 0.5) -> Floats:
    if not dispersion:
        return mean
    if normal is None:
        return mean * rng.gamma(1 / dispersion, dispersion, len(mean))
    return gammaincinv(1 / dispersion, ndtr(normal)) * (mean * dispersion)


def _count(rng: Generator, mean: Floats, normal: Floats | None, dispersion: float = 0) -> Floats:
    if normal is None:
        return rng.poisson(_gamma(rng, mean, None, dispersion)).astype(float)
    from scipy import stats

    if not dispersion:
        return stats.poisson.ppf(ndtr(normal), mean)
    return stats.nbinom.ppf(ndtr(normal), 1 / dispersion, 1 / (1 + mean * dispersion))


def _survival(rng: Generator, mean: Floats, normal: Floats | None) -> Floats:
    time, end = _gamma(rng, 1 / mean, normal, 1), rng.uniform(0.5, 1, len(mean))
    return np.column_stack([np.minimum(time, end), time <= end])


_OUTCOMES: dict[str, Callable[..., Floats]] = {
    "gaussian": _gaussian,
    "binomial": _binary,
    "poisson": _count,
    "gamma": _gamma,
    "cox": _survival,
}


def _effect(columns: Floats, slopes: ArrayLike) -> Floats:
    """Multiply the first columns by a matrix, or by a vector taken as one column."""
    matrix = np.asarray(slopes, dtype=float)
    return columns[:, : len(matrix)] @ (matrix[:, None] if matrix.ndim == 1 else matrix)


def _root(variance: ArrayLike, size: int) -> Floats:
    """Return R such that R'R is the covariance."""
    given = np.asarray(variance, dtype=float)
    if given.shape == (size, size):
        return np.linalg.cholesky(given).T
    if given.shape not in ((), (size,)) or not np.all(given >= 0):
        raise ValueError(
            f"Invalid design: give one variance, {size} of them or a {size} x {size} matrix, with "
            f"none negative, not {variance!r}."
        )
    return np.eye(size) * np.sqrt(given)


def autoregression(variables: Floats, rho: float) -> Floats:
    """Turn independent rows into a first-order autoregression, in place."""
    variables[1:] *= np.sqrt(1 - rho**2)
    for previous, current in pairwise(variables):
        current += rho * previous
    return variables


def _sampler(dist: str | Sampler) -> Sampler:
    """Return the function that draws from a named distribution."""
    if callable(dist):
        return dist
    if dist not in _DISTRIBUTIONS:
        raise ValueError(
            f"Unknown distribution {dist!r}: use {list(_DISTRIBUTIONS)} or a callable."
        )
    return _DISTRIBUTIONS[dist]
