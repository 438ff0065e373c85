from collections import Counter
from types import SimpleNamespace

import joblib
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from pandas.testing import assert_frame_equal
from sklearn.metrics import matthews_corrcoef

from mepenal import simulate
from mepenal.exceptions import MepenalWarning


def sample_mean(rng):
    return simulate.Draw(rng.normal(2, 1, 25), params=[2.0])


def figure(scores, metric, term="all"):
    return scores[(scores.metric == metric) & (scores.term == term)].squeeze()


def rounded_least_squares():
    """Return a local function, which workers can unpickle without importing this file."""

    def fit(draw):
        exog = np.c_[np.ones(len(draw.endog)), draw.observed]
        params = np.linalg.lstsq(exog, draw.endog, rcond=None)[0]
        return params * (np.abs(params) > 0.2)

    return {"rounded": fit}


def test_scores_of_a_sample_mean_match_theory():
    ols = {"ols": lambda draw: sm.OLS(draw.endog, np.ones(25)).fit()}
    scores = simulate.run({"mean": sample_mean}, ols, 1000)
    expected = {"bias": 0, "mse": 0.04, "sd": 0.2, "se": 0.198, "coverage": 0.95}
    errors = {"bias": 0.2, "mse": 0.04 * 2**0.5, "sd": 0.2 / 2**0.5, "coverage": 0.218}
    for metric, value in expected.items():
        row = figure(scores, metric, "Intercept")
        assert abs(row.value - value) < 4 * row.mc_error
        if metric in errors:
            assert row.mc_error == pytest.approx(errors[metric] / 1000**0.5, rel=0.2)


def test_selection_metrics_match_scikit_learn():
    fits = simulate.replicate("G2", rounded_least_squares(), 40)["rounded"]
    real, kept = fits.truth[:, 1:] != 0, fits.params[:, 1:] != 0
    scores = fits.score()
    mcc = np.mean([matthews_corrcoef(*pair) for pair in zip(real, kept, strict=True)])
    assert figure(scores, "mcc").value == pytest.approx(mcc)
    assert figure(scores, "coverage").replications == 0


def test_metrics_worked_by_hand():
    nan = np.nan
    fits = simulate.Fits(
        names=("Intercept", "a", "b", "c"),
        truth=np.array([[1.0, 2, 1, 0]] * 2),
        params=np.array([[9.0, 2.5, 0, 1], [9, 0, 0, 0]]),
        bse=np.array([[1, 0.5, nan, 1], [1, nan, nan, nan]]),
        lower=np.array([[7, 1.5, nan, 0.5], [7, nan, nan, nan]]),
        upper=np.array([[11, 3.5, nan, 1.5], [11, nan, nan, nan]]),
        measures={},
        failures=Counter(stuck=2),
    )
    scores = fits.score("all")
    expected = {"fp": 0.5, "fn": 1.5, "pdr": 0.25, "fdr": 0.25, "size": 1, "mcc": -0.25}
    expected |= {"mse": 3.625, "coverage": 0.25, "exact": 0, "failed": 0.5}
    assert {metric: figure(scores, metric).value for metric in expected} == expected
    assert figure(scores, "coverage", "c").value == 0.5
    assert figure(scores, "se", "a").value == 0.5


def test_numbers_depend_on_the_seed_alone():
    estimators = rounded_least_squares()
    alone = simulate.run("G1", estimators, 21)
    assert_frame_equal(alone, simulate.run("G1", estimators, 21, n_jobs=2))
    together = simulate.run(["G2", "G1"], estimators, 21)
    assert_frame_equal(alone, together[together.design == "G1"].reset_index(drop=True))
    assert not alone.equals(simulate.run("G1", estimators, 21, seed=1))


def test_a_dask_cluster_gives_the_same_numbers():
    distributed = pytest.importorskip("distributed")
    estimators = rounded_least_squares()
    settings = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1"}
    with (
        distributed.LocalCluster(**settings, dashboard_address=None) as cluster,
        distributed.Client(cluster),
        joblib.parallel_config("dask"),
    ):
        remote = simulate.run("G1", estimators, 21, n_jobs=-1)
    assert_frame_equal(remote, simulate.run("G1", estimators, 21))


def test_failures_are_counted_and_left_out():
    def fragile(draw):
        if draw.endog[0] > 2:
            raise ValueError("too high")
        return [draw.endog[0]]

    estimators = {
        "fragile": fragile,
        "stuck": lambda draw: SimpleNamespace(params=[2.0], converged=False),
        "infinite": lambda draw: [np.inf],
    }
    with pytest.warns(MepenalWarning) as caught:
        scores = simulate.run({"mean": sample_mean}, estimators, 200)
    assert "too high" in str(caught[0].message)
    failed = figure(scores, "failed").value.tolist()
    assert failed == [pytest.approx(0.5, abs=0.12), 1, 1]
    assert figure(scores, "mean", "Intercept").replications == round(200 * (1 - failed[0]))
    assert simulate.table(scores, "failed", "mse").iloc[1].tolist() == ["1.000 (0.000)", ""]


def test_named_coefficients_and_own_measures():
    scores = simulate.run(
        {("G1", 10): simulate.design("G1", n=10)},
        {"fixed": lambda draw: pd.Series({"z4": 2.0, "x1": 1.0})},
        3,
        measures={"rows": lambda draw, result: len(draw.endog)},
    )
    shown = simulate.table(scores, "bias:x1", "bias:z1", "bias:z4", "rows", digits=1)
    assert shown.iloc[0].tolist() == ["-0.5 (0.0)", "-3.0 (0.0)", "0.0 (0.0)", "10.0 (0.0)"]


@pytest.mark.parametrize(
    ("designs", "estimator", "error", "message"),
    [
        ("G9", len, ValueError, "G1"),
        (sample_mean, len, TypeError, "label"),
        ({"mine": lambda rng: 1}, len, TypeError, "Draw"),
        ({"mine": lambda rng: simulate.Draw(np.ones(3), [1, 2])}, len, ValueError, "labels"),
        ("G1", lambda draw: [1, 2], TypeError, "9 coefficients"),
        ("G1", lambda draw: draw.misspelt, AttributeError, "misspelt"),
    ],
)
def test_mistakes_stop_the_run(designs, estimator, error, message):
    with pytest.raises(error, match=message):
        simulate.run(designs, {"mine": estimator}, 2)


@pytest.mark.parametrize("backend", ["multiprocessing", "threading", "sequential"])
def test_any_joblib_backend_gives_the_same_numbers(backend):
    estimators = {"first rows": lambda draw: draw.endog[: len(draw.params)]}
    with joblib.parallel_config(backend):
        found = simulate.run("G1", estimators, 21, n_jobs=2)
    assert_frame_equal(found, simulate.run("G1", estimators, 21))
