"""The penalised fits along the grid, as users see them."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import pandas as pd

from mepenal.report.needs import need_estimator

if TYPE_CHECKING:
    from mepenal.report.results import Results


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


def whole_path(results: Results) -> PenaltyPath | None:
    """Label a fit's path, tracing it first if the search stopped early."""
    model, path = need_estimator(results, "The path"), results.estimate.path
    if path is None and results.options.penalty is not None:
        options = replace(results.options, full_path=True, covariance=False)
        path = model.estimate(model.design, options).path
    if path is None:
        return None
    index = pd.Index(path.alphas, name="alpha")
    return PenaltyPath(
        pd.Series(path.alphas, name="alpha"),
        pd.DataFrame(path.params, index, results.params.index),
        pd.Series(path.criterion, index, name=results.estimate.criterion),
        None if path.criterion_se is None else pd.Series(path.criterion_se, index),
        pd.Series(path.converged, index, name="converged"),
    )
