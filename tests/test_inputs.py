"""Awkward but ordinary input, against every model."""

import copy
import pickle
import subprocess
import sys
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

import mepenal
from mepenal.errors import Known
from mepenal.exceptions import DataError, FormulaError, SeparationWarning, WeakInstrumentWarning

N = 240
SD = 0.3
CURVE = "LocalPolynomial"
WITH_FAMILIES = ["RIV", "PenalizedGLM", "CorrectedGLM", "SIMEX", "Calibration", "ModifiedMoments"]
WITH_TERMS = [*WITH_FAMILIES, "OrthogonalQuantile"]


@dataclass
class Kind:
    """One class of model, in which x is mismeasured. A curve takes no exact terms."""

    name: str

    def build(self, data, exact="z + noise", y="y", x="x", w="w", sd=SD, **keywords):
        cls = getattr(mepenal, self.name)
        if self.name == "RIV":
            return cls.from_formula(f"{y} ~ [{x} ~ {w}] + {exact}", data, **keywords)
        formula = f"{y} ~ {x}" if self.name == CURVE else f"{y} ~ {x} + {exact}"
        if self.name == "PenalizedGLM":
            return cls.from_formula(formula, data, **keywords)
        dist = "laplace" if self.name in (CURVE, "ModifiedMoments") else "normal"
        return cls.from_formula(formula, data, Known(sd={x: sd}, dist=dist), **keywords)

    def fit(self, data, *arguments, **keywords):
        return self.build(data, *arguments, **keywords).fit()


def over(names):
    return pytest.mark.parametrize("kind", [Kind(name) for name in names], ids=names)


every_model, with_terms, with_families = map(
    over, ([*WITH_TERMS, CURVE], WITH_TERMS, WITH_FAMILIES)
)


@pytest.fixture
def data():
    rng = np.random.default_rng(3)
    data = pd.DataFrame(rng.normal(size=(N, 3)), columns=["w", "z", "noise"])
    true = data.w + 0.5 * rng.normal(size=N)
    return data.assign(
        x=true + rng.laplace(0, SD / np.sqrt(2), N),
        g=rng.choice(["a", "b", "c"], N),
        k=rng.integers(12, 100, N),
        weight=rng.uniform(0.5, 2, N),
        y=lambda d: 1 + true + d.z + (d.g == "b") + 0.5 * rng.normal(size=N),
        sick=lambda d: rng.random(N) < 1 / (1 + np.exp(-true - d.z)),
    )


def assert_same(found, expected, rtol=1e-8):
    np.testing.assert_allclose(found.params, expected.params, rtol=rtol, atol=1e-12)
    np.testing.assert_allclose(found.bse, expected.bse, rtol=rtol)


@every_model
@pytest.mark.parametrize(("scale", "shift"), [(1e-8, 0), (1e8, 0), (1, 2000), (1, 1e9)])
def test_units_and_origins(kind, data, scale, shift):
    expected = kind.fit(data)
    moved = data.assign(**{name: data[name] * scale + shift for name in ["x", "z", "w", "noise"]})
    found = kind.fit(moved, sd=SD * scale)
    np.testing.assert_allclose(found.fittedvalues, expected.fittedvalues, atol=2e-4)
    if kind.name != CURVE:
        assert found.selected == expected.selected
        np.testing.assert_allclose(found.bse[1:] * scale, expected.bse[1:], rtol=1e-3)


@with_terms
def test_a_year_and_its_square(kind, data):
    data = data.assign(year=data.k // 4, y=data.y + (data.k // 4 - 14) ** 2 / 20)
    expected = kind.fit(data, "z + year + I(year**2)")
    found = kind.fit(data.assign(year=data.year + 2000), "z + year + I(year**2)")
    assert found.selected == expected.selected == ["x", "z", "year", "I(year ** 2)"]
    np.testing.assert_allclose(found.fittedvalues, expected.fittedvalues, atol=1e-5)
    np.testing.assert_allclose(found.bse.iloc[-1], expected.bse.iloc[-1], rtol=1e-4)


@every_model
def test_missing_values_make_one_mask(kind, data):
    used = ["y", "x", "weight"] + ["z", "g", "noise"] * (kind.name != CURVE)
    used += ["w"] * (kind.name == "RIV")
    for row, name in enumerate([*used, "k"]):
        data.loc[row, name] = np.nan
    terms = "center(z) + g + I(noise > 0)"
    found = kind.fit(data, terms, weights="weight")
    assert_same(found, kind.fit(data[len(used) :], terms, weights="weight"))
    assert f"{N - len(used)} used, {len(used)} dropped" in found.summary().as_text()
    with pytest.raises(DataError, match="missing values in y, x"):
        kind.build(data, terms, missing="raise")


@over(["CorrectedGLM", "SIMEX", "Calibration"])
def test_a_missing_error_size_drops_its_row(kind, data):
    data["size"] = (SD * data.weight / 2).mask(data.index < 3)
    assert_same(kind.fit(data, sd="size"), kind.fit(data[3:], sd="size"))
    columns = data[["x", "z", "size"]]
    assert (
        getattr(mepenal, kind.name)(data.y, columns, Known(sd={"x": "size"})).design.nobs == N - 3
    )


@every_model
def test_zero_weights_drop_rows(kind, data):
    data.loc[:9, "weight"] = 0
    assert_same(kind.fit(data, weights="weight"), kind.fit(data[10:], weights="weight"))


@every_model
def test_infinities_name_the_term_and_row(kind, data):
    data = data.set_axis(data.index + 500)
    data.loc[[507, 509], "k"] = 0
    with pytest.raises(DataError, match=r"np.log\(k\) is not finite.*row 507"):
        kind.build(data, x="np.log(k)")
    with pytest.raises(DataError, match=r"x is not finite.*row 507"):
        kind.build(data.assign(x=1 / data.k))


@every_model
def test_indexes(kind, data):
    expected = kind.fit(data, weights="weight")
    assert_same(kind.fit(data, weights=data.weight.sort_values()), expected)
    repeated = data.set_axis(np.arange(N)[::-1] // 3)
    found = kind.fit(repeated, weights=repeated.weight)
    assert_same(found, expected)
    assert found.fittedvalues.index.equals(repeated.index)
    with pytest.raises(DataError, match="index of weights"):
        kind.build(repeated, weights=repeated.weight.sort_values())


def _polars(data):
    return pytest.importorskip("polars").from_pandas(data)


def _arrow(data):
    pytest.importorskip("pyarrow")
    return data.convert_dtypes(dtype_backend="pyarrow")


@every_model
@pytest.mark.parametrize(
    "convert", [pd.DataFrame.convert_dtypes, lambda data: data.astype(object), _arrow, _polars]
)
def test_dtypes(kind, data, convert):
    data = data.assign(flag=(data.noise > 0).astype(object), count=data.k[::-1].to_numpy())
    for row, name in enumerate(["x", "k", "g", "flag"]):
        data.loc[row, name] = np.nan
    terms = "z + k + np.log(count) + g + flag"
    expected, found = (kind.build(each, terms).design for each in (data, convert(data)))
    assert (found.names, found.n_dropped) == (expected.names, expected.n_dropped)
    np.testing.assert_array_equal(found.exog.take(), expected.exog.take())
    np.testing.assert_array_equal(found.endog, expected.endog)


@every_model
@pytest.mark.parametrize("dtype", ["int8", "int16", "uint8", "Int8"])
def test_small_integers_do_not_overflow(kind, data, dtype):
    found = kind.build(data.astype({"k": dtype}), y="I(k**3 * k)").design.endog
    np.testing.assert_allclose(found, data.k**4.0, rtol=1e-14)


@every_model
@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x.astype(str),
        lambda x: x.round(2).astype(str).str.replace(".", ","),
        lambda x: x.astype(object).mask(x > 1, "."),
        lambda x: pd.to_datetime(x, unit="D"),
        lambda x: pd.to_datetime(x * 9, unit="D").dt.strftime("%d/%m/%Y"),
    ],
)
def test_text_and_dates_are_not_made_dummies(kind, data, spoil):
    with pytest.raises(DataError, match=r"^x holds (numbers stored as text|dates).*C\(x\)"):
        kind.build(data.assign(x=spoil(data.x)))


@with_terms
def test_levels(kind, data):
    data = data.assign(code=data.g.map({"a": "1", "b": "2", "c": "3"}))
    expected = kind.fit(data[1:], "z + C(code)")
    data["g"] = pd.Categorical(["lost", *data.g[1:]], ["unused", "lost", "a", "b", "c"])
    found = kind.fit(data.assign(y=data.y[1:]), "z + g")
    assert list(found.params.index[-2:]) == ["g[T.b]", "g[T.c]"]
    assert_same(found, expected)


@with_families
def test_binary_outcomes(kind, data):
    expected = kind.fit(data.astype({"sick": float}), y="sick", family="binomial")
    for values, event in [
        (data.sick, "True"),
        (data.sick.map({True: "Yes", False: "no"}), "Yes"),
        (pd.Categorical.from_codes(data.sick * 1, ["well", "ill"]), "ill"),
        (data.sick + 1, "2"),
    ]:
        found = kind.fit(data.assign(sick=values), y="sick", family="binomial")
        assert_same(found, expected)
        assert f"event: {event}" in found.summary().as_text()


@with_families
@pytest.mark.parametrize(
    ("family", "outcome", "message"),
    [
        ("binomial", "I(k > 0)", "one class"),
        ("binomial", "k", "two values"),
        ("poisson", "I(k - 20)", "negative"),
        ("gamma", "I(k - k.min())", "zeros"),
        ("gaussian", "g", "3 levels"),
    ],
)
def test_impossible_outcomes(kind, data, family, outcome, message):
    with pytest.raises(DataError, match=message):
        kind.build(data, y=outcome, family=family)


@with_families
@pytest.mark.parametrize("options", [{}, {"penalty": None}])
def test_separation(kind, data, options):
    data["sure"] = (data.sick & (data.noise > -0.5)) * 1.0
    with pytest.warns(SeparationWarning, match="sure"):
        results = kind.build(data, "z + sure", y="sick", family="binomial").fit(**options)
    assert not results.converged


@with_terms
@pytest.mark.parametrize("options", [{}, {"penalty": None}])
def test_constant_and_collinear_columns(kind, data, options):
    data = data.assign(five=5, twin=2 * data.z + 1, only="one")
    found = kind.build(data, "five + z + twin + only").fit(**options)
    expected = kind.build(data, "z").fit(**options)
    assert found.selected == ["x", "z"]
    np.testing.assert_allclose(found.params[expected.params.index], expected.params, rtol=1e-6)
    text = " ".join(found.summary().as_text().split())
    assert "five, twin" in text
    assert "only is left out" in text


def test_instruments_that_cannot_serve(data):
    with pytest.raises(ValueError, match=r"mismeasured: x, z\. Exact .* both sides of the bar"):
        mepenal.RIV.from_formula("y ~ x + z | w", data)
    with pytest.raises(FormulaError, match="built from the mismeasured"):
        Kind("RIV").build(data, w="w + np.exp(x)")
    with pytest.warns(WeakInstrumentWarning):
        Kind("RIV").fit(data, "z", w="noise")


@every_model
def test_the_outcome_on_the_right(kind, data):
    with pytest.raises(FormulaError, match="outcome"):
        kind.build(data, x="np.exp(y)")


@every_model
def test_bad_clusters_and_weights(kind, data):
    for keywords, message in [
        ({"groups": np.ones(N)}, "one cluster"),
        ({"groups": data.g.mask(data.index == 4)}, "missing cluster labels.*row 4"),
        ({"weights": data.z}, "negative"),
        ({"weights": np.ones(N - 1)}, "239 rows"),
    ]:
        with pytest.raises(DataError, match=message):
            kind.build(data, **keywords)


@every_model
@pytest.mark.parametrize("name", ["body mass", "bp.1s", "größe_µ", "a|b~[c]", "C"])
def test_awkward_names(kind, data, name):
    written = name if name.isidentifier() else f"Q({name!r})"
    found = kind.build(data.rename(columns={"x": name}), "z + C(g)", x=written).design
    np.testing.assert_array_equal(found.exog.take(), kind.build(data, "z + g").design.exog.take())


@with_terms
def test_a_bar_inside_a_call(kind, data):
    found = kind.build(data, "I((z > 0) | (noise > 0)) + I(k | 1)").design.exog.take()
    np.testing.assert_array_equal(found[:, 2:], np.c_[(data.z > 0) | (data.noise > 0), data.k | 1])


@every_model
def test_a_misspelt_column_is_not_taken_from_the_caller(kind, data):
    weigth = data.weight  # noqa: F841
    for keywords in ({"x": "weigth"}, {"y": "np.log(weigth)"}, {"weights": "weigth"}):
        with pytest.raises(ValueError, match=r"no column 'weigth'\. Did you mean weight"):
            kind.build(data, **keywords)


@with_terms
def test_five_thousand_terms(kind, data):
    many = pd.DataFrame(np.random.default_rng(0).normal(size=(N, 4998))).add_prefix("v")
    model = kind.build(data.join(many), "z + " + " + ".join(many))
    assert len(model.exog_names) == 5001
    if kind.name in ("RIV", "PenalizedGLM", "CorrectedGLM"):
        assert model.fit().selected == ["x", "z"]
    else:
        with pytest.raises(ValueError, match="too many for 240 rows"):
            model.fit()


@every_model
def test_prediction(kind, data):
    results = kind.fit(data, "standardize(z) + g + bs(k, 4)")
    new = data.loc[[9, 2, 5], ::-1].drop(columns=["y", "w"])
    new.loc[2, "x"] = np.nan
    expected = results.fittedvalues[[9, 2, 5]].mask(new.x.isna())
    pd.testing.assert_series_equal(results.predict(new), expected, check_names=False)
    if kind.name != CURVE:
        with pytest.raises(DataError, match="g has the level 'new'"):
            results.predict(new.assign(g="new"))


def test_results_survive_in_a_fresh_process(data, tmp_path):
    data["unused"] = "never stored"
    fits = [Kind(name).fit(data, "np.log(k) + center(z) + g") for name in [*WITH_TERMS, CURVE]]
    answers = [(fit.summary().as_text(), fit.predict(data[:5])) for fit in copy.deepcopy(fits)]
    assert b"never stored" not in pickle.dumps(fits)
    (tmp_path / "fits").write_bytes(pickle.dumps((fits, answers, data[:5])))
    script = """
import pickle, sys
fits, answers, new = pickle.load(open(sys.argv[1], "rb"))
for fit, (text, predicted) in zip(fits, answers):
    assert fit.summary().as_text() == text and fit.predict(new).equals(predicted)
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "fits"], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@every_model
def test_a_huge_expansion_is_refused(kind, data):
    with pytest.raises(DataError, match="would expand to"):
        kind.build(data, x="C(x):C(z):C(noise)")


@every_model
def test_markup_in_names_stays_text(kind, data):
    name = "<b>a&b_1%"
    with warnings.catch_warnings(action="error"):
        summary = kind.fit(data.rename(columns={"x": name}), x=f"Q({name!r})").summary()
    assert "<b>a" not in summary.as_html()
    assert "&lt;b&gt;a&amp;b_1%" in summary.as_html()
    assert r"a\&b\_1\%" in summary.as_latex()
    assert "a&b" not in summary.as_latex()
