"""The checked arguments of one call to `fit`."""

from collections.abc import Iterable, Mapping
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
    chosen : tuple of int or None
        Terms that take the place of a selection.
    protect : tuple of int or None
        The terms that selection may move least. None lets it move any term any distance.
    all_terms : bool
        Whether errors and intervals allow for the selection, by a fit with all the terms.
    robust_sets : bool
        Whether other intervals replace Wald's where those would not hold.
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
    defers : bool
        Whether standard errors may be left to `Estimate.finish`.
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
    chosen: tuple[int, ...] | None = None
    protect: tuple[int, ...] | None = None
    all_terms: bool = False
    robust_sets: bool = False
    term_weights: Mapping[int, float] = field(default_factory=dict)
    term_groups: tuple[tuple[int, ...], ...] = ()
    cov_type: str = "HC0"
    seed: int = 0
    settings: Mapping[str, Any] = field(default_factory=dict)
    covariance: bool = True
    defers: bool = False
    patience: int | None = None
    most_columns: int | None = None
    full_path: bool = False

    def sampling(self, design: Any) -> Sampling:
        """Return how a design's rows were sampled, with the kind of standard error wanted."""
        return Sampling.of(design, self.cov_type)

    def unpenalised(self, **changes: Any) -> Options:
        """Return the options that fit the same estimator with no selection."""
        plain = Options(cov_type=self.cov_type, seed=self.seed, settings=self.settings)
        return replace(replace(plain, robust_sets=self.robust_sets), **changes)

    def given_selection(self, design: Any) -> Options:
        """Return the options whose errors are the textbook's, on the selected terms alone."""
        cov_type = self.sampling(design).textbook().cov_type
        return replace(self, cov_type=cov_type, all_terms=False, robust_sets=False)

    def with_terms(self, terms: Iterable[int]) -> Options:
        """Return the options that fit some terms with no penalty, as if they had been selected."""
        return replace(self, chosen=tuple(sorted(terms)), refit=True, protect=None, full_path=False)

    def for_width(self, width: int, nobs: int) -> Options:
        """Return the options under which a fit of so many columns has honest errors."""
        # Past a tenth as many columns as rows, HC0 is more than 5% too small.
        crowded = width > nobs / 10 and self.cov_type == "HC0"
        return replace(self, cov_type="HC1") if crowded else self
