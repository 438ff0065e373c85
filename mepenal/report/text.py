"""Numbers as a reader wants them."""

from __future__ import annotations

import math


def number(value: float, origin: float = 0.0) -> str:
    """Print four decimals, or more if a value lies near 0 or `origin`; nothing for NaN."""
    if not math.isfinite(value):
        return "" if math.isnan(value) else str(value)
    if value and not 1e-5 <= abs(value) < 1e9:
        return f"{value:.3e}"
    if abs(value) >= 1e4:
        return f"{value:.1f}"
    distance = min(abs(value), abs(value - origin))
    decimals = 2 - math.floor(math.log10(distance)) if 0 < distance < 1e-3 else 4
    return f"{value:.{min(decimals, 12)}f}"


def statistic(value: float) -> str:
    """Print a test statistic."""
    return "" if math.isnan(value) else f"{value:.2f}" if abs(value) < 1e7 else f"{value:.2e}"


def pvalue(value: float) -> str:
    """Print a p-value as journals do."""
    return "" if math.isnan(value) else "<0.001" if value < 0.001 else f"{value:.3f}"


def limits(alpha: float) -> list[str]:
    """Head the two columns of an interval."""
    return [f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]"]


def degrees(count: float, df: float) -> str:
    """Print the degrees of freedom of a chi-squared statistic or, with a finite `df`, of an F."""
    return "" if not count > 0 else f"{count:g}" + (f", {df:.0f}" if math.isfinite(df) else "")
