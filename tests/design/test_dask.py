import numpy as np
import pandas as pd
import pytest

from mepenal import RIV, SIMEX, CorrectedGLM, PenalizedGLM, load
from mepenal.errors import Known, Reliability, Replicates, Validation

dask = pytest.importorskip("dask")
dd = pytest.importorskip("dask.dataframe")
distributed = pytest.importorskip("distributed")

ROWS = {"weights": "weight", "groups": "site", "offset": "base"}


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(0), 900
    data = pd.DataFrame(rng.normal(size=(n, 6)), columns=["w1", "w2", "z1", "z2", "z3", "base"])
    true = data.w1 + data.w2 + 0.5 * data.z1 + rng.normal(size=n)
    data["x"], data["x2"] = (true + 0.5 * rng.normal(size=n) for _ in range(2))
    data["truth"] = true.where(rng.random(n) < 0.3)
    data["sd"] = rng.uniform(0.3, 0.6, n)
    # Sorted, so that no partition has every level and the reference comes last.
    data["region"] = np.repeat(["west", "south", "north", "east"], n // 4)
    data["grade"] = rng.integers(1, 4, n)
    data["y"] = 2 * true + data.z1 + (data.region == "north") + data.base + rng.normal(size=n)
    data["sick"] = np.where(data.y.sort_values() > 0, "yes", "no")
    data["weight"] = rng.uniform(0, 2, n) * np.linspace(1, 3, n) * (rng.random(n) > 0.02)
    data["site"] = [f"s{code}" for code in rng.integers(60, size=n)]
    for name in ["y", "z1", "region", "weight", "x2"]:
        data.loc[rng.random(n) < 0.03, name] = np.nan
    data.loc[:99, "z2"] = np.nan
    data.loc[301:399, "z2"] = np.nan
    return data


@pytest.fixture(scope="module")
def lazy(data):
    """Nine partitions, of which the first has no complete row and the fourth has one."""
    return dd.from_pandas(data, npartitions=9)


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def assert_same(build, data, lazy, **options):
    expected, found = build(data).fit(**options), build(lazy).fit(**options)
    pd.testing.assert_series_equal(found.params, expected.params, rtol=1e-8, atol=1e-12)
    pd.testing.assert_series_equal(found.bse, expected.bse, rtol=1e-8)
    assert found.summary().as_text() == expected.summary().as_text()
    return expected, found


def riv(data, formula="y ~ z1 + z2 + z3 + region + C(grade) + [x ~ w1 + w2]", **keywords):
    return RIV.from_formula(formula, data, **keywords)


def test_a_cluster_fits_parquet_as_memory_does(data, tmp_path):
    dd.from_pandas(data, npartitions=3).to_parquet(tmp_path)
    errors = Replicates({"x": ["x", "x2"]})
    builders = [
        lambda rows: riv(rows, **ROWS),
        lambda rows: PenalizedGLM.from_formula("y ~ x + z1 + z2 + region", rows, **ROWS),
        lambda rows: CorrectedGLM.from_formula("y ~ x + z1 + z2 + region", rows, errors, **ROWS),
    ]
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with (
        distributed.LocalCluster(n_workers=1, **settings) as cluster,
        distributed.Client(cluster) as client,
        dask.config.set(scheduler=client),
    ):
        for build in builders:
            assert_same(build, data, dd.read_parquet(tmp_path))


@pytest.mark.parametrize(
    ("keywords", "options"),
    [
        ({}, {}),
        (ROWS, {}),
        (ROWS, {"penalty": None, "cov_type": "HC1"}),
        ({}, {"penalty": "lasso", "refit": False, "cov_type": "nonrobust"}),
        ({"formula": "y ~ x * region + z2 | w1 * region + z2"}, {}),
        ({"formula": "sick ~ bs(z2, knots=[0], lower_bound=-5, upper_bound=5) | x | w1"}, {}),
    ],
)
def test_riv(data, lazy, keywords, options):
    assert_same(lambda rows: riv(rows, **keywords), data, lazy, **options)


@pytest.mark.parametrize(
    ("errors", "formula"),
    [
        (Known(var={"x": 0.25}), "y ~ x + z1 + z2"),
        (Known(sd={"x": "sd"}), "y ~ x * z1 + z2"),
        (Reliability({"x": 0.9}), "y ~ x + z2 + region"),
        (Replicates({"mean": ["x", "x2"]}), "y ~ mean * z1 + z2"),
        (Validation({"x": "truth"}, representative=True), "y ~ x + z1 + z2"),
    ],
)
def test_corrected_least_squares(data, lazy, errors, formula):
    def build(rows):
        return CorrectedGLM.from_formula(formula, rows, errors, weights="weight")

    assert_same(build, data, lazy)


def test_raking_is_refused(lazy):
    with pytest.raises(ValueError, match="rows in memory"):
        CorrectedGLM.from_formula("y ~ x", lazy, Validation({"x": "truth"}))


def test_collinear_columns_and_categories_that_differ_by_partition(data, lazy):
    def build(rows):
        return PenalizedGLM.from_formula("y ~ z1 + twin + z2 + region", rows)

    lazy = lazy.assign(twin=lazy.z1 * 2 + 1e6, region=lazy.region.astype("category"))
    assert_same(build, lazy.compute(), lazy, penalty=None)


def test_results_that_need_no_rows(data, lazy, tmp_path):
    expected, found = assert_same(riv, data, lazy)
    np.testing.assert_allclose(found.naive().params, expected.naive().params, rtol=1e-8)
    np.testing.assert_allclose(found.path.params, expected.path.params, rtol=1e-5, atol=1e-7)
    spread = lazy.map_partitions(found.predict, meta=(None, float)).compute()
    np.testing.assert_allclose(spread, expected.predict(data))
    found.save(tmp_path / "fit")
    np.testing.assert_allclose(load(tmp_path / "fit").predict(data), expected.predict(data))


def test_results_that_need_rows_refuse(lazy):
    results = riv(lazy).fit()
    for method in (
        lambda: results.fittedvalues,
        lambda: results.resid,
        lambda: results.predict(lazy),
        results.bootstrap,
        results.sensitivity,
        lambda: results.model.fit(criterion="cv"),
    ):
        with pytest.raises(ValueError, match="Dask DataFrame"):
            method()


@pytest.mark.parametrize(
    "build",
    [
        lambda rows: PenalizedGLM.from_formula("sick ~ x", rows, family="binomial"),
        lambda rows: SIMEX.from_formula("y ~ x", rows, Known(var={"x": 0.2})),
        lambda rows: PenalizedGLM.from_formula("y ~ center(x)", rows),
        lambda rows: PenalizedGLM.from_formula("y ~ x", rows, weights=rows.weight),
        lambda rows: PenalizedGLM(rows.y, rows[["x"]]),
        lambda rows: riv(rows, "y ~ x * z1 | w1 + z1"),
    ],
)
def test_refusals_name_dask(lazy, build):
    with pytest.raises((ValueError, TypeError), match="Dask DataFrame"):
        build(lazy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"site": "one"}, "one cluster"),
        ({"weight": -1.0}, "negative"),
        ({"z1": np.nan}, "no complete rows"),
        ({"z3": np.inf}, "z3 is not finite"),
        ({"y": 1.0}, "only one value"),
    ],
)
def test_bad_data_are_refused_as_in_memory(lazy, change, message):
    with pytest.raises(ValueError, match=message):
        riv(lazy.assign(**change), **ROWS)


@pytest.mark.parametrize(
    "edit",
    [
        lambda part: part.assign(x=part.x.mask(part.index == 777, np.nextafter(part.x, 99))),
        lambda part: part.assign(w1=part.w1.to_numpy()[::-1]),
        lambda part: part.assign(w1=part.w2, w2=part.w1),
        lambda part: part.assign(site=part.site.mask(part.index == 777, "new")),
        lambda part: part[:-1],
    ],
)
def test_a_later_pass_notices_any_change(data, edit, tmp_path):
    def write(rows, number):
        rows.to_pickle(tmp_path / str(number))
        return tmp_path / str(number)

    source = dd.from_map(pd.read_pickle, [write(data[:450], 0), write(data[450:], 1)])
    results = riv(source, "y ~ [x ~ w1 + w2]", groups="site").fit()
    write(data[450:][::-1].assign(z3=0.0), 1)
    np.testing.assert_allclose(results.model.fit().bse, results.bse)
    write(edit(data[450:]), 1)
    for late in results.model.fit, results.naive:
        with pytest.raises(ValueError, match="no longer holds the rows"):
            late()
