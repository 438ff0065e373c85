"""A table means the same from pandas, polars, Arrow and Dask."""

from decimal import Decimal

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mepenal import PenalizedGLM
from mepenal.exceptions import DataError

N = 120


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    x = rng.normal(size=N)
    return pd.DataFrame({"x": x, "y": x + rng.normal(size=N)})


def fit(formula, data, **keywords):
    return PenalizedGLM.from_formula(formula, data, **keywords).fit(penalty=None)


def random_columns(rng, gaps):
    """Return lists with None for a missing value, and the declared order of the grades."""
    grades = rng.permutation(["low", "mid", "top", "unused"]).tolist()
    columns = {
        "y": rng.normal(size=N),
        "x": rng.normal(size=N),
        "count": rng.integers(0, 100, N),
        "flag": rng.random(N) < 0.5,
        "text": rng.choice(["b", "a", "c"], N),
        "site": rng.choice(["west", "east", "north"], N),
        "grade": rng.choice(["low", "mid", "top"], N),
        "home": 2**60 + rng.integers(0, 30, N),
    }
    lists = {name: np.where(rng.random(N) < gaps, None, v).tolist() for name, v in columns.items()}
    lists["y"] = [y if home else None for y, home in zip(lists["y"], lists["home"], strict=True)]
    return lists, grades


def in_each_library(columns, grades, pieces):
    types = {"count": "Int8", "flag": "boolean", "site": "category", "home": "Int64"}
    types["grade"] = pd.CategoricalDtype(grades, ordered=True)
    frame = pd.DataFrame({name: pd.Series(v, dtype=types.get(name)) for name, v in columns.items()})
    polars = pl.DataFrame(columns).cast({"site": pl.Categorical, "grade": pl.Enum(grades)})
    arrow = pa.concat_tables(part.to_arrow() for part in polars.iter_slices(N // pieces))
    backed = arrow.to_pandas(types_mapper=pd.ArrowDtype)
    lazy = [dd.from_pandas(each, npartitions=pieces) for each in (frame, backed)]
    return [frame, polars, arrow, pa.Table.from_pandas(frame), backed, *lazy]


@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32), st.sampled_from([0.03, 0]), st.sampled_from([3, 1]))
def test_one_table_gives_one_fit(seed, gaps, pieces):
    columns, grades = random_columns(np.random.default_rng(seed), gaps)
    rows = pd.DataFrame(columns, dtype=object).dropna()
    levels = [grade for grade in grades if grade != "unused"]
    dummies = [("flag", [True]), ("text", "bc"), ("site", ["north", "west"]), ("grade", levels[1:])]
    indicators = [rows[name] == level for name, others in dummies for level in others]
    exog = np.column_stack([np.ones(len(rows)), rows.x, rows["count"], *indicators]).astype(float)
    expected = np.linalg.lstsq(exog, rows.y.astype(float), rcond=None)[0]

    tables = in_each_library(columns, grades, pieces)
    fits = [fit("y ~ x + count + flag + text + site + grade", t, groups="home") for t in tables]
    for each in fits:
        np.testing.assert_allclose(each.params, expected, atol=1e-9)
        pd.testing.assert_series_equal(each.bse, fits[0].bse, rtol=1e-8)
        assert (each.nobs, each.n_groups) == (len(rows), rows.home.nunique())
    for table in tables[:5]:
        np.testing.assert_allclose(fits[1].predict(table)[rows.index], exog @ expected, atol=1e-9)


def test_the_event_does_not_depend_on_the_first_row(data):
    ill = np.where(data.y > 0, "yes", "no")
    for order in np.argsort(ill), np.argsort(ill)[::-1]:
        text, x = ill[order].tolist(), data.x.to_numpy()[order]
        for coded in pl.Series(text, dtype=pl.Categorical), pa.array(text).dictionary_encode():
            assert PenalizedGLM(coded, x, family="binomial").design.event == "yes"


def test_an_arrow_table_keeps_the_order_that_pandas_declared(data):
    data["ill"] = pd.Categorical.from_codes(1 * (data.y > 0), ["well", "ill"])
    data["ward"] = pd.Categorical.from_codes(np.arange(N) % 3, [7, 1, 2])
    found = fit("ill ~ x + ward", pa.Table.from_pandas(data), family="binomial")
    assert found.model.design.event == "ill"
    assert found.model.exog_names == ["Intercept", "x", "ward[T.1]", "ward[T.2]"]


def test_a_null_inside_a_dictionary_is_missing(data):
    site = pa.array(["b", None, "a"] * (N // 3)).dictionary_encode(null_encoding="encode")
    found = fit("y ~ site", {"y": data.y.to_numpy(), "site": site})
    assert (found.nobs, found.model.exog_names[1]) == (80, "site[T.b]")


@pytest.mark.parametrize(
    "column",
    [
        lambda labels: [np.nan, *(2**60 + k for k in labels[1:])],
        lambda labels: [None, *(2**63 + k for k in labels[1:])],
        lambda labels: np.array(labels, dtype=np.uint64) + np.uint64(2**63),
        lambda labels: pl.Series([None, *(2**63 + k for k in labels[1:])], dtype=pl.UInt64),
    ],
)
def test_long_labels_stay_apart(data, column):
    table = {"y": data.y.mask(data.index == 0), "id": column([row % 9 for row in range(N)])}
    assert len(fit("y ~ C(id)", table).params) == 9
    assert fit("y ~ x", table | {"x": data.x}, groups="id").n_groups == 9


@pytest.mark.parametrize("kind", [float, Decimal])
def test_labels_that_floats_merge_are_refused(data, kind):
    data["id"] = [kind(2**60 + 99 * row) for row in range(N)]
    for formula, groups in ("y ~ x", "id"), ("y ~ C(id)", None):
        with pytest.raises(DataError, match="floats cannot tell apart"):
            fit(formula, data, groups=groups)


def test_stata_codes_are_missing(data, tmp_path):
    data.loc[:4, "x"] = np.nan
    data.to_stata(tmp_path / "data.dta")
    found = fit("y ~ x", pd.read_stata(tmp_path / "data.dta", convert_missing=True))
    np.testing.assert_allclose(found.params[::-1], np.polyfit(data.x[5:], data.y[5:], 1))


def test_nested_columns_are_refused(data):
    with pytest.raises(DataError, match="pair must hold one value in each row"):
        fit("y ~ pair", pl.DataFrame({"y": data.y.tolist(), "pair": [[1, 2]] * N}))


def test_dask_finds_categories_in_partitions_with_no_complete_row(data):
    data["site"] = ["west"] * 40 + ["north", "east"] * 20 + ["west"] * 40
    data.loc[:39, "y"] = np.nan
    lazy = dd.from_pandas(data, npartitions=3).astype({"site": "category"})
    for formula in "y ~ site", "y ~ C(site):x":
        expected = fit(formula, lazy.compute()).params
        pd.testing.assert_series_equal(fit(formula, lazy).params, expected)
