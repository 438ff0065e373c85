"""The ratio of the two errors, the median and then the quantile, and their equations."""

from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from mepenal.error_size.size import ErrorSize
from mepenal.estimators.known.problem import NO_SCATTER, Correction, ErrorProblem
from mepenal.estimators.quantile.check_loss import CheckLoss
from mepenal.estimators.quantile.trimming import Trimmed, trimmed_fit
from mepenal.exceptions import EstimationError, Note
from mepenal.fitting.estimate import Details
from mepenal.linalg.arrays import Floats
from mepenal.linalg.dense import invert
from mepenal.linalg.matrix import RowVectors
from mepenal.variance.covariance import NoCovariance
from mepenal.variance.equations import Equations


def solve_quantile(problem: ErrorProblem, tau: float, ratio: Any, naive: bool) -> Correction:
    """Fit a quantile at the user's `ratio` or an estimated one; if `naive`, at none."""
    loadings, fit = problem.loadings, trimmed_fit(problem, normal=ratio is None and not naive)
    start, notes = fit.coef, []
    if naive:
        size, fit = replace(loadings.size, influence=None), fit._replace(trust=np.ones(1))
    elif ratio is None:
        size = _estimated_ratio(problem, fit)
    else:
        size = _given_ratio(problem.size, loadings.size, ratio)
    if not (naive or fit.usual.all()):
        # An outlier's loss would fall as the slopes grew. With no error, only its side counts.
        pattern = np.ones(len(size.params)) if size.multipliers is None else size.multipliers
        size = replace(size, multipliers=pattern * fit.usual[:, None])
        notes = [Note(f"Outliers, which count only by their side: {(~fit.usual).sum():,}.")]
    # The parameters are the median's coefficients, then the standardised quantile.
    p = len(start)
    median = CheckLoss(problem, loadings.at(size), 0.5, np.arange(p), fit)
    stages = [(median, median.minimize(np.append(start, 0.0)))]
    if tau != 0.5:
        loss = CheckLoss(problem, median.loadings, tau, np.arange(1, p + 1), fit)
        params = stages[0][1].copy()
        params[-1] = np.quantile(loss.residuals(params), tau)
        stages.append((loss, loss.minimize(params)))
    loss, params = stages[-1]
    # The quantile joins the intercept.
    to_coef = np.vstack([np.eye(p), np.eye(1, p) / problem.whiten[0, 0]])
    dispersion = np.average(loss.residuals(params) ** 2, weights=problem.weights * fit.usual)
    details = Details({"Quantile": f"{tau:g}"}, notes)
    # An outlier has next to no pull, and so no leverage.
    information = fit.trust**2 * np.ones(len(fit.usual))
    equations = partial(_equations, stages, to_coef)
    return Correction(params @ to_coef, equations, dispersion, details, information=information)


def _estimated_ratio(problem: ErrorProblem, fit: Trimmed) -> ErrorSize:
    """Divide D by the equation's variance, and fold that estimate's equation into D's own."""
    loadings, weights = problem.loadings, problem.weights
    slopes, size = loadings.slopes(fit.coef), loadings.size
    freedom = weights @ fit.freedom

    def excess(size: ErrorSize) -> Floats:
        return fit.residual**2 - fit.freedom * size.along(slopes)[1]

    rows = excess(size)
    variance = weights @ rows / freedom
    if not variance > 0:
        raise EstimationError(NO_SCATTER + " Check its size, or give ratio=.")
    centred = RowVectors.of((rows - variance * fit.freedom)[:, None])
    effect = size.stack(centred, lambda other: weights @ excess(other)[:, None]).take()
    ratio = size.params / variance
    influence = np.outer(-ratio / freedom, effect).T
    influence += 0.0 if size.influence is None else size.influence
    return replace(size, params=ratio, influence=influence / variance)


def _given_ratio(whole: ErrorSize, size: ErrorSize, ratio: Any) -> ErrorSize:
    """Scale D to the user's ratios, keeping its correlations and its pattern over the rows."""
    ratios = dict(ratio.items()) if hasattr(ratio, "items") else dict.fromkeys(whole.names, ratio)
    valid = all(isinstance(value, Real) and 0 <= float(value) < np.inf for value in ratios.values())
    if not valid or ratios.keys() != set(whole.names):
        raise ValueError(
            f"ratio must be a number from 0 up, or one for each of {list(whole.names)}."
        )
    return replace(size.scaled_to(np.array([ratios[name] for name in size.names])), influence=None)


def _equations(stages: list[tuple[CheckLoss, Floats]], to_coef: Floats) -> Equations:
    """Carry each row's influence through the median and on to the quantile."""
    influence: list[RowVectors] = []
    for loss, params in stages:
        hessian, free = loss.curvature(params), np.eye(len(params))[loss.free]
        if (inverse := invert(free @ hessian @ free.T)) is None:
            raise NoCovariance("too few rows lie near the fitted quantile")
        inverse, held = free.T @ inverse @ free, np.eye(len(params)) - free.T @ free
        influence = [part @ (held - held @ hessian @ inverse) for part in influence]
        influence.append(loss.scores(params) @ inverse)
    return Equations.of_rows([part @ to_coef for part in influence], np.eye(to_coef.shape[1]))
