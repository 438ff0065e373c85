"""Errors and tests for auxiliary least-squares fits, such as a first stage."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from mepenal.least_squares.moments import SampleMoments
from mepenal.linalg.arrays import Floats
from mepenal.variance.covariance import Covariance
from mepenal.variance.equations import Equations
from mepenal.variance.leverage import MILD, Leverage, Regressors
from mepenal.variance.sandwich import covariances
from mepenal.variance.wald import Statistic, wald_pvalue


def regression_covariances(
    sample: SampleMoments, directions: Floats, residuals: Floats, axes: Floats
) -> list[Covariance]:
    """Return the covariance of `axes` times the coefficients, for each of several outcomes.

    The regressors are orthonormal `directions`, and each outcome leaves a column of `residuals`.
    Both are combinations of the sample's columns.
    """
    width, nobs, regressors = directions.shape[1], sample.nobs, Regressors(sample, directions)
    identity = np.eye(width)

    def equations(residual: Floats) -> Equations:
        variance = np.sum(sample.values(residual) ** 2) * nobs**2 / sample.spare(width)
        meat = partial(sample.gather, combinations=[directions, residual[:, None]])
        return Equations(nobs * identity, meat, lambda: variance * identity, None, axes, regressors)

    alike = [equations(residual) for residual in residuals.T]
    return covariances(alike, sample.sampling, sample.sampling.df(width))


def allowing_for_leverage(
    tests: Sequence[Statistic],
    sample: SampleMoments,
    directions: Floats,
    residuals: Floats,
    coefs: Floats,
) -> list[Statistic]:
    """Raise the p-values of textbook F tests that the last regressors have no effect.

    Those reject far too often with few clusters or high leverage. Each test has a column of
    `residuals`, as above, and of those regressors' `coefs`.
    """
    sampling, tested, width = sample.sampling, len(coefs), directions.shape[1]
    if not sampling.leverage_power:
        return list(tests)
    last = Regressors(sample, directions[:, -tested:])
    if all(Leverage(last, way).is_negligible(MILD) for way in sampling.one_way()):
        kept = sampling.residual_share(width)
        pvalues = (float(wald_pvalue(kept * f * count, count, df)) for f, count, df, _ in tests)
        return [test._replace(pvalue=p) for test, p in zip(tests, pvalues, strict=True)]
    covs = regression_covariances(sample, directions, residuals, np.eye(width)[-tested:])
    return list(map(holding_under, tests, covs, coefs.T, strict=True))


def holding_under(test: Statistic, cov: Covariance, coef: Floats) -> Statistic:
    """Raise a test's p-value to what another covariance gives; NaN if that can make no test."""
    others = [wald_pvalue(np.sum((coef @ j.whitener) ** 2), test.df, j.df) for j in cov.joints]
    return test._replace(pvalue=float(np.max([test.pvalue, *others])) if others else np.nan)
