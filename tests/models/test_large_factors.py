"""Factors with many levels, whose indicators are held sparse."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from linearmodels.iv import IV2SLS
from numpy.testing import assert_allclose

import mepenal
from mepenal import RIV, PenalizedGLM, criteria, errors
from mepenal.exceptions import DataError
from mepenal.formula import products


def panel(nobs, levels):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(nobs, 5)), columns=["z1", "z2", "z3", "w1", "w2"])
    firm, effects = rng.integers(levels, size=nobs), rng.normal(0, 0.5, levels)
    true = data.w1 + data.w2 + effects[firm] + 0.5 * rng.normal(size=nobs)
    eta = 0.4 * (true + data.z1) + effects[firm]
    return data.assign(
        firm=firm,
        sector=firm // 10,
        year=rng.integers(2000, 2008, nobs),
        size=np.sin(firm),
        x=true + 0.5 * rng.normal(size=nobs),
        again=true + 0.5 * rng.normal(size=nobs),
        gaussian=eta + rng.normal(size=nobs),
        binomial=rng.logistic(size=nobs) < eta,
        poisson=rng.poisson(np.exp(eta)),
        weight=rng.uniform(0.5, 2, nobs),
        town=rng.integers(300, size=nobs),
    )


@pytest.fixture(scope="module")
def data():
    return panel(5000, 60)


def test_two_stage_least_squares_is_the_within_estimator(data):
    model = RIV.from_formula("gaussian ~ z1 + C(firm) + [x ~ w1 + w2]", data)
    results = model.fit(penalty=None, cov_type="HC0")
    assert results.model.design.exog.sparse is not None
    columns = data[["gaussian", "z1", "x", "w1", "w2"]]
    within = columns - columns.groupby(data.firm).transform("mean")
    expected = IV2SLS.from_formula("gaussian ~ 0 + z1 + [x ~ w1 + w2]", within).fit()
    assert_allclose(results.params[["z1", "x"]], expected.params, rtol=1e-10)
    assert_allclose(results.bse[["z1", "x"]], expected.std_errors, rtol=1e-10)


def figures(results, data):
    found = [results.params, results.bse, results.get_prediction(data).se_mean, results.resid]
    if isinstance(results.model, RIV):
        found += [results.diagnostics().statistic, results.first_stage.bse]
        found += [[results.anderson_rubin().pvalue]]
    return np.concatenate([np.ravel(each) for each in found])


IV, KNOWN = "[x ~ w1 + w2]", {"errors": errors.Known(var={"x": 0.25})}
TWICE = {"errors": errors.Replicates({"x": ["x", "again"]})}
ROWS = {"weights": "weight", "groups": "town"}
CASES = [
    ("RIV", "gaussian", f"C(year) + {IV}", {}, {}),
    ("RIV", "gaussian", f"C(firm):z2 + {IV}", ROWS, {}),
    ("RIV", "gaussian", f"C(sector) + size + {IV}", {"groups": "firm"}, {}),
    ("RIV", "gaussian", "[x + x:z1 ~ w1 + w2]", {}, {"refit": False}),
    ("RIV", "gaussian", "[x ~ w1 + C(town)]", {}, {"penalty": None}),
    ("RIV", "gaussian", IV, {}, {"criterion": criteria.CV(3)}),
    ("RIV", "binomial", IV, ROWS, {}),
    ("RIV", "poisson", "[x + x:z1 ~ w1 + w2]", {}, {}),
    ("RIV", "poisson", IV, {}, {"penalty": None, "cov_type": "nonrobust"}),
    ("RIV", "binomial", IV, {}, {"method": "likelihood"}),
    ("PenalizedGLM", "poisson", "x + C(sector):bs(z2, df=4)", ROWS, {}),
    ("PenalizedGLM", "binomial", "x - 1", {}, {"criterion": criteria.CV(3)}),
    ("CorrectedGLM", "gaussian", "x", TWICE | ROWS, {}),
    ("CorrectedGLM", "gaussian", "x + x:z1", KNOWN, {}),
    ("CorrectedGLM", "poisson", "x", TWICE, {}),
    ("Calibration", "binomial", "x", KNOWN | ROWS, {}),
    ("SIMEX", "binomial", "x", KNOWN, {"draws": 4}),
    ("SIMEX", "gaussian", "x + I(x**2)", TWICE | ROWS, {"draws": 4}),
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("name", "family", "terms", "keywords", "fit"), CASES)
def test_results_are_those_of_dense_columns(data, monkeypatch, name, family, terms, keywords, fit):
    def fitted():
        formula = f"{family} ~ z1 + z2 + z3 + C(firm) + {terms}"
        model = getattr(mepenal, name).from_formula(formula, data, family=family, **keywords)
        return model.design.exog.sparse is not None, figures(model.fit(**fit), data)

    was_sparse, found = fitted()
    monkeypatch.setattr(products, "_LEAST_ZEROS_PER_ROW", np.inf)
    still_sparse, expected = fitted()
    assert (was_sparse, still_sparse) == (True, False)
    assert_allclose(found, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_a_column_that_nearly_repeats_the_factor_keeps_its_standard_error(data, family):
    """What the factor leaves of it is the same variable, with nothing to cancel."""
    both = data.assign(almost=data.firm + 1e-4 * data.z2, left=1e-4 * data.z2)
    found, expected = (
        PenalizedGLM.from_formula(f"{family} ~ x + C(firm) + {name}", both, family=family)
        .fit(penalty=None)
        .bse[["x", name]]
        for name in ("almost", "left")
    )
    assert_allclose(found, expected, rtol=1e-6)


def test_partitions_give_the_same(data):
    dd = pytest.importorskip("dask.dataframe")
    twice = pd.concat([data, data, data.iloc[:50]], ignore_index=True)
    formula = f"gaussian ~ z1 + z2 + C(sector) + C(firm) + {IV}"
    lazy = dd.from_pandas(
        twice, chunksize=len(data)
    )  # The last partition is too small to be sparse.
    found, expected = (RIV.from_formula(formula, each, **ROWS).fit() for each in (lazy, twice))
    assert_allclose(found.params, expected.params, rtol=1e-8, atol=1e-12)
    assert_allclose(found.bse, expected.bse, rtol=1e-8)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_memory_does_not_grow_with_rows_times_levels(family):
    nobs, levels = 100_000, 300
    data, formula = panel(nobs, levels), f"{family} ~ z1 + z2 + C(firm) + {IV}"
    # Imports and compiled code are loaded first, as they would count too.
    RIV.from_formula(formula, panel(3000, 100), family=family).fit().summary()
    tracemalloc.start()
    try:
        results = RIV.from_formula(formula, data, family=family).fit()
        results.summary(), results.get_prediction()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * nobs * levels / 2
    assert abs(results.params["x"] - 0.4) < 4 * results.bse["x"]


def test_a_model_that_needs_the_columns_in_full_refuses_too_many():
    model = RIV.from_formula(f"poisson ~ C(firm) + {IV}", panel(700_000, 800), family="poisson")
    with pytest.raises(DataError, match="801 columns in full"):
        model.fit(penalty=None, method="likelihood")


@pytest.mark.parametrize("groups", ["family", "firm"])
def test_the_jackknife_of_sparse_clusters_is_that_of_their_rows_laid_out(groups, monkeypatch):
    data = panel(5000, 120).assign(family=np.random.default_rng(1).integers(1500, size=5000))
    model = PenalizedGLM.from_formula("gaussian ~ x + z1 + C(firm)", data, groups=groups)
    monkeypatch.setattr("mepenal.variance.leverage._WIDE", 1)
    sparse = model.fit(penalty=None).conf_int()
    monkeypatch.setattr("mepenal.variance.leverage._WIDE", 1000)
    assert_allclose(sparse, model.fit(penalty=None).conf_int(), rtol=1e-7)
