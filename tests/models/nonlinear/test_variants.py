import numpy as np
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import optimize, stats

from mepenal import RIV, simulate
from mepenal.estimators.iv_glm.latent import Shape
from mepenal.exceptions import UnstableEstimateWarning
from mepenal.outcomes.families import Logit, Poisson

ONE = "0.3 + 0.8 * x1 - 0.5 * z"
FORMULA = "y ~ x1 + z + z2 | w1 + z + z2"


def assert_near(results, truth):
    assert results.converged
    assert list(results.params != 0) == [value != 0 for value in truth]
    assert (abs(results.params - truth) / results.bse).max() < 3.5


def test_likelihood_is_consistent(name, draw, families):
    data = draw(name, ONE + " + 0.3 * x1 * z - 0.6 * x2", 6000)
    model = RIV.from_formula("y ~ x1 * z + x2 + z2 | w1 + w2 + z + z2", data, families[name][0])
    assert_near(model.fit(method="likelihood"), [0.3, 0.8, -0.5, 0.3, -0.6, 0])


def test_likelihood_is_more_precise_for_heavy_tailed_counts():
    estimators = {"moments": simulate.riv(), "likelihood": simulate.riv(method="likelihood")}
    scores = simulate.run(["P2"], estimators, 20, n_jobs=1, progress=False)
    mse = scores[scores.metric == "mse"].drop_duplicates("estimator").set_index("estimator").value
    assert mse["likelihood"] < min(mse["moments"], 0.12)


def test_likelihood_of_overdispersed_counts_keeps_the_intercept():
    design = simulate.MeasurementError(n=10_000, family="poisson", intercept=1, dispersion=0.4)
    d = design(0)
    assert_near(
        RIV(d.endog, None, d.mismeasured, d.instruments, "poisson").fit(None, method="likelihood"),
        [1, 1],
    )


def test_probit_likelihood_is_the_rescaled_control_function(draw, families):
    data = draw("probit", ONE, 20_000)
    first = smf.ols("x1 ~ w1 + z", data).fit()
    data["fitted"], data["v"] = first.fittedvalues, first.resid
    *scaled, k = smf.probit("y ~ fitted + z + v", data).fit(disp=False).params
    expected = np.array(scaled) / np.sqrt(1 - k * data.v.var() * (scaled[1] - k))
    model = RIV.from_formula("y ~ x1 + z | w1 + z", data, families["probit"][0])
    assert_allclose(model.fit(None, method="likelihood").params, expected, rtol=1e-3)


@pytest.mark.parametrize("dist", [stats.laplace, stats.uniform, stats.gamma(2), stats.logistic])
def test_quadrature_has_the_distributions_moments(dist):
    shape = Shape.of(dist, Poisson())
    moments = [shape.weights @ shape.nodes**power for power in range(5)]
    skew, excess = dist.stats(moments="sk")
    assert_allclose(moments, [1, 0, 1, skew, excess + 3], atol=2e-4)


def test_a_normal_latent_error_is_the_default():
    assert Shape.of(stats.norm(3, 2), Logit()) is None


def test_the_right_latent_shape_removes_the_bias_of_the_intercept(draw):
    data = draw("poisson", "0.3 - 1.5 * x1 - 0.5 * z", 30_000, latent=stats.expon)
    normal, skewed = (
        RIV.from_formula(FORMULA, data, "poisson", latent=latent).fit()
        for latent in (None, stats.expon)
    )
    assert abs(normal.params["Intercept"] - 0.3) > 5 * normal.bse["Intercept"]
    assert_near(skewed, [0.3, -1.5, -0.5, 0])


@pytest.mark.parametrize("name", ["logit", "gamma"])
@pytest.mark.parametrize("second", [0, -1.0])
def test_a_skewed_latent_error(name, second, draw, families):
    data = draw(name, f"{ONE} + {second} * x2", 5000, latent=stats.gamma(3))
    formula = "y ~ x1 + x2 + z | w1 + w2 + z"
    model = RIV.from_formula(formula, data, families[name][0], latent=stats.gamma(3))
    assert_near(model.fit(), [0.3, 0.8, second, -0.5])


def test_a_nearly_normal_shape_gives_the_default_by_sampling(draw):
    data, formula = draw("logit", ONE + " - x2", 2000), "y ~ x1 + x2 + z | w1 + w2 + z"
    default = RIV.from_formula(formula, data, "binomial").fit(None)
    model = RIV.from_formula(formula, data, "binomial", latent=stats.t(500))
    for weighting in "iterated", "two-step":
        exact = default if weighting == "iterated" else default.model.fit(None, weighting=weighting)
        sampled = model.fit(None, weighting=weighting)
        assert (abs(sampled.params - exact.params) < 0.4 * exact.bse).all()
        assert_allclose(sampled.bse, exact.bse, rtol=0.1)


@pytest.mark.parametrize("weighting", ["identity", "two-step"])
def test_the_thesis_objective_is_minimised(weighting, draw):
    data = draw("poisson", "0.5 * x1 - 0.3 * z", 1500)
    data["x1"] += 2
    fitted = smf.ols("x1 ~ w1 + z", data).fit().fittedvalues

    def residuals(theta):
        mean = np.exp(theta[0] + theta[1] * fitted + theta[2] * data.z + theta[1] * theta[3] / 2)
        return np.c_[data.y - mean, data.y * data.x1 - (fitted + theta[3]) * mean]

    def minimise(root):
        return optimize.least_squares(
            lambda t: (residuals(t) @ root).ravel(), np.zeros(4), ftol=1e-14
        ).x

    theta = minimise(np.eye(2))
    if weighting == "two-step":
        theta = minimise(np.linalg.cholesky(np.linalg.inv(residuals(theta).T @ residuals(theta))))
    results = RIV.from_formula("y ~ x1 + z | w1 + z", data, "poisson").fit(
        None, weighting=weighting
    )
    assert_allclose(results.params, theta[:3], atol=1e-4)


@pytest.mark.parametrize("refit", [True, False])
@pytest.mark.parametrize("weighting", ["identity", "two-step"])
def test_the_thesis_weightings_are_consistent(weighting, refit, draw):
    model = RIV.from_formula(FORMULA, draw("logit", ONE, 8000), "binomial")
    assert_near(model.fit(weighting=weighting, refit=refit), [0.3, 0.8, -0.5, 0])


@pytest.mark.filterwarnings("ignore::mepenal.exceptions.ConvergenceWarning")
def test_a_straying_weighting_is_flagged():
    d = simulate.design("P2")(0)
    model = RIV(d.endog, d.exog[:, [0, 3]], d.mismeasured, d.instruments, "poisson")
    with pytest.warns(UnstableEstimateWarning, match="standard errors from the default"):
        model.fit(None, weighting="identity")
