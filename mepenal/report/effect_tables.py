"""Marginal effects, curves and contrasts between groups, as tables and plots."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from mepenal.display import tables
from mepenal.display.axes import GREY, axes, band, name_rows, plain, ratio_axis
from mepenal.display.tables import Printable, Report, TextTable, number
from mepenal.inference.contrasts import Contrasts
from mepenal.linalg.arrays import Floats

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, repr=False)
class MarginalEffects(Printable):
    """The change in the outcome's mean for a change in each column of the data."""

    _contrasts: Contrasts
    _names: Sequence[str]
    _title: str
    _notes: Sequence[str]

    @property
    def margeff(self) -> Floats:
        """The effects."""
        return self._contrasts.effect

    @property
    def margeff_se(self) -> Floats:
        """Their standard errors, by the delta method."""
        return self._contrasts.bse

    @property
    def pvalues(self) -> Floats:
        """Their two-sided p-values."""
        return self._contrasts.pvalues()

    def conf_int(self, alpha: float = 0.05) -> Floats:
        """Return the lower and upper limits of ``1 - alpha`` intervals."""
        return self._contrasts.limits(alpha)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the effects, tests and intervals, in columns spelt as statsmodels does."""
        columns = ["dy/dx", "Std. Err.", "z", "Pr(>|z|)", "Conf. Int. Low", "Cont. Int. Hi."]
        with np.errstate(divide="ignore", invalid="ignore"):
            figures = [self.margeff, self.margeff_se, self.margeff / self.margeff_se, self.pvalues]
        return pd.DataFrame(
            np.column_stack([*figures, self.conf_int(alpha)]), [*self._names], columns
        )

    def summary(self, alpha: float = 0.05) -> Report:
        """Print that table."""
        figures = self.summary_frame(alpha).to_numpy()
        table = tables.estimate_table(self._names, figures, alpha, "dy/dx", "z")
        return Report(self._title, [table], self._notes)


@dataclass(frozen=True, repr=False)
class Curve(Printable):
    """Differences, or ratios, between values or groups of one column and a reference."""

    _contrasts: Contrasts
    _index: pd.Index
    _ratio: str | None
    _quantity: str
    _reference: str
    _notes: Sequence[str]
    _shares: Floats | None = None

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return each ``effect`` with its ``std_err``, ``pvalue``, ``lower`` and ``upper``.

        The effect is a ratio if the family has one. Groups have their ``share`` of the rows too.
        """
        found = self._contrasts
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            figures = np.column_stack(
                [found.effect, found.bse, found.pvalues(), found.limits(alpha)]
            )
            if found.claims:
                figures[~found.claims[-1].rows.any(axis=1), 1:] = 0, np.nan, 0, 0
            if self._ratio:
                figures[:, [0, 3, 4]] = np.exp(figures[:, [0, 3, 4]])
                figures[:, 1] *= figures[:, 0]
        frame = pd.DataFrame(
            figures, self._index, ["effect", "std_err", "pvalue", "lower", "upper"]
        )
        return frame if self._shares is None else frame.assign(share=self._shares)

    def summary(self, alpha: float = 0.05) -> Report:
        """Print that table."""
        rows, origin = [], float(bool(self._ratio))
        for at, value, se, p, *ends in self.summary_frame(alpha).itertuples():
            limits = [number(end, origin) for end in ends[:2]] if se else ["reference", ""]
            label, share = f"{at:g}" if isinstance(at, float) else str(at), ends[2:]
            figures = number(value, origin), *limits, tables.pvalue(p)
            rows.append([label, *(f"{s:.0%}" for s in share), *figures])
        header = [str(self._index.name), *["share"] * (self._shares is not None)]
        header += [self._ratio or "difference", *tables.limits(alpha), "p-value"]
        return Report(self._label, [TextTable(rows, header)], self._notes)

    def plot(self, alpha: float = 0.05, ax: Axes | None = None) -> Axes:
        """Draw the effects with pointwise ``1 - alpha`` intervals, and return the axes."""
        frame = self.summary_frame(alpha)
        name, level = plain(self._index.name), float(bool(self._ratio))
        if smooth := pd.api.types.is_float_dtype(frame.index):
            ax, frame = axes(ax), frame.sort_index()
            band(ax, frame.index, frame["effect"], frame["lower"], frame["upper"], alpha)
            ax.axhline(level, color=GREY, linewidth=0.8, zorder=0)
            ax.set(xlabel=name, ylabel=plain(self._label))
            ax.legend(frameon=False)
        else:
            ax, height = axes(ax, rows=len(frame)), np.arange(len(frame))
            ax.hlines(height, frame["lower"], frame["upper"], color="C0")
            ax.plot(frame["effect"], height, "o", color="C0")
            ax.axvline(level, color=GREY, linewidth=0.8, zorder=0)
            ax.set(
                xlabel=plain(f"{self._label}, with {100 * (1 - alpha):g}% interval"), ylabel=name
            )
            name_rows(ax, list(frame.index))
        if self._ratio:
            ratio_axis(ax, "y" if smooth else "x")
        return ax

    @property
    def _label(self) -> str:
        return f"{self._quantity} against {self._reference}"
