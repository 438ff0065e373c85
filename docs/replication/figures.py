"""The figures of Xue (2020), drawn from our own simulations."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
from xue import DEFAULTS, recipes

from mepenal import simulate

VARIANCES = (0, 0.25, 0.5, 1, 2, 3, 4, 5)
THESIS = recipes()
ESTIMATORS = {
    "true x": THESIS["true x"],
    "naive": THESIS["naive"],
    "RIV, recipe": THESIS["RIV"],
    "RIV, default": DEFAULTS["RIV"],
}
COLOURS = dict(zip(ESTIMATORS, ("#999999", "#D55E00", "#56B4E9", "#0072B2"), strict=True))
SHOWN = ("z1", "x1", "z2", "z4")


@dataclass(frozen=True)
class Figure:
    """A grid of plots, and the function that simulates and fills it."""

    draw: Callable
    grid: tuple[int, int]
    replications: int

    def write(self, stem, replications, n_jobs):
        """Draw the figure and save it."""
        with plt.rc_context({"font.size": 9, "axes.spines.top": False, "axes.spines.right": False}):
            size = (7.5, 0.6 + 2 * self.grid[0])
            figure, axes = plt.subplots(*self.grid, figsize=size, layout="constrained")
            self.draw(axes, {"replications": replications, "n_jobs": n_jobs})
            handles, labels = axes.flat[0].get_legend_handles_labels()
            title = f"{replications:,} replications"
            figure.legend(
                handles, labels, loc="outside lower center", ncols=4, frameon=False, title=title
            )
            figure.savefig(stem.with_suffix(".png"), dpi=110)
        plt.close(figure)


def against_variance(cases, axes, settings):
    """Plot mean estimates and selection errors against the error variance, one row a case."""
    for (title, name, changes, fits), row in zip(cases, axes, strict=True):
        designs = {v: simulate.design(name, error_var=v, **changes) for v in VARIANCES}
        scores = simulate.run(
            designs, {fit: ESTIMATORS[fit] for fit in fits}, terms=SHOWN, **settings
        )
        panels = [("mean", term, f"mean of {term}") for term in ("x1", "z1", "z2")]
        panels += [("fp", "all", "false terms"), ("fn", "all", "missed terms")]
        for ax, (metric, term, label) in zip(row, panels, strict=True):
            chosen = scores[(scores.metric == metric) & (scores.term == term)]
            for fit, line in chosen.groupby("estimator", sort=False):
                ax.plot(line.design, line.value, color=COLOURS[fit], label=fit)
            low, high = ax.get_ylim()
            # A flat line should look flat, not fill the panel with its noise.
            ax.set_ylim((low, max(high, 0.5)) if term == "all" else (low - 0.3, high + 0.3))
            ax.set(title=label.replace("x1", "x"), xlabel="error variance")
        row[0].set_ylabel(title)


def box_plots(axes, settings):
    """Plot the spread of the estimates, with the truth as a dashed line."""
    for name, row in zip(("G1", "G2"), axes, strict=True):
        fitted = simulate.replicate(name, ESTIMATORS, **settings)
        for ax, term in zip(row, SHOWN, strict=True):
            for place, (label, fits) in enumerate(fitted.items()):
                column = fits.names.index(term)
                parts = ax.boxplot(
                    fits.params[:, column],
                    positions=[place],
                    widths=0.6,
                    patch_artist=True,
                    medianprops={"color": "black"},
                    flierprops={"marker": ".", "markersize": 1.5},
                )
                parts["boxes"][0].set(facecolor=COLOURS[label], label=label)
            ax.axhline(fits.truth[0, column], color="black", linestyle="--", linewidth=0.7)
            ax.set(title=term.replace("x1", "x"), xticks=[])
        row[0].set_ylabel(name)


def frequencies(axes, settings):
    """Plot how often our defaults select each term; the true terms are in bold."""
    for name, ax in zip(("G1", "G2", "L1", "L2", "P1", "P2"), axes.flat, strict=True):
        shown = {"RIV, default" if fit == "RIV" else fit: DEFAULTS[fit] for fit in DEFAULTS}
        fitted = simulate.replicate(name, shown, **settings)
        for place, (label, fits) in enumerate(fitted.items()):
            shares = (fits.params[:, 1:] != 0).mean(axis=0)
            centres = np.arange(len(shares)) + (place - 1) / 4
            ax.bar(centres, shares, 0.25, color=COLOURS[label], label=label)
        ticks = [term.replace("x1", "x") for term in fits.names[1:]]
        ax.set(title=name, xticks=range(len(ticks)), xticklabels=ticks, ylabel="share selected")
        for tick, value in zip(ax.get_xticklabels(), fits.truth[0, 1:], strict=True):
            tick.set_fontweight("bold" if value else "normal")


CLASSICAL = [(name, name, {}, list(ESTIMATORS)) for name in ("G1", "G2")]
BERKSON = [(f"n = {n:,}", "berkson", {"n": n}, ["true x", "naive"]) for n in (200, 2000)]
FIGURES = {
    "figure-classical": Figure(partial(against_variance, CLASSICAL), (2, 5), 200),
    "figure-berkson": Figure(partial(against_variance, BERKSON), (2, 5), 200),
    "figure-boxes": Figure(box_plots, (2, 4), 1000),
    "figure-frequencies": Figure(frequencies, (3, 2), 200),
}
