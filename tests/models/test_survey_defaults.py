"""Default intervals, tests and selection where a design's own variance is poor."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from mepenal import PenalizedGLM, Surv


def paired(rng, strata, size=30):
    """The rows of two PSUs a stratum, as a model's keywords."""
    unit = np.arange(2 * strata).repeat(size)
    return {"strata": unit // 2, "groups": unit, "weights": rng.lognormal(0, 0.5, len(unit))}


def test_a_rare_exposure_is_covered():
    rng, missed = np.random.default_rng(0), []
    for _ in range(300):
        x = 1.0 * (rng.permutation(600) < 6)
        results = PenalizedGLM(rng.normal(size=600), x, **paired(rng, 10)).fit(penalty=None)
        missed.append(results.pvalues["x1"] < 0.05)
    assert 0.01 < np.mean(missed) < 0.08


def test_intervals_keep_the_gain_of_stratification():
    rows = paired(rng := np.random.default_rng(1), 20)
    y, x = rows["strata"] + rng.normal(size=1200), rng.normal(size=1200)
    model = PenalizedGLM(y, x, **rows)
    fits = model.fit(penalty=None), model.fit(penalty=None, cov_type="cluster")
    default, conventional = (np.ptp(fit.conf_int().iloc[0]) for fit in fits)
    assert conventional <= default < 1.1 * conventional


def test_a_slope_between_psus_is_covered_when_the_strata_are_fitted():
    rng, missed = np.random.default_rng(2), []
    for _ in range(60):
        data = pd.DataFrame(paired(rng, 10, 10))
        data["x"], data["y"] = rng.normal(size=20)[data.groups], rng.normal(size=200)
        rows = {role: role for role in ("strata", "groups", "weights")}
        results = PenalizedGLM.from_formula("y ~ x + C(strata)", data, **rows).fit(penalty=None)
        missed.append(not results.pvalues["x"] > 0.05)
    assert np.mean(missed) < 0.15


@pytest.mark.parametrize(("strata", "dense"), [(8, 8), (30, 4)])
def test_joint_tests_keep_their_size(strata, dense):
    """Most of the subpopulation lies in the `dense` strata."""
    rng, rejected = np.random.default_rng(3), []
    for _ in range(300):
        rows = paired(rng, strata, 60)
        count = len(rows["groups"])
        subset = rng.random(count) < np.where(rows["strata"] < dense, 0.9, 0.03)
        model = PenalizedGLM(
            rng.normal(size=count), rng.normal(size=(count, 5)), subset=subset, **rows
        )
        rejected.append(model.fit(penalty=None).wald_test(np.eye(6)[1:]).pvalue < 0.05)
    assert 0.005 < np.mean(rejected) < 0.085


def test_the_test_of_proportional_hazards_keeps_its_size_and_has_power():
    rng, pvalues = np.random.default_rng(4), []
    for shape in [1.0] * 80 + [3.0]:
        rows, x = paired(rng, 10), rng.integers(2, size=(600, 6))
        rows["weights"] **= 2
        time = rng.exponential(size=600) ** np.where(x[:, 0], 1 / shape, 1)
        results = PenalizedGLM(Surv(time, time < 2), x, "cox", **rows).fit(penalty=None)
        pvalues.append(results.test_proportional_hazards().pvalue["(global)"])
    assert np.mean(np.array(pvalues[:-1]) < 0.05) < 0.09
    assert pvalues[-1] < 0.01


def clear_effect(rng, **rows):
    x = rng.normal(size=(1200, 2))
    return PenalizedGLM(0.25 * x[:, 0] + rng.normal(size=1200), x, **rows).fit()


@pytest.mark.parametrize("two_way", [False, True])
def test_replicates_select_as_new_samples_would(two_way):
    rows = paired(rng := np.random.default_rng(5), 20)
    rows = {"groups": [rows["groups"], np.arange(1200) % 5]} if two_way else rows
    shares = clear_effect(rng, **rows).bootstrap(40, progress=False).selection_frequency
    assert shares["x1"] > 0.9
    assert shares["x2"] < 0.5


@pytest.mark.parametrize("two_way", [False, True])
def test_a_resample_estimates_the_variance_of_the_sample(two_way):
    rows = paired(rng := np.random.default_rng(6), 40)
    ways = [rows["groups"], np.arange(2400) % 30]
    y = rng.normal(size=2400) + 0.3 * rng.normal(size=80)[ways[0]]
    model = PenalizedGLM(y, rng.normal(size=2400), **({"groups": ways} if two_way else rows))
    sampling, scores = model.fit(penalty=None).sampling, y - y.mean()
    cells = np.bincount(sampling.groups, scores)[:, None]
    design, found = sampling.clustering, []
    for _ in range(200):
        kept = (weights := design.draw(rng)).nonzero()[0]
        drawn, sums = design.take(kept).redrawn(design.rank), (cells * weights[:, None])[kept]
        found.append(drawn.total(np.arange(len(kept)), sums, lambda v: np.sum(v**2)))
    ways = ways if two_way else ways[:1]
    squares = [np.sum(np.bincount(way, scores) ** 2) for way in ways]
    assert_allclose(np.mean(found), sum(squares) - two_way * np.sum(cells**2), rtol=0.1)


def test_a_subpopulation_in_one_psu_of_each_stratum_still_selects():
    rows = paired(rng := np.random.default_rng(7), 20)
    assert clear_effect(rng, subset=rows["groups"] % 2 == 0, **rows).selected == ["x1"]


def test_a_reference_with_no_columns_limits_nothing():
    rng = np.random.default_rng(8)
    time, x = rng.exponential(size=60), rng.normal(size=(60, 80))
    assert PenalizedGLM(Surv(time, time < 1), x, "cox").fit().selected == []


def test_a_survival_band_holds_the_jackknife_of_a_rare_exposure():
    rng = np.random.default_rng(0)
    x, outcome = 1.0 * (rng.permutation(600) < 6), Surv(rng.exponential(size=600), np.ones(600))
    model = PenalizedGLM(outcome, pd.DataFrame({"x": x}), "cox", **paired(rng, 10))
    fits = model.fit(None), model.fit(None, cov_type="cluster")
    bands = (fit.survival({"x": 1}, 0.7).summary_frame().iloc[0, -2:] for fit in fits)
    default, conventional = map(np.ptp, bands)
    assert default > 1.2 * conventional
