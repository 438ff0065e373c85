"""The penalty path and the plots of a fit. Each plot draws on given or new axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from mepenal.display.axes import GREY, MOST_ROWS, axes, band, name_rows, plain, ratio_axis
from mepenal.inference.coefficients import Coefficients, need_estimator, need_rows
from mepenal.inference.contrasts import Contrasts
from mepenal.report.prediction import spline_basis

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# More lines than these cannot be told apart by colour.
_MOST_LINES = 10


class PenaltyPath(NamedTuple):
    """The penalised fits along the grid, indexed by penalty level.

    Attributes
    ----------
    alphas : Series
        The penalty levels, decreasing.
    params : DataFrame
        The penalised coefficients, before any refit.
    criterion : Series
        The criterion; NaN where the fit could not be chosen.
    criterion_se : Series or None
        Its standard error, under cross-validation.
    converged : Series
        Whether each fit met its optimality conditions.
    """

    alphas: pd.Series
    params: pd.DataFrame
    criterion: pd.Series
    criterion_se: pd.Series | None
    converged: pd.Series


class Plotting(Coefficients):
    """The part of `Results` that draws."""

    def naive(self) -> Coefficients:
        """Fit as if nothing were mismeasured."""
        raise NotImplementedError

    @cached_property
    def path(self) -> PenaltyPath | None:
        """The whole path, traced on first use; None without a penalty."""
        model, path = need_estimator(self, "The path"), self.estimate.path
        if path is None and self.options.penalty is not None:
            options = replace(
                self.options, full_path=True, covariance=False, protect=None, chosen=None
            )
            with model.design.threads():
                path = model.estimate(model.design, options).path
        if path is None:
            return None
        index = pd.Index(path.alphas, name="alpha")
        return PenaltyPath(
            pd.Series(path.alphas, name="alpha"),
            pd.DataFrame(path.params, index, self.params.index),
            pd.Series(path.criterion, index, name=self.estimate.criterion),
            None if path.criterion_se is None else pd.Series(path.criterion_se, index),
            pd.Series(path.converged, index, name="converged"),
        )

    def plot_path(self, ax: Axes | None = None) -> Axes:
        """Draw the penalised coefficients, per standard deviation, against the penalty level."""
        params, design = _path_of(self).params, need_rows(self, "The plot's scales")
        active = np.flatnonzero(params.to_numpy().any(axis=0))
        active = active[active >= int(design.intercept)]
        scaled = params.iloc[:, active] * [design.exog.take(j).std() for j in active[:, None]]
        size = scaled.abs().max()
        named = size[size.index.isin(self.selected)].nlargest(_MOST_LINES).index
        others = scaled.drop(columns=named)
        ax = axes(ax)
        lines = [ax.plot(scaled[name], zorder=3)[0] for name in named]
        labels = list(named)
        if others.shape[1]:
            lines.append(ax.plot(others.index, others.to_numpy(), color=GREY, linewidth=0.8)[0])
            labels.append("others" if len(named) < len(self.selected) else "dropped")
        ax.set_ylabel("Coefficient per standard deviation")
        _penalty_axis(ax, self, lines, labels)
        return ax

    def plot_criterion(self, ax: Axes | None = None) -> Axes:
        """Draw the criterion, or the cross-validated loss, against the penalty level."""
        found = _path_of(self)
        if found.criterion.isna().all():
            raise ValueError("No criterion chose this fit. Leave out alpha, or give a grid.")
        ax = axes(ax)
        (line,) = ax.plot(found.criterion, marker=".")
        if found.criterion_se is not None:
            ends = found.criterion - found.criterion_se, found.criterion + found.criterion_se
            ax.fill_between(found.criterion.index, *ends, color=line.get_color(), alpha=0.2, lw=0)
        ax.set_ylabel(plain(self.estimate.criterion or "Criterion"))
        _penalty_axis(ax, self, [], [])
        return ax

    def plot_coefficients(
        self,
        terms: Sequence[str] | None = None,
        alpha: float = 0.05,
        exponentiate: bool = False,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw the corrected and naive coefficients: `terms`, or the first 30 that either kept."""
        fits: dict[str, Coefficients] = {"corrected": self}
        corrects = self.model.can_fit and self.model.design.mismeasured.names
        if corrects and not self.estimate.separate:
            naive = self.naive()
            if naive.params.index.equals(self.params.index):
                fits["naive" if naive.converged else "naive (not converged)"] = naive
        if terms is None:
            kept = {name for fit in fits.values() for name in fit.selected}
            terms = [name for name in self.params.index if name in kept][:MOST_ROWS]
        terms = _known(terms, self.params.index)
        ax = axes(ax, rows=len(terms))
        for place, (label, fit) in enumerate(fits.items()):
            frame = fit.summary_frame(alpha, exponentiate).loc[terms]
            height = np.arange(len(terms)) + 0.24 * (place - (len(fits) - 1) / 2)
            fitted, colour = fit.params[terms].to_numpy() != 0, f"C{place}"
            ax.hlines(height, frame["lower"], frame["upper"], color=colour)
            ax.plot(frame["coef"][fitted], height[fitted], "os"[place], label=label, color=colour)
            if not fitted.all():
                style: dict[str, Any] = {"label": f"{label}, dropped", "color": colour}
                ax.plot(frame["coef"][~fitted], height[~fitted], "x", **style)
        ax.axvline(float(exponentiate), color=GREY, linewidth=0.8, zorder=0)
        quantity = "coefficient"
        if exponentiate:
            quantity = self.model.family.ratio or "exp(coef)"
            ratio_axis(ax, "x")
        ax.set_xlabel(f"{quantity.capitalize()}, with {100 * (1 - alpha):g}% interval")
        name_rows(ax, terms)
        if len(fits) > 1:
            ax.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
        return _flag(ax, self)

    def plot_simex(self, term: str | None = None, ax: Axes | None = None) -> Axes:
        """Draw a SIMEX fit's extrapolation; by default, of the first mismeasured coefficient."""
        simex, names = self.estimate.details.simex, self.params.index
        if simex is None:
            raise ValueError("Only a SIMEX fit has an extrapolation to plot.")
        term = term or names[self.model.design.mismeasured.columns[0]]
        column = names.get_loc(_known(term, names)[0])
        zeta, params = simex.zeta, simex.params[:, column]
        grid, curve = simex.grid, simex.curve[:, column]
        ax = axes(ax)
        ax.plot(grid[grid >= 0], curve[grid >= 0], color="C0")
        beyond = grid <= grid[grid >= 0][0]
        ax.plot(grid[beyond], curve[beyond], "--", color="C0")
        ax.plot(grid[0], curve[0], "D", color="C3", label="extrapolated to no error")
        ax.plot(zeta[0], params[0], "s", color="C1", label="naive")
        ax.plot(zeta[1:], params[1:], "o", color="C0", label="with added error")
        ax.set(
            xlabel="Added error, as a multiple of its variance",
            ylabel=plain(f"Coefficient of {term}"),
        )
        ax.legend(frameon=False)
        return _flag(ax, self)

    def plot_curve(self, alpha: float = 0.05, ax: Axes | None = None) -> Axes:
        """Draw a local polynomial's curve with its pointwise ``1 - alpha`` band."""
        if self.estimate.details.knots is None:
            raise ValueError("Only a LocalPolynomial fit has a curve to plot.")
        knots, column = self.estimate.details.knots
        grid = np.linspace(knots[0], knots[-1], 200)
        curve = Contrasts.linear(self.estimate, spline_basis(knots, grid))
        ax = axes(ax)
        lower, upper = curve.limits(alpha).T
        band(ax, grid, curve.effect, lower, upper, alpha)
        names = self.model.design.names[column], f"Mean of {self.model.endog_names}"
        ax.set(xlabel=plain(names[0]), ylabel=plain(names[1]))
        ax.legend(frameon=False)
        return _flag(ax, self)


def _known(terms: str | Sequence[str], names: pd.Index) -> list[str]:
    terms = [terms] if isinstance(terms, str) else list(terms)
    if unknown := [term for term in terms if term not in names]:
        raise ValueError(f"There is no coefficient {unknown[0]!r}; see params.index.")
    return terms


def _path_of(results: Plotting) -> PenaltyPath:
    if results.path is None:
        raise ValueError("This fit has no path to plot. Fit with a penalty.")
    return results.path


def _penalty_axis(ax: Axes, results: Coefficients, lines: list[Any], labels: list[str]) -> None:
    if results.alpha:
        lines.append(ax.axvline(results.alpha, color="black", linestyle="--", linewidth=1))
        labels.append(f"chosen: {results.alpha:.3g}")
    ax.set(xscale="log", xlabel="Penalty level (alpha)")
    ax.xaxis.set_inverted(True)
    beside: dict[str, Any] = (
        {"loc": "upper left", "bbox_to_anchor": (1, 1)} if len(lines) > 1 else {}
    )
    ax.legend(lines, map(plain, labels), frameon=False, **beside)
    _flag(ax, results)


def _flag(ax: Axes, results: Coefficients) -> Axes:
    if not results.converged:
        ax.set_title("The fit did not converge")
    return ax
