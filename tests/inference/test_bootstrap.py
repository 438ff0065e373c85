import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

from mepenal import RIV, PenalizedGLM, simulate
from mepenal.exceptions import EstimationError, UnstableEstimateWarning


def model(n=400, weights=None, **changes):
    draw = simulate.MeasurementError(n=n, z_params=(1, 0, 0.15), **changes)(3)
    data = draw.endog, draw.exog, draw.mismeasured, draw.instruments
    return RIV(*data, draw.family, groups=draw.groups, weights=weights)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"clusters": 80},
        {"weights": np.linspace(0.1, 3, 400) ** 2},
        {"family": "binomial", "n": 2000},
    ],
    ids=["rows", "clusters", "weights", "logit"],
)
def test_spread_agrees_with_the_sandwich(changes):
    results = model(**changes).fit(penalty=None)
    assert_allclose(results.bootstrap(120).bse, results.bse, rtol=0.25)


def test_selection_is_repeated():
    found = model().fit().bootstrap(100)
    shares = found.selection_frequency
    assert shares["x1"] == shares["z1"] == 1
    assert 0 < shares["z3"] < 1
    assert_allclose(shares, (found.params != 0).mean())
    assert "100, of which 0 failed" in str(found.summary())


def test_intervals_hold_the_percentiles_and_those_with_all_terms():
    whole, found = model().fit(penalty=None).conf_int(0.1), model().fit().bootstrap(40)
    own, plain = found.results.conf_int(0.1), found.params.quantile([0.05, 0.95]).T
    assert own[0].isna().any()
    ends = np.array([own, plain, whole])
    assert_allclose(found.conf_int(0.1)[0], np.nanmin(ends[..., 0], axis=0))
    assert_allclose(found.conf_int(0.1)[1], np.nanmax(ends[..., 1], axis=0))


def test_a_dropped_term_among_many_gets_no_interval_of_zero_width():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 80))
    results = PenalizedGLM(2 * x[:, 0] + rng.normal(size=60), x).fit()
    lower, upper = results.bootstrap(10).conf_int().to_numpy().T
    assert lower[1] < 2 < upper[1]
    assert np.isnan(lower).sum() > 60
    assert not (lower == upper).any()


def test_copies_of_a_row_share_a_fold():
    rng = np.random.default_rng(0)
    results = PenalizedGLM(rng.normal(size=100), rng.normal(size=(100, 30))).fit(criterion="cv")
    # With copies on both sides of a split, about a third of these pure-noise terms are kept.
    assert results.bootstrap(12).selection_frequency.iloc[1:].mean() < 0.15


def test_the_seed_alone_sets_the_numbers():
    from distributed import Client

    loopback = {
        "host": "127.0.0.1",
        "protocol": "tcp://",
        "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    }
    results = model(clusters=40).fit()
    serial = results.bootstrap(12, rng=5).params
    assert_frame_equal(results.bootstrap(12, n_jobs=2, rng=5).params, serial)
    with (
        Client(processes=False, n_workers=2, dashboard_address=None, **loopback),
        joblib.parallel_config(backend="dask"),
    ):
        assert_frame_equal(results.bootstrap(12, n_jobs=2, rng=5).params, serial)
    with joblib.parallel_config(backend="multiprocessing"):
        assert_frame_equal(results.bootstrap(12, n_jobs=2, rng=5).params, serial)
    assert not results.bootstrap(12, rng=6).params.equals(serial)


def test_failed_replicates_are_counted():
    x = np.arange(20.0)
    y = (x > 9.5).astype(float)
    y[[9, 10]] = 1, 0
    results = PenalizedGLM(y, x, "binomial").fit(penalty=None)
    with pytest.warns(UnstableEstimateWarning, match="replicates failed"):
        found = results.bootstrap(30)
    assert 0 < found.n_failed == 30 - len(found.params)
    assert f"of which {found.n_failed} failed" in str(found)


def test_a_column_that_a_resample_lacks_is_unknown_and_not_zero():
    rng = np.random.default_rng(0)
    rare = (np.arange(60) < 2).astype(float)
    results = PenalizedGLM(10 * rare + rng.normal(size=60), rare).fit(penalty=None)
    found = results.bootstrap(100)
    assert found.params["x1"].isna().any()
    assert found.conf_int().loc["x1", 0] > 5


@pytest.mark.filterwarnings("ignore::mepenal.exceptions.ConvergenceWarning")
def test_refusals():
    x = np.arange(20.0)
    with pytest.raises(EstimationError, match="converged"):
        PenalizedGLM(x > 9, x, "binomial").fit(penalty=None).bootstrap(10)
    with pytest.raises(ValueError, match="positive integer"):
        model().fit().bootstrap(0)


def test_weak_instruments_widen_the_percentiles():
    rng = np.random.default_rng(0)
    w, z, true, error, noise = rng.normal(size=(5, 200))
    true += 0.25 * w
    results = RIV(true + z + noise, z, true + error, w).fit(penalty=None)
    found, own = results.bootstrap(60), results.conf_int().to_numpy()
    plain = found.params.quantile([0.025, 0.975]).to_numpy().T
    assert (own[:, 1] > plain[:, 1]).any() or (own[:, 0] < plain[:, 0]).any()
    assert_allclose(found.conf_int()[0], np.minimum(plain[:, 0], own[:, 0]))
    assert_allclose(found.conf_int()[1], np.maximum(plain[:, 1], own[:, 1]))
    assert "widened" in str(found.summary())
