import copy
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

from mepenal import RIV, PenalizedGLM, load
from mepenal.exceptions import ConvergenceWarning, EstimationError

FORMULA = "sbp ~ age + np.log(chol) + gender"


@pytest.fixture
def data(diabetes):
    rows = diabetes.dropna(subset=["sbp", "chol", "hdl", "bmi", "waist"])
    return rows.assign(high=(rows["sbp"] > 140).astype(int), site=np.arange(len(rows)) % 12)


@pytest.fixture(params=["HC0", "nonrobust", "cluster", "logit"])
def pair(request, data):
    """Our unpenalised fit, and statsmodels'."""
    kind = request.param
    if kind == "logit":
        formula = FORMULA.replace("sbp", "high")
        model = PenalizedGLM.from_formula(formula, data, family="binomial")
        ours = model.fit(penalty=None, cov_type="HC0")
        return ours, smf.glm(formula, data, family=sm.families.Binomial()).fit(cov_type="HC0")
    ours = PenalizedGLM.from_formula(FORMULA, data, groups="site").fit(penalty=None, cov_type=kind)
    extra = {"cov_kwds": {"groups": data["site"]}, "use_t": True} if kind == "cluster" else {}
    return ours, smf.ols(FORMULA, data).fit(cov_type=kind, **extra)


def test_attributes_match_statsmodels(pair):
    ours, peer = pair
    order = ours.params.index
    for name in "params", "bse", "tvalues", "pvalues":
        assert_allclose(getattr(ours, name), getattr(peer, name)[order], rtol=1e-5)
    assert_allclose(ours.conf_int(0.1), peer.conf_int(0.1).loc[order], rtol=1e-5)
    assert_allclose(ours.cov_params(), peer.cov_params().loc[order, order], rtol=1e-5)
    pd.testing.assert_series_equal(ours.fittedvalues, peer.fittedvalues)
    assert_allclose(ours.resid, peer.model.endog - peer.fittedvalues, atol=1e-7)
    assert (ours.nobs, ours.df_model, ours.df_resid) == (peer.nobs, peer.df_model, peer.df_resid)


def test_hypotheses_match_statsmodels(pair):
    ours, peer = pair
    text = "age = 0.3, np.log(chol) = 2 * gender[T.male]"
    assert_allclose(ours.t_test(text).summary_frame(), peer.t_test(text).summary_frame(), 1e-4)
    for mine, theirs in [
        (ours.wald_test(text), peer.wald_test(text, scalar=True)),
        (ours.f_test(text), peer.f_test(text)),
    ]:
        assert_allclose([mine.statistic, mine.pvalue], [theirs.statistic, theirs.pvalue], 1e-4)
    assert_allclose(ours.wald_test(text + ", 2 * age = 0.6").pvalue, ours.wald_test(text).pvalue)
    with pytest.raises(ValueError, match="contradict"):
        ours.wald_test("age = 0, age = 1")


def test_prediction_intervals_match_statsmodels(pair, data):
    ours, peer = pair
    new = data.iloc[[5, 2, 9]]
    frame = ours.get_prediction(new).summary_frame(0.1)
    expected = peer.get_prediction(new).summary_frame(0.1)[frame.columns]
    assert frame.index.equals(new.index)
    if ours.cov_type == "cluster":  # statsmodels forgets the clusters' degrees of freedom here.
        frame, expected = frame.iloc[:, :2], expected.iloc[:, :2]
    assert_allclose(frame, expected, rtol=1e-5)


def test_new_rows_need_an_exposure_if_the_model_has_one():
    rng = np.random.default_rng(0)
    x, years = rng.normal(size=100), rng.uniform(1, 9, 100)
    results = PenalizedGLM(rng.poisson(years * np.exp(x)), x, "poisson", exposure=years).fit()
    assert_allclose(results.predict(x, exposure=years), results.fittedvalues)
    assert_allclose(results.predict(x, exposure=1) * years, results.fittedvalues)
    with pytest.raises(ValueError, match="exposure"):
        results.predict(x)


def test_dropped_terms(data):
    results = RIV.from_formula("sbp ~ age + hdl | bmi | waist", data).fit(keep="bmi")
    assert results.selected == ["age", "bmi"]
    assert results.params["hdl"] == 0
    assert results.summary_frame().loc["hdl"].iloc[1:].isna().all()
    assert list(results.cov_params()) == ["Intercept", "age", "bmi"]
    with pytest.raises(ValueError, match="debiased"):
        results.t_test("hdl = 0")
    with pytest.raises(ValueError, match="hypothesis"):
        results.t_test("hdll = 0")
    with pytest.raises(ValueError, match="between 0 and 1"):
        results.conf_int(95)


def test_the_path_holds_the_chosen_fit(data):
    results = PenalizedGLM.from_formula(FORMULA, data).fit(penalty="lasso", refit=False)
    path = results.path
    assert len(path.alphas) == 100
    assert path.criterion.idxmin() == results.alpha
    assert_allclose(path.params.loc[results.alpha], results.params)
    assert results.model.fit(penalty=None).path is None


def test_naive_uses_the_same_rows_and_options(diabetes):
    results = RIV.from_formula(
        "sbp ~ age | bmi | sbp2",
        diabetes.assign(sbp2=diabetes["waist"].where(diabetes["age"] > 30)),
    )
    results = results.fit(penalty=None, cov_type="HC1")
    peer = smf.ols("sbp ~ age + bmi", diabetes.loc[results.resid.index]).fit(cov_type="HC1")
    assert_allclose(results.naive().params, peer.params)
    assert_allclose(results.naive().bse, peer.bse)


def test_a_fit_that_did_not_converge_says_so_everywhere():
    from mepenal import compare

    x = np.arange(20.0)
    with pytest.warns(ConvergenceWarning):
        results = PenalizedGLM(x > 9, x, "binomial").fit(penalty=None)
    for text in results.summary(), compare({"a": results}), results.summary().as_csv():
        assert "NOT CONVERGED" in str(text)
    assert results.pvalues.isna().all()
    with pytest.warns(ConvergenceWarning):
        results.predict(x)
    with pytest.raises(EstimationError):
        results.t_test("x1 = 0")


def test_memory_is_linear_in_the_dropped_columns(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50, 20_000))
    results = PenalizedGLM(3 * x[:, 0] + rng.normal(size=50), x).fit()
    results.summary()
    tracemalloc.start()
    results.cov_params(), results.summary(), results.t_test("x1 = 3"), results.get_prediction()
    results.save(tmp_path / "wide")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6
    assert len(str(results.summary())) < 4000


def test_copies_work_in_a_fresh_process(data, tmp_path):
    results = RIV.from_formula(f"{FORMULA} | bmi | waist + hip", data).fit(penalty=None)
    expected = f"{results.summary()}\n{results.predict(data).sum():.6f}\n"
    assert str(copy.deepcopy(results).summary()) == str(results.summary())
    (tmp_path / "fit").write_bytes(pickle.dumps((results, data)))
    code = (
        "import pickle, sys; results, data = pickle.load(open(sys.argv[1], 'rb'));"
        "print(results.summary()); print(f'{results.predict(data).sum():.6f}')"
    )
    command = [sys.executable, "-c", code, tmp_path / "fit"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == expected


@pytest.mark.parametrize(
    "terms",
    [
        "0 + C(g) + x",
        "0 + x + year",
        "0 + x + share + I(1 - share)",
        "0 + C(g) + year + I(year**2)",
        "0 + C(g):x",
        "0 + C(many) + x",
    ],
)
def test_df_model_counts_a_constant_however_it_enters(terms, tmp_path):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.random((900, 3)), columns=["y", "x", "share"])
    data = data.assign(g=data.index % 3, many=data.index % 300, year=rng.integers(1990, 2020, 900))
    ours = PenalizedGLM.from_formula(f"y ~ {terms}", data).fit(penalty=None)
    peer = sm.OLS.from_formula(f"y ~ {terms}", data).fit()
    ours.save(tmp_path / "fit")
    assert ours.df_model == load(tmp_path / "fit").df_model == peer.df_model
