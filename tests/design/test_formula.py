"""The formula layer against patsy, and the three spellings against each other."""

import json

import numpy as np
import pandas as pd
import patsy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mepenal.design import build
from mepenal.exceptions import DataError, FormulaError, IdentificationError
from mepenal.formula.encoder import Encoder
from mepenal.outcomes.families import get_family

RNG = np.random.default_rng(0)
DATA = pd.DataFrame(RNG.normal(size=(120, 7)), columns=["y", "x", "x2", "z", "z2", "w", "w2"])
DATA = DATA.assign(
    g=RNG.choice(list("abc"), 120),
    h=pd.Categorical(RNG.choice(list("uv"), 120), ["v", "u"]),
    k=RNG.integers(1, 5, 120),
    flag=RNG.random(120) < 0.5,
    tied=np.maximum(RNG.normal(size=120), 0),
)


def design(formula, data=DATA, **keywords):
    keywords.setdefault("instruments", "|" in formula or formula.count("~") > 1)
    return build.from_formula(formula, data, family=get_family("gaussian"), **keywords)


def assert_like_patsy(right):
    expected = patsy.dmatrix(right, DATA, return_type="dataframe")
    found = design(f"y ~ {right}")
    assert sorted(found.names) == sorted(expected.columns)
    np.testing.assert_allclose(found.exog.take(), expected[list(found.names)], atol=1e-11)
    assert sorted(found.terms.names) == sorted(expected.design_info.term_names)

    stored = Encoder.from_json(json.loads(json.dumps(found.encoder.to_json(), allow_nan=False)))
    again = stored.encode(DATA.iloc[[7, 3], ::-1]).regressors.take()
    np.testing.assert_allclose(again, found.exog.take()[[7, 3]], atol=1e-11)


@pytest.mark.parametrize(
    "right",
    [
        "x + g + h + flag + C(k) + k",
        "0 + g + h",
        "g:h",
        "g:h + h - 1",
        "x:g + z/h",
        "g*h*x",
        "(x + g + h)**2 - x:g",
        "(g + h)/x",
        "center(x) + standardize(z) + scale(w, ddof=1, center=False) + center(center(x2)**2)",
        "bs(x, df=5) + bs(z, 4, degree=2, include_intercept=True):g",
        "bs(x, knots=[0.5, -0.5], lower_bound=-9, upper_bound=9) + bs(z, 2, degree=0)",
        "bs(tied, df=6)",
        "cr(x, df=4) + cc(z, df=3) + cr(w, df=3, constraints='center') + cr(tied, 4)",
        "te(cr(x, df=3), cc(z, df=3), constraints='center')",
        "C(g, Treatment('b')) + C(k, Treatment(reference=3)) + C(h, Sum)",
        "0 + C(g, Sum('a')) + C(k, Poly):x + C(h, Helmert())",
        "C(k, Diff) + C(g, levels=['c', 'a', 'b']) + C(h, [[1], [3]])",
        "I(x>0) + I(x*z/2) + np.log( k ) + np.where(g == 'a', x, 0) + C(k // 2)",
        "C(k - 2000) + C(k * flag) + C(np.square(k)):x + C(k * 0.5):w",
        "C(k**2 // 2, Treatment(2))",
        "I((k + 1) & 1) + bs(x, df=2**2) + C(k.abs() + 1) + I(g + 'x')",
        "Q('x') + g.isin(['a', 'b']) + z.abs() + I(x - x.mean()) + I(w > np.median(w))",
    ],
)
def test_names_and_values_are_patsys(right):
    assert_like_patsy(right)


@pytest.mark.parametrize(
    "right",
    ["cr(x, df=3)", "cr(x, knots=[0, 1, 0])", "cc(x, df=2)", "cc(x, 5, constraints='center')"],
)
def test_cubic_splines_go_on_past_their_knots_as_patsys_do(right):
    new = {"x": np.linspace(-9, 9, 31)}
    expected = patsy.dmatrix(patsy.dmatrix(right, DATA).design_info, new)
    found = design(f"y ~ {right}").encoder.encode(new).regressors.take()
    np.testing.assert_allclose(found, expected, atol=1e-11)


def _join(children):
    pairs = st.tuples(children, st.sampled_from(["+", "+", "-", "*", ":", "/"]), children)
    return pairs.map(" ".join) | children.map("({})".format) | children.map("({})**2".format)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.recursive(st.sampled_from(["x", "z", "g", "h", "flag"]), _join, max_leaves=6),
    st.sampled_from([" + w", " + w - 1", " + 0 + w"]),
)
def test_operators_mean_what_they_do_in_patsy(terms, ending):
    assert_like_patsy(terms + ending)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.recursive(st.sampled_from(["x", "z", "g", "0", "1"]), _join, max_leaves=6))
def test_the_intercept_comes_and_goes_as_in_patsy(terms):
    try:
        expected = patsy.ModelDesc.from_formula(f"{terms} + w").rhs_termlist
    except patsy.PatsyError:
        return
    assert sorted(design(f"y ~ {terms} + w").terms.names) == sorted(t.name() for t in expected)


@pytest.mark.parametrize(
    "right", ["x + -1", "x + (-1)", "x + (0)", "(x - 1) + z", "0 + x - (z - 1)"]
)
def test_ways_to_remove_the_intercept(right):
    assert not design(f"y ~ {right}").intercept


def projection(columns):
    return columns @ np.linalg.pinv(columns)


@pytest.mark.parametrize(
    ("right", "regressors", "instruments"),
    [
        ("x + x2 + z | . - (x + x2) + w + w2", "x + x2 + z", "z + w + w2"),
        ("x * z | . - x * z + w * z", "x * z", "w * z"),
        ("x + z - 1 | . - x + w", "x + z - 1", "z + w - 1"),
        ("x + z - 1 | . - x + w + 1", "x + z - 1", "z + w"),
        (". - w - w2 - h | . - x - h", "x + x2 + z + g", "x2 + z + g + w + w2"),
        (". - w - w2 - h | z + g + w + w2", "x + x2 + z + g", "z + g + w + w2"),
        ("z | x - 1 | w", "x + z - 1", "w + z"),
        ("z | x - 1 | w - 1", "x + z - 1", "w + z - 1"),
        ("z - 1 | x | w + 1", "x + z - 1", "w + z - 1"),
        ("1 + z | x - 1 | w - 1", "x + z", "w + z"),
        ("1 | x | w", "x", "w"),
        ("0 + z + [x ~ 1 + w]", "x + z - 1", "w + z"),
        ("0 + h | w", "0 + h", "w"),
        ("0 + h + g | 0 + w + g", "0 + h + g", "0 + w + g"),
        ("0 + g + h | w + g", "0 + g + h", "w + g"),
        ("x:g + z | w:g + z", "x:g + z", "w:g + z"),
        ("x * g | w * g", "x * g", "w * g"),
        ("x + g | g:h + g", "x + g", "g * h"),
    ],
)
def test_regressors_and_instruments_are_ivregs(right, regressors, instruments):
    data = DATA[["y", "x", "x2", "z", "w", "w2", "g", "h"]]
    found = design(f"y ~ {right}", data)
    assert sorted(found.names) == sorted(patsy.dmatrix(regressors, data).design_info.column_names)
    exact = np.c_[
        np.delete(found.exog.take(), found.mismeasured.columns, 1), found.instruments.take()
    ]
    expected = np.asarray(patsy.dmatrix(instruments, data))
    assert exact.shape == expected.shape
    np.testing.assert_allclose(projection(exact), projection(expected), atol=1e-10)


def test_a_model_without_instruments_shows_how_to_write_fixed_effects():
    with pytest.raises(FormulaError, match=r"y ~ x \+ C\(firm\)"):
        design("y ~ x | g", instruments=False)


def test_the_spline_offered_for_poly_spans_the_polynomial():
    spline, powers = (
        design(f"y ~ {t}").exog.take() for t in ("bs(x, df=2, degree=2)", "x + I(x**2)")
    )
    np.testing.assert_allclose(projection(spline), projection(powers), atol=1e-10)


def test_a_dot_that_ivreg_would_not_instrument_is_the_other_columns():
    data = DATA[["y", "x", "z", "w", "w2"]]
    assert design("y ~ x + z | z + .", data).instrument_names == ["w", "w2"]
    assert design("y ~ . | w + w2", data).mismeasured.names == ["x", "z"]


def test_terms_come_in_the_order_written():
    found = design("y ~ x:g + z + g + x")
    assert found.terms.names == ["Intercept", "x:g", "z", "g", "x"]
    assert found.names == ["Intercept", "x:g[T.b]", "x:g[T.c]", "z", "g[T.b]", "g[T.c]", "x"]


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ z + g + z:g + x | g:z + w + g + z + h",
        "y ~ z * g | x | w + h",
        "y ~ z * g + [x ~ w + h]",
        "y ~ z*g + x | . - x + w + h",
        "y ~ z * g\n + [x ~ w + z + h]",
    ],
)
def test_spellings_agree(formula):
    found = design(formula)
    assert found.terms.names == ["Intercept", "z", "g", "z:g", "x"]
    assert found.instrument_names == ["w", "h[T.u]"]
    assert found.mismeasured.names == ["x"]
    assert found.mismeasured.columns.tolist() == [6]
    np.testing.assert_array_equal(found.instruments.take(), np.c_[DATA.w, DATA.h == "u"])


def test_dot_is_every_column_not_otherwise_named():
    data = DATA[["y", "x", "z", "z2", "w", "k"]].assign(**{"a b": DATA.w2})
    found = design("y ~ x + . - z2 | w + .", data, groups="k")
    assert (found.names, found.instrument_names) == (["Intercept", "x", "z", "a b"], ["w"])
    assert design("y ~ .**2", DATA[["y", "x", "z"]]).names == ["Intercept", "x", "z", "x:z"]


@pytest.mark.parametrize(
    ("right", "expected"),
    [
        (". + x:z", "x z w x:z"),
        (". + x*z", "w x z x:z"),
        (". + I(x**2)", "x z w I(x ** 2)"),
        (". + np.log(w**2) + C(x > 0):z", "z np.log(w ** 2) C(x > 0):z"),
        (". - x + x:z", "z w x:z"),
        (".**2 - x:z", "x z w x:w z:w"),
        (". | x + x:z | w + w:z", "z x x:z"),
        (". + x:z | . + w:z + w", "z x:z"),
    ],
)
def test_dot_keeps_the_main_effects_of_interactions_and_powers(right, expected):
    found = design(f"y ~ {right}", DATA[["y", "x", "z", "w"]])
    assert " ".join(found.terms.names[1:]) == expected


@pytest.mark.parametrize("formula", ["y ~ z:z2 | x | .", "y ~ z:z2 + [x ~ .]"])
def test_a_dot_of_instruments_gets_no_main_effects(formula):
    assert design(formula, DATA[["y", "x", "z", "z2", "w"]]).instrument_names == ["w"]


@pytest.mark.parametrize("nobs", [50, 30_000, 150_000])
@pytest.mark.parametrize("shuffle", [False, True])
def test_many_columns_of_mixed_types_are_read_in_the_order_written(nobs, shuffle):
    rng = np.random.default_rng(1)
    types = [float] * 30 + ["int8"] * 9 + ["float32", "Int64"] * 8
    columns = {f"v{j}": rng.integers(100, size=nobs) for j in range(len(types))}
    data = pd.DataFrame(columns).astype(dict(zip(columns, types, strict=True)))
    data = data.assign(y=rng.random(nobs), text="a").copy()
    data.loc[3, "v7"] = np.nan
    names = list(rng.permutation(list(columns))) if shuffle else list(columns)
    found = design(f"y ~ 0 + {' + '.join(names)}", data)
    np.testing.assert_array_equal(found.exog.take(), data[names].drop(index=3).astype(float))


def test_a_sign_binds_only_the_next_of_a_run_of_names():
    assert design("y ~ x + z - + z + w + x2 - w + w2").names == ["Intercept", "x", "x2", "w2"]


def test_interactions_split_into_a_variable_and_a_modifier():
    found = design("y ~ g + z + z:np.exp(x) + np.exp(x) * g | g * w + z")
    roles = found.mismeasured
    assert (roles.names, roles.nonlinear) == (["np.exp(x)"], None)
    assert [found.names[j] for j in sorted(roles.instrumented)] == found.names[-2:]
    for column in roles.columns:
        expected = np.exp(DATA.x) * roles.modifiers.get(column, 1)
        np.testing.assert_allclose(found.exog.take()[:, column], expected)
    assert len(roles.columns) == 4


@pytest.mark.parametrize(
    ("terms", "reason"),
    [("x + I(x**2)", "two transforms"), ("h", "categorical"), ("x * x2", "product")],
)
def test_nonlinear_terms_are_marked(terms, reason):
    assert reason in design(f"y ~ {terms} | w + w2 + z").mismeasured.nonlinear


def test_a_narrowed_design_is_that_of_the_shorter_formula():
    whole = design("y ~ z2 + g*z + h + bs(w2, 4) | x + x:z | w + w:z")
    expected = design("y ~ g*z | x + x:z | w + w:z")
    found, columns = whole.narrowed([2, 3, 4])
    assert found.names == expected.names == [whole.names[j] for j in columns]
    assert found.terms.parents == expected.terms.parents
    assert found.terms.bounds.tolist() == expected.terms.bounds.tolist()
    np.testing.assert_array_equal(found.exog.take(), expected.exog.take())
    for field in "columns", "modifiers", "instrumented":
        assert list(getattr(found.mismeasured, field)) == list(getattr(expected.mismeasured, field))


def test_each_bracket_keeps_its_instruments():
    roles = design("y ~ [x ~ w + g] + z + [x2 ~ w2 + w]").mismeasured
    assert roles.brackets.tolist() == [[True, True, True, False], [True, False, False, True]]


def test_the_constant_is_an_instrument_as_in_ivreg():
    assert design("y ~ x - 1 | w").instrument_names == ["Intercept", "w"]
    assert design("y ~ x - 1 | w - 1").instrument_names == ["w"]
    assert design("y ~ 0 + x + g | w + g").instrument_names == ["w"]
    assert design("y ~ 0 + [x ~ g]").instruments.width == 3


@pytest.mark.parametrize(
    ("right", "expected"),
    [
        ("x + I(x**2) + np.power(x, 3)", {2: (1,), 3: (1, 2)}),
        ("x + g + np.square(x) + x:g + I(x**2):g", {3: (1,), 4: (1, 2), 5: (1, 2, 3, 4)}),
        ("z + I(x * z) + I(x**2 / 100)", {2: (1,)}),
        ("x + I((x - 5)**2) + np.exp(x) + I(x**-1)", {2: (1,)}),
        ("np.log(k) + k + I(np.log(k)**2)", {3: (1,)}),
        ("x:z:w + x:z + w + z2", {1: (2, 3)}),
    ],
)
def test_parents(right, expected):
    assert design(f"y ~ {right}").terms.parents == expected


def test_a_name_can_be_a_column_and_a_function():
    data = DATA.assign(C=DATA.x, I=DATA.z, np=DATA.w, Sum=DATA.w2)
    found = design("y ~ C + I(I + Sum) + np.exp(np) + C(h, Sum)", data).exog.take()
    expected = np.c_[DATA.x, DATA.z + DATA.w2, np.exp(DATA.w), np.where(DATA.h == "v", 1, -1)]
    np.testing.assert_allclose(found[:, 1:], expected)


def test_arithmetic_does_not_overflow_or_turn_logical():
    data = DATA.assign(big=DATA.k * 10**6)
    found = design("y ~ I(big**4) + np.square(big * big) + I(k**-1) + I(flag + (k > 0))", data)
    fourth = (1e6 * DATA.k) ** 4
    expected = np.c_[fourth, fourth, 1 / DATA.k, 1.0 + DATA.flag]
    np.testing.assert_allclose(found.exog.take()[:, 1:], expected)


@pytest.mark.parametrize(
    ("formula", "error", "message"),
    [
        ("y ~ x + z | w", IdentificationError, "mismeasured: x, z.*both sides"),
        ("y ~ x * z | z", IdentificationError, "0 for 1"),
        ("y ~ x * z | w:z + z", IdentificationError, "1 for 2"),
        ("y ~ x + x2 | w + I(x2**2)", FormulaError, r"x2 is taken as exact in I\(x2"),
        ("y ~ x + x2 + z + x:z | w + w2 + z + x:z", FormulaError, "x is taken as exact in x:z"),
        ("y ~ x + x2 + I(x**2) | w + w2 + I(x**2)", FormulaError, "x is taken as exact in I"),
        ("y ~ x + z + I(z**2) | w + w2 + z", FormulaError, r"put I\(z \*\* 2\) on both"),
        ("y ~ x + z * z2 | w + w2 + z + z2", FormulaError, "put z:z2 on both"),
        ("y ~ x * z | . - x + w", FormulaError, "x is taken as exact in x:z"),
        ("y ~ z | x | w - 1", FormulaError, "both sides"),
        ("y ~ z | g | x ~ w", FormulaError, r"C\(firm\) \+ \[x ~ w\]"),
        ("y ~ z | x ~ w", FormulaError, r"\[x ~ w\]"),
        ("y ~ z | g | (x ~ w)", FormulaError, r"\[x ~ w\]"),
        ("y ~ z + i(g, ref='a')", FormulaError, "Treatment"),
        ("y ~ z | g^h", FormulaError, r"C\(firm\):C\(year\)"),
        ("y ~ (x + z)^2", FormulaError, r"\(a \+ b\)\*\*2"),
        ("y ~ poly(x, 2)", FormulaError, r"x \+ I\(x\*\*2\)"),
        ("y ~ as.factor(k)", FormulaError, r"C\(g\)"),
        ("y ~ ns(x, 3)", FormulaError, r"cr\(x"),
        ("y ~ x + offset(z)", FormulaError, "offset="),
        ("y ~ x %in% g", FormulaError, "a:b"),
        ("y ~ z | x | w + x:z", FormulaError, "built from the mismeasured variable x"),
        ("y ~ x | x + w", FormulaError, "none is mismeasured"),
        ("y ~ x | w - 1", FormulaError, "both sides"),
        ("y ~ x | w + np.exp(y)", FormulaError, "outcome y"),
        ("y ~ z | x | w | w2", FormulaError, "three ways"),
        ("y + z ~ x", FormulaError, "one outcome"),
        ("y ~ x + log(z)", FormulaError, "np.log"),
        ("y ~ I(k^2)", FormulaError, r"\*\*"),
        ("y ~ x z", FormulaError, "Join terms"),
        ("y ~ x + 2", FormulaError, "not a term"),
        ("y ~ (x + z", FormulaError, "not closed"),
        ("y ~ x.rank()", FormulaError, "other rows"),
        ("y ~ np.cumsum(x)", FormulaError, "other rows"),
        ("y ~ I(x / (x @ x))", FormulaError, "other rows"),
        ("y ~ np.exp(x, z)", FormulaError, "read-only"),
        ("y ~ C(k, Treatment(9))", FormulaError, "reference level 9"),
        ("y ~ C(g, levels=['a', 'b'])", DataError, "'c'"),
        ("y ~ center(np.log(tied))", DataError, f"row {np.argmin(DATA.tied)}"),
        ("y ~ np.log(g)", DataError, "g does not hold numbers"),
    ],
)
def test_errors_name_the_cause(formula, error, message):
    with pytest.raises(error, match=message):
        design(formula)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["male", "Male ", "female"], "both 'Male ' and 'male'"),
        (["caf\u00e9", "cafe\u0301"], "both"),
        (["male", "", "female"], "blank"),
        ([f"{kilos} kg" for kilos in range(50, 80)], "numbers stored as text"),
        (["$1,200", "$950"], "numbers stored as text"),
        (["5 Jan 2020", "17 March 2021"], "dates"),
        ([f"id{number}" for number in range(120)], "120 different texts"),
    ],
)
def test_doubtful_text_must_be_declared(values, message):
    data = DATA.assign(text=np.resize(values, len(DATA)))
    with pytest.raises(DataError, match=message):
        design("y ~ text", data)
    assert len(design("y ~ C(text)", data).names) == len(values)


@pytest.mark.parametrize("values", [["10 mg", "20 mg"], ["18-24", "25-34", "35+"], ["A+", "A-"]])
def test_labels_with_digits_or_signs_are_categories(values):
    data = DATA.assign(text=np.resize(values, len(DATA)))
    assert len(design("y ~ text", data).names) == len(values)


def test_a_change_may_have_its_baseline_on_the_right():
    np.testing.assert_allclose(design("I(y - z) ~ z").endog, DATA.y - DATA.z)


WORDS = [*DATA.columns, *"+-*/:|~.,()[]01", "**", "2", "0.5", "'a'", "'", " ", ">", "==", "np.log"]
WORDS += ["C(", "I(", "Q(", "bs(", "cr(", "te(", "center(", "np.exp(", "df=3", "Sum", "nope"]
SOUP = st.lists(st.sampled_from(WORDS), max_size=10).map("".join)
CALLS = st.builds(
    "{}({})".format,
    st.sampled_from(["C", "I", "Q", "bs", "cr", "cc", "te", "scale", "np.log", "np.power"]),
    st.lists(st.sampled_from([*DATA.columns, "3", "'a'", "Sum", "[0]"]), max_size=3).map(", ".join),
)
SUMS = st.recursive(st.sampled_from([*DATA.columns, ".", "0", "1"]) | CALLS, _join, max_leaves=4)
SHAPES = ["{}~{}{}", "y~{}+{}", "y~{}|{}", "y~{}|{}|{}", "y~{}+[{}~{}]", "{0}~x", "{}"]


@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.sampled_from(SHAPES), st.tuples(*[SUMS | SOUP] * 3))
def test_any_string_gives_a_design_or_our_own_error(shape, parts):
    try:
        found = design(shape.format(*parts))
    except FormulaError, DataError, IdentificationError:
        return
    values = found.exog.take()
    assert values.shape == (len(DATA), len(found.names))
    assert found.terms.sizes.min() > 0
    np.testing.assert_allclose(found.encoder.encode(DATA).regressors.take(), values)
    assert np.isfinite(values).all()
