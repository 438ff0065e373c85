"""Wald statistics: the covariance behind them, and their reference distributions."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.core.linalg import cholesky, cholesky_solve


class CovarianceType(NamedTuple):
    """A kind of standard errors, and all that inference needs to know of it."""

    name: str

    @property
    def classical(self) -> bool:
        """Whether the errors rest on the model's variance."""
        return self.name == "nonrobust"

    @property
    def clustered(self) -> bool:
        """Whether they allow for clusters."""
        return self.name == "cluster"

    def __str__(self) -> str:
        kind = "classical" if self.classical else "robust"
        return "cluster-robust" if self.clustered else f"{kind} ({self.name})"

    def df(self, n_groups: int | None, df_resid: float) -> float:
        """Return the second degrees of freedom of an F test; infinite where it is asymptotic."""
        if self.clustered and n_groups:
            return n_groups - 1
        return df_resid if self.classical else np.inf


class Statistic(NamedTuple):
    """A test's outcome. It is an F statistic if `df_denom` is a number, and else chi-squared."""

    statistic: float = np.nan
    df: float = np.nan
    df_denom: float = np.nan
    pvalue: float = np.nan

    @classmethod
    def f(cls, wald: float, count: int, df_denom: float) -> Statistic:
        """Refer a Wald statistic, over its number of restrictions, to the F distribution."""
        return cls(wald / count, count, df_denom, float(wald_pvalue(wald, count, df_denom)))


def check_alpha(alpha: float) -> None:
    """Refuse a significance level that is no probability."""
    if not 0 < alpha < 1:
        raise ValueError(f"alpha is {alpha}; it must lie between 0 and 1 (0.05 for 95% intervals).")


def critical_value(alpha: float, df: float = np.inf) -> float:
    """Return the two-sided critical value of Student's t, which is the normal at infinite `df`."""
    from scipy.special import ndtri, stdtrit

    check_alpha(alpha)
    return -float(ndtri(alpha / 2) if np.isinf(df) else stdtrit(df, alpha / 2))


def wald_pvalue(wald: Any, count: int, df: float = np.inf) -> Any:
    """Return the p-value of a Wald statistic for `count` restrictions, by F or chi-squared."""
    from scipy.special import chdtrc, fdtrc

    return chdtrc(count, wald) if np.isinf(df) else fdtrc(count, df, wald / count)


def wald(coef: Floats, cov: Floats) -> float:
    """Return ``coef' inv(cov) coef``, within the span of `cov` if that is singular."""
    factor = cholesky(cov)
    if factor is not None and factor.diagonal().min() > 1e-6 * factor.diagonal().max():
        return float(coef @ cholesky_solve(factor, coef))
    return float(coef @ np.linalg.pinv(cov, 1e-12, hermitian=True) @ coef)
