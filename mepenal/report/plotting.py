"""The plotting methods of `Results`, which import matplotlib only when they are called."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Plotting:
    """Each method draws on the axes given, or on new ones, and returns them."""

    def plot_path(self: Any, ax: Axes | None = None) -> Axes:
        """Draw the penalised coefficients against the penalty level, with the chosen one marked."""
        return _plots().path(self, ax)

    def plot_criterion(self: Any, ax: Axes | None = None) -> Axes:
        """Draw the criterion, or the cross-validated loss, against the penalty level."""
        return _plots().criterion(self, ax)

    def plot_coefficients(
        self: Any,
        terms: Sequence[str] | None = None,
        alpha: float = 0.05,
        exponentiate: bool = False,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw the corrected and naive coefficients: `terms`, or the first 30 that either kept."""
        return _plots().coefficients(self, terms, alpha, exponentiate, ax)

    def plot_simex(self: Any, term: str | None = None, ax: Axes | None = None) -> Axes:
        """Draw a SIMEX fit's extrapolation; by default, of the first mismeasured coefficient."""
        return _plots().simex(self, term, ax)

    def plot_curve(self: Any, alpha: float = 0.05, ax: Axes | None = None) -> Axes:
        """Draw a local polynomial's curve with its pointwise ``1 - alpha`` band."""
        return _plots().curve(self, alpha, ax)


def _plots() -> Any:
    from mepenal.report import plots

    return plots
