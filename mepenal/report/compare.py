"""`compare`, apart from its table so that importing it does not import statsmodels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mepenal.report.results import Results

if TYPE_CHECKING:
    from mepenal.report.comparison import Comparison


def compare(
    fits: Mapping[Any, Results],
    intervals: bool = False,
    alpha: float = 0.05,
    exponentiate: bool = False,
) -> Comparison:
    """Put several fits side by side.

    Parameters
    ----------
    fits : mapping
        From column headings to results.
    intervals : bool
        Whether to print intervals below the coefficients, in place of standard errors.
    alpha : float
        One minus the intervals' level.
    exponentiate : bool
        Whether to print odds, rate or mean ratios.

    Returns
    -------
    Comparison
    """
    from mepenal.report.comparison import Comparison

    if not (isinstance(fits, Mapping) and fits):
        raise TypeError("Give each fit a heading: compare({'naive': first, 'corrected': second}).")
    for label, fit in fits.items():
        if not isinstance(fit, Results):
            raise TypeError(
                f"{label!r} is a {type(fit).__name__}; pass what a model's fit() returns."
            )
    return Comparison(fits, intervals, alpha, exponentiate)
