"""A fit, put into words."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mepenal.design import messages

if TYPE_CHECKING:
    from mepenal.report.results import Results

# A longer formula is cut short, so that the head of a summary stays readable.
_LONGEST_FORMULA = 600

listing = partial(messages.listing, most=40)

_COVARIANCES = {
    "HC0": "robust (HC0)",
    "HC1": "robust (HC1)",
    "nonrobust": "classical (nonrobust)",
    "cluster": "cluster-robust",
}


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


def describe(results: Results) -> Description:
    """Put a fit into words."""
    estimate, options = results.estimate, results.options
    facts = {**_data_facts(results), **_fit_facts(results), **estimate.facts}
    doubts = [note.text for note in estimate.notes if note.category is not None]
    remarks = [note.text for note in estimate.notes if note.category is None]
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
    if results.first_stage is not None:
        tests = results.first_stage.test_rows()
        doubts += results.first_stage.doubts()
    return Description(
        type(results.model).__name__,
        str(options.penalty) if options.penalty is not None else "none",
        [[label, str(text)] for label, text in facts.items() if text],
        tests,
        list(dict.fromkeys(doubts)),
        list(dict.fromkeys(remarks)),
    )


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
