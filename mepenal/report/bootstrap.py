"""What the bootstrap found."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mepenal.design.messages import listing
from mepenal.inference.bootstrap import Replicates
from mepenal.inference.reference import check_alpha
from mepenal.report.plots import frequencies
from mepenal.report.tables import Printable, Report, TextTable
from mepenal.report.text import limits, number

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from mepenal.report.results import Results

# The summary lists an unselected column only if this share of the replicates kept it,
# unless there are few columns in all.
_NOTABLE, _FEW = 0.05, 50


class Bootstrap(Printable):
    """Replicates of a whole analysis. Every figure leaves out those that failed.

    Attributes
    ----------
    results : Results
        The original fit.
    n : int
        The number of replicates tried.
    n_failed : int
        How many of them raised an error or did not converge.
    failures : collections.Counter
        How often each kind of failure occurred.
    """

    def __init__(self, results: Results, replicates: Replicates) -> None:
        self.results = results
        self.failures = replicates.failures
        self.n_failed = self.failures.total()
        self.n = self.n_failed + len(replicates.params)
        self._names = results.params.index
        self._columns = replicates.columns
        self._fitted = ~np.isnan(replicates.params)
        # A column that selection left out is zero. One that a resample made constant is unknown.
        selectable = np.full(len(self._columns), results.options.penalty is not None)
        if results.options.keep:
            terms = results.model.design.terms.of_column[self._columns]
            selectable &= ~np.isin(terms, results.options.keep)
        self._values = np.where(~self._fitted & selectable, 0.0, replicates.params)
        self._never = 0.0 if results.options.penalty is not None else np.nan

    @cached_property
    def params(self) -> pd.DataFrame:
        """The coefficients, one row a replicate; 0 where dropped, NaN where not estimable."""
        values = np.full((len(self._values), len(self._names)), self._never)
        values[:, self._columns] = self._values
        return pd.DataFrame(values, columns=self._names)

    @property
    def selection_frequency(self) -> pd.Series:
        """The share of the replicates that kept each column."""
        return self._spread(self._fitted.mean(axis=0), 0.0)

    @property
    def bse(self) -> pd.Series:
        """The standard deviation of each coefficient over the replicates."""
        return self._spread(pd.DataFrame(self._values).std().to_numpy(), self._never)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return ``1 - alpha`` percentile intervals, in which a dropped coefficient counts as 0."""
        check_alpha(alpha)
        ends = pd.DataFrame(self._values).quantile([alpha / 2, 1 - alpha / 2]).to_numpy()
        return pd.concat([self._spread(end, self._never) for end in ends], axis=1)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the columns ``coef``, ``std_err``, ``lower``, ``upper`` and ``selected``."""
        parts: list[Any] = [
            self.results.params,
            self.bse,
            self.conf_int(alpha),
            self.selection_frequency,
        ]
        names = ["coef", "std_err", "lower", "upper", "selected"]
        return pd.concat(parts, axis=1).set_axis(names, axis=1)

    def summary(self, alpha: float = 0.05) -> Report:
        """Describe the replicates, with ``1 - alpha`` percentile intervals."""
        results, frame = self.results, self.summary_frame(alpha)
        shown = (frame["selected"].to_numpy() >= _NOTABLE) | (len(frame) <= _FEW)
        shown[results.estimate.support] = True
        unit = f"{results.n_groups:,} clusters" if results.n_groups else f"{results.nobs:,} rows"
        facts = [
            ["Outcome", results.model.endog_names],
            ["Resampled", unit],
            ["Replicates", f"{self.n:,}, of which {self.n_failed:,} failed"],
        ]
        rows = [
            [name, *map(number, figures), f"{selected:.1%}"]
            for name, *figures, selected in frame[shown].itertuples()
        ]
        table = TextTable(rows, ["", "coef", "std err", *limits(alpha), "selected"])
        notes = [f"Failed {count:,} times: {why}" for why, count in self.failures.most_common(3)]
        notes.append("Each replicate repeats the whole analysis. Intervals are percentiles.")
        if results.options.penalty is not None:
            notes[-1] += " A dropped coefficient counts as 0."
        if not shown.all():
            rare = listing(list(frame.index[~shown]))
            notes.append(f"Selected in under {_NOTABLE:.0%} of the replicates: {rare}.")
        return Report("Bootstrap results", [TextTable(facts), table], notes)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw how often the most frequent columns were selected, and return the axes."""
        return frequencies(self, ax)

    def _spread(self, values: np.ndarray, elsewhere: float) -> pd.Series:
        spread = np.full(len(self._names), elsewhere)
        spread[self._columns] = values
        return pd.Series(spread, self._names)
