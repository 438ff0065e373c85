"""Plots. Each draws on the axes given, or on new ones, and returns them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mepenal.inference.reference import critical_value
from mepenal.report.needs import need_rows
from mepenal.report.prediction import spline_basis, standard_errors

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from mepenal.report.bootstrap import Bootstrap
    from mepenal.report.path import PenaltyPath
    from mepenal.report.results import Results
    from mepenal.report.sensitivity import Sensitivity

# More names than these cannot be told apart: by colour, and down an axis.
_MOST_LINES, _MOST_ROWS = 10, 30
_GREY = "0.7"


class Plotting:
    """The plots of a fit."""

    def plot_path(self: Any, ax: Axes | None = None) -> Axes:
        """Draw the penalised coefficients, per standard deviation, against the penalty level."""
        params, design = _path_of(self).params, need_rows(self, "The plot's scales")
        active = np.flatnonzero(params.to_numpy().any(axis=0))
        active = active[active >= int(design.intercept)]
        scaled = params.iloc[:, active] * [design.exog.take(j).std() for j in active[:, None]]
        size = scaled.abs().max()
        named = size[size.index.isin(self.selected)].nlargest(_MOST_LINES).index
        others = scaled.drop(columns=named)
        ax = _axes(ax)
        lines = [ax.plot(scaled[name], zorder=3)[0] for name in named]
        labels = list(named)
        if others.shape[1]:
            lines.append(ax.plot(others.index, others.to_numpy(), color=_GREY, linewidth=0.8)[0])
            labels.append("others" if len(named) < len(self.selected) else "dropped")
        ax.set_ylabel("Coefficient per standard deviation")
        _penalty_axis(ax, self, lines, labels)
        return ax

    def plot_criterion(self: Any, ax: Axes | None = None) -> Axes:
        """Draw the criterion, or the cross-validated loss, against the penalty level."""
        found = _path_of(self)
        if found.criterion.isna().all():
            raise ValueError("No criterion chose this fit. Leave out alpha, or give a grid.")
        ax = _axes(ax)
        (line,) = ax.plot(found.criterion, marker=".")
        if found.criterion_se is not None:
            ends = found.criterion - found.criterion_se, found.criterion + found.criterion_se
            ax.fill_between(found.criterion.index, *ends, color=line.get_color(), alpha=0.2, lw=0)
        ax.set_ylabel(_plain(self.estimate.criterion or "Criterion"))
        _penalty_axis(ax, self, [], [])
        return ax

    def plot_coefficients(
        self: Any,
        terms: Sequence[str] | None = None,
        alpha: float = 0.05,
        exponentiate: bool = False,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw the corrected and naive coefficients: `terms`, or the first 30 that either kept."""
        fits = {"corrected": self}
        separate = self.estimate.extras.get("double_selection")
        corrects = hasattr(self.model, "uncorrected") and self.model.design.mismeasured.names
        if corrects and not separate:
            naive = self.naive()
            if naive.params.index.equals(self.params.index):
                fits["naive" if naive.converged else "naive (not converged)"] = naive
        if terms is None:
            kept = {name for fit in fits.values() for name in fit.selected}
            terms = [name for name in self.params.index if name in kept][:_MOST_ROWS]
        terms = _known(terms, self.params.index)
        ax = _axes(ax, rows=len(terms))
        for place, (label, fit) in enumerate(fits.items()):
            frame = fit.summary_frame(alpha, exponentiate).loc[terms]
            height = np.arange(len(terms)) + 0.24 * (place - (len(fits) - 1) / 2)
            fitted, colour = fit.params[terms].to_numpy() != 0, f"C{place}"
            ax.hlines(height, frame["lower"], frame["upper"], color=colour)
            ax.plot(frame["coef"][fitted], height[fitted], "os"[place], label=label, color=colour)
            if not fitted.all():
                style: dict[str, Any] = {"label": f"{label}, dropped", "color": colour}
                ax.plot(frame["coef"][~fitted], height[~fitted], "x", **style)
        ax.axvline(float(exponentiate), color=_GREY, linewidth=0.8, zorder=0)
        quantity = "coefficient"
        if exponentiate:
            quantity = self.model.family.ratio or "exp(coef)"
            _ratio_axis(ax)
        ax.set_xlabel(f"{quantity.capitalize()}, with {100 * (1 - alpha):g}% interval")
        _name_rows(ax, terms)
        if len(fits) > 1:
            ax.legend(frameon=False)
        return _flag(ax, self)

    def plot_simex(self: Any, term: str | None = None, ax: Axes | None = None) -> Axes:
        """Draw a SIMEX fit's extrapolation; by default, of the first mismeasured coefficient."""
        extras, names = self.estimate.extras, self.params.index
        if "simex_zeta" not in extras:
            raise ValueError("Only a SIMEX fit has an extrapolation to plot.")
        term = term or names[self.model.design.mismeasured.columns[0]]
        column = names.get_loc(_known(term, names)[0])
        zeta, params = extras["simex_zeta"], extras["simex_params"][:, column]
        grid, curve = extras["simex_grid"], extras["simex_curve"][:, column]
        ax = _axes(ax)
        ax.plot(grid[grid >= 0], curve[grid >= 0], color="C0")
        ax.plot(
            grid[grid <= grid[grid >= 0][0]], curve[grid <= grid[grid >= 0][0]], "--", color="C0"
        )
        ax.plot(grid[0], curve[0], "D", color="C3", label="extrapolated to no error")
        ax.plot(zeta[0], params[0], "s", color="C1", label="naive")
        ax.plot(zeta[1:], params[1:], "o", color="C0", label="with added error")
        ax.set(
            xlabel="Added error, as a multiple of its variance",
            ylabel=_plain(f"Coefficient of {term}"),
        )
        ax.legend(frameon=False)
        return _flag(ax, self)

    def plot_curve(self: Any, alpha: float = 0.05, ax: Axes | None = None) -> Axes:
        """Draw a local polynomial's curve with its pointwise ``1 - alpha`` band."""
        if "curve" not in self.estimate.extras:
            raise ValueError("Only a LocalPolynomial fit has a curve to plot.")
        knots, column = (self.estimate.extras["curve"][key] for key in ("knots", "column"))
        grid = np.linspace(knots[0], knots[-1], 200)
        basis = spline_basis(knots, grid)
        mean = basis @ self.estimate.params
        margin = critical_value(alpha, self.df_inference) * standard_errors(self, basis)
        ax = _axes(ax)
        _band(ax, grid, mean, mean - margin, mean + margin, alpha)
        names = self.model.design.names[column], f"Mean of {self.model.endog_names}"
        ax.set(xlabel=_plain(names[0]), ylabel=_plain(names[1]))
        ax.legend(frameon=False)
        return _flag(ax, self)


def frequencies(bootstrap: Bootstrap, ax: Axes | None) -> Axes:
    """Draw the most frequently selected columns as bars."""
    results = bootstrap.results
    shares = bootstrap.selection_frequency.iloc[int(results.has_intercept) :].nlargest(_MOST_ROWS)
    kept, height = shares.index.isin(results.selected), np.arange(len(shares))
    ax = _axes(ax, rows=len(shares))
    for rows, colour, label in (kept, "C0", "selected"), (~kept, _GREY, "dropped"):
        if rows.any():
            ax.barh(height[rows], shares[rows], color=colour, label=f"{label} by the fit")
    ax.set(xlim=(0, 1), xlabel=f"Share of {bootstrap.n - bootstrap.n_failed:,} replicates")
    ax.xaxis.set_major_formatter("{x:.0%}")
    _name_rows(ax, list(shares.index))
    ax.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
    return ax


def sensitivity(found: Sensitivity, term: str, alpha: float, ax: Axes | None) -> Axes:
    """Draw a coefficient and its band against an assumption."""
    frame = found.summary_frame(term, alpha)
    ax = _axes(ax)
    _band(ax, frame.index, frame["coef"], frame["lower"], frame["upper"], alpha)
    ax.axhline(0, color=_GREY, linewidth=0.8, zorder=0)
    if found.assumed is not None:
        ax.axvline(found.assumed, color="black", linestyle="--", lw=1, label="assumed by the fit")
    ax.set(xlabel=_plain(frame.index.name), ylabel=_plain(f"Coefficient of {term}"))
    ax.legend(frameon=False)
    return ax


def _axes(ax: Axes | None, rows: int = 0) -> Axes:
    if ax is None:
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError("Plots need matplotlib: pip install 'mepenal[plot]'.") from error
        size = (6.4, 1.6 + 0.3 * max(rows, 3)) if rows else None
        ax = pyplot.subplots(figsize=size, layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def _plain(name: object) -> str:
    """Keep matplotlib from reading a name as mathematics, or as hidden from the legend."""
    text = str(name).replace("$", r"\$")
    return " " + text if text.startswith("_") else text


def _known(terms: str | Sequence[str], names: pd.Index) -> list[str]:
    terms = [terms] if isinstance(terms, str) else list(terms)
    if unknown := [term for term in terms if term not in names]:
        raise ValueError(f"There is no coefficient {unknown[0]!r}; see params.index.")
    return terms


def _path_of(results: Results) -> PenaltyPath:
    if results.path is None:
        raise ValueError("This fit has no path to plot. Fit with a penalty.")
    return results.path


def _penalty_axis(ax: Axes, results: Results, lines: list[Any], labels: list[str]) -> None:
    if results.alpha:
        lines.append(ax.axvline(results.alpha, color="black", linestyle="--", linewidth=1))
        labels.append(f"chosen: {results.alpha:.3g}")
    ax.set(xscale="log", xlabel="Penalty level (alpha)")
    ax.xaxis.set_inverted(True)
    beside: dict[str, Any] = (
        {"loc": "upper left", "bbox_to_anchor": (1, 1)} if len(lines) > 1 else {}
    )
    ax.legend(lines, map(_plain, labels), frameon=False, **beside)
    _flag(ax, results)


def _ratio_axis(ax: Axes) -> None:
    from matplotlib import ticker

    ax.set_xscale("log")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.minorticks_off()
    low, high = ax.get_xlim()
    if high < 1000 * low:
        steps = ticker.MaxNLocator(5) if high < 10 * low else ticker.LogLocator(subs=(1, 2, 5))
        ax.xaxis.set_major_locator(steps)


def _name_rows(ax: Axes, names: Sequence[str]) -> None:
    ax.set_yticks(range(len(names)), [_plain(name) for name in names])
    ax.set_ylim(max(len(names), 1) - 0.4, -0.6)


def _band(ax: Axes, x: Any, centre: Any, lower: Any, upper: Any, alpha: float) -> None:
    (line,) = ax.plot(x, centre, label="estimate")
    label = f"{100 * (1 - alpha):g}% interval"
    ax.fill_between(x, lower, upper, color=line.get_color(), alpha=0.2, linewidth=0, label=label)


def _flag(ax: Axes, results: Results) -> Axes:
    if not results.converged:
        ax.set_title("The fit did not converge")
    return ax
