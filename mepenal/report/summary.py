"""The printed account of a fit."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from mepenal.display.tables import Report, TextTable, limits, number, pvalue, statistic
from mepenal.inference.coefficients import Coefficients
from mepenal.inference.diagnostics import TEST_HEADER, FirstStageResults
from mepenal.inputs import messages

# A longer formula is cut short, so that the head of a summary stays readable.
_LONGEST_FORMULA = 600

listing = partial(messages.listing, most=40)


class Description(NamedTuple):
    """All that a summary says beside the coefficients. It is text, so it outlives the rows.

    Attributes
    ----------
    model, penalty : str
        Their names.
    facts : list
        The labels and phrases at the head of the summary.
    tests : list
        The rows of the table on the instruments.
    doubts, remarks : list of str
        The notes: reasons to distrust the fit, and the rest.
    """

    model: str
    penalty: str
    facts: list[list[str]]
    tests: list[list[str]]
    doubts: list[str]
    remarks: list[str]


def describe(results: Coefficients, first_stage: FirstStageResults | None) -> Description:
    """Put a fit into words."""
    estimate, options = results.estimate, results.options
    facts = {**_data_facts(results), **_fit_facts(results), **estimate.details.facts}
    doubts = [note.text for note in estimate.details.notes if note.category is not None]
    remarks = [note.text for note in estimate.details.notes if note.category is None]
    remarks += results.model.design.notes
    if not results.converged:
        doubts.insert(
            0,
            "The fit did not converge. The coefficients are where the solver stopped: they are "
            "not estimates, and have no standard errors.",
        )
    elif options.penalty is not None:
        shrunk = "" if options.refit else ", and do not allow for the penalty's bias"
        remarks.append(
            f"Intervals and p-values take the selection as given{shrunk}. "
            "debiased() and bootstrap() do not."
        )
    tests: list[list[str]] = []
    if first_stage is not None:
        tests = first_stage.test_rows()
        doubts += first_stage.doubts()
    return Description(
        type(results.model).__name__,
        str(options.penalty) if options.penalty is not None else "none",
        [[label, str(text)] for label, text in facts.items() if text],
        tests,
        list(dict.fromkeys(doubts)),
        list(dict.fromkeys(remarks)),
    )


def summarise(
    results: Coefficients, description: Description, alpha: float, exponentiate: bool
) -> Report:
    """Lay out the description round the table of coefficients."""
    tables, notes = [TextTable(description.facts)], description.doubts + description.remarks
    frame = results.summary_frame(alpha, exponentiate).iloc[results.estimate.support]
    if len(frame):
        ratio = (results.model.family.ratio or "exp(coef)") if exponentiate else None
        tables.append(_coefficient_table(frame, alpha, results.use_t, ratio))
    if description.tests:
        tables.append(TextTable(description.tests, TEST_HEADER))
    if exponentiate:
        notes.append(
            "Coefficients and limits are exponentiated, so the intercept is a baseline and not a "
            "ratio. Standard errors are by the delta method."
        )
    state = "" if results.converged else " (NOT CONVERGED)"
    return Report(f"{description.model} results{state}", tables, notes)


def _coefficient_table(
    frame: pd.DataFrame, alpha: float, use_t: bool, ratio: str | None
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


def _data_facts(results: Coefficients) -> dict[str, str | None]:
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


def _fit_facts(results: Coefficients) -> dict[str, str | None]:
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
    facts["Standard errors"] = results.sampling.label if has_errors else "none"
    facts["Converged"] = "yes" if results.converged else "NO"
    return facts
