import numpy as np
import pandas as pd
import pytest

from mepenal.design import build
from mepenal.design.design import find_terms
from mepenal.exceptions import DataError, IdentificationError
from mepenal.outcomes.families import get_family

GAUSSIAN = get_family("gaussian")


@pytest.fixture
def data():
    values = np.random.default_rng(0).normal(size=(40, 6))
    return pd.DataFrame(values, np.arange(40) * 3, ["y", "x", "a", "b", "w", "v"])


def design(*arrays, **keywords):
    return build.from_arrays(*arrays, family=GAUSSIAN, **keywords)


def test_default_names_and_order(data):
    values = data.to_numpy()
    found = design(values[:, 0], values[:, 2:4], values[:, 1], values[:, 4:])
    assert (found.names, found.instrument_names) == (("Intercept", "x1", "z1", "z2"), ("w1", "w2"))
    np.testing.assert_array_equal(found.exog.take(), np.c_[np.ones(40), values[:, 1:4]])
    assert design(values[:, 0], values[:, 1:3], intercept=False).names == ("x1", "x2")


def test_pandas_objects_keep_their_names_and_are_aligned(data):
    found = design(data.y, data[["a", "b"]][::-1], data.x.sort_values(), data[["w"]])
    assert (found.endog_name, found.names) == ("y", ("Intercept", "x", "a", "b"))
    np.testing.assert_array_equal(found.exog.take()[:, 1:], data[["x", "a", "b"]])
    with pytest.raises(DataError, match="index of exog"):
        design(data.y, data[["a"]].reset_index(drop=True))


def test_a_constant_column_is_the_intercept(data):
    exog = data[["a", "b"]].assign(const=1.0)[["a", "const", "b"]]
    found = design(data.y, exog, data.x, data.w, intercept=False)
    assert (found.names, found.intercept, found.notes) == (("const", "x", "a", "b"), True, ())
    fitted = found.exog.take()
    for new in (fitted, fitted[:, 1:], np.c_[data.x, exog], data):
        np.testing.assert_array_equal(found.encoder.encode(new).regressors.take(), fitted)

    found = design(data.y, exog.assign(const=5.0))
    assert found.names[0] == "Intercept"
    assert "const" in found.notes[0]


def test_a_column_that_varies_in_one_row_is_not_constant(data):
    assert design(data.y, np.where(np.arange(40) == 30, 0.0, 1.0)).names == ("Intercept", "x1")


def test_missing_values_of_any_kind_share_one_mask(data):
    masked = np.ma.masked_array(data[["a", "b"]].to_numpy(), np.arange(80).reshape(40, 2) == 3)
    x, weights = [None, *data.x[1:]], np.r_[1, 1, 0, np.nan, np.ones(36) * 2]
    found = design(data.y, masked, x, data.w, weights=weights)
    assert found.positions.tolist() == list(range(4, 40))
    assert (found.n_dropped, found.index[0]) == (4, 12)
    np.testing.assert_array_equal(found.weights, 1)


def test_readings_give_way_to_their_mean(data):
    data.loc[0, "v"] = np.nan
    found = design(data.y, data[["a", "w", "v", "b"]], stated=["m"], means={"m": ["w", "v"]})
    assert found.names == ("Intercept", "a", "m", "b")
    np.testing.assert_allclose(found.measured.take()[:, 0], data[["w", "v"]].mean(axis=1))
    np.testing.assert_array_equal(found.extra["v"], data.v)


@pytest.mark.parametrize(
    ("arrays", "error", "message"),
    [
        (lambda d: (d.y, d.a.to_numpy()[1:]), DataError, "39 rows"),
        (lambda d: (d[["y", "x"]], d.a), DataError, "one column"),
        (lambda d: (d.y, d), DataError, "y in exog is the outcome"),
        (lambda d: (d.y, d[["a", "a"]]), DataError, "several columns named 'a'"),
        (lambda d: (d.y, d.a.astype(str)), DataError, "a must hold numbers"),
        (lambda d: (d.y, d[["a"]] / (d[["a"]] < 1)), DataError, "a is not finite"),
        (lambda d: (d.y, None, d.x, d[["x", "w"]]), DataError, "mismeasured x"),
        (lambda d: (d.y, d.a, d[["x", "b"]], d[["w", "a"]]), IdentificationError, "1 for 2"),
        (lambda d: ("y ~ x", d), TypeError, "from_formula"),
    ],
)
def test_errors_name_the_cause(data, arrays, error, message):
    with pytest.raises(error, match=message):
        design(*arrays(data))


def test_names_that_differ_only_in_spaces_are_told_apart():
    exog = pd.DataFrame(np.eye(5, 3), columns=["age 1", "age1", "a:b"])
    found = build.from_arrays(np.arange(5), exog, family=get_family("gaussian"))
    assert find_terms(found, ["age 1", "age1", "b : a"], "keep") == (1, 2, 3)


def test_a_dictionary_of_series_is_aligned_on_the_outcome(data):
    found = design(data.y, {"a": data.a.sort_values(), "b": data.b[::-1]})
    np.testing.assert_array_equal(found.exog.take()[:, 1:], data[["a", "b"]])
