"""Several fits side by side."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mepenal.design.design import find_terms
from mepenal.display.tables import Report, TextTable, number
from mepenal.inference.calibration import CalibrationResults
from mepenal.inference.diagnostics import FirstStageResults
from mepenal.report.adapters import STATISTICS
from mepenal.report.results import Results
from mepenal.variance.covariance import Covariance
from mepenal.variance.intervals import Claim


def compare(
    fits: Mapping[Any, Results | FirstStageResults | CalibrationResults],
    intervals: bool | None = None,
    alpha: float = 0.05,
    exponentiate: bool = False,
    *,
    terms: str | Sequence[str] | Mapping[str, str] | None = None,
    stats: str | Sequence[str] | None = None,
    stars: bool | Sequence[float] = False,
) -> Comparison:
    """Put several fits side by side.

    Parameters
    ----------
    fits : mapping
        From column headings to results, or to the ``first_stage`` of a fit.
    intervals : bool, optional
        Whether to print intervals below the coefficients, in place of standard errors. By default
        they are printed if, for some fit, they are not the estimate plus or minus its margin.
    alpha : float
        One minus the intervals' level.
    exponentiate : bool
        Whether to print odds, rate or mean ratios. A first stage stays as it is.
    terms : str, sequence of str or mapping, optional
        The terms or coefficients to show, in order; a mapping gives their labels too. The default
        is all that some fit kept.
    stats : str or sequence of str, optional
        The rows at the foot, from ``"nobs"``, ``"rsquared"``, ``"first_stage_f"``, ``"clusters"``
        and ``"absorbed"``. The default is all that some fit has, and how each was fitted.
    stars : bool or sequence of float
        The p-values below which a coefficient earns a star each. True is 0.1, 0.05 and 0.01.

    Returns
    -------
    Comparison
    """
    if not (isinstance(fits, Mapping) and fits):
        raise TypeError("Give each fit a heading: compare({'naive': first, 'corrected': second}).")
    columns: dict[Any, _Column] = {}
    for label, fit in fits.items():
        if isinstance(fit, Results):
            columns[label] = _of_results(fit, alpha, exponentiate)
        elif isinstance(fit, FirstStageResults | CalibrationResults):
            for name in (targets := fit.params.columns):
                heading = f"{label} ({name})" if len(targets) > 1 else label
                columns[heading] = _of_stage(fit, name, alpha)
        else:
            raise TypeError(
                f"{label!r} is a {type(fit).__name__}; pass what a model's fit() returns, or its "
                "first_stage."
            )
    if intervals is None:
        estimates = [fit.estimate for fit in fits.values() if isinstance(fit, Results)]
        intervals = any(len(each.fits) > 1 or each.reported.details.sets for each in estimates)
    levels = np.ravel((0.1, 0.05, 0.01) if stars is True else () if stars is False else stars)
    if levels.dtype.kind != "f" or not ((levels > 0) & (levels < 1)).all():
        raise ValueError(f"stars must be True, False or p-values between 0 and 1, not {stars!r}.")
    levels = np.unique(levels)[::-1]

    rows = []
    for name, label in _chosen(list(columns.values()), terms).items():
        above, below = zip(
            *(each.cells(name, intervals, levels) for each in columns.values()), strict=True
        )
        rows += [[label, *above], ["", *below]]
    footer = _footer(list(columns.values()), stats)
    header = ["", *(f"{label}{each.flag}" for label, each in columns.items())]
    table = TextTable(rows + footer, header, rule_after=len(rows) * bool(footer))

    notes = ["Coefficients are exponentiated."] * exponentiate + [
        f"{100 * (1 - alpha):g}% intervals are in brackets."
        if intervals
        else "Standard errors are in parentheses."
    ]
    if len(levels):
        notes.append(", ".join(f"{'*' * i} p < {p:g}" for i, p in enumerate(levels, 1)) + ".")
    if terms is None and any(each.facts["Penalty"] != "none" for each in columns.values()):
        notes.append("Terms that no fit kept are not shown.")
    notes = [
        " ".join(notes),
        *(f"{k}: {text}" for k, each in columns.items() for text in each.notes),
    ]
    frame = pd.concat({label: each.frame for label, each in columns.items()}, axis=1, sort=False)
    return Comparison(table, notes, frame)


class Comparison(Report):
    """A table with a column for each fit.

    Print it, or use ``as_text``, ``as_html``, ``as_latex``, ``as_csv`` or `summary_frame`.
    """

    def __init__(self, table: TextTable, notes: Sequence[str], frame: pd.DataFrame) -> None:
        super().__init__("Comparison of fits", [table], notes)
        self._frame = frame

    def summary_frame(self) -> pd.DataFrame:
        """Return each fit's `Results.summary_frame` under its label, as numbers."""
        return self._frame.copy()


class _Column(NamedTuple):
    """All that the table says of one fit; `results` knows its terms."""

    frame: pd.DataFrame
    fitted: set[str]
    results: Any
    statistics: dict[str, str]
    facts: dict[str, str]
    notes: Sequence[str] = ()
    origin: float = 0.0
    flag: str = ""

    def cells(self, name: str, intervals: bool, levels: Any) -> tuple[str, str]:
        """Return a coefficient, and what stands below it."""
        if name not in self.fitted:
            dropped = name in self.frame.index and pd.notna(self.frame.at[name, "coef"])
            return "dropped" * dropped, ""
        row: Any = self.frame.loc[name]
        if pd.isna(row["std_err"]):
            below = ""
        elif intervals:
            below = f"[{number(row['lower'], self.origin)}, {number(row['upper'], self.origin)}]"
        else:
            below = f"({number(row['std_err'])})"
        return number(row["coef"], self.origin) + "*" * int(np.sum(row["pvalue"] < levels)), below

    def named(self, term: str) -> list[str]:
        """Return the coefficients that a name stands for."""
        if term in self.frame.index:
            return [term]
        design = self.results.model.design
        try:
            columns = design.terms.columns(*find_terms(design, term, "terms"))
        except ValueError:  # A loaded result knows only the columns' names.
            return [n for n in self.frame.index if n.startswith(f"{term}[") and ":" not in n]
        return [design.names[j] for j in columns]


def _of_results(fit: Results, alpha: float, exponentiate: bool) -> _Column:
    about = fit.description
    facts = {"Model": about.model, "Outcome": fit.model.endog_names, "Penalty": about.penalty}
    return _Column(
        fit.summary_frame(alpha, exponentiate),
        set(fit.params.index[fit.estimate.support]),
        fit,
        fit.table_statistics(),
        facts | {"Standard errors": fit.cov_type},
        [text for text in about.remarks if "as given" in text] + about.doubts,
        float(exponentiate),
        "" if fit.converged else " (NOT CONVERGED)",
    )


def _of_stage(stage: FirstStageResults | CalibrationResults, name: str, alpha: float) -> _Column:
    fit: Any = stage.results
    if isinstance(stage, FirstStageResults):
        coef, cov = stage.equation(name)
    else:
        coef = stage.params[name]
        cov = Covariance(stage.bse[name].to_numpy() ** 2, df=fit.sampling.df(len(coef)))
    claim = Claim(coef.to_numpy(), cov, np.eye(len(coef)))
    (lower, upper), pvalues = claim.limits(alpha), claim.wald_pvalues(0.0)
    figures = {"coef": coef, "std_err": cov.bse, "statistic": coef / cov.bse, "pvalue": pvalues}
    frame = pd.DataFrame(figures | {"lower": lower, "upper": upper})
    # A calibration equation rests on a substudy, and not on the fit's rows and clusters.
    statistics, outcome, errors = dict.fromkeys(STATISTICS, ""), f"true {name}", ""
    if isinstance(stage, FirstStageResults):
        strength = f"{stage.strength.at[name, 'partial_f']:.1f}".replace("nan", "")
        statistics = fit.table_statistics() | {"rsquared": "", "first_stage_f": strength}
        outcome, errors = name, fit.cov_type
    facts = {
        "Model": "First stage",
        "Outcome": outcome,
        "Penalty": "none",
        "Standard errors": errors,
    }
    return _Column(frame, set(frame.index), fit, statistics, facts)


def _chosen(columns: Sequence[_Column], terms: Any) -> dict[str, str]:
    """Return the coefficients to show, with their labels."""
    if terms is None:
        kept = set().union(*(each.fitted for each in columns))
        return {name: name for each in columns for name in each.frame.index if name in kept}
    found = {}
    for term in [terms] if isinstance(terms, str) else terms:
        if not (names := [name for each in columns for name in each.named(term)]):
            raise ValueError(
                f"terms names {term!r}, which is in none of the fits; see params.index."
            )
        label = terms[term] if isinstance(terms, Mapping) else None
        for name in names:
            suffix = name.removeprefix(term) * (len(set(names)) > 1)
            found[name] = name if label is None else label + suffix
    return found


def _footer(columns: Sequence[_Column], stats: str | Sequence[str] | None) -> list[list[str]]:
    rows = {
        key: [label, *(each.statistics[key] for each in columns)]
        for key, label in STATISTICS.items()
    }
    if stats is None:
        facts = [[label, *(each.facts[label] for each in columns)] for label in columns[0].facts]
        return facts[:2] + [row for row in rows.values() if any(row[1:])] + facts[2:]
    stats = [stats] if isinstance(stats, str) else list(stats)
    if unknown := [key for key in stats if key not in rows]:
        raise ValueError(f"stats must be among {', '.join(map(repr, rows))}; not {unknown[0]!r}.")
    return [rows[key] for key in stats]
