"""PenalizedGLM: consistency, coverage, overdispersion, separation and awkward columns."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from mepenal import PenalizedGLM
from mepenal import simulate as sim
from mepenal.exceptions import CovarianceWarning, EstimationError, SeparationWarning

FAMILIES = ["gaussian", "binomial", "poisson", "gamma"]


def mild(family, **keywords):
    return sim.MeasurementError(
        family=family, x_params=[0.3], z_params=[0.5, 0, 0, -0.4], **keywords
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_consistent_and_covers(family):
    draw = mild(family, n=30_000)(0)
    results = PenalizedGLM(draw.endog, np.hstack([draw.latent, draw.exog]), family).fit()
    assert ((results.params != 0) == (draw.params != 0))[1:].all()
    assert np.nanmax(np.abs(results.params - draw.params) / results.bse) < 4
    scores = sim.run({family: mild(family, n=800)}, {"true": sim.error_free()}, 100, n_jobs=1)
    assert 0.90 < scores.query("metric == 'coverage'").value.iloc[0] < 0.99


def test_overdispersion_lets_in_no_false_terms():
    rng, sizes = np.random.default_rng(0), []
    for _ in range(20):
        exog = rng.normal(size=(500, 10))
        counts = rng.poisson(rng.gamma(1, np.exp(3 + 0.5 * exog[:, 0])))
        sizes.append(len(PenalizedGLM(counts, exog, "poisson").fit().selected))
    assert 1 <= np.mean(sizes) < 1.6


def test_huge_counts_let_in_few_false_terms_and_warn_of_their_standard_errors():
    false = 0
    for draw in map(sim.design("P2"), range(20)):
        model = PenalizedGLM(draw.endog, np.hstack([draw.latent, draw.exog]), "poisson")
        with pytest.warns(CovarianceWarning, match="few large counts"):
            false += len(model.fit(cov_type="HC0", protect=False).selected) - 3
    assert 0 <= false <= 10


def separated():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(300, 2)), columns=["a", "b"])
    data["rare"] = (np.arange(300) < 70).astype(int)
    data["event"] = (rng.random(300) < 0.5 + 0.3 * np.tanh(data.a)) & (data.rare == 0)
    data["count"] = rng.poisson(2, 300) * (1 - data.rare)
    return data.assign(split=data.b > 0.2)


@pytest.mark.parametrize("keywords", [{}, {"penalty": None}, {"refit": False}, {"criterion": "cv"}])
@pytest.mark.parametrize(
    ("outcome", "family", "culprit"),
    [("event", "binomial", "rare"), ("split", "binomial", "b"), ("count", "poisson", "rare")],
)
def test_separation_is_named_and_gives_no_huge_estimate(outcome, family, culprit, keywords):
    model = PenalizedGLM.from_formula(f"{outcome} ~ a + b + rare", separated(), family)
    with pytest.warns(SeparationWarning, match=f"perfectly by {culprit},"):
        results = model.fit(**keywords)
    assert not results.converged
    assert not abs(results.params[culprit]) > 10
    assert results.bse.isna().all()


def test_the_lasso_is_finite_under_separation():
    model = PenalizedGLM.from_formula("event ~ a + b + rare", separated(), "binomial")
    results = model.fit("lasso", alpha=0.02, refit=False)
    assert results.converged
    assert -10 < results.params["rare"] < 0


def test_a_cubic_in_the_year_keeps_its_digits():
    rng = np.random.default_rng(0)
    year = rng.integers(1990, 2021, 400).astype(float)
    endog = rng.normal(1e-3 * (year - 2005) ** 3)
    raw, centred = (
        PenalizedGLM(endog, np.c_[t, t**2, t**3]).fit(penalty=None) for t in (year, year - 2005)
    )
    assert_allclose(raw.params.iloc[3], centred.params.iloc[3], rtol=1e-8)
    assert_allclose(raw.bse.iloc[3], centred.bse.iloc[3], rtol=1e-8)


def test_an_exact_fit_selects_just_its_terms():
    exog = np.random.default_rng(0).normal(size=(50, 6))
    results = PenalizedGLM(2 + exog[:, 1] - 3 * exog[:, 4], exog).fit()
    assert_allclose(results.params, [2, 0, 1, 0, 0, -3, 0], atol=1e-10)
    assert results.selected == ["x2", "x5"]


@pytest.mark.parametrize("penalty", ["scad", "lasso", "elastic_net"])
def test_a_duplicate_among_many_columns_enters_once(penalty):
    rng = np.random.default_rng(0)
    exog = rng.normal(size=(80, 200))
    exog[:, 1] = exog[:, 0]
    results = PenalizedGLM(3 * exog[:, 0] + rng.normal(size=80), exog).fit(penalty)
    assert len({"x1", "x2"} & set(results.selected)) == 1
    assert results.params[["x1", "x2"]].sum() == pytest.approx(3, abs=0.5)
    with pytest.raises(EstimationError, match="Use a penalty"):
        results.model.fit(penalty=None)
