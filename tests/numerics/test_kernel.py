"""Penalised solutions meet their optimality conditions, and match other solvers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog, minimize
from scipy.special import expit
from scipy.stats import norm
from sklearn import linear_model

from mepenal import PenalizedGLM, penalties
from mepenal.outcomes.families import get_family

pytestmark = pytest.mark.filterwarnings("ignore::mepenal.exceptions.CovarianceWarning")

# Each penalty's slope at a size t and a level, written out from its definition.
SLOPES = {
    "lasso": lambda t, level: level + 0 * t,
    "scad": lambda t, level: np.where(t <= level, level, np.maximum(3.7 * level - t, 0) / 2.7),
    "mcp": lambda t, level: np.maximum(level - t / 3, 0),
    "elastic_net": lambda t, level: level * (0.5 + 0.5 * t),
    "ridge": lambda t, level: level * t,
    "bridge": lambda t, level: level * 0.5 / np.sqrt(t),
}
SCORES = {
    "gaussian": lambda y, eta: y - eta,
    "logit": lambda y, eta: y - expit(eta),
    "probit": lambda y, eta: norm.pdf(eta) * (y / norm.cdf(eta) - (1 - y) / norm.sf(eta)),
    "poisson": lambda y, eta: y - np.exp(eta),
    "gamma": lambda y, eta: y / np.exp(eta) - 1,
}


def problem(family, nobs, width, seed=0, shared=0.6):
    rng = np.random.default_rng(seed)
    standard = shared * rng.normal(size=(nobs, 1)) + (1 - shared) * rng.normal(size=(nobs, width))
    eta = standard[:, :3] @ [1.0, -1.0, 0.6]
    endog = {
        "gaussian": rng.normal(eta),
        "poisson": rng.poisson(np.exp(eta)),
        "gamma": rng.gamma(2, np.exp(eta)),
    }.get(family, rng.random(nobs) < expit(eta))
    return endog.astype(float), standard * rng.lognormal(size=width) + rng.normal(size=width)


def model_of(family, endog, exog, **keywords):
    binary = family in ("logit", "probit")
    return PenalizedGLM(
        endog, exog, get_family("binomial", family) if binary else family, **keywords
    )


def standardised(exog):
    return (exog - exog.mean(axis=0)) / exog.std(axis=0)


@pytest.mark.parametrize("shape", [(150, 12), (60, 150)], ids=["tall", "wide"])
@pytest.mark.parametrize("family", SCORES)
@pytest.mark.parametrize("penalty", SLOPES)
def test_each_fit_on_a_path_is_stationary(penalty, family, shape):
    endog, exog = problem(family, *shape)
    path = model_of(family, endog, exog).fit(penalty=penalty, refit=False).path
    levels = np.asarray(path.converged).nonzero()[0][:40:4]
    assert len(levels) >= 4
    for alpha, params in zip(
        np.asarray(path.alphas)[levels], path.params.to_numpy()[levels], strict=True
    ):
        residual = SCORES[family](endog, params[0] + exog @ params[1:])
        score, coef = residual @ standardised(exog) / len(endog), params[1:] * exog.std(axis=0)
        active = coef != 0
        pull = np.sign(coef[active]) * SLOPES[penalty](np.abs(coef[active]), alpha)
        assert abs(residual.mean()) < 1e-6
        assert_allclose(score[active], pull, atol=1e-6)
        if penalty != "bridge":
            assert (np.abs(score[~active]) <= SLOPES[penalty](0.0, alpha) + 1e-6).all()


@pytest.mark.parametrize("shape", [(150, 12), (60, 150)], ids=["tall", "wide"])
@pytest.mark.parametrize("ratio", [1.0, 0.5, 0.1, 0.0])
def test_elastic_net_matches_scikit_learn(ratio, shape):
    endog, exog = problem("gaussian", *shape)
    weights = np.random.default_rng(0).uniform(0.5, 1.5, len(endog))
    mean = np.average(exog, axis=0, weights=weights)
    spread = np.sqrt(np.average((exog - mean) ** 2, axis=0, weights=weights))
    peer = linear_model.ElasticNet(0.05, l1_ratio=ratio, tol=1e-13, max_iter=10**5)
    peer = peer if ratio else linear_model.Ridge(0.05 * weights.sum())
    peer.fit(exog / spread, endog, weights)
    penalty = penalties.ElasticNet(ratio)
    results = PenalizedGLM(endog, exog, weights=weights).fit(penalty, alpha=0.05, refit=False)
    assert_allclose(results.params.to_numpy()[1:] * spread, peer.coef_, atol=1e-6)


def test_term_weights_and_the_adaptive_lasso_are_rescaled_lassos():
    endog, exog = problem("gaussian", 150, 8)
    pilot = np.abs(linear_model.LinearRegression().fit(standardised(exog), endog).coef_)
    peer = linear_model.Lasso(0.02, tol=1e-13).fit(standardised(exog) * pilot, endog)
    model = PenalizedGLM(endog, exog)
    weighted = penalties.Lasso(weights=dict(zip(model.exog_names[1:], 1 / pilot, strict=True)))
    for penalty in ("adaptive_lasso", weighted):
        params = model.fit(penalty, alpha=0.02, refit=False).params.to_numpy()
        assert_allclose(params[1:] * exog.std(axis=0), peer.coef_ * pilot, atol=1e-6)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_group_lasso_matches_a_general_solver(family):
    endog, exog = problem(family, 150, 6)
    groups, centred = [[0, 4], [1, 2, 5], [3]], exog - exog.mean(axis=0)

    def objective(params):
        eta = params[0] + centred @ params[1:]
        loss = (endog - eta) ** 2 / 2 if family == "gaussian" else np.exp(eta) - endog * eta
        fits = (centred[:, group] @ params[1:][group] for group in groups)
        sizes = np.sqrt(
            [len(g) * (fit**2).mean() + 1e-16 for g, fit in zip(groups, fits, strict=True)]
        )
        return loss.mean() + 0.03 * sizes.sum()

    model = PenalizedGLM(endog, exog, family)
    named = [[model.exog_names[1 + j] for j in group] for group in groups]
    params = (
        model.fit(penalties.Lasso(groups=named), alpha=0.03, refit=False).params.to_numpy().copy()
    )
    params[0] += exog.mean(axis=0) @ params[1:]
    peer = minimize(
        objective, np.full(7, 0.01), method="SLSQP", options={"ftol": 1e-14, "maxiter": 999}
    )
    assert objective(params) <= peer.fun + 1e-9
    assert_allclose(params, peer.x, atol=1e-3)


@pytest.mark.parametrize("shape", [(80, 10), (40, 70)], ids=["tall", "wide"])
def test_dantzig_matches_the_whole_linear_programme(shape):
    endog, exog = problem("gaussian", *shape)
    columns = standardised(exog)
    gram, linear = columns.T @ columns / len(endog), endog @ columns / len(endog)
    constraints = np.block([[gram, -gram], [-gram, gram]])
    peer = linprog(np.ones(2 * shape[1]), constraints, np.r_[0.06 + linear, 0.06 - linear])
    params = PenalizedGLM(endog, exog).fit("dantzig", alpha=0.06, refit=False).params.to_numpy()
    assert_allclose(params[1:] * exog.std(axis=0), np.subtract(*peer.x.reshape(2, -1)), atol=1e-6)


@pytest.mark.parametrize("shape", [(50, 8), (40, 60)])
@pytest.mark.parametrize("seed", range(3))
def test_dantzig_path_is_optimal_among_ties_and_kept_columns(shape, seed):
    rng = np.random.default_rng(seed)
    exog = (rng.normal(size=shape).cumsum(axis=1) > 0) * 1.0
    endog = np.round(exog[:, :3] @ [1, -1, 2] + rng.normal(size=shape[0]))
    path = PenalizedGLM(endog, exog).fit("dantzig", refit=False, keep="x3").path
    columns, costs = standardised(exog), 1.0 * (np.arange(shape[1]) != 2)
    gram, linear = columns.T @ columns / len(endog), endog @ columns / len(endog)
    constraints = np.block([[gram, -gram], [-gram, gram]])
    coefs = path.params.to_numpy()[:, 1:] * exog.std(axis=0)
    for alpha, coef in zip(np.asarray(path.alphas)[::9], coefs[::9], strict=True):
        room = alpha * costs
        peer = linprog(np.r_[costs, costs], constraints, np.r_[room + linear, room - linear])
        assert (np.abs(linear - gram @ coef) <= room + 1e-9).all()
        assert costs @ np.abs(coef) == pytest.approx(peer.fun, abs=1e-7)


def test_sequential_lasso_is_orthogonal_matching_pursuit():
    endog, exog = problem("gaussian", 60, 150)
    path = PenalizedGLM(endog, exog).fit("sequential_lasso").path
    steps = linear_model.orthogonal_mp(
        standardised(exog), endog - endog.mean(), n_nonzero_coefs=10, return_path=True
    )
    assert_allclose(path.params.to_numpy()[1:11, 1:] * exog.std(axis=0), steps.T, atol=1e-8)


@pytest.mark.parametrize("penalty", ["lasso", "scad"])
def test_path_converges_among_nearly_collinear_columns(penalty):
    endog, exog = problem("gaussian", 300, 40, shared=0.99)
    assert np.asarray(PenalizedGLM(endog, exog).fit(penalty, refit=False).path.converged).all()
