"""RIV and PenalizedGLM against what R and statsmodels compute."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

from mepenal import RIV, PenalizedGLM
from mepenal.criteria import BIC
from mepenal.estimators.weak.strength import f_statistics

pytestmark = pytest.mark.filterwarnings("ignore::mepenal.exceptions.WeakInstrumentWarning")

TWO_STAGE = [
    "card",
    "card_overid",
    "card_weighted",
    "mroz",
    "cigarettes_1995",
    "cigarettes_clustered",
    "twins",
    "eminent_domain",
    "nhanes_weighted_clustered",
    "diabetes_2sls",
]
EXACT = "chol + hdl + ratio + age + male + height + kg"
FAMILIES = {
    "gaussian": sm.families.Gaussian(),
    "logit": sm.families.Binomial(),
    "probit": sm.families.Binomial(sm.families.links.Probit()),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
}


def assert_matches(series, expected, rtol):
    assert_allclose(series[list(expected)], list(expected.values()), rtol=rtol)


@pytest.mark.parametrize("name", TWO_STAGE)
def test_two_stage_least_squares_matches_ivreg(name, reference, read_data):
    case = reference["two_stage_least_squares"][name]
    spec, data = case["model"], read_data(case["file"].removesuffix(".csv"))
    data = data.query(spec["subset"]) if spec["subset"] else data
    parts = (spec["exogenous"] or ["1"], spec["endogenous"], spec["instruments"])
    formula = f"{spec['outcome']} ~ " + " | ".join(" + ".join(part) for part in parts)
    model = RIV.from_formula(formula, data, weights=spec["weights"], groups=spec["cluster"])
    rtol = 1e-3 if name == "eminent_domain" else 1e-7
    errors = {"HC0": "se_hc0", "nonrobust": "se_classical_n_minus_k", "cluster": "se_cluster_cr1"}
    for cov_type, key in errors.items():
        if key in case:
            results = model.fit(penalty=None, cov_type=cov_type)
            assert results.nobs == case["n"]
            assert_matches(results.params, case["coef"], rtol)
            assert_matches(results.bse, case[key], rtol)
    assert_matches(results.naive().params, case["naive_ols_coef"], rtol)
    stage = model.estimate(model.design, results.options).first_stage
    expected = list(case["first_stage_partial_F"].values())
    assert_allclose(f_statistics(stage, conditional=False, classical=True), expected, rtol=rtol)


@pytest.mark.parametrize("penalty", ["scad", "mcp", "lasso"])
def test_path_matches_ncvreg(penalty, reference, read_data):
    data, paths = read_data("diabetes_thesis"), reference["diabetes_paths"]
    model = PenalizedGLM.from_formula(f"sbp ~ bmi + lglu + {EXACT}", data)
    path = model.fit(penalty=penalty, refit=False).path
    rows, columns = np.array(paths[penalty]["position"]) - 1, paths["columns"][1:]
    assert len(path.alphas) == 100
    assert_allclose(np.asarray(path.alphas)[rows], paths[penalty]["alpha"], rtol=1e-9)
    difference = path.params[columns].to_numpy()[rows] - np.array(paths[penalty]["params"])[:, 1:]
    assert np.abs(difference * data[columns].std(ddof=0).to_numpy()).max() < 1e-4


@pytest.mark.parametrize("kind", ["riv", "naive"])
def test_thesis_recipe_gives_its_diabetes_table(kind, reference, read_data):
    data, table = read_data("diabetes_thesis"), reference["diabetes_table_2_12"][kind]
    formula = f"sbp ~ [bmi ~ waist + hip] + [lglu ~ glyhb] + {EXACT}"
    model = RIV.from_formula(formula, data, first_stage="instruments")
    model = model if kind == "riv" else model.uncorrected()
    assert_matches(model.fit(penalty=None).params, table["unpenalised"], 1e-7)
    results = model.fit(refit=False, criterion=BIC(adjust=False))
    assert_matches(results.params, table["scad_bic"], 1e-4)  # ncvreg stops at 1e-4.
    assert results.alpha == pytest.approx(table["scad_bic_alpha"])


def test_logistic_lasso_matches_glmnet(reference, framingham):
    case = reference["framingham_lasso"]
    model = PenalizedGLM.from_formula(
        "chd ~ " + " + ".join(case["columns"][1:]), framingham, family="binomial"
    )
    for alpha, expected in zip(case["alpha"], case["params"], strict=True):
        results = model.fit(penalty="lasso", alpha=alpha, refit=False)
        assert_allclose(results.params[case["columns"]], expected, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("cov_type", ["HC0", "nonrobust", "cluster"])
def test_unpenalised_glm_matches_statsmodels(name, cov_type):
    rng, family = np.random.default_rng(1), FAMILIES[name]
    exog, offset = sm.add_constant(rng.normal(3, 2, (400, 3))), rng.normal(0, 0.3, 400)
    mean = family.fitted(exog @ [0.2, 0.2, -0.3, 0.0] + offset)
    endog = {
        "gaussian": rng.normal(mean),
        "poisson": rng.poisson(np.abs(mean)),
        "gamma": rng.gamma(3, np.abs(mean) / 3),
    }.get(name, rng.random(400) < mean)
    groups = rng.integers(30, size=400) if cov_type == "cluster" else None
    peer = sm.GLM(endog.astype(float), exog, family, offset=offset).fit(
        cov_type=cov_type, cov_kwds=None if groups is None else {"groups": groups}, tol=1e-13
    )
    model = PenalizedGLM(endog, exog, family, offset=offset, groups=groups)
    results = model.fit(penalty=None, cov_type=cov_type)
    assert_allclose(results.params, peer.params, rtol=1e-6)
    assert_allclose(results.bse, peer.bse, rtol=1e-6)
