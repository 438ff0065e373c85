import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

from mepenal import SIMEX, CorrectedGLM, simulate
from mepenal.errors import Known, Reliability, Replicates
from mepenal.estimators.simex.extrapolation import Rational, Refitted
from mepenal.exceptions import CovarianceWarning, EstimationError

KNOWN = Known({"x": 0.5})


def fit(formula, data, errors=KNOWN, family="gaussian", **keywords):
    return SIMEX.from_formula(formula, data, errors, family=family).fit(penalty=None, **keywords)


def test_framingham_matches_r(framingham, reference):
    expected = reference["framingham_simex"]
    errors = Known({"log_sbp3": expected["error_variance"]})
    formula = "chd ~ log_sbp3 + chol3 + age + smoke"
    keywords = {"extrapolant": "quadratic", "draws": 1000, "cov_type": "nonrobust"}
    ours = fit(formula, framingham, errors, "binomial", **keywords)
    # R's own Monte Carlo error is about 0.04 of a standard error.
    assert (abs(ours.params - expected["params"]) < 0.12 * ours.bse).all()
    assert_allclose(ours.bse, expected["jackknife_se"], rtol=0.04)


@pytest.mark.parametrize(
    "errors", [Reliability({"x": 0.6, "u": 0.9}), Replicates({"m": ["first", "again"]})]
)
def test_the_linear_model_gives_corrected_least_squares(errors, noisy):
    data, formula = noisy(n=2000, product=0.3), f"y ~ {errors.variables[0]} * z + u"
    exact = CorrectedGLM.from_formula(formula, data, errors).fit(penalty=None)
    ours = fit(formula, data, errors)
    assert (abs(ours.params - exact.params) < 0.2 * exact.bse).all()
    assert_allclose(ours.bse, exact.bse, rtol=0.03)
    assert_allclose(fit(formula, data, errors, cov_method="jackknife").bse, exact.bse, rtol=0.15)


@pytest.mark.parametrize("correlation", [0.6, 1])
def test_correlated_errors_are_drawn_with_their_covariance(correlation, noisy):
    data = noisy(n=2000).assign(u=lambda d: d.u + correlation * (d.x - d.true))
    cov = pd.DataFrame(0.5 * np.array([[1, correlation], [correlation, 1]]), ["x", "u"], ["x", "u"])
    exact = CorrectedGLM.from_formula("y ~ x + u", data, Known(cov=cov)).fit(penalty=None)
    assert (
        abs(fit("y ~ x + u", data, Known(cov=cov)).params - exact.params) < 0.3 * exact.bse
    ).all()


@pytest.mark.parametrize("dist", ["normal", "laplace"])
def test_unbalanced_readings_of_two_variables_give_corrected_least_squares(dist, unbalanced):
    data, readings = unbalanced(4000)
    errors = Replicates(readings, dist)
    exact = CorrectedGLM.from_formula("y ~ a + b + z", data, errors).fit(penalty=None)
    ours = fit("y ~ a + b + z", data, errors, draws=200)
    assert (abs(ours.params - exact.params) < 0.2 * exact.bse).all()
    assert_allclose(ours.bse, exact.bse, rtol=0.03)


@pytest.mark.parametrize("laplace", [False, True])
def test_a_square_is_evaluated_again_at_each_draw(laplace, noisy):
    data = noisy(n=20_000, square=0.5, var=0.3, laplace=laplace)
    errors = Known({"x": 0.3}, dist="laplace" if laplace else "normal")
    ours = fit("y ~ x + I(x**2) + z", data, errors, draws=20)
    assert (abs(ours.params - [0.3, 0.7, 0.5, 0.5]) < 3 * ours.bse).all()
    assert ours.naive().params.iloc[2] < 0.3


@pytest.mark.parametrize(("family", "slope"), [("binomial", 3), ("poisson", 1), ("gamma", 1)])
def test_under_a_quarter_of_the_bias_remains_at_reliability_one_half(family, slope):
    design = simulate.MeasurementError(
        n=100_000,
        family=family,
        intercept=1,
        x_params=[slope],
        z_params=[0.5],
        loadings=0,
        leak=[0.5],
        u_var=0.75,
    )
    draw = design(0)
    ours = SIMEX(draw.endog, draw.observed, Known({"x1": 1}), family=family, draws=10).fit(None)
    assert (abs(ours.params - draw.params) < abs(ours.naive().params - draw.params) / 4).all()


@pytest.mark.parametrize(("extrapolant", "degree"), [("linear", 1), ("quadratic", 2)])
def test_polynomials_follow_the_known_attenuation(extrapolant, degree, noisy):
    data = noisy(n=5000)
    zeta = np.array([0, 0.5, 1, 1.5, 2])
    curve = data.x.cov(data.y) / (data.x.var() + 0.5 * zeta)
    expected = np.polyval(np.polyfit(zeta, curve, degree), -1)
    assert fit("y ~ x", data, extrapolant=extrapolant).params["x"] == pytest.approx(
        expected, rel=3e-3
    )


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("extrapolant", ["rational", "quadratic"])
def test_the_sandwich_matches_each_clusters_effect(family, extrapolant, noisy):
    data, groups = noisy(family, n=600, slope=1), np.arange(600) // 50
    errors, keywords = (
        Reliability({"x": 0.7}),
        {"family": family, "extrapolant": extrapolant, "draws": 20},
    )

    def run(cov_type=None, **more):
        model = SIMEX.from_formula("y ~ x + z", data, errors, **keywords, **more)
        return model.fit(None, cov_type=cov_type)

    moves = [
        run(weights=1 + 0.1 * (groups == g)).params - run(weights=1 - 0.1 * (groups == g)).params
        for g in range(12)
    ]
    expected = np.sqrt((np.array(moves) ** 2).sum(axis=0) * 12 / 11) / 0.2
    assert_allclose(run("cluster", groups=groups).bse, expected, rtol=0.1)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
@pytest.mark.parametrize(("n", "product"), [(200, " + x:z"), (8000, "")])
def test_the_curve_is_the_mean_of_separate_refits(family, n, product, noisy):
    data, formula = noisy(family, n=n).assign(w=lambda d: 1 + d.u**2), "y ~ x + z" + product
    keywords = {"family": family, "weights": "w", "draws": 24, "zeta": [1, 2]}
    ours = SIMEX.from_formula(formula, data, KNOWN, **keywords).fit(None, extrapolant="linear")
    noise = np.random.default_rng(ours.options.seed).spawn(2)[0].standard_normal((12, n))
    peer = getattr(sm.families, family.title())()
    for zeta, mean in zip([1, 2], ours.estimate.details.simex.params[1:], strict=True):
        copies = (data.assign(x=data.x + e * (zeta / 2) ** 0.5) for e in [*noise, *-noise])
        fits = [
            sm.GLM.from_formula(formula, copy, family=peer, var_weights=data.w).fit().params
            for copy in copies
        ]
        assert (abs(mean - np.mean(fits, axis=0)) < 2e-3 * ours.bse).all()


def test_probit_is_corrected(noisy):
    data = noisy(n=10_000).assign(y=lambda d: d.y > 0)
    ours = fit("y ~ x + z", data, family=sm.families.Binomial(sm.families.links.Probit()), draws=10)
    assert (abs(ours.params - [0.3, 0.7, 0.5]) < 3 * ours.bse).all()


def test_the_seed_sets_the_draws(noisy):
    data = noisy(n=200)
    same, again, other = (fit("y ~ x", data, rng=seed).params for seed in (1, 1, 2))
    pd.testing.assert_series_equal(same, again)
    assert (same != other).all()


def test_the_plotted_curve_runs_from_the_estimate_through_the_refits(noisy):
    ours = fit("y ~ x + z", noisy("binomial"), family="binomial")
    simex = ours.estimate.details.simex
    assert_allclose(simex.curve[0], ours.params)
    assert_allclose(simex.params[0], ours.naive().params, rtol=1e-6)
    assert_allclose(simex.curve[20::10], simex.params, atol=2e-3)
    pytest.importorskip("matplotlib")
    assert ours.plot_simex() is not None


def test_a_near_pole_is_held():
    zeta = np.linspace(0, 2, 5)
    grams = (1 + 0.5 * zeta)[:, None, None]
    for bend, held in (0.7, False), (0.99, True):
        products = 1 - 0.2 * (zeta / (1 + bend * zeta))[:, None]
        rational = Rational(Refitted(zeta, products / grams[:, 0], grams, products, np.zeros(1)))
        assert rational.held == held
        assert held or rational.coef[0] == pytest.approx(2 * (1 + 0.2 / 0.3), rel=1e-4)


def test_a_curve_with_a_pole_is_refused(noisy):
    data, formula = noisy(n=300, var=0.9), "y ~ x + I(x**2) + I(x**3) + I(x**4)"
    with pytest.raises(EstimationError, match="has a pole"):
        fit(formula, data, Known({"x": 0.9}))
    assert fit(formula, data, Known({"x": 0.9}), extrapolant="quadratic").converged


def test_a_transform_that_the_noise_breaks_is_an_error(noisy):
    data = noisy().assign(x=lambda d: np.exp(d.x))
    with pytest.raises(EstimationError, match=r"np.log\(x\) is not defined"):
        fit("y ~ np.log(x)", data)
    assert fit("y ~ np.log(x) + z", data, Known({"np.log(x)": 0.5})).params.iloc[
        1
    ] == pytest.approx(0.7, abs=0.15)


@pytest.mark.parametrize(
    "keywords",
    [
        {"draws": 3},
        {"draws": 10**9},
        {"zeta": [1]},
        {"zeta": [-1, 1, 2]},
        {"zeta": [1, 2, np.nan]},
        {"extrapolant": "cubic"},
        {"cov_method": "delta"},
    ],
    ids=str,
)
def test_bad_settings_are_refused(keywords, noisy):
    with pytest.raises(ValueError, match=next(iter(keywords))):
        fit("y ~ x", noisy(n=50), **keywords)


def test_intervals_allow_for_a_curve_that_the_extrapolant_misses():
    rng = np.random.default_rng(0)
    x = (rng.gamma(2, size=50_000) - 2) / np.sqrt(2)
    data = {"y": rng.normal(np.sin(x)), "x": rng.normal(x, 0.7)}
    model = SIMEX.from_formula("y ~ np.sin(x)", data, Known(sd={"x": 0.7}), draws=4)
    fit, plain = (model.fit(None, cov_type=kind).conf_int().iloc[1] for kind in (None, "HC0"))
    assert plain[1] < 1 < fit[1]


def test_intervals_allow_for_that_where_no_other_estimator_applies():
    rng = np.random.default_rng(0)
    x = (rng.gamma(2, size=(50_000, 4)) - 2) / np.sqrt(2)
    data = pd.DataFrame(rng.normal(x, 0.6), columns=[*"abcd"]).assign(y=rng.normal(np.sin(x[:, 0])))
    known = Known(sd=dict.fromkeys("abcd", 0.6))
    model = SIMEX.from_formula("y ~ np.sin(a) + b + c + d", data, known, draws=4)
    fit, plain = (model.fit(None, cov_type=kind).conf_int().iloc[1] for kind in (None, "HC0"))
    assert plain[1] < 1 < fit[1]


@pytest.mark.parametrize("penalty", [None, "scad"])
def test_a_cox_curve_that_nothing_checks_has_no_default_errors(penalty):
    rng = np.random.default_rng(0)
    x, entry = rng.normal(size=500), rng.uniform(0, 0.1, 500)
    data = {"x": rng.normal(x, 0.4), "entry": entry, "exit": entry + rng.exponential(np.exp(-x))}
    formula, known = "Surv(entry, exit, exit < 2) ~ x + I(x**2)", Known(sd={"x": 0.4})
    model = SIMEX.from_formula(formula, data, known, family="cox", draws=4)
    with pytest.warns(CovarianceWarning, match="no consistent estimate"):
        assert model.fit(penalty).bse.isna().all()
    assert model.fit(None, cov_type="HC0").bse.gt(0).all()
