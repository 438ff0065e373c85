"""The stacked equations (Xue 2020, Theorem 4)."""

from __future__ import annotations

from functools import partial

import numpy as np

from mepenal.estimators.iv.alternation import Iterate, Method
from mepenal.estimators.iv.iterated import Iterated
from mepenal.estimators.iv.problem import StageRows
from mepenal.estimators.iv.weighted_moments import Objective
from mepenal.linalg.arrays import Floats
from mepenal.linalg.matrix import RowVectors, laid_out
from mepenal.selection.basis import Basis
from mepenal.variance.equations import Equations, elimination, stacked

_STEP = 1e-3


def stacked_equations(
    stage: StageRows, basis: Basis, method: Method | Objective, solution: Iterate
) -> Equations:
    """Return the equations of the coefficients, with the latent error and first stage folded in."""
    scores, jacobian, by_fitted = method.linearize(solution)
    fold = elimination(jacobian, basis.width)
    first_stage = [stage.nuisance(j, by_fitted(j), fold) for j in range(len(stage.scale))]

    def expected() -> Floats:
        assert isinstance(method, Iterated)
        effects = [laid_out(stage.span(j) @ each.effect) for j, each in enumerate(first_stage)]
        return _expected_meat(method, solution, fold, np.array(effects) / basis.sample.nobs)

    parts = stacked(RowVectors.of(scores) @ fold, first_stage)
    equations = Equations.of_rows(parts, -fold.T @ jacobian[:, : basis.width], expected)
    family = stage.problem.outcome.averaged(method.mean_s2(solution)).family
    information = partial(family.information, method.problem.predictor(solution.coef))
    return stage.problem.in_basis(equations, basis, information)


def _expected_meat(method: Iterated, solution: Iterate, fold: Floats, effects: Floats) -> Floats:
    """Return the meat that the model implies if the measurement errors are alike in all rows.

    A row's folded equations are linear in its score s, in ``m = s v - a M1 c`` and in v, whose
    covariances follow from Stein's lemma. `effects` holds the coefficients on v.
    """
    problem, family = method.problem, method.family(solution.state)
    eta, slopes = problem.predictor(solution.coef), problem.slopes(solution.coef)
    (nobs, k), weights = problem.exog.shape, problem.weights
    information, dispersion = family.information(eta), 1.0
    if family.has_dispersion:
        dispersion = weights @ family.loss(problem.y, eta).score ** 2 / max(nobs - k, 1)
    scale = dispersion * family.gain(eta) ** 2
    low, middle, high = (scale * family.variance(family.mean(eta + h)) for h in (-_STEP, 0, _STEP))
    slope, bend = (high - low) / (2 * _STEP), (high - 2 * middle + low) / _STEP**2

    multipliers = method.directions(slopes, method.basis(slopes))[1]
    on_m = np.broadcast_to(multipliers.transpose(2, 0, 1) @ fold[k:], effects.shape)
    cross = (slopes @ method.latent_covariance(solution.coef, solution.state)).T[:, :, None]
    on_s = laid_out(problem.multipliers)
    m_along, v_along = (on_m * cross).sum(0), (effects * cross).sum(0)
    root = np.linalg.cholesky(problem.correlation).T
    terms = [
        (on_s, middle, on_s),
        (on_s, 2 * slope, m_along),
        (on_s, 2 * information, v_along),
        (m_along, bend + information**2, m_along),
        (m_along, 2 * family.sensitivity(problem.y, eta).bend, v_along),
        *((part, middle, part) for part in np.tensordot(root, on_m, 1)),
        *((part, 1.0, part) for part in np.tensordot(root, effects, 1)),
    ]
    squares = np.sum([left.T * (weights * moment) @ right for left, moment, right in terms], axis=0)
    return (squares + squares.T) / 2
