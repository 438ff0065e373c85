"""How much the instruments say about each mismeasured column."""

from __future__ import annotations

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.core.first_stage import FirstStage, Projection
from mepenal.core.linalg import cholesky, cholesky_solve, invert, squared_norms

#: The rule of thumb of Staiger and Stock (1997).
WEAK_F = 10.0
# No spread of the errors turns a classical F this large into a weak robust one; clusters may.
_PLAINLY_STRONG = 1e4


def f_statistics(stage: FirstStage, cov_type: str, conditional: bool) -> Floats:
    """Return the F statistic of the instruments for each mismeasured column.

    It tests that their coefficients are zero, given the exact columns of the first stage. The
    conditional form (Sanderson and Windmeijer 2016) first takes out what the other mismeasured
    columns explain, and has as many fewer degrees of freedom.
    """
    statistics = np.empty(len(stage.columns))
    for projection in stage.projections:
        statistics[projection.targets] = _f_statistics(stage, projection, cov_type, conditional)
    return statistics


def strength_floor(stage: FirstStage, cov_type: str) -> Floats:
    """Return the conditional F, without a pass over the rows where it is plainly large."""
    if cov_type != "cluster" and stage.sample.nobs > _PLAINLY_STRONG:
        classical = f_statistics(stage, "nonrobust", conditional=True)
        if classical.min() > _PLAINLY_STRONG:
            return classical
    return f_statistics(stage, cov_type, conditional=True)


def _f_statistics(
    stage: FirstStage, projection: Projection, cov_type: str, conditional: bool
) -> Floats:
    sample, n_exact, n_predictors = stage.sample, len(stage.exact), len(projection.predictors)
    loadings, errors = projection.loadings, stage.residuals[:, projection.targets]
    count, n_targets = loadings.shape
    df = count
    if conditional and n_targets > 1:
        # Each column of this inverse is one variable less its two-stage fit on the others.
        contrasts = invert(loadings.T @ loadings)
        assert contrasts is not None  # The first stage was checked to identify them.
        loadings, errors, df = loadings @ contrasts, errors @ contrasts, count - n_targets + 1
    if cov_type == "nonrobust":
        variances = squared_norms(sample.values(errors)) / (sample.nobs - n_predictors)
        return squared_norms(loadings) / variances / df
    directions = projection.combinations(np.eye(n_predictors)[:, n_exact:], sample.width)
    walds = np.empty(n_targets)
    # Few variables share one pass; many would make the joint meat needlessly large.
    for first in range(0, n_targets, together := max(32 // count, 1)):
        some = errors[:, first : first + together]
        meat = sample.meat([directions, some], row_products if some.shape[1] > 1 else None)
        squares = meat.total() * (meat.factor(cov_type, n_predictors) / sample.nobs**2)
        for i in range(len(squares) // count):
            run = slice(i * count, (i + 1) * count)
            cov = squares[run, run]
            if count >= (sample.rows.n_groups or np.inf):
                # So few clusters determine only the average variance, as in the effective F.
                cov = np.eye(count) * np.trace(cov) / count
            walds[first + i] = wald(loadings[:, first + i], cov)
    return walds / df


def row_products(directions: Floats, errors: Floats) -> Floats:
    """Multiply every direction by the first error, then by the second, and so on."""
    return (errors.T[:, None] * directions.T).reshape(-1, len(errors)).T


def wald(coef: Floats, cov: Floats) -> float:
    """Return ``coef' inv(cov) coef``, within the span of `cov` if that is singular."""
    factor = cholesky(cov)
    if factor is not None and factor.diagonal().min() > 1e-6 * factor.diagonal().max():
        return float(coef @ cholesky_solve(factor, coef))
    return float(coef @ np.linalg.pinv(cov, 1e-12, hermitian=True) @ coef)
