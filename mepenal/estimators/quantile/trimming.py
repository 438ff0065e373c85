"""Corrected least squares without its gross outliers, from which the median takes its scale."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from mepenal.error_size.freedom import leverage
from mepenal.estimators.known.problem import ErrorProblem
from mepenal.fitting.problem import Problem
from mepenal.linalg.arrays import Flags, Floats

# The chance that a sample with normal errors loses a row.
_FALSE_ALARM = 0.01
# A row with less freedom is fitted exactly.
_ROUNDING = 1e-13
_MOST_ROUNDS, _LEAST_KEPT = 10, 0.75


class Trimmed(NamedTuple):
    """The fit, and what it says of each row.

    Attributes
    ----------
    coef : ndarray
        The working coefficients.
    usual : ndarray
        Marks the rows that are no outliers.
    residual, freedom : ndarray
        Their residuals, and one less their leverage; zero for an outlier.
    trust : ndarray
        One, less an outlier's leverage: by that alone it could pull a quantile to itself.
    """

    coef: Floats
    usual: Flags
    residual: Floats
    freedom: Floats
    trust: Floats


def trimmed_fit(problem: ErrorProblem, normal: bool) -> Trimmed:
    """Leave out outliers, and refit until none is left.

    They are the residuals that `normal` errors could not give. Other errors may have long tails,
    so only a residual that would by itself move the fit by about a standard error is one.
    """
    part, rows, nobs = problem, np.arange(problem.design.nobs), problem.design.nobs
    cut, trust = NormalDist().inv_cdf(1 - _FALSE_ALARM / (2 * nobs)), np.ones(nobs)
    cut = (cut if normal else max(cut, np.sqrt(nobs))) / NormalDist().inv_cdf(0.75)
    for remaining in reversed(range(_MOST_ROUNDS)):
        residual = part.endog - part.exog @ part.calibrated
        freedom = 1 - leverage(part.whole, part.columns)(part.design)
        freedom = np.maximum(freedom - problem.design.intercept * part.weights / len(rows), 0.0)
        sizes = np.abs(_standardised(part, residual, freedom))
        wild = sizes > cut * np.median(sizes) * (1.0 if normal else np.sqrt(freedom))
        # So many would be part of the distribution, as where most outcomes are tied.
        if not (remaining and wild.any() and (~wild).sum() > _LEAST_KEPT * nobs):
            break
        trust[rows[wild]], rows = freedom[wild], rows[~wild]
        design = problem.design.take(rows)
        regression = Problem.of(design, problem.options, problem.family)
        size = problem.size.take(rows, problem.weights[rows])
        part = ErrorProblem(regression, size, regression.independent(problem.columns))
    params = part.params(part.calibrated)
    if problem.design.intercept:
        shift = problem.sample.shift
        params[0] += params @ shift[: len(params)] - shift[problem.whole.response]
    by_row = np.zeros((3, nobs))
    by_row[:, rows] = np.ones(len(rows)), residual, freedom
    coef = problem.calibrated if part is problem else problem.coordinates(params)
    return Trimmed(coef, by_row[0] > 0, by_row[1], by_row[2], trust)


def _standardised(problem: ErrorProblem, residual: Floats, freedom: Floats) -> Floats:
    """Centre residuals at their median, and even out the spread due to leverage and error."""
    noise = problem.error.along(problem.loadings.slopes(problem.calibrated))[1]
    residual = residual - np.median(residual)
    typical = (np.median(np.abs(residual)) / NormalDist().inv_cdf(0.75)) ** 2
    variance = (typical + np.maximum(noise - np.median(noise), 0)) * freedom
    return residual / np.sqrt(np.where((variance > 0) & (freedom > _ROUNDING), variance, np.inf))
