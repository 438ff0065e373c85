import json

import numpy as np
import pandas as pd
import pytest

from mepenal.design import build
from mepenal.exceptions import DataError, FormulaError
from mepenal.formula.encoder import Encoder
from mepenal.outcomes.families import get_family

# Saved files hold this form, so every later release must read it as it stands.
VERSION_1 = """{
  "version": 1, "intercept": true, "means": {"m": ["m1", "m2"]}, "per_row": {"exposure": "t"},
  "positional": false, "constant": null,
  "pieces": ["m", [{"factor": "center(x)", "full": false}, {"factor": "g", "full": false}],
             [{"factor": "bs(x, 1, degree=1)", "full": false}], [{"factor": "s", "full": false}]],
  "factors": [
    {"name": "center(x)", "columns": ["x"], "code": "center(x)", "width": 1, "levels": null,
     "state": {"center(x)": {"mean": 2.0, "sd": 1.0}}, "reference": 0, "contrasts": null},
    {"name": "g", "columns": ["g"], "code": null, "state": {}, "width": 1,
     "levels": ["a", "b", "c"], "reference": 1, "contrasts": null},
    {"name": "bs(x, 1, degree=1)", "columns": ["x"], "code": "bs(x, 1, degree=1)", "width": 1,
     "state": {"bs(x, 1, degree=1)": {"knots": [0.0, 10.0]}}, "levels": null, "reference": 0,
     "contrasts": null},
    {"name": "s", "columns": ["g"], "code": "C(g, Sum)", "state": {}, "width": 1, "reference": 0,
     "levels": ["a", "b", "c"], "contrasts": {"full": [[1], [1], [1]], "reduced": [[1], [0], [-1]]}}
  ]
}"""


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.uniform(1, 9, (50, 4)), columns=["y", "x", "z", "t"])
    return data.assign(g=rng.choice(list("abc"), 50))


def design(formula, data, family="gaussian", **keywords):
    family = get_family(family)
    return build.from_formula(formula, data, family=family, instruments=False, **keywords)


def test_the_first_stored_form_still_opens():
    new = {"x": [5, 15], "g": ["a", "c"], "m1": [1, 2], "m2": [3, None], "t": [1, np.e]}
    regressors, offset, *_ = Encoder.from_json(json.loads(VERSION_1)).encode(new)
    np.testing.assert_allclose(regressors.take(), [[1, 2, 3, 0, 0.5, 1], [1, 2, 0, 13, 1.5, -1]])
    np.testing.assert_allclose(offset, [0, 1])


def test_loading_compiles_nothing():
    stored = json.loads(VERSION_1)
    stored["factors"][0]["code"] = "not code ("
    encoder = Encoder.from_json(stored)
    with pytest.raises(FormulaError, match="Cannot read"):
        encoder.encode({"x": 1, "g": "a", "m": 1, "t": 1})


def test_the_stored_form_does_not_grow_with_the_rows(data):
    formula = "y ~ scale(x) * g + cr(z, 3, constraints='center') + I(t - t.mean())"
    few, many = (design(formula, rows).encoder.to_json() for rows in (data, pd.concat([data] * 40)))
    assert len(json.dumps(many)) < len(json.dumps(few)) + 30


def test_levels_that_json_cannot_hold(data):
    data = data.assign(
        band=pd.cut(data.x, [0, 3, 6, 10]), day=pd.to_datetime(data.z // 3, unit="D")
    )
    found = design("y ~ band + C(day)", data)
    stored = Encoder.from_json(json.loads(json.dumps(found.encoder.to_json())))
    np.testing.assert_array_equal(stored.encode(data[:2]).regressors.take(), found.exog.take()[:2])


def test_one_row_no_rows_and_only_missing_rows(data):
    found = design("y ~ bs(x, 4) + g + z", data)
    for row in (data.iloc[3], data.iloc[3].to_dict()):
        np.testing.assert_allclose(
            found.encoder.encode(row).regressors.take(), found.exog.take()[[3]]
        )
    assert found.encoder.encode(data[:0]).regressors.take().shape == (0, 8)
    assert not found.encoder.encode(data.assign(g=None)).complete.any()


def test_a_named_exposure_comes_from_the_new_data(data):
    encoder = design("y ~ x", data, "poisson", exposure="t").encoder
    np.testing.assert_allclose(encoder.encode(data).offset, np.log(data.t))
    np.testing.assert_allclose(encoder.encode(data, offset=2, exposure=1).offset, 2)
    with pytest.raises(DataError, match="exposure 't'"):
        encoder.encode(data[["x"]])


@pytest.mark.parametrize(
    ("formula", "name", "linear"),
    [
        ("y ~ z + x * g", "x", True),
        ("y ~ np.log(x + 1) * z", "np.log(x+1)", True),
        ("y ~ center(x) + bs(x, 4):g + I(x * z) + step(x > 5)", "x", False),
        ("y ~ x + I(x**2)", "x", False),
        ("y ~ np.log(x + 1) + I(np.log(x + 1)**2):g", "np.log(x + 1)", False),
    ],
)
def test_regressors_at_other_values_are_those_of_new_data(data, formula, name, linear):
    rows = np.array([4, 4, 9, 0, 30])
    found = design(formula, data, stated=[name]).take(rows)
    assert (found.mismeasured.nonlinear is None) == linear
    draws = np.random.default_rng(1).uniform(0, 11, (3, 5))
    values = found.mismeasured.columns_at({name: draws if name == "x" else np.log(draws + 1)})
    for draw, block in zip(draws, values, strict=True):
        expected = found.encoder.encode(data.iloc[rows].assign(x=draw)).regressors.take()
        np.testing.assert_allclose(block, expected[:, found.mismeasured.columns])


def test_stated_variables_keep_their_order(data):
    found = design("y ~ x + z + t:x", data, stated=["z", "x"])
    np.testing.assert_array_equal(found.measured.take(), data[["z", "x"]])
    assert found.mismeasured.variable.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("formula", "name", "message"),
    [
        ("y ~ x", "z", "no regressor uses it"),
        ("y ~ x", "xx", "Did you mean x"),
        ("y ~ x + np.log(x)", "np.log(x)", "another scale"),
        ("y ~ g", "g", "one numeric column"),
    ],
)
def test_a_stated_error_must_fit_the_formula(data, formula, name, message):
    with pytest.raises(ValueError, match=message):
        design(formula, data, stated=[name])


@pytest.mark.parametrize("exposure", ["t", np.ones(50)])
def test_new_rows_need_both_an_offset_and_an_exposure(data, exposure):
    fitted = design("y ~ x", data, "poisson", offset=data.z, exposure=exposure).encoder
    encoder = Encoder.from_json(json.loads(json.dumps(fitted.to_json())))
    found = encoder.encode(data, offset=data.z, exposure=data.t).offset
    np.testing.assert_allclose(found, data.z + np.log(data.t))
    with pytest.raises(DataError, match="Pass offset="):
        encoder.encode(data, exposure=data.t)


@pytest.mark.parametrize(
    ("dtype", "term", "expected"),
    [
        (pd.CategoricalDtype(["c", "b", "a"], ordered=True), "I(g >= 'b')", [1, 1, 0]),
        (pd.CategoricalDtype(["b", "c", "a"]), "I(g.cat.codes)", [2, 0, 1]),
        (object, "I(g >= 'b')", [0, 1, 1]),
    ],
)
def test_code_sees_the_categories_of_the_fit(data, dtype, term, expected):
    fitted = design(f"y ~ {term}", data.astype({"g": dtype})).encoder
    encoder = Encoder.from_json(json.loads(json.dumps(fitted.to_json())))
    text = ["a", "b", "c"]
    for new in text, pd.Categorical(text), pd.Categorical(text, ["b", "a", "c"], ordered=True):
        assert encoder.encode({"g": new}).regressors.take()[:, 1].tolist() == expected
