"""The whole analysis, repeated on resampled rows or clusters."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mepenal.criteria import CV
from mepenal.design.design import Design
from mepenal.display.axes import GREY, MOST_ROWS, axes, name_rows
from mepenal.display.tables import Printable, Report, TextTable, limits, number
from mepenal.exceptions import FAILURES, EstimationError, SeparationWarning
from mepenal.inference.coefficients import Coefficients
from mepenal.inference.contrasts import Contrasts
from mepenal.inputs.messages import listing
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.runtime import repeat
from mepenal.selection.options import Options
from mepenal.variance.wald import check_alpha

if TYPE_CHECKING:
    from matplotlib.axes import Axes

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

    def __init__(
        self, results: Coefficients, n: int, seed: int, n_jobs: int | None, progress: bool
    ) -> None:
        model, options = results.model, results.options
        outcomes = repeat(
            _Refit(model, options), n, seed, n_jobs, "Bootstrap" if progress else None
        )
        self.results, self.n = results, n
        self.failures = Counter(outcome for outcome in outcomes if isinstance(outcome, str))
        self.n_failed = self.failures.total()
        fits = [outcome for outcome in outcomes if not isinstance(outcome, str)]
        if not fits:
            raise EstimationError(
                f"All {n} replicates failed. Most often: {self.failures.most_common(1)[0][0]}"
            )
        # Only the columns that some replicate fitted are held.
        self._columns = np.unique(np.concatenate([support for support, _ in fits]))
        params = np.full((len(fits), len(self._columns)), np.nan)
        self._names, self._fitted = results.params.index, np.zeros(params.shape, dtype=bool)
        for row, (support, values) in enumerate(fits):
            places = self._columns.searchsorted(support)
            params[row, places], self._fitted[row, places] = values, True
        # A column that selection left out is zero. One that a resample made constant is unknown.
        selectable = np.full(len(self._columns), options.penalty is not None)
        if options.keep:
            terms = model.design.terms.of_column[self._columns]
            selectable &= ~np.isin(terms, options.keep)
        self._values = np.where(~self._fitted & selectable, 0.0, params)
        self._never = 0.0 if options.penalty is not None else np.nan

    @cached_property
    def params(self) -> pd.DataFrame:
        """The coefficients, one row a replicate; 0 where dropped, NaN where not estimable."""
        values = np.full((len(self._values), len(self._names)), self._never)
        values[:, self._columns] = self._values
        return pd.DataFrame(values, columns=self._names)

    @property
    def selection_frequency(self) -> pd.Series:
        """The share of the replicates that kept each column."""
        return self._by_column(self._fitted.mean(axis=0), 0.0)

    @property
    def bse(self) -> pd.Series:
        """The standard deviation of each coefficient over the replicates."""
        return self._by_column(pd.DataFrame(self._values).std().to_numpy(), self._never)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return ``1 - alpha`` percentile intervals, widened to hold the fit's own.

        Percentiles alone cover too seldom for a term that is only sometimes selected, with few
        clusters and with weak instruments. A dropped term's own interval is that with all the terms
        in. Where the columns are too many for that it may have none; see `Results.debiased`.
        """
        check_alpha(alpha)
        ends = pd.DataFrame(self._values).quantile([alpha / 2, 1 - alpha / 2]).to_numpy()
        lower, upper = (self._by_column(end, self._never) for end in ends)
        own = self.results.conf_int(alpha).to_numpy(copy=True)
        reference = self.results.estimate.reported
        if reference.cov is not None:
            dropped = np.setdiff1d(reference.support, self.results.estimate.support)
            own[dropped] = Contrasts.coefficients(reference, dropped).limits(alpha)
        lower, upper = np.fmin(lower, own[:, 0]), np.fmax(upper, own[:, 1])
        both = pd.concat([lower, upper], axis=1)
        return both.mask(np.isnan(own)) if reference.separate else both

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
        """Describe the replicates, with the intervals of `conf_int`."""
        results, frame = self.results, self.summary_frame(alpha)
        shown = (frame["selected"].to_numpy() >= _NOTABLE) | (len(frame) <= _FEW)
        shown[results.estimate.support] = True
        unit = f"{results.n_groups:,} clusters" if results.n_groups else f"{results.nobs:,} rows"
        if (clustering := results.model.design.clustering) is not None:
            unit = f"clusters: {clustering}"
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
        notes.append(
            "Each replicate repeats the whole analysis. Intervals are percentiles, widened to hold "
            "the fit's own."
        )
        if results.options.penalty is not None:
            notes[-1] += " A dropped coefficient counts as 0."
        if not shown.all():
            rare = listing(list(frame.index[~shown]))
            notes.append(f"Selected in under {_NOTABLE:.0%} of the replicates: {rare}.")
        return Report("Bootstrap results", [TextTable(facts), table], notes)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw how often the most frequent columns were selected, and return the axes."""
        results = self.results
        shares = self.selection_frequency.iloc[int(results.has_intercept) :].nlargest(MOST_ROWS)
        kept, height = shares.index.isin(results.selected), np.arange(len(shares))
        ax = axes(ax, rows=len(shares))
        for rows, colour, label in (kept, "C0", "selected"), (~kept, GREY, "dropped"):
            if rows.any():
                ax.barh(height[rows], shares[rows], color=colour, label=label)
        ax.set(xlim=(0, 1), xlabel=f"Share of {self.n - self.n_failed:,} replicates")
        ax.xaxis.set_major_formatter("{x:.0%}")
        name_rows(ax, list(shares.index))
        ax.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
        return ax

    def _by_column(self, values: np.ndarray, elsewhere: float) -> pd.Series:
        figures = np.full(len(self._names), elsewhere)
        figures[self._columns] = values
        return pd.Series(figures, self._names)


class _Refit:
    """One replicate, as a task that can be sent to another process."""

    def __init__(self, model: Any, options: Options) -> None:
        self.model = model
        self.options = replace(options, covariance=False, full_path=False)
        self.cross_validated = isinstance(options.criterion, CV)
        self.sampling = options.sampling(model.design)
        if model.design.absorbed is not None and model.design.groups is None:
            # A unit's rows share its effect, so they are drawn together.
            self.sampling = replace(self.sampling, groups=model.design.absorbed.units)

    def __call__(self, rng: np.random.Generator) -> tuple[Ints, Floats] | str:
        options = replace(self.options, seed=int(rng.integers(2**63)))
        try:
            estimate = self.model.redrawn(rng).estimate(self._resample(rng), options)
        except FAILURES as error:
            return str(error)
        if not (estimate.converged and np.isfinite(estimate.finite.params).all()):
            separated = any(note.category is SeparationWarning for note in estimate.details.notes)
            return (
                "Some outcomes were predicted perfectly."
                if separated
                else "The fit did not converge."
            )
        columns = np.union1d(estimate.support, np.isnan(estimate.params).nonzero()[0])
        return columns, estimate.params[columns]

    def _resample(self, rng: np.random.Generator) -> Design:
        design, (rows, labels, factors) = self.model.design, self.sampling.resample(rng)
        labels = None if design.groups is None else labels
        if self.cross_validated:
            # Copies share a fold, or a model would be scored on rows that it was fitted to.
            labels = np.unique(rows, return_inverse=True)[1] if design.groups is None else None
        drawn = design.take(rows, labels, factors)
        if design.clustering is None or drawn.clustering is None:
            return drawn
        # Selection must meet the variance that the fit met, and not the resample's larger one.
        return replace(drawn, clustering=drawn.clustering.redrawn(design.clustering.rank))
