"""The control function of Rivers and Vuong (1988), and the test of whether it is needed.

The first stage's residuals v join the measured columns, with coefficients lambda. That is right
when an omitted cause moves both the variable and the outcome, and wrong under measurement error.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from mepenal.estimators.iv_glm.alternation import Held, Iterate, Method
from mepenal.estimators.iv_glm.equations import Stacked
from mepenal.estimators.iv_glm.problem import LatentProblem, Linearized
from mepenal.estimators.weak.review import Working
from mepenal.exceptions import MepenalWarning, Note
from mepenal.fitting.estimate import Details, Estimate
from mepenal.fitting.estimator import Solution
from mepenal.fitting.structural import Structural
from mepenal.linalg.arrays import Floats
from mepenal.linalg.matrix import Matrix, RowVectors
from mepenal.outcomes.averaged import average
from mepenal.variance.covariance import Covariance, NoCovariance
from mepenal.variance.equations import Equations
from mepenal.variance.sandwich import covariance
from mepenal.variance.wald import Statistic, wald_pvalue

_TEST = "Omitted causes (z)"
# Exact data lie on the test's bound, so one such fit in a thousand is warned.
_CLEAR = 0.001
_OMITTED = Note(
    "Measurement error cannot explain how the first stage's residuals predict the outcome. That "
    "points to an omitted cause, under which these estimates are biased. If the variable is "
    "endogenous and well measured, use method='control_function'.",
    MepenalWarning,
)


class ControlFunction(Method):
    """The parameters are the coefficients and ``b + lambda``, for the mean slopes b.

    Without interactions, the columns are then the fitted ones and v.

    Attributes
    ----------
    slopes, controls : ndarray
        The maps from the parameters to b and to lambda.
    rough : bool
        Whether four digits will do for the Jacobian, as they do for a test.
    """

    def __init__(self, problem: LatentProblem, rough: bool = False) -> None:
        residuals, (_, count, width) = problem.residuals, problem.loadings.shape
        centre = problem.shares @ problem.modifiers

        def widened(columns: Matrix) -> RowVectors:
            rows = RowVectors.of(columns)
            if len(problem.modifiers) > 1:
                products = (problem.modifiers - centre).T[:, None] * residuals.T
                directions = problem.loadings.reshape(-1, width)
                rows = rows.plus(products.reshape(-1, len(residuals)), directions)
            return rows.beside(residuals.T)

        super().__init__(problem.with_columns(widened))
        self.plain, self.width, self.flattening, self.rough = problem, width, 0.0, rough
        self.slopes = np.tensordot(centre, self.problem.loadings, 1)
        self.controls = np.eye(count, width + count, width) - self.slopes

    def start(self, coef: Floats, s2: float) -> Iterate:
        coef = Method(self.plain).carry(coef, s2, 0.0)
        return Iterate(np.pad(coef, (0, len(self.controls))), np.zeros((1, 1)), False)

    def family(self, state: Floats) -> Any:
        return self.problem.family

    def update(self, coef: Floats, state: Floats) -> Floats:
        return state

    def hold(self, solution: Iterate) -> Held:
        problem, coef = self.problem, solution.coef
        offset = problem.predictor(coef) - self.plain.exog @ coef[: self.width]
        return Held(problem.family, offset, -(self.controls @ coef)[None])

    def linearize(self, solution: Iterate) -> Linearized:
        problem, coef = self.problem, solution.coef
        _, score, curvature = problem.family.loss(problem.y, problem.predictor(coef))
        columns = RowVectors.of(problem.multipliers)

        def direct(j: int) -> tuple[Floats, Floats]:
            return score[None], -self.controls[[j]]

        by_fitted = partial(columns.times, curvature), (self.controls @ coef)[None], direct
        return Linearized(
            columns.times(score), -problem.jacobian(curvature, self.rough), *by_fitted
        )

    def excess(self, coef: Floats) -> Floats:
        """Return two contrasts that are both positive only if measurement error cannot explain v.

        Such error puts ``-lambda`` between 0 and b, which is to say that ``b + 2 lambda`` is no
        longer than b. With one variable the contrasts are lambda and ``b + lambda``, or minus both.
        """
        spread = self.problem.correlation
        outer, inner = (
            each @ coef @ spread @ each / np.sqrt(each @ coef @ spread @ each @ coef + 1e-300)
            for each in (self.slopes + 2 * self.controls, self.slopes)
        )
        return np.array([outer - inner, outer + inner])


def controlled(stacked: Stacked) -> tuple[Solution, Callable[[], Working]]:
    """Report a control function: for the probit, with v integrated out; else given v."""
    stage, basis, method, found = stacked.stage, stacked.basis, stacked.method, stacked.solution
    assert isinstance(method, ControlFunction)
    problem, coef, weights = stage.problem, found.coef, method.problem.weights
    family, controls = problem.outcome.family, method.controls @ coef
    added, pull = method.problem.residuals @ controls, controls @ method.problem.correlation
    variance = max(pull @ controls, 1e-300)
    information = partial(family.information, method.problem.predictor(coef))
    # Only the probit stays a probit when a normal error is averaged over. An offset has no
    # coefficient to rescale.
    rescales = family.link == "probit" and problem.design.offset is None
    scale = 1 / np.sqrt(1 + variance * rescales)

    def equations() -> Equations:
        jacobian, parts = -stacked.linearized.jacobian, list(stacked.parts)
        if rescales:  # The parameters become the rescaled ones, and Var(v) is stacked too.
            error = (variance - added**2) / (2 * weights.sum())
            parts[0] = RowVectors.of(parts[0]).plus(error[None], (jacobian @ coef)[None])
            jacobian = (jacobian + np.outer(jacobian @ coef, pull @ method.controls)) / scale
        own = Equations.of_leading(basis.width, parts, jacobian)
        return problem.in_basis(own, basis, information)

    def working() -> Working:
        whole, weight = method.problem.predictor(coef), information()
        eta = method.plain.predictor(coef[: basis.width])
        score = family.loss(method.plain.y, whole).score + weight * (whole - eta)
        return Working(scale * eta, score / scale, weight / scale**2)

    params = problem.unshift(basis.params(scale * coef[: basis.width]))
    solution = Solution(params, basis.blocks.columns, equations, found.converged)
    names = [stage.fit.names[column] for column in stage.fit.columns]
    solution.details.extras["controls"] = dict(zip(names, controls / stage.scale, strict=True))
    solution.details.facts["Coefficients"] = (
        "averaged over the omitted causes" if rescales else "given the first stage's residuals"
    )
    if found.converged and not rescales:
        cov = None
        with suppress(NoCovariance):
            if problem.options.covariance:
                rows = block_diag(np.eye(basis.width), pull / variance)
                whole = _with_controls(stacked, method)
                cov = covariance(whole, problem.sampling).of(rows)
        solution.details.structural = Structural.of(family, added, weights, cov)
    return solution, working


def _with_controls(stacked: Stacked, method: ControlFunction) -> Equations:
    """Return the equations of the coefficients and of lambda."""
    stage, problem, rows = stacked.stage, stacked.stage.problem, method.problem
    information = partial(rows.family.information, rows.predictor(stacked.solution.coef))
    whole = Equations.of_rows(stacked.parts, -stacked.linearized.jacobian)
    own = problem.in_basis(whole, stacked.basis, information)
    assert own.axes is not None
    assert own.regressors is not None
    fitted, residuals = own.regressors.combinations, stage.fit.residuals / stage.scale
    columns = np.c_[fitted, np.pad(residuals, [(0, len(fitted) - len(residuals)), (0, 0)])]
    axes = np.r_[np.pad(own.axes, [(0, 0), (0, len(stage.scale))]), method.controls]
    regressors = replace(own.regressors, combinations=columns)
    return replace(own, axes=axes, regressors=regressors)


def omitted_causes(
    default: Stacked, plain: LatentProblem, inverse: Floats | None, fit: Estimate
) -> Details:
    """Test that measurement error alone can explain what v adds to a default fit.

    `inverse` is that fit's `Method.inverse`.
    """
    binary, method = plain.family.binary, ControlFunction(plain, rough=True)
    # Under the log link the default's slopes are consistent either way, so nothing is warned of.
    if fit.cov is None and not binary:
        return Details()
    coef, s2 = default.solution.coef[: method.width], default.method.mean_s2(default.solution)
    if not binary:  # The default's weights keep a few large counts from deciding the test.
        method.problem, s2 = replace(method.problem, family=average(plain.family, s2)), 0.0
    start = method.start(coef, s2)
    if inverse is not None and len(inverse) == len(coef):
        # The columns are orthonormal, so the trace gives the rows' mean curvature.
        ratio = 1 / (1 + Method(plain).flattening * s2)
        on_v = np.linalg.inv(plain.correlation) * inverse.diagonal().mean()
        method.inverse = ratio * block_diag(inverse, on_v)
    found = method.solve(start, tolerance=1e-4)
    if not found.converged:
        return Details(tests={_TEST: Statistic()})
    contrasts, sampling = method.excess(found.coef), default.stage.problem.sampling
    if fit.cov is None and np.min(contrasts @ found.coef) <= 0:  # Only a warning is wanted.
        return Details()
    stacked = Stacked(default.stage, default.basis, method, found)
    values, count = contrasts @ found.coef, len(found.coef)
    if sampling.n_clusters and fit.cov and (fit.cov.adjustment or fit.cov.floors):
        # A large cluster makes the plain sandwich far too small.
        axes = np.r_[contrasts, np.eye(count)[2:]]
        whole = replace(_with_controls(replace(stacked, whole=True), method), axes=axes)
        try:
            cov = covariance(whole, sampling).take(np.arange(2))
        except NoCovariance:
            return Details(tests={_TEST: Statistic()})
    else:
        influence = stacked.influence(np.linalg.solve(stacked.linearized.jacobian.T, contrasts.T))
        robust = sampling.robust()
        cov = Covariance(robust.meat(influence) * robust.factor(count), df=robust.df(count))
    each = [wald_pvalue(values**2 / (c.bse**2 + 1e-300), 1, c.df) / 2 for c in (cov, *cov.floors)]
    pvalue = np.where(values > 0, np.max(each, axis=0), 1 - each[0]).max()
    test = Statistic(float(np.min(values / (cov.bse + 1e-150))), pvalue=float(pvalue))
    return Details(notes=[_OMITTED] * (binary and test.pvalue < _CLEAR), tests={_TEST: test})
