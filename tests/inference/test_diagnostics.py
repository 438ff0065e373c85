import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from linearmodels.iv import IV2SLS, IVGMM
from numpy.testing import assert_allclose
from scipy import stats

from mepenal import RIV, PenalizedGLM, compare, simulate
from mepenal.inference.diagnostics import overidentification

pytestmark = pytest.mark.filterwarnings("ignore::mepenal.exceptions.WeakInstrumentWarning")

CASES = [
    "card_overid",
    "mroz",
    "cigarettes_1995",
    "cigarettes_clustered",
    "nhanes_weighted_clustered",
    "diabetes_2sls",
]


@pytest.fixture(params=CASES)
def case(request, reference, data_file):
    """The outcome, exact columns, mismeasured columns and instruments; weights; clusters."""
    entry = reference["two_stage_least_squares"][request.param]
    model, data = entry["model"], pd.read_csv(data_file(entry["file"]))
    data = data.query(model["subset"]) if model["subset"] else data
    roles = [[model["outcome"]], model["exogenous"], model["endogenous"], model["instruments"]]
    rows = [name for name in (model["weights"], model["cluster"]) if name]
    data = data.dropna(subset=[name for role in (*roles, rows) for name in role])
    y, z, x, w = (data[role] for role in roles)
    groups = pd.factorize(data[model["cluster"]])[0] if model["cluster"] else None
    return (y.iloc[:, 0], sm.add_constant(z), x, w), data.get(model["weights"]), groups, entry


def test_classical_statistics_match_peers(case):
    blocks, weights, _, entry = case
    table = RIV(*blocks, weights=weights).fit(penalty=None, cov_type="nonrobust").diagnostics()
    for name, value in entry["first_stage_partial_F"].items():
        assert_allclose(table.loc[f"Partial F ({name})", "statistic"], value, rtol=1e-7)
    y, z, x, w = (block.mul(1 if weights is None else weights**0.5, axis=0) for block in blocks)
    sargan = IV2SLS(y, z, x, w).fit().sargan
    assert_allclose(table.loc["Sargan", ["statistic", "pvalue"]], [sargan.stat, sargan.pval], 1e-6)
    rank_test = pytest.importorskip("ivmodels.tests").rank_test
    rank, pvalue = rank_test(w.values, x.values, C=z.values, fit_intercept=False)
    assert_allclose(table.loc["Cragg-Donald", "statistic"] * w.shape[1], rank, rtol=1e-6)
    assert_allclose(table.loc["Cragg-Donald", "pvalue"], pvalue, atol=1e-9)


def test_robust_statistics_match_linearmodels(case):
    blocks, weights, groups, _ = case
    model = RIV(*blocks, weights=weights, groups=groups)
    table = model.fit(penalty=None).diagnostics()
    first = model.fit(penalty=None, cov_type="HC0" if groups is None else "cluster").first_stage
    kind = {} if groups is None else {"clusters": groups}
    name = "robust" if groups is None else "clustered"
    gmm = IVGMM(*blocks, weights=weights, weight_type=name, **kind).fit()
    assert_allclose(table.loc["Hansen", "statistic"], gmm.j_stat.stat, rtol=1e-6)

    y, z, x, w = blocks
    how = {"cov_type": "cluster", "cov_kwds": {"groups": groups}} if kind else {"cov_type": "HC0"}

    def fit(target, *columns):
        return sm.WLS(target, pd.concat(columns, axis=1), 1 if weights is None else weights).fit(
            **how
        )

    residuals = {}
    for column in x:
        peer = fit(x[column], z, w)
        residuals[f"v_{column}"] = peer.resid
        assert_allclose(first.params[column], peer.params, rtol=1e-6)
        assert_allclose(first.bse[column], peer.bse, rtol=1e-6)
        partial = peer.f_test(np.eye(len(peer.params))[z.shape[1] :]).fvalue
        assert_allclose(first.strength.loc[column, "partial_f"], partial, rtol=1e-6)
    control = fit(y, z, x, pd.DataFrame(residuals)).f_test(", ".join(residuals))
    assert_allclose(table.loc["Wu-Hausman", "statistic"], control.fvalue, rtol=1e-6)


@pytest.mark.parametrize("clustered", [False, True])
def test_the_first_stage_has_the_errors_and_tests_of_a_fit_of_its_own(clustered):
    rng = np.random.default_rng(0)
    z, *w = rng.lognormal(size=(4, 120))
    w, groups = np.array(w).T, np.arange(120) % 12 if clustered else None
    x = 0.2 * w[:, :2] + rng.normal(size=(120, 2))
    results = RIV(x.sum(axis=1) + rng.normal(size=120), z, x, w, groups=groups).fit(None)
    for name, target in zip(["x1", "x2"], x.T, strict=True):
        own = PenalizedGLM(target, np.c_[z, w], groups=groups).fit(None)
        assert_allclose(results.first_stage.bse[name], own.bse)
        table = compare({"first": results.first_stage}).summary_frame()[f"first ({name})"]
        assert_allclose(table, own.summary_frame(), rtol=1e-6)
        pvalue = results.diagnostics().pvalue[f"Partial F ({name})"]
        assert_allclose(pvalue, own.f_test(np.eye(5)[2:]).pvalue)


def test_a_first_stage_pvalue_allows_for_the_rows_that_many_columns_use_up():
    rng = np.random.default_rng(0)
    y, x, w, *z = rng.normal(size=(303, 1000))
    model = RIV(y, np.array(z).T, x + 0.08 * w, w)
    default, scaled, plain = (
        model.fit(None, cov_type=kind).diagnostics().pvalue.iloc[0] for kind in (None, "HC1", "HC0")
    )
    assert default == pytest.approx(scaled)
    assert default > 1.2 * plain


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_few_clusters_do_not_make_noise_significant(family):
    rng, groups, rejected = np.random.default_rng(0), np.arange(160) % 8, []
    for _ in range(100):
        x, noise, *w = rng.normal(size=(5, 160)) + rng.normal(size=(5, 8))[:, groups]
        y = noise if family == "gaussian" else rng.poisson(np.exp(noise / 3))
        fit = RIV(y, None, x, np.array(w).T, family, groups=groups).fit(None)
        f, count, df, pvalue = (table := fit.diagnostics()).loc["Partial F (x1)"]
        others = table.pvalue["Cragg-Donald"], fit.anderson_rubin().pvalue
        rejected.append([stats.f.sf(f, count, df), pvalue, *others])
        assert ("overstates" in str(fit.summary())) == (rejected[-1][0] < 0.05 <= pvalue)
    textbook, *ours = np.mean(np.array(rejected) < 0.05, axis=0)
    assert textbook > 0.15
    assert max(ours) < 0.08


@pytest.mark.parametrize("groups", [None, np.arange(120) % 40])
def test_many_exact_columns_do_not_discredit_valid_instruments(groups):
    rng, tests = np.random.default_rng(0), []
    for _ in range(60):
        w, z = rng.normal(size=(120, 4)), rng.normal(size=(120, 60))
        x = 3 * w.sum(axis=1) + rng.normal(size=120)
        fit = RIV(x + rng.normal(size=120), z, x, w, groups=groups).fit(None)
        tests.append(overidentification(fit))
    statistics, df, _, pvalues = np.array(tests).T
    assert np.mean(stats.chi2.sf(statistics, df) < 0.05) > 0.15
    assert np.mean(pvalues < 0.05) < 0.1


def test_wu_hausman_matches_aer(read_data):
    formula = "lwage ~ exper + expersq | educ | motheduc + fatheduc"
    results = RIV.from_formula(formula, read_data("mroz")).fit(penalty=None, cov_type="nonrobust")
    assert_allclose(
        results.diagnostics().loc["Wu-Hausman"], [2.79259312877, 1, 423, 0.095440481729]
    )


def test_conditional_f_on_the_thesis_data(read_data):
    formula = (
        "sbp ~ chol + hdl + ratio + age + male + height + kg | bmi + lglu | waist + hip + glyhb"
    )
    model = RIV.from_formula(formula, read_data("diabetes_thesis"))
    strength = model.fit(penalty=None, cov_type="nonrobust").first_stage.strength
    assert_allclose(strength["conditional_f"], [14.9, 128.8], atol=0.06)


def test_effective_f_follows_its_definition(diabetes):
    data = diabetes.dropna(subset=["sbp", "bmi", "waist", "hip"])
    model = RIV.from_formula("sbp ~ age | bmi | waist + hip", data)
    z = sm.add_constant(data["age"])
    w = np.column_stack([sm.OLS(data[name], z).fit().resid for name in ("waist", "hip")])
    first = sm.OLS(sm.OLS(data["bmi"], z).fit().resid.values, w).fit(cov_type="HC0")
    expected = first.params @ w.T @ w @ first.params / np.trace(first.cov_params() @ w.T @ w)
    assert_allclose(model.fit(penalty=None).first_stage.strength["effective_f"], expected)
    classical = model.fit(penalty=None, cov_type="nonrobust").first_stage.strength
    assert_allclose(classical["effective_f"], classical["partial_f"])


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_overidentification_has_its_size_and_finds_a_direct_effect(family):
    design = simulate.MeasurementError(
        family=family, n=800, x_params=(0.6,), z_params=(0.3,), n_instruments=3, u_var=0.5,
        loadings=[[0.6], [0.4], [0.4]],
    )  # fmt: skip

    def hansen(seed, invalid):
        draw = design(seed)
        # A covariate that belongs in the equation makes an invalid instrument.
        z, w = (
            (None, np.c_[draw.instruments, draw.exog]) if invalid else (draw.exog, draw.instruments)
        )
        results = RIV(draw.endog, z, draw.mismeasured, w, family).fit(penalty=None)
        return results.diagnostics().loc["Hansen", "statistic"]

    # Chi-squared with 2 degrees of freedom: the mean of 40 has a standard error of 0.32.
    assert 1.0 < np.mean([hansen(seed, False) for seed in range(40)]) < 3.0
    assert np.mean([hansen(seed, True) for seed in range(5)]) > 10


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_diagnostics_ignore_units_and_origins(family):
    design = simulate.MeasurementError(
        family=family, n=300, x_params=(0.5, 0.3), z_params=(0.3,), n_instruments=3
    )
    draw = design(1)
    y, z, x, w = draw.endog, draw.exog, draw.mismeasured, draw.instruments
    plain = RIV(y, z, x, w, family).fit(penalty=None).diagnostics()
    moved = RIV(y, z + 2000, x * [1e-8, 1e8], w * [1e8, 1, 1e-8], family).fit(penalty=None)
    assert_allclose(moved.diagnostics(), plain, rtol=1e-5)


def test_an_exactly_identified_model_has_no_overidentification(diabetes):
    results = RIV.from_formula("sbp ~ age | bmi | waist", diabetes).fit(penalty=None)
    assert np.isnan(results.diagnostics().loc["Hansen", "statistic"])
    assert "exactly identified" in str(results.summary())


def test_a_model_without_instruments_says_why_it_has_no_diagnostics(diabetes):
    results = PenalizedGLM.from_formula("sbp ~ age + bmi", diabetes).fit()
    assert results.first_stage is None
    for method in results.diagnostics, results.anderson_rubin, results.sensitivity:
        with pytest.raises(ValueError, match="instrument"):
            method()


def test_statistics_that_few_clusters_cannot_support_are_missing():
    draw = simulate.MeasurementError(n_instruments=7, clusters=5)(0)
    results = RIV(draw.endog, None, draw.mismeasured, draw.instruments, groups=draw.groups).fit()
    statistics = results.diagnostics()["statistic"]
    assert statistics[["Partial F (x1)", "Hansen"]].isna().all()
    assert statistics["Effective F (x1)"] > 0
    assert "not available" in str(results.summary())


def test_a_cox_model_has_the_tests_of_strength_alone():
    data = simulate.MeasurementError(n=400, n_instruments=2, error_var=0.3)(0).frame()
    times = np.random.default_rng(0).exponential(np.exp(-0.5 * data.true_x1))
    data = data.assign(time=np.minimum(times, 2), event=times < 2)
    results = RIV.from_formula("Surv(time, event) ~ [x1 ~ w1 + w2]", data, "cox").fit()
    statistics = results.diagnostics()["statistic"]
    linear = RIV.from_formula("y ~ [x1 ~ w1 + w2]", data).fit().diagnostics()["statistic"]
    assert statistics["Partial F (x1)"] == pytest.approx(linear["Partial F (x1)"])
    assert statistics[["Hansen", "Wu-Hausman"]].isna().all()
    assert "not available" in str(results.summary())


def test_an_instrument_that_rests_on_one_row_keeps_its_coefficient_but_has_no_test():
    rng = np.random.default_rng(0)
    w, noise, e = rng.normal(size=(3, 80))
    x, rare = w + noise, 1.0 * (np.arange(80) == 0)
    first = RIV(x + e, None, x, np.c_[w, rare]).fit(None).first_stage
    assert np.isnan(first.bse.at["w2", "x1"])
    assert f"{first.params.at['w2', 'x1']:.4f}" in str(first)
    assert np.isnan(first.diagnostics().pvalue["Partial F (x1)"])
