"""The estimate as a function of an assumption that the data cannot check."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mepenal.display.axes import GREY, axes, band, plain
from mepenal.display.tables import Printable, Report, TextTable, limits, number
from mepenal.exceptions import FAILURES, EstimationError
from mepenal.fitting.estimate import Estimate
from mepenal.inference.coefficients import Coefficients
from mepenal.inference.refit import last_columns, regress
from mepenal.inputs.messages import listing
from mepenal.linalg.arrays import Floats
from mepenal.selection.options import Options

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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

    def __init__(
        self,
        results: Coefficients,
        fit: Callable[[float], Estimate],
        values: pd.Index,
        assumed: float | None,
        focus: int | None,
    ) -> None:
        self.assumed = assumed
        self.failures, fits = [], {}
        for row, value in enumerate(values):
            try:
                estimate = fit(value)
            except FAILURES as error:
                self.failures.append(str(error))
                continue
            if estimate.converged:
                fits[row] = Coefficients(results.model, results.options, estimate)
            else:
                self.failures.append("The fit did not converge.")
        if not fits:
            raise EstimationError(f"The fit failed at every value. {self.failures[0]}")
        names = results.params.index
        params, bse = np.full((2, len(values), len(names)), np.nan)
        for row, found in fits.items():
            support = found.estimate.support
            params[row, support], bse[row] = found.estimate.params[support], found.bse
        columns = np.flatnonzero(~np.isnan(params).all(axis=0))
        self.params = pd.DataFrame(params[:, columns], values, names[columns])
        self.bse = pd.DataFrame(bse[:, columns], values, names[columns])
        self._fits = fits
        self.term = str(names[focus if focus in columns else columns[-1]])

    def summary_frame(self, term: str | None = None, alpha: float = 0.05) -> pd.DataFrame:
        """Return one coefficient's ``coef``, ``std_err``, ``lower`` and ``upper`` at each value."""
        term = term or self.term
        if term not in self.params:
            raise ValueError(f"{term!r} was not fitted; choose among {list(self.params)[:30]}.")
        lower, upper = (ends[term] for ends in self._limits(alpha))
        figures = {"coef": self.params[term], "std_err": self.bse[term]}
        return pd.DataFrame({**figures, "lower": lower, "upper": upper})

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return each coefficient's union of intervals, valid if any of the values is right."""
        lower, upper = self._limits(alpha)
        return pd.concat([lower.min(), upper.max()], axis=1)

    def _limits(self, alpha: float) -> list[pd.DataFrame]:
        ends = np.full((2, *self.params.shape), np.nan)
        for row, fit in self._fits.items():
            ends[:, row] = fit.conf_int(alpha).loc[self.params.columns].T
        return [pd.DataFrame(each, self.params.index, self.params.columns) for each in ends]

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
        term = term or self.term
        frame = self.summary_frame(term, alpha)
        ax = axes(ax)
        band(ax, frame.index, frame["coef"], frame["lower"], frame["upper"], alpha)
        ax.axhline(0, color=GREY, linewidth=0.8, zorder=0)
        if self.assumed is not None:
            ax.axvline(
                self.assumed, color="black", linestyle="--", lw=1, label="assumed by the fit"
            )
        ax.set(xlabel=plain(frame.index.name), ylabel=plain(f"Coefficient of {term}"))
        ax.legend(frameon=False)
        return ax


def vary(results: Coefficients, over: str | None, values: Any) -> Sensitivity:
    """Vary an instrument's direct effect, a variable's reliability, or rates of wrong labels."""
    design = results.model.design
    if values is not None:
        values = np.unique(np.asarray(values, dtype=float))
        if not (len(values) and np.isfinite(values).all()):
            raise ValueError("values must hold one or more finite numbers.")
    if design.instruments.width:
        return _direct_effect(results, over, values)
    if getattr(results.model, "rates", None):
        return _rates(results, over, values)
    if hasattr(results.model, "errors") or design.mismeasured.names:
        return _reliability(results, over, values)
    raise ValueError(
        "This model takes its covariates as exact, so it has no instrument or reliability to "
        "vary. To see what error would do, fit CorrectedGLM with errors=Reliability(...)."
    )


def _direct_effect(results: Coefficients, over: str | None, values: Floats | None) -> Sensitivity:
    """Move a supposed direct effect into the offset (Conley, Hansen and Rossi 2012)."""
    model, design = results.model, results.model.design
    place = _find(over, design.instrument_names, "instruments")
    instrument = design.instruments.take(np.array([place]))
    terms = design.fitted_terms(results.estimate.support)
    if values is None:
        fitted = np.flatnonzero(np.isin(design.terms.of_column, list(terms)))
        exact = np.setdiff1d(fitted, design.mismeasured.columns)
        # At its whole association with the outcome, an instrument leaves nothing to explain.
        blocks = [*design.exog.columns(exact).blocks, instrument]
        effect, variance = last_columns(regress(model, blocks, results.options), 1)
        largest = max(np.abs(effect).sum(), 2 * np.sqrt(variance.sum()))
        values = np.unique(largest * np.arange(-10, 11) / 10)
    options = _as_selected(results, None)
    offset = 0.0 if design.offset is None else design.offset

    def fit(effect: float) -> Estimate:
        return model.estimate(replace(design, offset=offset + effect * instrument[:, 0]), options)

    index = pd.Index(values, name=f"Direct effect of {design.instrument_names[place]}")
    return Sensitivity(results, fit, index, 0.0, design.mismeasured.columns[0])


def _reliability(results: Coefficients, over: str | None, values: Floats | None) -> Sensitivity:
    model, known = results.model, results.estimate.details.reliability
    design, mismeasured = model.design, model.design.mismeasured
    model.require_additive("a reliability to vary")
    names = list(design.head.mismeasured.stated)
    name = names[_find(over, names, "mismeasured variables")]
    assumed = known.get(name)
    if values is None:
        lowest = 0.5 if assumed is None else min(0.5, 0.8 * assumed)
        values = np.linspace(lowest, 1, 11)
    elif values[0] <= 0 or values[-1] > 1:
        raise ValueError("A reliability lies above 0 and is at most 1; correct the values.")
    focus = None
    if model.exog_names == list(design.names):
        own = [j for j, other in enumerate(mismeasured.names) if other == name]
        columns = mismeasured.columns[np.isin(mismeasured.variable, own)]
        focus = columns[0] if len(columns) else None
    options = _as_selected(results, focus)

    def fit(reliability: float) -> Estimate:
        return model.with_reliability({name: reliability}).estimate(design, options)

    return Sensitivity(
        results, fit, pd.Index(values, name=f"Reliability of {name}"), assumed, focus
    )


def _rates(results: Coefficients, over: str | None, values: Floats | None) -> Sensitivity:
    """Vary a sensitivity or a specificity, or multiply all of a variable's rates of mistakes."""
    model = results.model
    design, names = model.design, list(model.rates)
    level = {"specificity": 0, "sensitivity": 1}.get("" if over in names else str(over))
    name = names[0 if level is not None else _find(over, names, "misclassified variables")]
    matrix, label, assumed = model.rates[name], f"Multiple of the mistakes in {name}", 1.0
    identity, mistakes = np.eye(len(matrix)), 1 - matrix.diagonal()
    if level is not None:
        if len(names) > 1 or len(matrix) > 2:
            raise ValueError(f"over={over!r} needs one variable with two levels. Name a variable.")
        label, assumed = f"{str(over).capitalize()} of {name}", float(matrix[level, level])
    if values is None:
        most = 0.1 if level is None else max(1.5 * mistakes[level], 0.05)
        values = np.linspace(0, 1.5, 7) if level is None else np.linspace(1 - most, 1, 7)
    elif values[0] < 0 or (level is not None and values[-1] > 1):
        raise ValueError("A multiple cannot be negative, and a rate lies between 0 and 1.")
    focus = next((j for j in design.mismeasured.columns if name in design.names[j]), None)
    options = _as_selected(results, focus)

    def fit(value: float) -> Estimate:
        moved = identity + value * (matrix - identity)
        if level is not None:
            moved = matrix.copy()
            moved[:, level] = np.where(identity[level], value, 1 - value)
        try:
            return model.with_rates(name, moved).estimate(design, options)
        except ValueError as error:
            raise EstimationError(str(error)) from error

    return Sensitivity(results, fit, pd.Index(values, name=label), assumed, focus)


def _as_selected(results: Coefficients, focus: int | None) -> Options:
    """Return the options that fit the selected terms, and that of the column in `focus`."""
    design, options = results.model.design, results.options
    if options.penalty is None:
        return options
    own = design.terms.holding([] if focus is None else [focus])
    return options.with_terms(design.fitted_terms(results.estimate.support) | own)


def _find(name: str | None, names: Sequence[str], kind: str) -> int:
    if name is None:
        return 0
    if name not in names:
        raise ValueError(f"{name!r} is not among the {kind}: {listing(names)}.")
    return list(names).index(name)
