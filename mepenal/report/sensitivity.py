"""What a sensitivity analysis found."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pandas as pd

from mepenal.inference.reference import critical_value
from mepenal.inference.sensitivity import Trace
from mepenal.report.plots import sensitivity
from mepenal.report.tables import Printable, Report, TextTable
from mepenal.report.text import limits, number

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from mepenal.report.results import Results


class Sensitivity(Printable):
    """The selected terms, fitted again under several values of one assumption.

    Attributes
    ----------
    params, bse : DataFrame
        Coefficients and standard errors, indexed by the value assumed; NaN where the fit failed.
    assumed : float or None
        The value that the original fit assumes.
    term : str
        The coefficient that the methods describe unless given another.
    failures : list of str
        Why each fit failed, for those that did.
    """

    def __init__(self, results: Results, trace: Trace) -> None:
        index = pd.Index(trace.values, name=trace.label)
        names = results.params.index
        self.params = pd.DataFrame(trace.params, index, names[trace.columns])
        self.bse = pd.DataFrame(trace.bse, index, names[trace.columns])
        self.assumed = trace.assumed
        focus = trace.columns[trace.columns == trace.focus]
        self.term = str(names[focus[0] if len(focus) else trace.columns[-1]])
        self.failures = trace.failures
        self._df = results.df_inference

    def summary_frame(self, term: str | None = None, alpha: float = 0.05) -> pd.DataFrame:
        """Return one coefficient's ``coef``, ``std_err``, ``lower`` and ``upper`` at each value."""
        term = term or self.term
        if term not in self.params:
            raise ValueError(f"{term!r} was not fitted; choose among {list(self.params)[:30]}.")
        coef, se = self.params[term], self.bse[term]
        margin = critical_value(alpha, self._df) * se
        return pd.DataFrame(
            {"coef": coef, "std_err": se, "lower": coef - margin, "upper": coef + margin}
        )

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return each coefficient's union of intervals, valid if any of the values is right."""
        margin = critical_value(alpha, self._df) * self.bse
        return pd.concat([(self.params - margin).min(), (self.params + margin).max()], axis=1)

    def summary(self, term: str | None = None, alpha: float = 0.05) -> Report:
        """Tabulate one coefficient against the assumption."""
        frame, term = self.summary_frame(term, alpha), term or self.term
        rows = [[f"{value:.4g}", *map(number, figures)] for value, *figures in frame.itertuples()]
        table = TextTable(rows, [str(frame.index.name), "coef", "std err", *limits(alpha)])
        lower, upper = number(frame["lower"].min()), number(frame["upper"].max())
        notes = [
            f"Over all these values, the intervals span {lower} to {upper}.",
            "The terms stay as selected, and are fitted without a penalty.",
        ]
        if self.assumed is not None:
            notes[-1] += f" The original fit assumes {self.assumed:.3g}."
        if self.failures:
            notes.insert(0, f"{len(self.failures)} of the fits failed. {self.failures[0]}")
        return Report(f"Sensitivity of the coefficient of {term}", [table], notes)

    def plot(self, term: str | None = None, alpha: float = 0.05, ax: Axes | None = None) -> Axes:
        """Draw one coefficient and its interval against the assumption, and return the axes."""
        return sensitivity(self, term or self.term, alpha, ax)
