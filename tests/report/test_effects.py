import io
import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from patsy import dmatrix
from scipy.special import expit

from mepenal import RIV, SIMEX, Calibration, CorrectedGLM, PenalizedGLM, load
from mepenal.errors import Berkson, Known, Replicates, Validation
from mepenal.exceptions import EstimationError, FormulaError

PLAIN = {"penalty": None, "cov_type": "HC0"}


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(0), 600
    data = pd.DataFrame({"x": rng.uniform(1, 4, n), "z": rng.normal(size=n)})
    data = data.assign(g=rng.choice(list("abc"), n), d=rng.integers(2, size=n), k=data.index % 3)
    eta = 0.5 * data.x - 1 + 0.4 * data.z * (data.g == "b")
    data = data.assign(w=rng.uniform(1, 3, n), t=rng.uniform(1, 3, n), noise=rng.normal(size=n))
    return data.assign(
        y=eta + rng.normal(size=n), b=rng.binomial(1, expit(eta)), c=rng.poisson(np.exp(eta))
    )


@pytest.fixture(scope="module")
def noisy():
    rng, n = np.random.default_rng(1), 20_000
    z = rng.integers(2, size=n)
    x = 0.3 * (z - 0.5) + rng.normal(size=n)
    data = pd.DataFrame(
        {"true": x, "z": z, "x": x + rng.normal(size=n), "w": x + rng.normal(size=n)}
    )
    data["b"] = rng.binomial(1, expit(1.5 * x + 0.5 * z - 0.5))
    return data.assign(y=x**2 + x**3 / 4 + z + rng.normal(size=n))


def reloaded(results):
    results.save(file := io.BytesIO())
    return load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("case", ["mroz", "k401ksubs"])
def test_the_reference_marginal_effects(case):
    folder = Path(os.environ.get("MEPENAL_DATA", ""))
    if not (path := folder / "panels" / "reference.json").exists():
        pytest.skip("needs the reference values")
    case = json.loads(path.read_text())["marginal_effects"][case]
    rows = pd.read_csv(next(folder.rglob(case["file"])))
    model = PenalizedGLM.from_formula(case["model"].removeprefix("logit: "), rows, "binomial")
    for key in {"derivative", "zero_to_one_for_binary"} & case.keys():
        for kind in "HC0", "nonrobust":
            found = model.fit(penalty=None, cov_type=kind).get_margeff(dummy=key != "derivative")
            assert_allclose(found.margeff, list(case[key]["effect"].values()), 1e-6)
            assert_allclose(found.margeff_se, list(case[key][f"se_{kind}"].values()), 1e-6)


@pytest.mark.parametrize("at", ["overall", "mean", "median"])
@pytest.mark.parametrize(
    ("outcome", "family", "peer"), [("b", "binomial", smf.logit), ("c", "poisson", smf.poisson)]
)
def test_marginal_effects_match_statsmodels(data, at, outcome, family, peer):
    formula, dummy = f"{outcome} ~ x + z + d", at != "median"
    ours = (
        PenalizedGLM.from_formula(formula, data, family).fit(**PLAIN).get_margeff(at, dummy=dummy)
    )
    theirs = peer(formula, data).fit(cov_type="HC0", disp=0).get_margeff(at, dummy=dummy)
    assert_frame_equal(ours.summary_frame(0.1), theirs.summary_frame(0.1), rtol=1e-4)


def test_marginal_effects_pass_through_every_term(data):
    formula = "c ~ bs(x, 4) + np.log(x):z + z * g + C(k, Treatment(1))"
    results = PenalizedGLM.from_formula(formula, data, "poisson", weights="w", exposure="t").fit(
        **PLAIN
    )
    frame = results.get_margeff().summary_frame()
    peer = smf.glm(
        formula, data, family=sm.families.Poisson(), var_weights=data.w, exposure=data.t
    ).fit()
    order, inside = peer.params.index, data.x.clip(data.x.min() + 1e-5, data.x.max() - 1e-5)
    cases = {
        "x": ({"x": inside + 1e-6}, {"x": inside - 1e-6}, 2e-6),
        "z": ({"z": data.z + 1e-5}, {"z": data.z - 1e-5}, 2e-5),
        "g[T.c]": ({"g": "c"}, {"g": "a"}, 1),
        "k[T.0]": ({"k": 0}, {"k": 1}, 1),
    }
    for name, (high, low, step) in cases.items():

        def effect(params, high=high, low=low, step=step):
            peer._results.params = params
            ends = [peer.predict(data.assign(**at), exposure=data.t) for at in (high, low)]
            return np.average(ends[0] - ends[1], weights=data.w) / step

        params = results.params[order].to_numpy()
        assert frame.at[name, "dy/dx"] == pytest.approx(effect(params), rel=1e-5)
        if name == "z":
            slope = [
                (effect(params + h) - effect(params - h)) / 2e-3 for h in np.eye(len(order)) / 1e3
            ]
            se = np.sqrt(slope @ results.cov_params().loc[order, order] @ slope)
            assert frame.at[name, "Std. Err."] == pytest.approx(se, rel=1e-4)


def test_a_linear_effect_is_its_coefficient_with_the_same_interval(data):
    results = PenalizedGLM.from_formula("y ~ x + z + noise + t", data).fit()
    assert "noise" not in results.selected
    assert_allclose(
        results.get_margeff(columns="x").conf_int()[0], results.conf_int().loc["x"], 1e-3
    )
    curve = results.effect("noise", 0, [1]).summary_frame().iloc[0]
    whole = results.model.fit(penalty=None).conf_int().loc["noise"]
    assert curve["effect"] == 0
    assert_allclose(curve[["lower", "upper"]], whole, 1e-6)


@pytest.mark.parametrize("model", ["Calibration", "CorrectedGLM", "RIV", "Replicates"])
def test_averages_are_over_true_values(noisy, model):
    if model == "RIV":
        model = RIV.from_formula("b ~ z + [x ~ w]", noisy, "binomial")
    else:
        errors = Replicates({"x": ["x", "w"]}) if model == "Replicates" else Known(var={"x": 1})
        kind = CorrectedGLM if model == "CorrectedGLM" else Calibration
        model = kind.from_formula("b ~ z + x", noisy, errors, family="binomial")
    results = model.fit(penalty=None)
    risk, at_readings = expit(1.5 * noisy.true + 0.5 * noisy.z - 0.5), results.predict()
    found, truth = results.get_margeff(columns="x"), 1.5 * (risk * (1 - risk)).mean()
    assert abs(found.margeff[0] - truth) < 3 * found.margeff_se[0]
    assert (
        truth - results.params["x"] * (at_readings * (1 - at_readings)).mean()
        > 3 * found.margeff_se[0]
    )
    assert "true x" in str(found)


def test_drift_is_taken_out_of_the_true_values(noisy):
    errors, found = Replicates({"x": ["x", "w"]}, drift=True), []
    for rows in noisy[:3000], noisy[:3000].assign(w=noisy.w + 2):
        results = Calibration.from_formula("b ~ x + z", rows, errors, family="binomial").fit(
            **PLAIN
        )
        effects = [results.get_margeff(at).margeff for at in ("overall", "mean")]
        found.append([*np.ravel(effects), *results.grouped("x").summary_frame()["effect"]])
    assert_allclose(*found, rtol=1e-3)


def test_absorbed_effects_count_in_the_statistics(data):
    ours = PenalizedGLM.from_formula("y ~ x + I(x**2)", data, absorb="g").fit(**PLAIN)
    kept = PenalizedGLM.from_formula("y ~ x + I(x**2) + g", data).fit(**PLAIN)
    for fit in ours, reloaded(ours):
        assert_allclose([fit.rsquared, fit.scale, fit.aic], [kept.rsquared, kept.scale, kept.aic])
        assert_allclose(fit.predict(data), kept.predict(data))
        assert fit.table_statistics()["absorbed"] == "g"
    assert_frame_equal(
        ours.get_margeff().summary_frame(), kept.get_margeff(columns="x").summary_frame()
    )


def test_a_cox_fit_has_hazard_ratios_and_no_mean(data):
    model = PenalizedGLM.from_formula("Surv(t, b) ~ x + I(x**2) + strata(g)", data, "cox")
    results = model.fit(penalty=None)
    for fit in results, reloaded(results):
        curve = fit.effect("x", 1, [2])
        assert curve.summary_frame().iat[0, 0] == pytest.approx(np.exp(fit.params @ [1, 3]))
        assert "Hazard ratio" in str(curve)
        assert "Efron ties" in str(fit.summary())
        assert not hasattr(fit, "aic")
    assert results.resid.sum() == pytest.approx(0, abs=1e-6)
    rows = data.assign(q=pd.qcut(data.x, 2))
    halves = PenalizedGLM.from_formula("Surv(t, b) ~ q + strata(g)", rows, "cox").fit(penalty=None)
    assert results.grouped("x", 2).summary_frame().iat[1, 0] == pytest.approx(
        np.exp(halves.params.iloc[0])
    )
    with pytest.raises(ValueError, match="no mean"):
        results.get_margeff()


def test_groups_follow_a_parabola_into_its_tails(noisy):
    rows = noisy.assign(y=noisy.true**2)
    results = Calibration.from_formula("y ~ x + z", rows, Replicates({"x": ["x", "w"]})).fit()
    means = rows.y.groupby(pd.cut(rows.true, [-9, -0.7, 0.7, 9]), observed=True).mean()
    found = results.grouped("x", cuts=[-0.7, 0.7]).summary_frame()["effect"]
    assert found.iloc[1] == pytest.approx(means.iloc[1] - means.iloc[0], rel=0.06)


def test_groups_of_a_skewed_variable_whatever_the_first_stage():
    rng, n = np.random.default_rng(0), 4000
    true = np.exp(rng.normal(size=n) / 2) / 0.6
    rows = pd.DataFrame({"x": true + rng.normal(0, 0.7, n), "y": true + rng.normal(0, 0.3, n)})
    means = rows.y.groupby(pd.qcut(true, 4), observed=True).mean().to_numpy()
    model = Calibration.from_formula("y ~ x", rows, Known(var={"x": 0.49}))
    auto, linear = (
        model.fit(method=m).grouped("x").summary_frame(0.002) for m in ("auto", "linear")
    )
    assert_frame_equal(auto, linear)
    truth = means[1:] - means[0]
    assert ((linear["lower"][1:] < truth) & (truth < linear["upper"][1:])).all()


def test_groups_refuse_an_error_that_grows_and_take_its_log():
    rng, n = np.random.default_rng(0), 4000
    true = np.exp(0.4 * rng.normal(size=n)) / 0.45
    x, w = true * np.exp(0.28 * rng.normal(size=(2, n)) - 0.04)
    rows = pd.DataFrame({"x": x, "w": w, "y": rng.normal(true / 2, 0.3)})
    rows["b"], twice = rng.logistic(true / 2) > 3, Replicates({"x": ["x", "w"]})
    with pytest.raises(EstimationError, match="repeated readings changes"):
        Calibration.from_formula("y ~ x", rows, twice).fit().grouped("x")
    with pytest.raises(EstimationError, match="outcome suggests"):
        Calibration.from_formula("b ~ x", rows, Known({"x": 0.5}), family="binomial").fit().grouped(
            "x"
        )
    # A small study's intervals are so wide that the growth does not matter.
    Calibration.from_formula("b ~ x", rows[:600], twice, family="binomial").fit().grouped("x")
    logs = rows.assign(x=np.log(x), w=np.log(w))
    found = Calibration.from_formula("y ~ x", logs, twice).fit().grouped("x").summary_frame(0.002)
    means = rows.y.groupby(pd.qcut(true, 4), observed=True).mean().to_numpy()
    truth = means[1:] - means[0]
    assert ((found["lower"][1:] < truth) & (truth < found["upper"][1:])).all()


@pytest.mark.parametrize("copies", [1, 3])
def test_groups_errors_hold_the_spread_of_the_true_values(copies):
    # With y = x all but exactly, the halves differ by 2 sd sqrt(2 / pi).
    rng, n = np.random.default_rng(0), 500
    true = rng.normal(size=n)
    rows = pd.DataFrame({"x": true + rng.normal(0, 0.02, n), "y": true, "person": range(n)})
    rows, errors = pd.concat([rows] * copies, ignore_index=True), Known(sd={"x": 0.02})
    results = Calibration.from_formula("y ~ x", rows, errors, groups="person").fit()
    halves = results.grouped("x", 2).summary_frame().iloc[1]
    expected = np.sqrt(2 / np.pi / n) * np.std(true**2) / true.std()
    assert (halves.upper - halves.lower) / 3.92 == pytest.approx(expected, rel=0.15)


def test_groups_with_no_error_are_those_of_the_readings(data):
    rows = data.assign(x=np.exp(data.z), y=np.exp(data.z) + data.noise / 10)
    found = Calibration.from_formula("y ~ x", rows, Known(sd={"x": 0})).fit().grouped("x")
    means = rows.y.groupby(pd.qcut(rows.x, 4), observed=True).mean().to_numpy()
    assert_allclose(found.summary_frame()["effect"], means - means[0], atol=0.05)


def test_a_control_function_averages_its_structural_mean(noisy):
    model = RIV.from_formula("b ~ z + [x ~ w]", rows := noisy[:2000], "binomial")
    results = model.fit(penalty=None, method="control_function")
    ends = [results.predict(rows.assign(x=rows.x + step)).mean() for step in (1e-4, -1e-4)]
    assert results.get_margeff(columns="x").margeff[0] == pytest.approx((ends[0] - ends[1]) / 2e-4)
    frames = [fit.get_prediction(rows[:5]).summary_frame() for fit in (results, reloaded(results))]
    assert_frame_equal(*frames)


def test_a_cubic_and_berkson_error(noisy):
    formula = "y ~ z + x + I(x**2) + I(x**3)"
    found = Calibration.from_formula(formula, noisy, Known(var={"x": 1})).fit(**PLAIN).get_margeff()
    assert found.margeff[1] == pytest.approx(
        (2 * noisy.true + 0.75 * noisy.true**2).mean(), abs=0.08
    )
    results = Calibration.from_formula(formula, noisy[:2000], Berkson(var={"x": 0.25})).fit(**PLAIN)
    x, slopes = noisy.x[:2000], results.params.iloc[2:]
    expected = slopes @ np.array([1, 2 * x.mean(), 3 * ((x**2).mean() + 0.25)])
    assert results.get_margeff().margeff[1] == pytest.approx(expected)


def test_an_average_that_the_fit_cannot_give_is_refused(noisy):
    rows = noisy[:3000]
    square = RIV.from_formula("y ~ z + [x + I(x**2) ~ w + I(w**2)]", rows).fit(**PLAIN)
    slope = square.params["x"] + 2 * square.params["I(x ** 2)"] * rows.x.mean()
    assert square.get_margeff(columns="x").margeff[0] == pytest.approx(slope)
    curved = RIV.from_formula("y ~ z + [np.log(x + 9) ~ w]", rows).fit(**PLAIN)
    with pytest.raises(ValueError, match=r"true values of x.*atexog"):
        curved.get_margeff()
    found = curved.get_margeff(atexog={"x": 1}, columns="x").margeff[0]
    assert found == pytest.approx(curved.params.iloc[-1] / 10)
    rows = rows.assign(true=rows.true.where(rows.index < 1000))
    biased = Calibration.from_formula(
        "b ~ x + z", rows, Validation({"x": "true"}), family="binomial"
    )
    for at in "overall", "mean":
        with pytest.raises(ValueError, match="biased"):
            biased.fit(penalty=None).get_margeff(at)


def test_a_curve_is_a_contrast_of_the_coefficients(data):
    formula = "b ~ bs(x, 4) + d + I(x * d) + g"
    results = PenalizedGLM.from_formula(formula, data, "binomial").fit(**PLAIN)
    peer = smf.logit(formula, data).fit(cov_type="HC0", disp=0)
    at = data.iloc[:2].assign(x=[3.5, 2], d=1, g="a")
    rows = dmatrix(dmatrix(formula[4:], data).design_info, at)
    test = peer.t_test(rows[0] - rows[1])
    for fit in results, reloaded(results):
        frame = fit.effect("x", 2, [2, 3.5], at={"d": 1}).summary_frame()[
            ["effect", "lower", "upper"]
        ]
        assert_allclose(frame, np.exp([[0, 0, 0], [*test.effect, *test.conf_int()[0]]]), 1e-5)
        levels = fit.effect("g").summary_frame()["effect"]
        assert_allclose(levels[["b", "c"]], np.exp(peer.params[["g[T.b]", "g[T.c]"]]), 1e-5)
    ends = [
        np.log(results.effect("x", 2, 3, at).summary_frame().iat[0, 0])
        for at in ({"d": 0}, {"d": 1}, None)
    ]
    assert ends[2] == pytest.approx(ends[0] + data.d.mean() * (ends[1] - ends[0]))


def test_a_curve_survives_saving_and_draws(data):
    results = PenalizedGLM.from_formula("b ~ x + I(x**2) + g", data, "binomial").fit(penalty=None)
    curve = results.effect("x", reference=2)
    assert_frame_equal(reloaded(results).effect("x", 2).summary_frame(), curve.summary_frame())
    ax = curve.plot()
    assert (ax.get_yscale(), ax.get_ylabel()) == ("log", "Odds ratio against 2")
    assert_allclose(ax.lines[0].get_ydata(), curve.summary_frame()["effect"])
    assert [tick.get_text() for tick in results.effect("g").plot().get_yticklabels()] == list("abc")


def test_a_curve_in_a_variable_whose_transform_was_replicated(data):
    errors = Replicates({"np.log(x)": ["x", "again"]})
    rows = data.assign(again=data.x * np.exp(data.noise / 10))
    results = CorrectedGLM.from_formula("y ~ np.log(x)", rows, errors).fit(**PLAIN)
    found = results.effect("x", 1, [2]).summary_frame().iat[0, 0]
    assert found == pytest.approx(np.log(2) * results.params.iloc[1])


def test_groups_of_an_exact_column_are_its_indicators(data):
    results = PenalizedGLM.from_formula("b ~ x + z", data, "binomial").fit(**PLAIN)
    peer = smf.logit("b ~ q + z", data.assign(q=pd.qcut(data.x, 3))).fit(cov_type="HC0", disp=0)
    frame = results.grouped("x", 3).summary_frame()
    assert_allclose(frame["effect"], [1, *np.exp(peer.params.iloc[1:3])], 1e-5)
    assert_allclose(frame[["lower", "upper"]][1:], np.exp(peer.conf_int().iloc[1:3]), 1e-5)


def test_groups_are_those_of_the_true_values(noisy):
    errors, groups = Replicates({"x": ["x", "w"]}), pd.qcut(noisy.true, 4)
    results = Calibration.from_formula("b ~ x + z", noisy, errors, family="binomial").fit()
    frame = results.grouped("x").summary_frame(0.002)
    peer = smf.logit("b ~ q + z", noisy.assign(q=groups)).fit(disp=0)
    truth = np.exp(peer.params.to_numpy()[1:-1])
    assert ((frame["lower"][1:] < truth) & (truth < frame["upper"][1:])).all()
    assert_allclose(frame["share"], groups.value_counts(normalize=True, sort=False), atol=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.get_margeff("all"), "at must be"),
        (lambda fit: fit.get_margeff(columns="xx"), "xx"),
        (lambda fit: fit.get_margeff(columns="t"), "jumps"),
        (lambda fit: fit.effect("x", np.nan), "finite"),
        (lambda fit: fit.effect("g", "e"), "'e'"),
        (lambda fit: fit.grouped("x", 1), "from 2"),
        (lambda fit: fit.grouped("x", 4, [2]), "not both"),
        (lambda fit: fit.grouped("x", cuts=[9]), "no rows"),
        (lambda fit: fit.grouped("z"), "interacts with g"),
        (lambda fit: fit.grouped("g"), "factor already"),
        (lambda fit: reloaded(fit).get_margeff(), "saved"),
    ],
)
def test_bad_requests(data, call, message):
    with pytest.raises(ValueError, match=message):
        call(PenalizedGLM.from_formula("y ~ x + z * g + I(t > 2)", data).fit(penalty=None))


@pytest.mark.parametrize(
    "term",
    [
        "I(x > 2)",
        "C(x > 2)",
        "np.where(x > 2, 'a', 'b')",
        "np.floor(x)",
        "I(x + (x > 3))",
        "I(x > t)",
        "bs(x, df=3, degree=0)",
        "C(np.digitize(x, [2, 3])):z",
    ],
)
def test_a_step_in_a_mismeasured_variable_must_be_declared(data, term):
    with pytest.raises(FormulaError, match="grouped"):
        SIMEX.from_formula(f"y ~ {term}", data, Known(var={"x": 0.1}))
    with pytest.raises(FormulaError, match="grouped"):
        RIV.from_formula(f"y ~ t + z + [{term} ~ bs(w, 8)]", data)
    declared = SIMEX.from_formula(
        f"y ~ step({term}".replace(":z", "") + ")", data, Known(var={"x": 0.1})
    )
    assert len(declared.design.mismeasured.columns)


@pytest.mark.parametrize(
    "term",
    [
        "np.where(x > 2, x - 2, 0)",
        "abs(x - 2)",
        "np.sqrt(x - x.min())",
        "np.exp(9 * x)",
        "x:I(t > 2)",
        "I(x * (t > 2))",
    ],
)
def test_a_continuous_function_is_no_step(data, term):
    model = SIMEX.from_formula(f"y ~ {term}", data, Known(var={"x": 0.1}))
    assert len(model.design.mismeasured.columns)
