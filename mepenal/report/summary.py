"""The printed account of a fit."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pandas as pd

from mepenal.report.first_stage import TEST_HEADER
from mepenal.report.tables import Report, TextTable
from mepenal.report.text import limits, number, pvalue, statistic

if TYPE_CHECKING:
    from mepenal.report.results import Results


def summarise(results: Results, alpha: float, exponentiate: bool) -> Report:
    """Lay out the description round the table of coefficients."""
    description = results.description
    tables, notes = [TextTable(description.facts)], description.doubts + description.remarks
    frame = results.summary_frame(alpha, exponentiate).iloc[results.estimate.support]
    if len(frame):
        ratio = (results.model.family.ratio or "exp(coef)") if exponentiate else None
        tables.append(coefficient_table(frame, alpha, results.use_t, ratio))
    if description.tests:
        tables.append(TextTable(description.tests, TEST_HEADER))
    if exponentiate:
        notes.append(
            "Coefficients and limits are exponentiated, so the intercept is a baseline and not a "
            "ratio. Standard errors are by the delta method."
        )
    state = "" if results.converged else " (NOT CONVERGED)"
    return Report(f"{description.model} results{state}", tables, notes)


def coefficient_table(
    frame: pd.DataFrame, alpha: float, use_t: bool, ratio: str | None = None
) -> TextTable:
    """Print a `summary_frame`; `ratio` names exponentiated coefficients."""
    origin, letter = float(ratio is not None), "t" if use_t else "z"
    rows = [
        [
            name,
            number(coef, origin),
            number(se),
            statistic(t),
            pvalue(p),
            number(lower, origin),
            number(upper, origin),
        ]
        for name, coef, se, t, p, lower, upper in frame.itertuples()
    ]
    header = ["", ratio or "coef", "std err", letter, f"P>|{letter}|", *limits(alpha)]
    return TextTable(rows, header)
