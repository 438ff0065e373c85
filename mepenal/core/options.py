"""The checked arguments of one call to `fit`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mepenal.core.arrays import Floats

if TYPE_CHECKING:
    from mepenal.criteria import Criterion
    from mepenal.penalties import Penalty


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
        ``"HC0"``, ``"HC1"``, ``"nonrobust"`` or ``"cluster"``.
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
