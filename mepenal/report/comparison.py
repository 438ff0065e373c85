"""Several fits side by side."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pandas as pd

from mepenal.display.tables import Report, TextTable, number
from mepenal.report.results import Results


def compare(
    fits: Mapping[Any, Results],
    intervals: bool | None = None,
    alpha: float = 0.05,
    exponentiate: bool = False,
) -> Comparison:
    """Put several fits side by side.

    Parameters
    ----------
    fits : mapping
        From column headings to results.
    intervals : bool, optional
        Whether to print intervals below the coefficients, in place of standard errors. By default
        they are printed if, for some fit, they are not the estimate plus or minus its margin.
    alpha : float
        One minus the intervals' level.
    exponentiate : bool
        Whether to print odds, rate or mean ratios.

    Returns
    -------
    Comparison
    """
    if not (isinstance(fits, Mapping) and fits):
        raise TypeError("Give each fit a heading: compare({'naive': first, 'corrected': second}).")
    for label, fit in fits.items():
        if not isinstance(fit, Results):
            raise TypeError(
                f"{label!r} is a {type(fit).__name__}; pass what a model's fit() returns."
            )
    if intervals is None:
        estimates = [fit.estimate for fit in fits.values()]
        intervals = any(len(each.fits) > 1 or each.reported.details.sets for each in estimates)
    return Comparison(fits, intervals, alpha, exponentiate)


class Comparison(Report):
    """A table with a column for each fit.

    Print it, or use ``as_text``, ``as_html``, ``as_latex``, ``as_csv`` or `summary_frame`.
    """

    def __init__(
        self, fits: Mapping[Any, Results], intervals: bool, alpha: float, exponentiate: bool
    ) -> None:
        frames = {label: fit.summary_frame(alpha, exponentiate) for label, fit in fits.items()}
        self._frame = pd.concat(frames, axis=1, sort=False)
        fitted = [set(fit.params.index[fit.estimate.support]) for fit in fits.values()]
        anywhere = set().union(*fitted)
        rows = []
        for name in filter(anywhere.__contains__, self._frame.index):
            cells = [
                _cells(frame, name, name in names, intervals, float(exponentiate))
                for frame, names in zip(frames.values(), fitted, strict=True)
            ]
            above, below = zip(*cells, strict=True)
            rows += [[name, *above], ["", *below]]
        footers = [_footer(fit) for fit in fits.values()]
        footer = [[label, *(each[label] for each in footers)] for label in footers[0]]
        header = [
            "",
            *(str(k) + ("" if v.converged else " (NOT CONVERGED)") for k, v in fits.items()),
        ]

        notes = [
            f"{100 * (1 - alpha):g}% intervals are in brackets."
            if intervals
            else "Standard errors are in parentheses."
        ]
        if exponentiate:
            notes[0] = "Coefficients are exponentiated. " + notes[0]
        if any(footer["Penalty"] != "none" for footer in footers):
            notes[0] += " Terms that no fit kept are not shown."
        for label, fit in fits.items():
            notes += [f"{label}: {text}" for text in fit.description.remarks if "as given" in text]
        for label, fit in fits.items():
            notes += [f"{label}: {doubt}" for doubt in fit.description.doubts]
        table = TextTable(rows + footer, header, rule_after=len(rows))
        super().__init__("Comparison of fits", [table], notes)

    def summary_frame(self) -> pd.DataFrame:
        """Return each fit's `Results.summary_frame` under its label, as numbers."""
        return self._frame.copy()


def _cells(
    frame: pd.DataFrame, name: str, fitted: bool, intervals: bool, origin: float
) -> tuple[str, str]:
    if not fitted:
        return "dropped" if name in frame.index and pd.notna(frame.at[name, "coef"]) else "", ""
    row: Any = frame.loc[name]
    if pd.isna(row["std_err"]):
        below = ""
    elif intervals:
        below = f"[{number(row['lower'], origin)}, {number(row['upper'], origin)}]"
    else:
        below = f"({number(row['std_err'])})"
    return number(row["coef"], origin), below


def _footer(fit: Results) -> dict[str, str]:
    return {
        "Model": fit.description.model,
        "Outcome": fit.model.endog_names,
        "Rows": f"{fit.nobs:,}",
        "Penalty": fit.description.penalty,
        "Standard errors": fit.sampling.name,
    }
