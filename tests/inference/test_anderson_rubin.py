import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

from mepenal import RIV, simulate

pytestmark = pytest.mark.filterwarnings("ignore::mepenal.exceptions.WeakInstrumentWarning")


def blocks(seed=0, **changes):
    settings = {"z_params": (1, 0), "n_instruments": 3, "loadings": 0.6} | changes
    draw = simulate.MeasurementError(**settings)(seed)
    return draw.endog, draw.exog, draw.mismeasured, draw.instruments


@pytest.mark.parametrize("slopes", [(1,), (1, -1)])
def test_classical_test_and_sets_match_ivmodels(slopes):
    anderson_rubin_test = pytest.importorskip("ivmodels.tests").anderson_rubin_test
    y, z, x, w = blocks(x_params=slopes)
    found = RIV(y, z, x, w).fit(cov_type="nonrobust").anderson_rubin(value=0.8)
    peer = anderson_rubin_test(w, x, y, np.full(len(slopes), 0.8), C=z, critical_values="f")
    assert_allclose([found.statistic, found.pvalue], peer, atol=1e-12)
    others = x[:, 1:] if len(slopes) > 1 else None
    ((lower, upper),) = found.sets["x1"]
    for end in lower, upper:
        peer = anderson_rubin_test(w, x[:, :1], y, np.array([end]), others, z, critical_values="f")
        assert_allclose(peer[1], 0.05, rtol=1e-6)


def test_robust_statistic_uses_weights_clusters_and_null_residuals():
    y, z, x, w = blocks()
    weights, groups = np.random.default_rng(1).uniform(1, 3, len(y)), np.arange(len(y)) // 4
    results = RIV(y, z, x, w, weights=weights, groups=groups).fit()

    def residual(values):
        return sm.WLS(values, sm.add_constant(z), weights).fit().resid

    scores = np.column_stack([residual(column) for column in w.T])
    scores *= (weights * residual(y - 0.7 * x[:, 0]))[:, None]
    sums = scores.reshape(-1, 4, 3).sum(axis=1)
    wald = sums.sum(axis=0) @ np.linalg.solve(sums.T @ sums, sums.sum(axis=0)) * (1 - 3 / len(y))
    found = results.anderson_rubin(alpha=0.1, value=0.7)
    assert_allclose(found.statistic, wald / 3)
    for end in found.conf_int().iloc[0]:
        assert_allclose(results.anderson_rubin(value=end).pvalue, 0.1, rtol=1e-6)


def test_a_robust_set_for_one_of_two_coefficients_profiles_out_the_other():
    from scipy import optimize, stats

    results = RIV(*blocks(x_params=(1, -1), n=400)).fit()
    end = results.anderson_rubin().sets["x1"][0][1]

    def wald(other):
        return 3 * results.anderson_rubin(value=[end, other]).statistic

    best = optimize.minimize_scalar(wald, bounds=(-2, 0), options={"xatol": 1e-2})
    assert_allclose(best.fun, stats.chi2.isf(0.05, 2), rtol=5e-3)


def test_sets_cover_under_weak_instruments_and_are_often_unbounded():
    covered, unbounded = [], []
    for seed in range(100):
        data = blocks(seed, x_params=(2,), error_var=4, loadings=np.full((3, 1), 0.16))
        found = RIV(*data).fit().anderson_rubin()
        covered.append(any(lower <= 2 <= upper for lower, upper in found.sets["x1"]))
        unbounded.append(np.isinf(found.conf_int().values).any())
    assert np.mean(covered) >= 0.88
    assert np.mean(unbounded) > 0.4


def test_an_invalid_instrument_empties_the_set(diabetes):
    found = RIV.from_formula("sbp ~ bmi | waist + hip + age", diabetes).fit().anderson_rubin()
    assert found.sets == {"bmi": []}
    assert "empty" in str(found)


def test_sets_follow_the_units():
    y, z, x, w = blocks()
    plain = RIV(y, z, x, w).fit().anderson_rubin().conf_int()
    moved = RIV(y * 1e4, z, x * 1e-8 + 1e-5, w + 2000).fit().anderson_rubin().conf_int()
    assert_allclose(moved, plain * 1e12, rtol=1e-6)


@pytest.mark.parametrize("n_exact", [2, 420])
def test_interactions_and_many_columns(n_exact):
    draw = simulate.MeasurementError(n=400, z_params=(1,), n_exact=n_exact)(2)
    others = " + ".join(f"z{j}" for j in range(1, n_exact + 1))
    model = RIV.from_formula(f"y ~ x1 + x1:z1 + {others} | w1 + {others}", draw.frame())
    ends = model.fit().anderson_rubin(alpha=0.01).conf_int()
    assert 0.3 < ends.loc["x1", 0] < 1 < ends.loc["x1", 1] < 2
    assert ends.loc["x1:z1", 0] < 0 < ends.loc["x1:z1", 1]


def test_other_families_test_the_reduced_form():
    y, z, x, w = blocks(family="binomial", n=400)
    results = RIV(y, z, x, w, "binomial").fit(cov_type="HC0")
    peer = sm.GLM(y, sm.add_constant(np.c_[z, w]), sm.families.Binomial()).fit(cov_type="HC0")
    expected = peer.wald_test(np.eye(6)[3:], scalar=True).pvalue
    assert_allclose(results.anderson_rubin().pvalue, expected, rtol=1e-5)
    with pytest.raises(ValueError, match="Only 0"):
        results.anderson_rubin(value=1)
