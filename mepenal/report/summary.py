"""The printed account of a fit."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from mepenal.display.tables import (
    Report,
    TextTable,
    estimate_table,
    limits,
    number,
)
from mepenal.fitting.estimate import Estimate
from mepenal.inference.coefficients import Coefficients
from mepenal.inference.contrasts import Contrasts
from mepenal.inference.diagnostics import TEST_HEADER, FirstStageResults
from mepenal.inputs import messages
from mepenal.linalg.arrays import Ints
from mepenal.report.adapters import clusters_text

# A longer formula is cut short, so that the head of a summary stays readable.
_LONGEST_FORMULA = 600
_MOST_DROPPED = 20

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
    dropped : list of int
        The dropped columns whose estimates with all the terms in are shown.
    """

    model: str
    penalty: str
    facts: list[list[str]]
    tests: list[list[str]]
    doubts: list[str]
    remarks: list[str]
    dropped: Sequence[int] = ()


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
    elif options.penalty is not None and not options.all_terms:
        shrunk = "" if options.refit else ", and do not allow for the penalty's bias"
        remarks.append(f"Intervals and p-values take the selection as given{shrunk}.")
    elif len(estimate.fits) > 1:
        remarks.append(
            f"Intervals and p-values hold in both the selected fit and {_reference_name(estimate)},"
            " and so allow for the selection. 'given sel.' is the standard error that does not."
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
        _dropped_columns(results),
    )


def summarise(
    results: Coefficients, description: Description, alpha: float, exponentiate: bool
) -> Report:
    """Lay out the description round the table of coefficients."""
    tables, notes = [TextTable(description.facts)], description.doubts + description.remarks
    estimate, frame = results.estimate, results.summary_frame(alpha, exponentiate)
    ratio = (results.model.family.ratio or "exp(coef)") if exponentiate else None
    if len(estimate.support):
        names, figures = frame.index[estimate.support], frame.to_numpy()[estimate.support]
        if len(estimate.fits) > 1 and estimate.cov is not None:
            given = estimate.cov.bse * (figures[:, 0] if exponentiate else 1.0)
            figures = np.column_stack([figures, given])
        heads = ratio or "coef", "t" if results.use_t else "z"
        tables.append(estimate_table(names, figures, alpha, *heads, origin=float(exponentiate)))
        if np.isinf(figures[:, 4:6][np.isfinite(figures[:, 1])]).any():
            notes.append(
                "An infinite limit means that the data do not bound the coefficient on that side, "
                "so do not rely on its standard error."
            )
    if description.dropped:
        tables.append(_dropped_table(results, np.array(description.dropped), alpha, ratio))
    if description.tests:
        tables.append(TextTable(description.tests, TEST_HEADER))
    if exponentiate:
        baseline = ", so the intercept is a baseline and not a ratio" * results.has_intercept
        notes.append(
            f"Coefficients and limits are exponentiated{baseline}. Standard errors are by the "
            "delta method."
        )
    state = "" if results.converged else " (NOT CONVERGED)"
    return Report(f"{description.model} results{state}", tables, notes)


def _dropped_table(
    results: Coefficients, columns: Ints, alpha: float, ratio: str | None
) -> TextTable:
    """Print what the fit with all the terms says of some dropped columns."""
    reference = results.estimate.reported
    claim = Contrasts.coefficients(reference, columns).claims[-1]
    figures = np.column_stack([claim.effect, *claim.limits(alpha)])
    with np.errstate(over="ignore"):
        figures = figures if ratio is None else np.exp(figures)
    names = results.model.exog_names
    rows = [
        [names[column], *(number(value, float(ratio is not None)) for value in values)]
        for column, values in zip(columns.tolist(), figures.tolist(), strict=True)
    ]
    title = "Dropped, " + ("by double selection" if reference.separate else "with all terms in")
    return TextTable(rows, [title, ratio or "coef", *limits(alpha)])


def _dropped_columns(results: Coefficients) -> list[int]:
    """Choose the protected ones, and then those whose estimates are furthest from zero."""
    estimate, design, options = results.estimate, results.model.design, results.options
    reference = estimate.reported
    if reference.cov is None or len(estimate.fits) == 1:
        return []
    dropped = ~np.isin(reference.support, estimate.support)
    columns = reference.support[dropped]
    protect = design.protected_terms(options.keep) if options.protect is None else options.protect
    shown = np.isin(design.terms.of_column[columns], protect)
    if not reference.separate:
        sizes = np.abs(reference.params[columns]) / (reference.cov.bse[dropped] + 1e-300)
        shown[np.argsort(-sizes)[:_MOST_DROPPED]] = True
    return columns[shown].tolist()


def _reference_name(estimate: Estimate) -> str:
    return "that of double selection" if estimate.reported.separate else "the fit with all terms"


def _data_facts(results: Coefficients) -> dict[str, str | None]:
    design, family = results.model.design, results.model.family
    formula = " ".join((design.formula or "").split())
    if len(formula) > _LONGEST_FORMULA:
        formula = formula[:_LONGEST_FORMULA] + " ..."
    event = "" if design.event is None else f" (event: {design.event})"
    follow_up = design.follow_up
    strata = follow_up and design.encoder.strata
    return {
        "Formula": formula,
        "Outcome": design.endog_name + event,
        "Family": f"{family.name}, "
        + (f"{follow_up.ties.title()} ties" if follow_up else f"{family.link} link"),
        "Mismeasured": listing(design.mismeasured.names),
        "Instruments": listing(design.instrument_terms.names),
        "Rows": f"{results.nobs:,} used, {design.n_dropped:,} dropped",
        "Events": f"{int(design.endog.sum()):,}" if follow_up else None,
        "Hazard strata": f"{len(strata.levels):,}" if strata else None,
        "Weights": None if design.weights is None else "sampling weights",
        "Offset": None if design.offset is None else "included",
        "Clusters": clusters_text(results),
        "Absorbed": design.absorbed and str(design.absorbed),
    }


def _fit_facts(results: Coefficients) -> dict[str, str | None]:
    options, estimate, terms = results.options, results.estimate, results.model.design.terms
    facts: dict[str, str | None] = {"Penalty": "none"}
    if options.penalty is not None:
        level = "" if estimate.alpha is None else f", alpha = {estimate.alpha:.4g}"
        chosen = f", chosen by {estimate.criterion}" if estimate.criterion else ""
        dropped = np.ones(len(terms), dtype=bool)
        dropped[terms.of_column[estimate.support]] = False
        dropped[terms.of_column[np.isnan(estimate.params)]] = False
        kept = [terms.names[t] for t in options.keep if t or not results.model.design.intercept]
        facts = {
            "Penalty": f"{options.penalty}{level}{chosen}" if options.chosen is None else "none",
            "Terms": None if options.chosen is None else "those that the corrected fit selected",
            "Estimates": "refitted without the penalty" if options.refit else "penalised",
            "Always kept": listing(kept),
            "Dropped terms": listing(compress(terms.names, dropped.tolist())) or "none",
        }
    reported = estimate.reported
    facts["Standard errors"] = "none"
    if reported.cov is not None:
        sampling = results.sampling if np.ndim(reported.cov.df) else results.sampling.textbook()
        among = "by double selection" if reported.separate else "with all terms in"
        facts["Standard errors"] = sampling.label + f", {among}" * (len(estimate.fits) > 1)
        floored = any(each.inner.any() for each in reported.cov.floors)
        plain = "Wald" + ", widened to hold the adjusted jackknife's" * floored
        facts["Intervals"] = "; ".join(each.label for each in reported.details.sets) or plain
    for name, label in ("rsquared", "R-squared"), ("rsquared_within", "Within R-squared"):
        if hasattr(results, name):
            facts[label] = f"{getattr(results, name):.3f}"
    facts["Converged"] = "yes" if results.converged else "NO"
    return facts
