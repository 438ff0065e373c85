"""Tests of linear hypotheses, in statsmodels' containers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from patsy import DesignInfo, PatsyError
from statsmodels.stats.contrast import ContrastResults

from mepenal.core.arrays import Floats
from mepenal.exceptions import EstimationError

if TYPE_CHECKING:
    from mepenal.report.coefficients import Coefficients


def t_test(results: Coefficients, hypotheses: Any) -> ContrastResults:
    """Test each restriction by itself."""
    effect, gap, cov = _contrast(results, hypotheses)
    sd = np.sqrt(np.diag(cov))
    if results.use_t:
        return ContrastResults(effect=effect, t=gap / sd, sd=sd, df_denom=results.df_inference)
    return ContrastResults(
        effect=effect, statistic=gap / sd, sd=sd, df_denom=results.df_resid, distribution="norm"
    )


def wald_test(results: Coefficients, hypotheses: Any, use_f: bool) -> ContrastResults:
    """Test the restrictions jointly, leaving out any that the others imply."""
    _, gap, cov = _contrast(results, hypotheses)
    sd = np.sqrt(np.diag(cov))
    values, vectors = np.linalg.eigh(cov / np.outer(sd, sd))
    independent = values > 1e-12 * values[-1]
    parts = vectors.T @ (gap / sd)
    if (np.abs(parts[~independent]) > 1e-6 * max(np.abs(parts).max(), 1)).any():
        raise ValueError(
            "The restrictions contradict each other, or outnumber what the clusters can test. "
            "Test fewer at once."
        )
    wald = float(np.sum(parts[independent] ** 2 / values[independent]))
    count = int(independent.sum())
    if use_f:
        df = results.df_inference if results.use_t else results.df_resid
        return ContrastResults(F=wald / count, df_num=count, df_denom=df)
    return ContrastResults(
        chi2=wald, statistic=wald, df_denom=count, distribution="chi2", distargs=(count,)
    )


def _contrast(results: Coefficients, hypotheses: Any) -> tuple[Floats, Floats, Floats]:
    """Return the restrictions' left sides, their excess over the right, and their covariance."""
    params, support = results.params, results.estimate.support
    columns = np.arange(len(params))
    if isinstance(hypotheses, str):
        # patsy compiles every name into one pattern, which takes seconds when there are many.
        columns = np.flatnonzero([name in hypotheses for name in params.index.tolist()])
    try:
        names = params.index[columns].tolist()
        constraint = DesignInfo(names or params.index[:1].tolist()).linear_constraint(hypotheses)
    except PatsyError as error:
        raise ValueError(
            f"Cannot read the hypothesis; name coefficients as in params.index. {error}"
        ) from None
    coefs = np.zeros((len(constraint.coefs), len(params)))
    coefs[:, columns] = constraint.coefs
    dropped = np.count_nonzero(coefs, axis=0) > 0
    dropped[support] = False
    if dropped.any():
        raise ValueError(
            f"{params.index[dropped][0]!r} is not in the fitted model, so it has no standard "
            "error. Test it on debiased(), or fit again with it in keep=."
        )
    places = np.flatnonzero(coefs[:, support].any(axis=0))
    cov = results.covariance(places)
    if np.isnan(cov).all():
        raise EstimationError("This fit has no standard errors; its summary says why.")
    if np.isnan(cov).any():
        raise ValueError(
            "These coefficients come from separate fits, so their covariance is unknown. "
            "Estimate them together with debiased(terms=[...])."
        )
    rows = coefs[:, support[places]]
    effect = rows @ results.estimate.params[support[places]]
    return effect, effect - constraint.constants.ravel(), rows @ cov @ rows.T
