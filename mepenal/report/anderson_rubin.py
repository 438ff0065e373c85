"""What the Anderson-Rubin test found."""

from __future__ import annotations

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mepenal.design.messages import listing
from mepenal.inference.anderson_rubin import LinearTest, no_effect_test, reduced_form
from mepenal.inference.reference import check_alpha
from mepenal.report.tables import Printable, Report, TextTable
from mepenal.report.text import degrees, number, pvalue, statistic

if TYPE_CHECKING:
    from mepenal.report.results import Results


class AndersonRubin(Printable):
    """A joint test of the mismeasured coefficients, and a confidence set for each.

    Attributes
    ----------
    value : Series
        The coefficients under the null hypothesis.
    statistic, df, df_denom, pvalue : float
        The test, as an F statistic.
    alpha : float
        One minus the sets' level.
    """

    def __init__(self, results: Results, alpha: float, value: Any) -> None:
        check_alpha(alpha)
        model, cov_type = results.model, results.cov_type
        reduced = reduced_form(model, results.options, results.estimate)
        names = results.params.index[reduced.columns[1:]]
        self.alpha, self.value = alpha, _null_values(value, names)
        self._linear = None
        if model.family.name == "gaussian":
            self._linear = LinearTest(reduced, cov_type)
            test = self._linear.test(self.value.to_numpy())
        elif self.value.any():
            raise ValueError(
                "Only 0 can be tested in this family: at any other value the mean depends on the "
                "unknown spread of the true covariate. Use value=0."
            )
        else:
            test = no_effect_test(model, reduced, cov_type)
        self.statistic, self.df, self.df_denom, self.pvalue = test

    @cached_property
    def sets(self) -> dict[str, list[tuple[float, float]]]:
        """Each coefficient's intervals, which can be none, several or unbounded.

        Only the Gaussian family has them.
        """
        if self._linear is None:
            return {}
        names = enumerate(self.value.index)
        return {name: self._linear.confidence_set(j, self.alpha) for j, name in names}

    def conf_int(self) -> pd.DataFrame:
        """Return the shortest interval that holds each set; NaN where the set is empty."""
        if not self.sets:
            raise ValueError("Only the Gaussian family has Anderson-Rubin sets; see pvalue.")
        ends = [(s[0][0], s[-1][1]) if s else (np.nan, np.nan) for s in self.sets.values()]
        return pd.DataFrame(ends, list(self.sets))

    def summary(self) -> Report:
        """Describe the test and the sets."""
        null = listing(f"{name} = {value:g}" for name, value in self.value.items())
        facts = [
            ["Null hypothesis", null],
            [f"F({degrees(self.df, self.df_denom)})", statistic(self.statistic)],
            ["p-value", pvalue(self.pvalue)],
        ]
        level = f"{100 * (1 - self.alpha):g}% set for"
        facts += [[f"{level} {name}", _describe(pieces)] for name, pieces in self.sets.items()]
        notes = ["The test holds however weak the instruments are, provided that they are valid."]
        if not self.sets:
            notes.append("Only the Gaussian family has confidence sets.")
        elif not all(self.sets.values()):
            notes.append("An empty set means that no coefficient agrees with all the instruments.")
        elif np.isinf(self.conf_int()).any(axis=None):
            notes.append("An unbounded set means that the instruments may not identify the term.")
        return Report("Anderson-Rubin test", [TextTable(facts)], notes)


def _null_values(value: Any, names: pd.Index) -> pd.Series:
    if hasattr(value, "keys"):
        value = [value.get(name, np.nan) for name in names]
    values = np.asarray(value, dtype=float)
    if values.shape not in ((), (len(names),)) or not np.isfinite(values).all():
        raise ValueError(f"value must be a number, or one for each of {listing(names)}.")
    return pd.Series(np.broadcast_to(values, len(names)), names)


def _describe(pieces: list[tuple[float, float]]) -> str:
    def piece(lower: float, upper: float) -> str:
        left, right = "(" if math.isinf(lower) else "[", ")" if math.isinf(upper) else "]"
        return f"{left}{number(lower)}, {number(upper)}{right}"

    return " and ".join(piece(*ends) for ends in pieces) or "empty"
