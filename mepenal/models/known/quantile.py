"""Quantile regression on orthogonal residuals."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.core.options import Options
from mepenal.design.design import Design
from mepenal.exceptions import EstimationError
from mepenal.models.known.base import KnownErrorModel, refuse_curved
from mepenal.models.known.check_loss import CheckLoss
from mepenal.models.known.covariance import with_error
from mepenal.models.known.measure import Rescaled
from mepenal.models.known.problem import Problem, Solution
from mepenal.models.known.scores import NO_SCATTER
from mepenal.models.known.size import ErrorSize


class OrthogonalQuantile(KnownErrorModel):
    """Quantile regression corrected for classical error (He and Liang 2000; Liang and Li 2009).

    It minimises the check loss of ``(y - eta) / sqrt(1 + b'Cb)``, where b holds the slopes in the
    mismeasured variables, and C is their errors' covariance over the variance of the equation's
    error. The two errors, so scaled, must be jointly spherical, as independent normal errors are.
    Heavy tails or changing spread in the outcome alone break that.

    Parameters
    ----------
    endog, exog, errors, intercept, weights, groups, offset, missing
        As in `CorrectedGLM`.
    tau : float, default 0.5
        The quantile.
    ratio : float or mapping, optional
        The diagonal of C: one number, or one for each variable. The default takes the variance
        of the equation's error from corrected least squares.

    Notes
    -----
    `fit` also accepts `tau` and `ratio`.

    Examples
    --------
    >>> from mepenal import OrthogonalQuantile, datasets, errors
    >>> known = errors.Reliability({"bmi": 0.8})
    >>> model = OrthogonalQuantile.from_formula("sbp ~ bmi + age", datasets.load_diabetes(), known)
    >>> print(f"{model.fit(penalty=None, tau=0.75).params['bmi']:.2f}")
    0.64
    """

    settings: ClassVar[Mapping[str, Any]] = {"tau": 0.5, "ratio": None}
    classical = True
    _naive = False

    def uncorrected(self) -> OrthogonalQuantile:
        """Return ordinary quantile regression on the same rows."""
        model = self.with_reliability(dict.fromkeys(self.errors.variables, 1.0))
        model._naive = True
        return model

    def check(self, design: Design, size: ErrorSize, options: Options) -> None:
        refuse_curved(design, size, "OrthogonalQuantile")
        tau, ratio = options.settings["tau"], options.settings["ratio"]
        if self.family.name != "gaussian":
            raise ValueError("OrthogonalQuantile fits a linear quantile. Leave out family=.")
        if not (isinstance(tau, Real) and 0 < float(tau) < 1):
            raise ValueError(f"tau must be a number between 0 and 1, not {tau!r}.")
        if tau != 0.5 and not design.intercept:
            raise ValueError("A quantile other than the median needs an intercept.")
        if self._naive:
            return
        if ratio is None and size.dist != "normal":
            raise ValueError(
                "Laplace errors independent of the equation's error are not jointly spherical "
                "with it, which OrthogonalQuantile needs. If they are, give ratio=."
            )
        if ratio is not None and isinstance(self.errors, Rescaled):
            raise ValueError("With ratio= given, the reliability has no effect. Leave out ratio=.")

    def solve(self, problem: Problem) -> Solution:
        tau, ratio = problem.options.settings["tau"], problem.options.settings["ratio"]
        start = problem.calibrated
        residual = problem.design.endog - problem.offset - problem.exog @ start
        loadings = problem.loadings
        if self._naive:
            size = replace(loadings.size, influence=None)
        elif ratio is None:
            size = _estimated_ratio(problem, start, residual)
        else:
            size = _given_ratio(problem.size, loadings.size, ratio)
        loadings = replace(loadings, size=size)
        # The parameters are the median's coefficients, then the standardised quantile.
        p = len(start)
        median = CheckLoss(problem, loadings, 0.5, np.arange(p))
        stages = [(median, median.minimize(np.append(start, 0.0)))]
        if tau != 0.5:
            loss, params = (
                CheckLoss(problem, loadings, tau, np.arange(1, p + 1)),
                stages[0][1].copy(),
            )
            params[-1] = np.quantile(loss.residuals(params), tau)
            stages.append((loss, loss.minimize(params)))
        loss, params = stages[-1]
        coef = params[:-1].copy()
        coef[0] += params[-1]
        solution = Solution(coef, facts={"Quantile": f"{tau:g}"})
        solution.dispersion = float(
            np.average(loss.residuals(params) ** 2, weights=problem.weights)
        )
        if problem.options.covariance:
            solution.cov = _covariance(problem, stages)
        return solution


def _estimated_ratio(problem: Problem, coef: Floats, residual: Floats) -> ErrorSize:
    """Divide D by the equation's variance, and fold that estimate's equation into D's own."""
    loadings, weights = problem.loadings, problem.weights
    slopes, size = loadings.slopes(coef), loadings.size

    def excess(params: Floats) -> Floats:
        return residual**2 - (size.at(params).times(slopes) * slopes).sum(axis=1)

    rows = excess(size.params)
    variance = weights @ rows / len(rows)
    if not variance > 0:
        raise EstimationError(NO_SCATTER + " Check its size, or give ratio=.")
    rows = with_error((rows - variance)[:, None], size, lambda at: weights @ excess(at)[:, None])
    ratio = size.params / variance
    influence = -rows / len(rows) * ratio + (0.0 if size.influence is None else size.influence)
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


def _covariance(problem: Problem, stages: list[tuple[CheckLoss, Floats]]) -> Floats | None:
    """Carry each row's influence through the median and on to the quantile."""
    influence = np.zeros((problem.design.nobs, len(problem.columns) + 1))
    for loss, params in stages:
        hessian, free = loss.curvature(params), loss.free
        influence[:, free] = 0.0
        scores = loss.scores(params) - influence @ hessian[:, free]
        try:
            influence[:, free] = scores @ np.linalg.inv(hessian[np.ix_(free, free)])
        except np.linalg.LinAlgError:
            return None
    influence[:, 0] += influence[:, -1]
    return problem.sandwich(influence[:, :-1], np.eye(len(problem.columns)))
