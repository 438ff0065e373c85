"""The printed account of a fit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from mepenal.report.tables import Report, TextTable, limits, number, pvalue, statistic

if TYPE_CHECKING:
    from mepenal.report.results import Results

# Longer lists and formulas are cut short, so that the head of a summary stays readable.
_MOST_NAMES = 30
_LONGEST_FORMULA = 600

_COVARIANCES = {
    "HC0": "robust (HC0)",
    "HC1": "robust (HC1)",
    "nonrobust": "classical (nonrobust)",
    "cluster": "cluster-robust",
}


class Description(NamedTuple):
    """All that a summary says beside the coefficients, as text."""

    title: str
    facts: list[list[str]]
    tests: list[list[str]]
    notes: list[str]


def describe(results: Results) -> Description:
    """Put a fit into words."""
    title = f"{type(results.model).__name__} regression results"
    if not results.converged:
        title += " (NOT CONVERGED)"
    facts = {**_data_facts(results), **_fit_facts(results), **results.estimate.facts}
    lines = [[label, str(text)] for label, text in facts.items() if text]
    return Description(title, lines, [], _notes(results))


def summarise(results: Results, alpha: float, exponentiate: bool) -> Report:
    """Lay out the description round the table of coefficients."""
    description = results.description
    tables, notes = [TextTable(description.facts)], list(description.notes)
    frame = results.summary_frame(alpha, exponentiate).iloc[results.estimate.support]
    if len(frame):
        ratio = (results.model.family.ratio or "exp(coef)") if exponentiate else None
        tables.append(coefficient_table(frame, alpha, results.use_t, ratio))
    if description.tests:
        tables.append(TextTable(description.tests, ["Instruments", "statistic", "df", "p-value"]))
    if exponentiate:
        notes.append(
            "Coefficients and limits are exponentiated, so the intercept is a baseline and not a "
            "ratio. Standard errors are by the delta method."
        )
    return Report(description.title, tables, notes)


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


def listing(names: Sequence[str]) -> str:
    """Join names, and count those past the first few."""
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more:,} more" if more > 0 else "")


def _data_facts(results: Results) -> dict[str, str | None]:
    design, family = results.model.design, results.model.family
    formula = " ".join((design.formula or "").split())
    if len(formula) > _LONGEST_FORMULA:
        formula = formula[:_LONGEST_FORMULA] + " ..."
    event = "" if design.event is None else f" (event: {design.event})"
    return {
        "Formula": formula,
        "Outcome": design.endog_name + event,
        "Family": f"{family.name}, {family.link} link",
        "Mismeasured": listing(design.mismeasured.names),
        "Instruments": listing(design.instrument_terms.names),
        "Rows": f"{results.nobs:,} used, {design.n_dropped:,} dropped",
        "Weights": None if design.weights is None else "sampling weights",
        "Offset": None if design.offset is None else "included",
        "Clusters": f"{results.n_groups:,}" if results.n_groups else None,
    }


def _fit_facts(results: Results) -> dict[str, str | None]:
    options, estimate, terms = results.options, results.estimate, results.model.design.terms
    facts: dict[str, str | None] = {"Penalty": "none"}
    if options.penalty is not None:
        level = "" if estimate.alpha is None else f", alpha = {estimate.alpha:.4g}"
        chosen = f", chosen by {estimate.criterion}" if estimate.criterion else ""
        dropped = np.ones(len(terms), dtype=bool)
        dropped[terms.of_column[estimate.support]] = False
        kept = [terms.names[t] for t in options.keep if t or not results.model.design.intercept]
        facts = {
            "Penalty": f"{options.penalty}{level}{chosen}",
            "Estimates": "refitted without the penalty" if options.refit else "penalised",
            "Always kept": listing(kept),
            "Dropped terms": listing([terms.names[t] for t in np.flatnonzero(dropped)]) or "none",
        }
    has_errors = results.bse.notna().any()
    facts["Standard errors"] = _COVARIANCES[results.cov_type] if has_errors else "none"
    facts["Converged"] = "yes" if results.converged else "NO"
    return facts


def _notes(results: Results) -> list[str]:
    estimate, options = results.estimate, results.options
    notes = []
    if not results.converged:
        notes.append(
            "The fit did not converge. The coefficients are where the solver stopped: they are "
            "not estimates, and have no standard errors."
        )
    # Doubts come before remarks.
    notes += [note.text for note in sorted(estimate.notes, key=lambda n: n.category is None)]
    notes += results.model.design.notes
    if options.penalty is not None and results.converged:
        shrunk = "" if options.refit else ", and do not allow for the penalty's bias"
        notes.append(
            f"Intervals and p-values take the selection as given{shrunk}. "
            "debiased() and bootstrap() allow for it."
        )
    return list(dict.fromkeys(notes))
