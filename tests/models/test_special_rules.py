"""Each small-sample rule, shown through the public interface on data that need it."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from statsmodels.genmod.families import Binomial, links

from mepenal import RIV, LocalPolynomial, PenalizedGLM, errors
from mepenal.exceptions import WeakInstrumentWarning


def normal_columns(rng, rows, count, prefix="z"):
    names = [f"{prefix}{j + 1}" for j in range(count)]
    return pd.DataFrame(rng.normal(size=(rows, count)), columns=names)


@pytest.mark.parametrize("family", ["poisson", "gamma"])
def test_a_few_large_outcomes_do_not_decide_the_selection(family):
    # Ranking by the fit to the means, and not by likelihood, makes about ten times the mistakes.
    rng, mistakes = np.random.default_rng(0), []
    for _ in range(30):
        z, w = normal_columns(rng, 400, 10), rng.normal(size=400)
        x = w + 2 * rng.normal(size=400)
        mean = np.exp(x + 0.5 * (z.z1 - z.z2 + z.z3))
        y = rng.poisson(mean) if family == "poisson" else rng.gamma(3, mean / 3)
        measured = pd.Series(rng.normal(x, 0.7), name="x")
        selected = RIV(y, z, measured, w, family).fit(protect=False).selected
        mistakes.append(len({"x", "z1", "z2", "z3"}.symmetric_difference(selected)))
    assert np.mean(mistakes) < 0.7


def test_a_needless_term_inside_one_cluster_is_usually_dropped():
    # Its cluster-robust variance is nearly nil, which taken as it is would nearly always keep it.
    rng, groups, kept = np.random.default_rng(0), np.arange(400) // 20, []
    for _ in range(40):
        z = normal_columns(rng, 400, 2)
        local = normal_columns(rng, 400, 4, "local") * (groups[:, None] == np.arange(4))
        results = PenalizedGLM(rng.normal(z.z1), z.join(local), groups=groups).fit(protect=False)
        kept.append(local.columns.isin(results.selected))
    assert np.mean(kept) < 0.4


@pytest.mark.parametrize(("slope", "least", "most"), [(0.0, 19, 20), (1.0, 0, 0)])
def test_the_best_of_many_instruments_is_weak_if_it_is_only_lucky(slope, least, most):
    # The best of 500 useless instruments has an F above 10 more often than not.
    rng, warned = np.random.default_rng(0), 0
    for _ in range(20):
        z, w = normal_columns(rng, 300, 2), normal_columns(rng, 300, 500, "w")
        x = rng.normal(slope * w.w1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", WeakInstrumentWarning)
            RIV(rng.normal(x + z.z1), z, rng.normal(x), w).fit()
        warned += any(warning.category is WeakInstrumentWarning for warning in caught)
    assert least <= warned <= most


def test_the_default_bandwidth_leaves_little_bias_beside_the_standard_error():
    # At the bandwidth with the least squared error, the squared bias is half the variance.
    rng, scores = np.random.default_rng(0), []
    known, grid = errors.Known(sd={"x": 0.3}, dist="laplace"), np.linspace(-1.5, 1.5, 13)
    for _ in range(30):
        x = rng.normal(size=2000)
        y, measured = rng.normal(np.exp(-2 * x**2), 0.4), rng.laplace(x, 0.3 / np.sqrt(2))
        results = LocalPolynomial(y, pd.DataFrame({"x": measured}), known, grid=grid).fit()
        scores.append((results.params - np.exp(-2 * grid**2)) / results.bse)
    assert np.mean(np.mean(scores, axis=0) ** 2) < 0.25


class BinaryEquations:
    """Binary RIV as the manual states it, in the slopes b and ``c = Cov(u) b_x``."""

    def __init__(self, data, cdf, pdf, k):
        self.y, self.x, self.z = data[["y", "x", "z"]].to_numpy().T
        self.predictors = np.c_[np.ones(len(data)), data[["z", "w1", "w2"]]]
        self.first_stage = np.linalg.lstsq(self.predictors, self.x, rcond=None)[0]
        self.cdf, self.pdf, self.k = cdf, pdf, k

    def parts(self, theta, gamma):
        """Return the columns, the two residuals, the mean's slope, and the optimal weight."""
        nodes, masses = special.roots_hermitenorm(60)
        fitted = self.predictors @ gamma
        columns = np.c_[np.ones(len(fitted)), fitted, self.z]
        eta = (columns @ theta[:3])[:, None] + np.sqrt(abs(theta[1] * theta[3])) * nodes
        m0, m1 = (f(eta) @ masses / masses.sum() for f in (self.cdf, self.pdf))
        return columns, self.y - m0, self.x - fitted, m1, m1 / (m0 * (1 - m0))

    def solve(self, prior):
        """Solve with the floor under the attenuation, and with the prior if asked."""

        def equations(theta):
            columns, residual, v, m1, a = self.parts(theta, self.first_stage)
            # The gradient of k Var(Xb) / 8.
            pull = prior * self.k / 4 * np.cov(columns.T, ddof=0) @ theta[:3]
            attenuation = 1 / (1 + self.k * theta[1] * theta[3])
            rate = self.k * attenuation * theta[1] / (a @ m1)
            r, se = 1 - rate * (a * residual) @ v, rate * np.sqrt((a * m1) @ v**2)
            floored = (r + np.sqrt(r**2 + 4 * se**2)) / 2
            return np.r_[(a * residual) @ columns - pull, floored - attenuation]

        found = optimize.root(equations, [0.0, 1.0, -1.0, 0.5], tol=1e-11)
        assert found.success
        return found.x

    def covariance(self, theta):
        """Return the sandwich of the stacked equations, by central differences."""

        def rows(params):
            columns, *_, a = self.parts(params[:4], self.first_stage)
            _, residual, v, m1, _ = self.parts(params[:4], params[4:])
            second = a * (residual * v - params[3] * m1)
            return np.c_[columns * (a * residual)[:, None], second, self.predictors * v[:, None]]

        params = np.r_[theta, self.first_stage]
        steps = 1e-5 * np.eye(len(params))
        jacobian = [(rows(params + h) - rows(params - h)).sum(axis=0) / 2e-5 for h in steps]
        influence = (rows(params) @ np.linalg.inv(jacobian))[:, :3]
        return influence.T @ influence


@pytest.mark.parametrize("penalty", [None, "scad"])
@pytest.mark.parametrize(
    ("link", "noise", "k"),
    [
        (links.Logit(), stats.logistic, 0.346),
        (links.Probit(), stats.norm, 1.0),
    ],
    ids=["logit", "probit"],
)
def test_binary_riv_solves_its_equations_with_the_prior_and_the_floor(link, noise, k, penalty):
    rng = np.random.default_rng(0)
    z, w1, w2, u, error = rng.normal(size=(5, 200))
    x = 1 + w1 + 0.5 * w2 + 0.6 * z + 0.8 * u
    y = 1.2 * x - 1.5 * z - 0.5 + noise.rvs(size=200, random_state=rng) > 0
    data = pd.DataFrame({"y": 1.0 * y, "x": x + 0.7 * error, "z": z, "w1": w1, "w2": w2})
    results = RIV.from_formula("y ~ x + z | w1 + w2 + z", data, Binomial(link)).fit(penalty)

    equations = BinaryEquations(data, noise.cdf, noise.pdf, k)
    shrunk, plain = equations.solve(prior=True), equations.solve(prior=False)
    assert shrunk[1] < plain[1] * (1 - 1e-3)  # The prior matters far beyond the tolerances.
    assert_allclose(results.params, shrunk[:3], rtol=1e-5)
    assert_allclose(results.given_selection().cov_params(), equations.covariance(plain), rtol=1e-4)
