"""The whole analysis, repeated on resampled rows or clusters."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mepenal.core.arrays import Floats, Ints
from mepenal.core.options import Options
from mepenal.core.repeat import repeat
from mepenal.design.design import Design
from mepenal.exceptions import EstimationError, SeparationWarning
from mepenal.inference.refit import FAILURES


class Replicates(NamedTuple):
    """The replicates that succeeded.

    Attributes
    ----------
    columns : ndarray
        The columns that any of them fitted.
    params : ndarray
        Those columns' coefficients, one row a replicate; NaN where it left one out.
    failures : collections.Counter
        How often each kind of failure occurred.
    """

    columns: Ints
    params: Floats
    failures: Counter[str]


def replicate(
    model: Any, options: Options, times: int, seed: int, n_jobs: int | None, progress: bool
) -> Replicates:
    """Repeat the first stage, tuning and selection on `times` resamples."""
    outcomes = repeat(
        _Refit(model, options), times, seed, n_jobs, "Bootstrap" if progress else None
    )
    failures = Counter(outcome for outcome in outcomes if isinstance(outcome, str))
    fits = [outcome for outcome in outcomes if not isinstance(outcome, str)]
    if not fits:
        raise EstimationError(
            f"All {times} replicates failed. Most often: {failures.most_common(1)[0][0]}"
        )
    supports, values = zip(*fits, strict=True)
    columns, place = np.unique(np.concatenate(supports), return_inverse=True)
    params = np.full((len(fits), len(columns)), np.nan)
    row = np.arange(len(fits)).repeat([len(support) for support in supports])
    params[row, place] = np.concatenate(values)
    return Replicates(columns, params, failures)


class _Refit:
    """One replicate, as a task that can be sent to another process."""

    def __init__(self, model: Any, options: Options) -> None:
        self.model = model
        self.options = replace(options, covariance=False, full_path=False)
        self.cross_validated = hasattr(options.criterion, "folds")
        groups = model.design.groups
        if groups is not None:
            self.by_cluster = np.argsort(groups, kind="stable")
            self.sizes = np.bincount(groups)
            self.starts = self.sizes.cumsum() - self.sizes

    def __call__(self, rng: np.random.Generator) -> tuple[Ints, Floats] | str:
        options = replace(self.options, seed=int(rng.integers(2**63)))
        try:
            estimate = self.model.estimate(self._resample(rng), options)
        except FAILURES as error:
            return str(error)
        values = estimate.params[estimate.support]
        if not (estimate.converged and np.isfinite(values).all()):
            separated = any(note.category is SeparationWarning for note in estimate.notes)
            return (
                "Some outcomes were predicted perfectly."
                if separated
                else "The fit did not converge."
            )
        return estimate.support, values

    def _resample(self, rng: np.random.Generator) -> Design:
        design = self.model.design
        if design.groups is None:
            rows = rng.integers(design.nobs, size=design.nobs)
            origin, labels = rows, None
        else:
            drawn = rng.integers(len(self.sizes), size=len(self.sizes))
            sizes = self.sizes[drawn]
            labels = np.arange(len(drawn)).repeat(sizes)
            shift = self.starts[drawn] - (sizes.cumsum() - sizes)
            rows = self.by_cluster[np.arange(len(labels)) + shift[labels]]
            origin = drawn[labels]
        if self.cross_validated:
            # Copies share a fold, or a model would be scored on rows that it was fitted to.
            labels = np.unique(origin, return_inverse=True)[1]
        return design.take(rows, labels)
