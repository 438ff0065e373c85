import io
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import mepenal
from mepenal import RIV, simulate
from mepenal.estimators.iv_glm.attenuation import AttenuationSet, LevelSet
from mepenal.variance.covariance import Covariance
from mepenal.variance.intervals import Claim

FORMULA = "y ~ z1 + z2 + z3 + z4 + [x1 ~ w1]"


@pytest.mark.parametrize(("a", "spread"), [(2.0, 0.2), (-0.3, 0.45), (2.0, 0.8), (0.2, 0.8)])
def test_limits_are_the_range_of_the_ratio_over_an_ellipse(a, spread):
    cov = np.array([[0.16, 0.1 * spread], [0.1 * spread, spread**2]])
    angles = np.linspace(0, 2 * np.pi, 400_001)
    edge = np.linalg.cholesky(cov) @ [np.cos(angles), np.sin(angles)] * stats.norm.isf(0.025)
    inside = edge[1] > -1
    ratios = (a + edge[0, inside]) / np.sqrt(1 + edge[1, inside])
    expected = np.array([ratios.min(), ratios.max()])
    expected[abs(expected) > 50] *= np.inf

    to_slope, one = np.array([[1, -a / 2], [0, 1]]), np.ones((1, 1))
    inner, params = to_slope @ cov @ to_slope.T, np.array([a])
    sets = [AttenuationSet(params, params, one, inner, np.zeros(2))]
    claim = Claim(params, Covariance(inner[:1, :1], one), one, sets)
    assert_allclose(np.ravel(claim.limits(0.05)), expected, rtol=1e-5)
    for end in expected[np.isfinite(expected)]:
        assert claim.pvalues(np.array([end])) == pytest.approx(0.05, rel=1e-3)


@pytest.mark.filterwarnings("ignore::mepenal.exceptions.WeakInstrumentWarning")
def test_covers_a_steep_probit_where_wald_does_not():
    design, hits = simulate.design("L2", family="probit"), []
    for seed in range(60):
        d = design(seed)
        results = RIV.from_formula(FORMULA, d.frame(), "probit").fit(None)
        lower, upper = results.conf_int().loc["x1"]
        wald = abs(results.params["x1"] - d.params[1]) < 1.96 * results.bse["x1"]
        hits.append([lower < d.params[1] < upper, wald])
    robust, wald = np.mean(hits, axis=0)
    assert robust > 0.88
    assert wald < 0.78


@pytest.mark.parametrize(
    ("latent", "settings"),
    [(None, {}), (None, {"method": "likelihood"}), (stats.uniform, {})],
)
def test_a_well_identified_fit_is_calm_and_nearly_wald(latent, settings, draw):
    data = draw("logit", "0.3 + 0.8 * x1 - 0.5 * z", 5000)
    model = RIV.from_formula("y ~ z + [x1 ~ w1]", data, "binomial", latent=latent)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        default, wald = (model.fit(None, cov_type=kind, **settings) for kind in (None, "HC0"))
    assert "attenuation" in str(default.summary())
    assert "attenuation" not in str(wald.summary())
    assert_allclose(default.conf_int(), wald.conf_int(), atol=0.005)


def test_a_saved_fit_keeps_its_intervals():
    data, file = simulate.design("L1")(1).frame(), io.BytesIO()
    results = RIV.from_formula(FORMULA, data, "binomial").fit()
    results.save(file)
    file.seek(0)
    loaded = mepenal.load(file)
    assert_allclose(loaded.conf_int(), results.conf_int())
    assert_allclose(loaded.get_prediction(data).conf_int(), results.get_prediction(data).conf_int())


def test_framingham_with_products_does_not_depend_on_origins(framingham):
    exact = "chol3 + age + smoke"
    formula = (
        f"chd ~ (log_sbp3 + {exact}) ** 2 + I(age ** 2) | log_sbp2 + ({exact}) ** 2 + I(age ** 2)"
    )
    columns = ["log_sbp2", "log_sbp3", "chol3", "age"]
    centred = framingham.assign(**framingham[columns] - framingham[columns].mean())
    moved = framingham.assign(age=framingham.age + 1900, log_sbp3=framingham.log_sbp3 - 50)
    first, *others = (
        RIV.from_formula(formula, data, "binomial").fit() for data in (framingham, centred, moved)
    )
    assert first.bse["log_sbp3"] < 0.7
    assert first.pvalues[["age", "log_sbp3"]].max() < 0.01
    for other in others:
        assert_allclose(other.summary_frame()[1:], first.summary_frame()[1:], 1e-3, 1e-6)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_log_links_intercept_ranges_over_an_ellipse(sign):
    cov, one = np.array([[0.2, 0.05], [0.05, 0.09]]), np.ones((1, 1))
    angles = np.linspace(0, 2 * np.pi, 100_001)
    a, r = np.linalg.cholesky(cov) @ [np.cos(angles), np.sin(angles)] * stats.norm.isf(0.025)
    least, to_intercept = np.min(a - 2 / (1 + r) + 2), np.array([[1, 2], [0, 1]])
    inner = to_intercept @ cov @ to_intercept.T
    sets = [LevelSet(np.array([2.0]), one, inner)]
    claim = Claim(np.zeros(1), Covariance(inner[:1, :1], sign * one), sign * one, sets)
    expected = sign * np.array([least, stats.norm.isf(0.025) * np.sqrt(inner[0, 0])])
    assert_allclose(np.ravel(claim.limits(0.05)), np.sort(expected), rtol=1e-3)
    assert claim.pvalues(expected[:1]) == pytest.approx(0.05, rel=0.01)


def test_the_intercept_of_counts_is_covered_where_the_latent_error_is_large():
    design, covered = simulate.design("P1"), []
    for seed in range(100):
        with warnings.catch_warnings(action="ignore"):
            results = RIV.from_formula(FORMULA, design(rng=seed).frame(), "poisson").fit(None)
        lower, upper = results.conf_int().loc["Intercept"]
        covered.append(lower < design.intercept < upper)
    assert np.mean(covered) > 0.92


def test_counts_with_a_well_known_latent_error_have_walds_intervals():
    data = simulate.design("P2", n=20_000)(rng=0).frame()
    assert not RIV.from_formula(FORMULA, data, "poisson").fit(None).estimate.reported.details.sets


def test_the_likelihood_stretches_the_intercept_towards_a_larger_latent_error():
    data = simulate.design("P1")(rng=0).frame()
    results = RIV.from_formula(FORMULA, data, "poisson").fit(None, method="likelihood")
    assert LevelSet in map(type, results.estimate.reported.details.sets)
    below, above = np.abs(results.conf_int().loc["Intercept"] - results.params["Intercept"])
    assert below > 1.05 * above
