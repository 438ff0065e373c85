"""A published table beside our two reruns of it, and how it is written out."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mepenal import simulate

# A rerun differs from the source if it is further off than this, Monte Carlo error aside.
ABSOLUTE_TOLERANCE = {"mcc": 0.05, "pdr": 0.1, "fdr": 0.1}
RELATIVE_TOLERANCE = {"mse": 0.3, "sd": 0.3, "se": 0.3}
# The default has no published figure to match, so fewer runs than the source's will do.
DEFAULT_REPLICATIONS = 500


class Row(NamedTuple):
    """One line: its labels, the design, the published figures, and the estimators to rerun."""

    labels: tuple[str, ...]
    design: Any
    published: str | None
    recipe: Any
    default: Any = None


@dataclass(frozen=True)
class Table:
    """Rows that share their metrics, each written as ``metric`` or ``metric:term``."""

    title: str
    headings: tuple[str, ...]
    metrics: tuple[str, ...]
    replications: int
    rows: list[Row]
    #: Whether to add a column for the coverage of the default's intervals.
    coverage: bool = False

    def write(self, stem, replications, n_jobs):
        """Run the table, and write it for the page and, with its Monte Carlo errors, as CSV."""
        scores = self.run(replications, n_jobs)
        lines = [self.line(place, scores) for place in range(len(self.rows))]
        link = f":download:`Monte Carlo errors <results/{stem.name}.csv>`"
        fewer = f", {DEFAULT_REPLICATIONS} for the default" * (replications > DEFAULT_REPLICATIONS)
        caption = f"{self.title}; {replications:,} replications{fewer} ({link})"
        write_rst(
            stem,
            caption,
            pd.DataFrame(lines).dropna(axis=1, how="all"),
            repeated=self.headings[:-1],
        )
        records = [
            (*self.rows[place].labels, column, metric, *figure)
            for (place, column), figures in sorted(scores.items())
            for metric, figure in figures.items()
        ]
        columns = [*self.headings, "column", "metric", "value", "mc_error"]
        frame = pd.DataFrame(records, columns=columns)
        frame.to_csv(stem.with_suffix(".csv"), index=False, float_format="%.4g")

    def run(self, replications, n_jobs):
        """Return each cell's figures. Rows with the same design see the same data."""
        estimators, fewer = defaultdict(dict), min(replications, DEFAULT_REPLICATIONS)
        for place, row in enumerate(self.rows):
            if row.recipe:
                estimators[row.design, replications][place, "recipe"] = row.recipe
            if row.default:
                estimators[row.design, fewer][place, "default"] = row.default
        wanted = [*self.metrics, "failed", *["coverage"] * self.coverage]
        terms = sorted({metric.partition(":")[2] for metric in wanted} - {""})
        scores = {}
        for (design, runs), cells in estimators.items():
            for cell, fits in simulate.replicate(design, cells, runs, n_jobs=n_jobs).items():
                found = {
                    f"{row.metric}:{row.term}".removesuffix(":all"): (row.value, row.mc_error)
                    for row in fits.score(terms).itertuples()
                }
                scores[cell] = {metric: found.get(metric, (np.nan, np.nan)) for metric in wanted}
        return scores

    def line(self, place, scores):
        row = self.rows[place]
        recipe, default = scores.get((place, "recipe")), scores.get((place, "default"))
        mark = " †" if recipe and row.published and self.differs(row.published, recipe) else ""
        line = dict(zip(self.headings, row.labels, strict=True))
        line["Published"] = joined(row.published.split()) if row.published else None
        line["Recipe"] = self.cell(recipe, mark)
        line["Default"] = self.cell(default)
        if self.coverage:
            line["Cover"] = f"{default['coverage'][0]:.0%}" if default else ""
        return line

    def cell(self, figures, mark=""):
        if figures is None:
            return ""
        failed = figures["failed"][0]
        if failed == 1:
            return "all failed" + mark
        text = joined(number(figures[metric][0], metric) for metric in self.metrics) + mark
        return f"{text} ({failed:.1%} failed)" if failed else text

    def differs(self, published, figures):
        for metric, printed in zip(self.metrics, published.split(), strict=True):
            kind, (value, error) = metric.partition(":")[0], figures[metric]
            if kind in ABSOLUTE_TOLERANCE:
                allowed = ABSOLUTE_TOLERANCE[kind]
            elif kind in RELATIVE_TOLERANCE:
                allowed = RELATIVE_TOLERANCE[kind] * float(printed)
            else:
                continue
            rounding = 0.5 * 10 ** -len(printed.partition(".")[2])
            # One runaway fit inflates the Monte Carlo error as much as the mean.
            noise = min(2 * error, allowed)
            if not abs(value - float(printed)) <= allowed + rounding + noise:
                return True
        return figures["failed"][0] > 0.1


def number(value, metric):
    """Format a figure as the sources do, without the leading zero."""
    kind = metric.partition(":")[0]
    if abs(value) >= 1e4:
        return f"{value:.0e}".replace("e+0", "e").replace("e+", "e")
    if kind == "mse":
        places = 0 if value >= 100 else 2 if value >= 1 else 3 if value >= 0.02 else 4
    else:
        places = {"size": 1, "bias": 3, "sd": 3, "se": 3}.get(kind, 2)
    return f"{value:z.{places}f}"


def joined(figures):
    trimmed = (f" {figure}".replace(" 0.", " .").replace("-0.", "-.") for figure in figures)
    return " / ".join(figure.strip().replace("-", "\N{MINUS SIGN}") for figure in trimmed)


def write_rst(stem, caption, frame, repeated=()):
    """Write a table for the page, showing each of the `repeated` labels only where it changes."""
    shown = frame.copy()
    for count, heading in enumerate(repeated, 1):
        shown[heading] = frame[heading].mask(frame.duplicated(list(repeated[:count])), "")
    rows = [f"   {line}" for line in shown.to_csv(index=False).splitlines()]
    head = [f".. csv-table:: {caption}", "   :header-rows: 1", "   :class: figures", ""]
    stem.with_suffix(".txt").write_text("\n".join([*head, *rows, ""]), encoding="utf-8")
