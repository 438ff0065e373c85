"""The drawing behind every plot method."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mepenal.inference.reference import critical_value
from mepenal.report.needs import need_rows
from mepenal.report.prediction import spline_basis, standard_errors

try:
    from matplotlib import pyplot, ticker
    from matplotlib.axes import Axes
except ImportError as error:
    raise ImportError("Plots need matplotlib: pip install 'mepenal[plot]'.") from error

if TYPE_CHECKING:
    from mepenal.report.bootstrap import Bootstrap
    from mepenal.report.path import PenaltyPath
    from mepenal.report.results import Results
    from mepenal.report.sensitivity import Sensitivity

# More names than these cannot be told apart: by colour, and down an axis.
_MOST_LINES, _MOST_ROWS = 10, 30
_GREY = "0.7"


def path(results: Results, ax: Axes | None) -> Axes:
    """Draw the penalised coefficients, each times its column's standard deviation."""
    params, design = _path_of(results).params, need_rows(results, "The plot's scales")
    active = np.flatnonzero(params.to_numpy().any(axis=0))
    active = active[active >= int(design.intercept)]
    scaled = params.iloc[:, active] * [design.exog.take(j).std() for j in active[:, None]]
    size = scaled.abs().max()
    named = size[size.index.isin(results.selected)].nlargest(_MOST_LINES).index
    others = scaled.drop(columns=named)
    ax = _axes(ax)
    lines = [ax.plot(scaled[name], zorder=3)[0] for name in named]
    labels = list(named)
    if others.shape[1]:
        lines.append(ax.plot(others.index, others.to_numpy(), color=_GREY, linewidth=0.8)[0])
        labels.append("others" if len(named) < len(results.selected) else "dropped")
    ax.set_ylabel("Coefficient per standard deviation")
    _penalty_axis(ax, results, lines, labels)
    return ax


def criterion(results: Results, ax: Axes | None) -> Axes:
    """Draw the criterion along the path, with its standard error under cross-validation."""
    found = _path_of(results)
    if found.criterion.isna().all():
        raise ValueError("No criterion chose this fit. Leave out alpha, or give a grid.")
    ax = _axes(ax)
    (line,) = ax.plot(found.criterion, marker=".")
    if found.criterion_se is not None:
        ends = found.criterion - found.criterion_se, found.criterion + found.criterion_se
        ax.fill_between(found.criterion.index, *ends, color=line.get_color(), alpha=0.2, lw=0)
    ax.set_ylabel(_plain(results.estimate.criterion or "Criterion"))
    _penalty_axis(ax, results, [], [])
    return ax


def coefficients(
    results: Results,
    terms: Sequence[str] | None,
    alpha: float,
    exponentiate: bool,
    ax: Axes | None,
) -> Axes:
    """Draw the corrected and the naive coefficients with their intervals."""
    fits = {"corrected": results}
    separate = results.estimate.extras.get("double_selection")
    corrects = hasattr(results.model, "uncorrected") and results.model.design.mismeasured.names
    if corrects and not separate:
        naive = results.naive()
        if naive.params.index.equals(results.params.index):
            fits["naive" if naive.converged else "naive (not converged)"] = naive
    if terms is None:
        kept = {name for fit in fits.values() for name in fit.selected}
        terms = [name for name in results.params.index if name in kept][:_MOST_ROWS]
    terms = _known(terms, results.params.index)
    ax = _axes(ax, rows=len(terms))
    for place, (label, fit) in enumerate(fits.items()):
        frame = fit.summary_frame(alpha, exponentiate).loc[terms]
        height = np.arange(len(terms)) + 0.24 * (place - (len(fits) - 1) / 2)
        fitted, colour = fit.params[terms].to_numpy() != 0, f"C{place}"
        ax.hlines(height, frame["lower"], frame["upper"], color=colour)
        ax.plot(frame["coef"][fitted], height[fitted], "os"[place], label=label, color=colour)
        if not fitted.all():
            ax.plot(
                frame["coef"][~fitted],
                height[~fitted],
                "x",
                label=f"{label}, dropped",
                color=colour,
            )
    ax.axvline(float(exponentiate), color=_GREY, linewidth=0.8, zorder=0)
    quantity = "coefficient"
    if exponentiate:
        quantity = results.model.family.ratio or "exp(coef)"
        ax.set_xscale("log")
        ax.xaxis.set_major_formatter("{x:g}")
        ax.minorticks_off()
        low, high = ax.get_xlim()
        if high < 1000 * low:
            steps = ticker.MaxNLocator(5) if high < 10 * low else ticker.LogLocator(subs=(1, 2, 5))
            ax.xaxis.set_major_locator(steps)
    ax.set_xlabel(f"{quantity.capitalize()}, with {100 * (1 - alpha):g}% interval")
    _name_rows(ax, terms)
    if len(fits) > 1:
        ax.legend(frameon=False)
    return _flag(ax, results)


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
    ax.xaxis.set_major_formatter(ticker.PercentFormatter(1))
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


def simex(results: Results, term: str | None, ax: Axes | None) -> Axes:
    """Draw a coefficient against the added error, and its extrapolation to none."""
    extras, names = results.estimate.extras, results.params.index
    if "simex_zeta" not in extras:
        raise ValueError("Only a SIMEX fit has an extrapolation to plot.")
    term = term or names[results.model.design.mismeasured.columns[0]]
    column = names.get_loc(_known(term, names)[0])
    zeta, params = extras["simex_zeta"], extras["simex_params"][:, column]
    grid, curve = extras["simex_grid"], extras["simex_curve"][:, column]
    ax = _axes(ax)
    ax.plot(grid[grid >= 0], curve[grid >= 0], color="C0")
    ax.plot(grid[grid <= grid[grid >= 0][0]], curve[grid <= grid[grid >= 0][0]], "--", color="C0")
    ax.plot(grid[0], curve[0], "D", color="C3", label="extrapolated to no error")
    ax.plot(zeta[0], params[0], "s", color="C1", label="naive")
    ax.plot(zeta[1:], params[1:], "o", color="C0", label="with added error")
    ax.set(
        xlabel="Added error, as a multiple of its variance", ylabel=_plain(f"Coefficient of {term}")
    )
    ax.legend(frameon=False)
    return _flag(ax, results)


def curve(results: Results, alpha: float, ax: Axes | None) -> Axes:
    """Draw a fitted curve with its pointwise band."""
    if "curve" not in results.estimate.extras:
        raise ValueError("Only a LocalPolynomial fit has a curve to plot.")
    knots, column = (results.estimate.extras["curve"][key] for key in ("knots", "column"))
    grid = np.linspace(knots[0], knots[-1], 200)
    basis = spline_basis(knots, grid)
    mean = basis @ results.estimate.params
    margin = critical_value(alpha, results.df_inference) * standard_errors(results, basis)
    ax = _axes(ax)
    _band(ax, grid, mean, mean - margin, mean + margin, alpha)
    names = results.model.design.names[column], f"Mean of {results.model.endog_names}"
    ax.set(xlabel=_plain(names[0]), ylabel=_plain(names[1]))
    ax.legend(frameon=False)
    return _flag(ax, results)


def _axes(ax: Axes | None, rows: int = 0) -> Axes:
    if ax is None:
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
