import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

from mepenal import RIV
from mepenal.exceptions import EstimationError, FormulaError, IdentificationError

SQUARE = "y ~ z + [x + I(x ** 2) ~ w]"


def curved(n, mean=special.expit, square=0.4, seed=0, truth=lambda w, u: 0.7 * w + 0.7 * u):
    rng = np.random.default_rng(seed)
    w, z, z2, u, error = rng.normal(size=(5, n))
    x = truth(w, u)
    level = mean(-1 + 0.3 * x + square * x**2 + 0.5 * z)
    y = rng.poisson(level) if mean is np.exp else 1 * (rng.random(n) < level)
    return pd.DataFrame({"y": y, "x": x + 0.7 * error, "w": w, "z": z, "z2": z2})


@pytest.mark.parametrize(("name", "square"), [("logit", 0.6), ("probit", 0.4), ("poisson", -0.3)])
def test_recovers_a_square(name, square, families):
    family, mean = families[name]
    results = RIV.from_formula(SQUARE, curved(10_000, mean, square), family).fit(None)
    assert results.bse.max() < 0.065
    assert (abs(results.params - [-1, 0.5, 0.3, square]) < 3.5 * results.bse).all()


def test_matches_its_equations_written_out():
    d = curved(2000)
    results = RIV.from_formula(SQUARE, d, "binomial").fit(None, cov_type="HC0")
    nodes, masses = np.polynomial.hermite_e.hermegauss(30)
    masses, y, z = masses / masses.sum(), d.y.to_numpy(), d.z.to_numpy()
    predictors = np.c_[np.ones(len(d)), z, d.w]

    def moments(theta):
        fitted, u = predictors @ theta[5:], theta[4] * nodes[:, None]
        columns = np.array(np.broadcast_arrays(1, z, fitted + u, (fitted + u) ** 2))
        p = special.expit(np.tensordot(theta[:4], columns, 1))
        return masses @ p, masses @ (u * p), masses @ (columns * p * (1 - p)), d.x.values - fitted

    def equations(theta, held):
        (h, c, gradient, _), (mean, cross, _, v) = moments(held), moments(theta)
        own = np.r_[gradient * (y - mean), [c * ((y - mean) * v - cross)]] / (h * (1 - h))
        return np.r_[own, predictors.T * v]

    start = np.r_[results.params, 0.7, np.linalg.lstsq(predictors, d.x)[0]]
    theta = optimize.fsolve(lambda t: equations(t, t).sum(axis=1), start)
    jacobian = optimize.approx_fprime(theta, lambda t: equations(t, theta).sum(axis=1))
    influence = np.linalg.solve(jacobian, equations(theta, theta))[:4]
    assert_allclose(results.params, theta[:4], atol=1e-4)
    assert_allclose(results.cov_params(), influence @ influence.T, 2e-3, 1e-6)


def test_a_spline_is_kept_while_exact_terms_are_selected():
    model = RIV.from_formula("y ~ z + z2 + [cr(x, df=4) ~ w]", curved(6000), "binomial")
    results, new = model.fit(), pd.DataFrame({"x": [-1.5, 0, 1.5], "z": 0.0, "z2": 0.0})
    assert model.fit(alpha=5.0, protect=False).selected == [f"cr(x, df=4)[{j}]" for j in range(3)]
    frame = results.get_prediction(new).summary_frame()
    truth = special.expit(-1 + 0.3 * new.x + 0.4 * new.x**2)
    assert (abs(frame["mean"] - truth) < 3 * frame.mean_se).all()
    assert results.bootstrap(2).bse["z"] > 0


def test_the_error_is_additive_on_the_scale_that_the_terms_share():
    d = curved(1500)
    formula = "y ~ z + [np.log(x) + I(np.log(x) ** 2) ~ w]"
    logged = RIV.from_formula(formula, d.assign(x=np.exp(d.x)), "binomial").fit(None)
    moved = RIV.from_formula(SQUARE, d.assign(x=1000 + 10 * d.x), "binomial").fit(None)
    plain = RIV.from_formula(SQUARE, d, "binomial").fit(None).summary_frame()
    assert_allclose(logged.summary_frame(), plain, 1e-4, 1e-8)
    assert_allclose(100 * moved.conf_int().iloc[-1], plain.iloc[-1, -2:], 1e-4)


@pytest.mark.parametrize(
    ("terms", "truth", "error", "message"),
    [
        ("cr(x, df=5)", lambda w, u: w + u, FormulaError, "4 degrees of freedom"),
        ("x + np.log(x + 8)", lambda w, u: w + u, FormulaError, "any value of x"),
        ("x + I(x ** 2)", lambda w, u: 0.1 * w + u, IdentificationError, "strong instruments"),
        ("x + I(x ** 2)", lambda w, u: w + 0.2 * w**2 + u, EstimationError, "The mean"),
        ("x + I(x ** 2)", lambda w, u: w + np.exp(w / 4) * u, EstimationError, "The variance"),
    ],
)
def test_refuses_a_curve_that_the_data_cannot_give(terms, truth, error, message):
    with pytest.raises(error, match=message):
        RIV.from_formula(f"y ~ z + [{terms} ~ w]", curved(1500, truth=truth), "binomial").fit()


def test_refuses_an_instrument_of_two_values():
    d = curved(1500, truth=lambda w, u: np.sign(w) + u)
    with pytest.raises(IdentificationError, match="too few values"):
        RIV.from_formula("y ~ [x + I(x ** 2) ~ w]", d.assign(w=np.sign(d.w)), "binomial").fit()


def test_the_intercept_covers_where_the_curve_leaves_the_latent_error_unknown():
    held = []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        w, u, error = rng.normal(size=(3, 3000))
        x = 0.32 * w + u
        data = pd.DataFrame({"x": x + 0.7 * error, "w": w})
        data["y"] = rng.random(3000) < special.expit(-1 + 0.3 * x**2)
        results = RIV.from_formula("y ~ [x + I(x ** 2) ~ w]", data, "binomial").fit(None)
        lower, upper = results.conf_int().loc["Intercept"]
        held.append(lower < -1 < upper)
    assert np.mean(held) >= 0.9


@pytest.mark.filterwarnings("ignore:1 of 30 replicates")
def test_resamples_are_not_refused_for_what_chance_adds():
    data = curved(1000, truth=lambda w, u: 0.37 * w + 0.7 * u)
    results = RIV.from_formula(SQUARE, data, "binomial").fit(None)
    assert results.first_stage.strength.effective_f.iloc[0] < 150
    assert results.bootstrap(30, progress=False).n_failed <= 1
