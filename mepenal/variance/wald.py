"""Wald statistics and their reference distributions."""

from typing import Any, NamedTuple

import numpy as np

from mepenal.linalg.arrays import Floats
from mepenal.linalg.dense import cholesky, cholesky_solve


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


def critical_value(alpha: Any, df: Any = np.inf) -> Any:
    """Return two-sided critical values of Student's t, which is the normal at infinite `df`."""
    from scipy.special import ndtri, stdtrit

    return -np.where(np.isinf(df), ndtri(alpha / 2), stdtrit(np.minimum(df, 1e9), alpha / 2))


def wald_pvalue(wald: Any, count: float, df: Any = np.inf) -> Any:
    """Return the p-values of Wald statistics for `count` restrictions, by F or chi-squared."""
    from scipy.special import chdtrc, fdtrc

    student = fdtrc(count, np.minimum(df, 1e9), wald / count)
    return np.where(np.isinf(df), chdtrc(count, wald), student)[()]


def wald(coef: Floats, cov: Floats) -> float:
    """Return ``coef' inv(cov) coef``, within the span of `cov` if that is singular."""
    factor = cholesky(cov)
    if factor is not None and factor.diagonal().min() > 1e-6 * factor.diagonal().max():
        return float(coef @ cholesky_solve(factor, coef))
    return float(coef @ np.linalg.pinv(cov, 1e-12, hermitian=True) @ coef)
