"""The sandwich of the stacked equations (Xue 2020, Theorem 4)."""

from __future__ import annotations

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.core.basis import Basis
from mepenal.core.estimate import Note
from mepenal.core.matrices import laid_out
from mepenal.core.sandwich import Meat
from mepenal.core.vectors import RowVectors
from mepenal.models.covariance import covariance
from mepenal.models.nonlinear.alternation import Method, Solution
from mepenal.models.nonlinear.iterated import Iterated
from mepenal.models.nonlinear.stages import Stage
from mepenal.models.nonlinear.thesis import Objective

_STEP = 1e-3


def stacked_covariance(
    stage: Stage,
    basis: Basis,
    method: Method | Objective,
    solution: Solution,
    penalty: Floats | None = None,
) -> tuple[Floats | None, list[Note]]:
    """Return the covariance of the coefficients, and any reason why there is none.

    The equations for the nuisances and the first stage are folded into those for the coefficients.
    """
    scores, jacobian, by_fitted = method.linearize(solution)
    k, rows, cov_type = basis.width, basis.sample.rows, stage.regression.options.cov_type
    fold = np.vstack([np.eye(k), -(jacobian[:k, k:] @ np.linalg.pinv(jacobian[k:, k:], 1e-13)).T])
    effects = (
        stage.project(j, RowVectors.of(by_fitted(j))) @ fold for j in range(len(stage.scale))
    )
    if cov_type == "nonrobust":
        assert isinstance(method, Iterated)
        meat = _expected_meat(
            method, solution, fold, np.array([effect.take() for effect in effects])
        )
    else:
        shares = map(RowVectors.times, effects, stage.residuals.T)
        meat = Meat.of_sum([RowVectors.of(scores) @ fold, *shares], rows.weights, rows.groups)
    curvature = -fold.T @ jacobian[:, :k] / basis.sample.nobs
    return covariance(basis, curvature, meat, cov_type, penalty)


def _expected_meat(method: Iterated, solution: Solution, fold: Floats, effects: Floats) -> Meat:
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
    return Meat.expected((squares + squares.T) / 2, nobs)
