"""The checked arguments of one call to `fit`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mepenal.criteria import Criterion
from mepenal.linalg.arrays import Floats
from mepenal.penalties import Penalty
from mepenal.sampling.design import Sampling


@dataclass(frozen=True)
class Options:
    """How to fit. The same options and design always give the same estimate.

    Attributes
    ----------
    penalty : Penalty or None
        ``str(penalty)`` describes it for the summary.
    criterion : Criterion or None
        None stands for BIC, or EBIC among many columns.
    alphas : ndarray or None
        The user's penalty levels, decreasing.
    refit : bool
        Whether to report the unpenalised fit on the selected terms.
    keep : tuple of int
        The terms that are never penalised.
    exclude : tuple of int
        The terms to leave out.
    term_weights : mapping
        Multipliers of the penalty level, by term.
    term_groups : tuple of tuple of int
        The user's sets of terms that enter or leave together.
    cov_type : str
        The kind of standard error, which only `Sampling` interprets.
    seed : int
        The source of all randomness in the fit.
    settings : mapping
        The keywords particular to the model, such as ``method``.
    covariance : bool
        False skips the standard errors, which a bootstrap replicate does not need.
    patience : int or None
        If given, a search ends once the path is this many columns past its best model.
    most_columns : int or None
        If given, no model with more penalised columns is considered.
    full_path : bool
        True follows the path to its end and returns it.
    """

    penalty: Penalty | None = None
    criterion: Criterion | None = None
    alphas: Floats | None = None
    refit: bool = True
    keep: tuple[int, ...] = ()
    exclude: tuple[int, ...] = ()
    term_weights: Mapping[int, float] = field(default_factory=dict)
    term_groups: tuple[tuple[int, ...], ...] = ()
    cov_type: str = "HC0"
    seed: int = 0
    settings: Mapping[str, Any] = field(default_factory=dict)
    covariance: bool = True
    patience: int | None = None
    most_columns: int | None = None
    full_path: bool = False

    def sampling(self, design: Any) -> Sampling:
        """Return how a design's rows were sampled, with the kind of standard error wanted."""
        return Sampling(design.nobs, design.weights, design.groups, design.n_groups, self.cov_type)

    def unpenalised(self, **changes: Any) -> Options:
        """Return the options that fit the same estimator with no selection."""
        kept: dict[str, Any] = {
            "cov_type": self.cov_type,
            "seed": self.seed,
            "settings": self.settings,
        }
        return Options(**(kept | changes))

    def for_width(self, width: int, nobs: int) -> Options:
        """Return the options under which a fit of so many columns has honest errors."""
        # Past a tenth as many columns as rows, HC0 is more than 5% too small.
        crowded = width > nobs / 10 and self.cov_type == "HC0"
        return replace(self, cov_type="HC1") if crowded else self
