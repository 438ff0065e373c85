"""The distribution that a Wald statistic is referred to."""

from __future__ import annotations

from typing import Any

import numpy as np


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
