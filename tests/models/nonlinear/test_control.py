import io
import json
import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import mepenal
from mepenal import RIV
from mepenal.exceptions import MepenalWarning

CONTROL = {"method": "control_function"}
ROW = "Omitted causes (z)"
FORMULA = "y ~ x1 * z + x2 | w1 + w2 + w3 + z"


def endogenous(name, families, n=800, seed=0, control=0.6):
    rng = np.random.default_rng(seed)
    d = pd.DataFrame(rng.normal(size=(n, 7)), columns=["w1", "w2", "w3", "z", "z2", "v1", "v2"])
    d["x1"], d["x2"] = d.w1 + 0.3 * d.z + d.v1, d.w2 + 0.5 * d.w3 + 0.5 * d.v1 + d.v2
    mean = families[name][1](0.5 * d.x1 - 0.4 * d.z + control * d.v1).to_numpy()
    d["y"] = 1 * (rng.random(n) < mean)
    if name in ("poisson", "gamma"):
        d["y"] = rng.poisson(mean) if name == "poisson" else rng.gamma(3, mean / 3)
    return d.assign(weight=rng.uniform(0.5, 2, n), group=np.arange(n) // 4)


def test_matches_both_stages_stacked_by_hand(name, families):
    d = endogenous(name, families)
    model = RIV.from_formula(FORMULA, d, families[name][0], weights="weight", groups="group")
    results = model.fit(None, cov_type="cluster", **CONTROL)
    x, y, weight = d[["x1", "x2"]].to_numpy(), d.y.to_numpy(), d.weight.to_numpy()
    predictors = sm.add_constant(d[["z", "w1", "w2", "w3"]]).to_numpy()
    columns = d.assign(Intercept=1.0, **{"x1:z": d.x1 * d.z})[results.params.index].to_numpy()

    def equations(theta):
        v = x - predictors @ theta[8:].reshape(5, 2)
        eta = columns @ theta[:5] + v @ theta[5:7]
        mean = families[name][1](eta)
        gain = {"probit": lambda: stats.norm.pdf(eta) / mean / special.ndtr(-eta)}.get(
            name, lambda: 1 / mean if name == "gamma" else 1
        )()
        first = (predictors[:, :, None] * v[:, None]).reshape(len(y), -1)
        own = np.c_[columns, v] * (gain * (y - mean))[:, None]
        return np.c_[own, (v @ theta[5:7]) ** 2 - theta[7], first] * weight[:, None]

    def reported(theta):
        return theta[:5] / np.sqrt(1 + theta[7] * (name == "probit"))

    start = np.r_[results.params, 0.5, 0, 0.3, np.linalg.lstsq(predictors, x)[0].ravel()]
    theta = optimize.fsolve(lambda t: equations(t).sum(axis=0), start, xtol=1e-12)
    jacobian = optimize.approx_fprime(theta, lambda t: equations(t).sum(axis=0))
    influence = optimize.approx_fprime(theta, reported) @ np.linalg.inv(jacobian)
    sums = (equations(theta) @ influence.T).reshape(200, 4, 5).sum(axis=1)
    assert_allclose(results.params, reported(theta), atol=1e-6)
    assert_allclose(results.cov_params(), sums.T @ sums * 200 / 199 * 799 / 795, 1e-4, 1e-7)


def test_mroz_probit(read_data, data_file):
    cases = json.loads(data_file("panels/reference.json").read_text(encoding="utf-8"))
    mroz, expected = read_data("mroz"), cases["control_function"]["mroz_probit"]
    formula = "inlf ~ educ + exper + expersq + age + kidslt6 + kidsge6 + [nwifeinc ~ huseduc]"
    results = RIV.from_formula(formula, mroz, "probit").fit(None, **CONTROL)
    assert results.params.to_dict() == pytest.approx(expected["coef_rescaled"], rel=1e-6)
    assert results.estimate.extras["controls"] == pytest.approx({"nwifeinc": expected["coef"]["v"]})


def test_selects_and_resamples(families):
    d = endogenous("logit", families, 3000, control=1.0)
    formula = "y ~ z + z2 + [x1 + x2 ~ w1 + w2 + w3]"
    results = RIV.from_formula(formula, d, "binomial").fit(protect=False, **CONTROL)
    assert results.selected == ["z", "x1"]
    assert abs(results.params["x1"] - 0.5) < 3 * results.bse["x1"]
    assert results.bootstrap(30).bse["x1"] == pytest.approx(results.bse["x1"], rel=0.4)


@pytest.mark.parametrize("name", ["logit", "probit", "poisson"])
def test_predicts_the_average_structural_function(name, families):
    d, file = endogenous(name, families, 20_000, control=1.0), io.BytesIO()
    results = RIV.from_formula("y ~ z + [x1 ~ w1]", d, families[name][0]).fit(None, **CONTROL)
    new = pd.DataFrame({"x1": [-3.0, 0.0, 2.0], "z": 0.0})
    truth = [families[name][1](0.5 * x + d.v1).mean() for x in new.x1]
    frame = results.get_prediction(new).summary_frame()
    assert (abs(frame["mean"] - truth) < 3.5 * frame.mean_se).all()
    assert (frame.mean_se < 0.1 * frame["mean"]).all()
    results.save(file)
    file.seek(0)
    assert_allclose(mepenal.load(file).get_prediction(new).summary_frame(), frame)


def test_the_default_warns_of_an_omitted_cause(families):
    d = endogenous("probit", families, 2000)
    with pytest.warns(MepenalWarning, match="control_function"):
        results = RIV.from_formula("y ~ z + [x1 ~ w1]", d, "probit").fit()
    assert ROW in str(results.summary())
    v = sm.OLS(d.x1, sm.add_constant(d[["z", "w1"]])).fit().resid
    by_hand = sm.Probit(d.y, sm.add_constant(d[["z", "x1"]]).assign(v=v)).fit(disp=False)
    # The hand's error leaves out the first stage's share.
    assert 0.8 < results.diagnostics().statistic[ROW] / by_hand.tvalues["v"] < 1.05


@pytest.mark.parametrize("control", [0.6, -1.2])
def test_the_test_sees_both_bounds_among_several_variables(control, families):
    d = endogenous("logit", families, 5000, control=control)
    with pytest.warns(MepenalWarning, match="omitted cause"):
        RIV.from_formula(FORMULA, d, "binomial").fit(None)


def test_the_test_holds_its_size_beside_one_large_cluster():
    groups, rng, pvalues = np.arange(-150, 150).clip(0) % 30, np.random.default_rng(0), []
    for _ in range(100):
        w, v, noise = rng.normal(size=(3, 300)) + rng.normal(size=(3, 30))[:, groups]
        model = RIV(1.0 * (0.5 * (w + v) > noise), None, w + v, w, "probit", groups=groups)
        with warnings.catch_warnings(action="ignore"):
            pvalues.append(model.fit(None).estimate.details.tests[ROW].pvalue)
    # The variable is exact, which is on the test's bound.
    assert np.mean(np.array(pvalues) < 0.05) <= 0.09


def test_measurement_error_passes_the_test(name, draw, families):
    data = draw(name, "0.8 * x1 - 0.5 * x2 + 0.2 * x1 * z", 5000, error=stats.expon)
    results = RIV.from_formula(FORMULA, data, families[name][0]).fit(None)
    assert results.diagnostics().pvalue[ROW] > 0.99


@pytest.mark.parametrize(
    "settings", [{"refit": False}, {"weighting": "identity"}, {"cov_type": "nonrobust"}]
)
def test_refuses_what_it_cannot_do(settings, families):
    model = RIV.from_formula(FORMULA, endogenous("logit", families), "binomial")
    with pytest.raises(ValueError, match=next(iter(settings))):
        model.fit(**settings, **CONTROL)
