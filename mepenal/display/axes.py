"""What all plots share. matplotlib is imported only to draw."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: More names than these cannot be told apart down an axis.
MOST_ROWS = 30
GREY = "0.7"


def axes(ax: Axes | None, rows: int = 0) -> Axes:
    """Return the axes given, or new ones that are tall enough for some named rows."""
    if ax is None:
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError("Plots need matplotlib: pip install 'mepenal[plot]'.") from error
        size = (6.4, 1.6 + 0.3 * max(rows, 3)) if rows else None
        ax = pyplot.subplots(figsize=size, layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def plain(name: object) -> str:
    """Keep matplotlib from reading a name as mathematics, or as hidden from the legend."""
    text = str(name).replace("$", r"\$")
    return " " + text if text.startswith("_") else text


def name_rows(ax: Axes, names: Sequence[str]) -> None:
    """Label the rows from the top down."""
    ax.set_yticks(range(len(names)), [plain(name) for name in names])
    ax.set_ylim(max(len(names), 1) - 0.4, -0.6)


def band(ax: Axes, x: Any, centre: Any, lower: Any, upper: Any, alpha: float) -> None:
    """Draw a line with its pointwise interval."""
    (line,) = ax.plot(x, centre, label="estimate")
    label = f"{100 * (1 - alpha):g}% interval"
    ax.fill_between(x, lower, upper, color=line.get_color(), alpha=0.2, linewidth=0, label=label)


def ratio_axis(ax: Axes, which: str) -> None:
    """Give the ``"x"`` or ``"y"`` axis a log scale with plain numbers."""
    from matplotlib import ticker

    ax.set(**{f"{which}scale": "log"})
    axis = getattr(ax, f"{which}axis")
    axis.set_major_formatter("{x:g}")
    ax.minorticks_off()
    low, high = getattr(ax, f"get_{which}lim")()
    if high < 1000 * low:
        steps = ticker.MaxNLocator(5) if high < 10 * low else ticker.LogLocator(subs=(1, 2, 5))
        axis.set_major_locator(steps)
