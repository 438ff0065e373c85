import copy
import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import mepenal
from mepenal import Calibration, CorrectedGLM
from mepenal.errors import Known, Reference, Replicates, Resurvey, Validation
from mepenal.exceptions import DataError, IdentificationError

TWO = {"q": ["r1", "r2"]}


def diet(n, seed=0, beta=0.4, spread=1.0, share=1.0):
    rng = np.random.default_rng(seed)
    z, t, e, first, second, third = rng.normal(size=(6, n))
    x = 0.3 * z + spread * t
    v = 0.5 * x + third
    data = pd.DataFrame({"z": z, "x": x, "q": 1 + 0.5 * x + 0.3 * z + 0.7 * e})
    data = data.assign(r1=x + 0.8 * first, r2=x + 0.8 * second, y=rng.normal(beta * x + 0.2 * z))
    data["case"] = 1.0 * (rng.logistic(size=n) < beta * x + 0.2 * z - 1)
    data["both"] = 1.0 * (rng.logistic(size=n) < x - v)
    data["idle"] = np.cos(data.index)
    data["a"], data["b"] = rng.normal(v, 0.8, (2, n))
    data.loc[int(share * n) :, ["r1", "r2"]] = np.nan
    return data


def fit(formula, data, errors, family="gaussian", weights=None, **keywords):
    model = Calibration.from_formula(formula, data, errors, family=family, weights=weights)
    return model.fit(**{"penalty": None, "cov_type": "HC0", **keywords})


@pytest.mark.parametrize("outside", [False, True])
def test_a_linear_fit_is_two_regressions(outside):
    data = diet(2000, share=0.3)
    study = diet(400, 1) if outside else data
    errors = Reference(TWO, data=study if outside else None)
    stage = smf.ols("I((r1 + r2) / 2) ~ z + q", study).fit(cov_type="HC1")
    found = fit("y ~ q + z", data, errors)
    assert_allclose(
        found.params, smf.ols("y ~ q + z", data.assign(q=stage.predict(data))).fit().params
    )
    assert_allclose(found.first_stage.params["q"], stage.params)
    assert_allclose(found.first_stage.bse["q"], stage.bse)
    assert_allclose(found.first_stage.attenuation.loc["q"], [stage.params["q"], stage.bse["q"]])
    arrays = Calibration(data.y, data[["q", "z", *errors.columns]], errors)
    assert_allclose(arrays.fit(None, cov_type="HC0").bse, found.bse)


@pytest.mark.parametrize(
    ("formula", "more"),
    [("case ~ q + z", []), ("both ~ q + v", [Replicates({"v": ["a", "b"]})])],
)
def test_the_sandwich_matches_the_derivative_in_the_clusters_weights(formula, more):
    data, errors = diet(1500, beta=1, share=0.4), [Reference(TWO), *more]
    groups = np.arange(1500) % 12

    def params(group, step):
        return fit(formula, data, errors, "binomial", 1 + step * (groups == group)).params

    moves = np.array([(params(g, 0.02) - params(g, -0.02)) / 0.04 for g in range(12)])
    model = Calibration.from_formula(formula, data, errors, family="binomial", groups=groups)
    found = model.fit(None, cov_type="cluster").bse
    # Fisher scoring's information stands for the observed one.
    assert_allclose(found, np.sqrt((moves**2).sum(axis=0) * 12 / 11), rtol=0.04)


@pytest.mark.parametrize("carry", ["calibration", "error"])
def test_an_outside_substudy_adds_its_jackknife_variance(carry):
    data, study = diet(600, beta=1), diet(200, 1)

    def estimate(rows):
        return fit("y ~ q + z", data, Reference(TWO, data=rows, carry=carry))

    def without(row):
        model = whole.model
        outside = {name: np.delete(each, row) for name, each in model.errors.outside.items()}
        other = copy.copy(model)
        other.errors = model.errors.replaced(outside=outside)
        return other.estimate(model.design, replace(whole.options, covariance=False)).params

    whole = estimate(study)
    left_out = np.array([without(row) for row in range(200)])
    given = estimate(pd.concat([study] * 200)).bse ** 2
    assert_allclose(whole.bse**2 - given, 199 * left_out.var(axis=0), rtol=0.15)


def test_carrying_the_error_suits_a_population_with_another_spread():
    data, study = diet(40_000), diet(20_000, 1, spread=1.3)
    assert fit("y ~ q + z", data, Reference(TWO, data=study)).params["q"] < 0.33
    found = fit("y ~ q + z", data, Reference(TWO, data=study, carry="error"))
    assert (abs(found.params - [0, 0.4, 0.2]) < 3 * found.bse).all()


def test_a_strong_logistic_slope_needs_two_references_or_the_plug_in():
    data = diet(40_000, beta=1.5, share=0.5)
    found = fit("case ~ q + z", data, Reference(TWO), "binomial")
    assert abs(found.params["q"] - 1.5) < 3 * found.bse["q"]
    reliability = found.first_stage.reliability.loc["q"]
    assert abs(reliability["estimate"] - data.x.corr(data.q) ** 2) < 3 * reliability["std_err"]
    with pytest.raises(IdentificationError, match="integrate=False"):
        fit("case ~ q + z", data, Reference({"q": "r1"}), "binomial")
    plugged = fit("case ~ q + z", data, Reference({"q": "r1"}), "binomial", integrate=False)
    assert plugged.params["q"] < 1.35
    assert "needs two reference" in str(plugged.first_stage)
    weak = fit("case ~ q + z", diet(3000, beta=0.2), Reference({"q": "r1"}), "binomial")
    assert abs(weak.params["q"] - 0.2) < 3 * weak.bse["q"]


def test_two_variables_described_differently_are_both_corrected():
    errors = [Reference(TWO), Replicates({"v": ["a", "b"]})]
    found = fit("both ~ q + v + z", diet(60_000, share=0.5), errors, "binomial")
    assert (abs(found.params - [0, 1, -1, 0]) < 3 * found.bse).all()


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_the_readings_units_do_not_matter(unit):
    data = diet(2000, beta=1, share=0.4)
    expected = fit("case ~ q + z", data, Reference(TWO), "binomial")
    found = fit("case ~ q + z", data.assign(q=unit * (data.q + 5)), Reference(TWO), "binomial")
    assert_allclose(found.params, expected.params, rtol=1e-4)
    assert_allclose(found.bse, expected.bse, rtol=1e-3)


@pytest.mark.parametrize("outside", [False, True])
def test_references_take_their_variables_transform(outside):
    data = diet(1000)
    raised = data.assign(**{name: np.exp(data[name]) for name in ("q", "r1", "r2")})
    expected = fit("y ~ q + z", data, Reference(TWO, data=data if outside else None))
    errors = Reference({"np.log(q)": TWO["q"]}, data=raised if outside else None)
    assert_allclose(fit("y ~ np.log(q) + z", raised, errors).params, expected.params)


def test_a_substudy_drawn_on_the_outcome_is_allowed_for():
    data = diet(30_000, beta=1)
    data.loc[data.y < 0.5, ["r1", "r2"]] = np.nan
    found = fit("y ~ q + z", data, Reference(TWO))
    assert (abs(found.params - [0, 1, 0.2]) < 3 * found.bse).all()


@pytest.mark.parametrize("without", [0, 1])
def test_a_substudy_of_one_outcome_serves_a_logistic_model_alone(without):
    data = diet(60_000)
    data["case"] = np.random.default_rng(1).logistic(size=len(data)) < 1.5 * data.x - 1
    data.loc[data.case == without, ["r1", "r2"]] = np.nan
    found = fit("case ~ q + z", data, Reference(TWO), "binomial")
    assert (abs(found.params - [-1, 1.5, 0]) < 3 * found.bse).all()
    with pytest.raises(IdentificationError, match="all share one"):
        fit("case ~ q + z", data, Reference(TWO), "probit")


def test_selection_the_bootstrap_sensitivity_and_saving():
    data = diet(1500, beta=1)
    model = Calibration.from_formula("y ~ q + z + idle", data, Reference(TWO, data=diet(300, 1)))
    found = model.fit(keep="z")
    assert found.selected == ["q", "z"]
    assert found.bootstrap(60, rng=0).bse["q"] == pytest.approx(found.bse["q"], rel=0.25)
    exact = found.sensitivity(values=[1.0]).params.loc[1.0, "q"]
    assert exact == pytest.approx(found.naive().params["q"])
    found.save(file := io.BytesIO())
    assert_allclose(mepenal.load(io.BytesIO(file.getvalue())).conf_int(), found.conf_int())


def test_the_first_stage_of_classical_error_and_of_validation_rows():
    data = diet(3000)
    data["w"], data["true"] = data.r1, data.x.where(data.index < 500)
    stage = fit("y ~ w + z", data, Known({"w": 0.64})).first_stage
    left = smf.ols("w ~ z", data).fit().scale
    assert_allclose(stage.reliability["estimate"], 1 - 0.64 / data.w.var(ddof=0))
    # The variance of a normal sample's variance is twice its square over the rows.
    expected = [1 - 0.64 / left, 0.64 / left * np.sqrt(2 / 3000)]
    assert_allclose(stage.attenuation.loc["w", "estimate"], expected[0])
    assert_allclose(stage.attenuation.loc["w", "std_err"], expected[1], rtol=0.05)
    stage = fit("y ~ q + z", data, Validation({"q": "true"})).first_stage
    assert_allclose(stage.params["q"], smf.ols("true ~ z + q", data).fit().params)


def test_the_first_stage_of_few_clusters_has_the_errors_of_their_jackknife():
    data = diet(400).assign(g=np.arange(400) // 20 % 13 % 8)
    model = Calibration.from_formula("y ~ q + z", data, Validation({"q": "x"}), groups="g")
    stage, plain = (model.fit(None, cov_type=kind).first_stage for kind in (None, "cluster"))
    parts = [smf.ols("x ~ z + q", data[data.g != g]).fit().params for g in range(8)]
    assert_allclose(stage.bse["q"], np.sqrt(((parts - stage.params["q"].to_numpy()) ** 2).sum(0)))
    assert (plain.bse < stage.bse).all(axis=None)


def test_what_references_cannot_do_is_refused():
    data = diet(500)
    with pytest.raises(ValueError, match="Use Calibration"):
        CorrectedGLM.from_formula("y ~ q", data, Reference(TWO))
    with pytest.raises(ValueError, match="outside substudy"):
        Reference(TWO, carry="error")
    with pytest.raises(DataError, match=r"data given to Reference.*z"):
        fit("y ~ q + z", data, Reference(TWO, data=data.drop(columns="z")))
    for share in 0, 0.006:
        with pytest.raises(IdentificationError, match="too few"):
            fit("y ~ q + z", diet(500, share=share), Reference(TWO))
    with pytest.raises(IdentificationError, match="standard errors from zero"):
        fit("y ~ q + z", data.assign(q=np.cos(data.index)), Reference(TWO))


def test_a_placeholder_in_place_of_a_reading_is_refused():
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    data = pd.DataFrame({name: rng.normal(x) for name in ("y", "x", "good")})
    data["code"] = np.where(data.index < 100, 99, np.nan)
    for known in (
        Reference({"x": ["good", "code"]}),
        Reference({"x": ["good", "code"]}, data=data),
        Resurvey({"x": "code"}),
        Replicates({"x": ["x", "code"]}),
        Validation({"x": "code"}, representative=True),
    ):
        with pytest.raises(DataError, match="code is 99 in every row that has it"):
            Calibration.from_formula("y ~ x", data, known).fit()


def test_with_one_reference_the_intercept_of_counts_is_covered():
    rng = np.random.default_rng(0)
    x = rng.normal(size=20_000)
    data = {"y": rng.poisson(np.exp(0.5 * x)), "q": rng.normal(x), "r": rng.normal(x, 0.5)}
    model = Calibration.from_formula("y ~ q", data, Reference({"q": "r"}), family="poisson")
    fit, plain = (model.fit(None, cov_type=kind).conf_int().iloc[0] for kind in (None, "HC0"))
    assert fit[0] < 0 < plain[0]


def test_default_errors_are_the_jackknife_s_for_a_small_substudy():
    data, study = diet(100_000), diet(25, 1)
    found = fit("y ~ q + z", data, Reference(TWO, data=study), cov_type=None)
    stage = smf.ols("I((r1 + r2) / 2) ~ z + q", study).fit(cov_type="HC3")
    relative = found.bse["q"] / found.params["q"]
    assert relative == pytest.approx(stage.bse["q"] / stage.params["q"], rel=0.01)
