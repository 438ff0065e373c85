"""A rare level that predicts perfectly costs only its own rows and coefficient."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mepenal
from mepenal import RIV, CorrectedGLM, PenalizedGLM
from mepenal.errors import Known
from mepenal.exceptions import SeparationWarning
from mepenal.fitting.problem import Problem
from mepenal.selection.glm import GLMLoss
from mepenal.selection.options import Options

MODELS = {
    "plain": lambda data, family: PenalizedGLM.from_formula("y ~ x + z + u + site", data, family),
    "riv": lambda data, family: RIV.from_formula("y ~ z + u + site + [x ~ w]", data, family),
    "known": lambda data, family: CorrectedGLM.from_formula(
        "y ~ x + z + u + site", data, Known({"x": 0.25}), family=family
    ),
}


def draw(family, rare):
    rng = np.random.default_rng(0)
    true, z, u, first, second = rng.normal(size=(5, 600))
    eta = 0.7 * true + 0.6 * z
    y = rng.poisson(np.exp(eta)) if family == "poisson" else 1.0 * (rng.logistic(size=600) < eta)
    data = pd.DataFrame({"y": y, "x": true + first / 2, "w": true + second / 2, "z": z, "u": u})
    data["site"] = ["g", "h"] * 300
    data.loc[596:, ["site", "y"]] = rare, 0
    return data


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("rare", ["first", "last"])
@pytest.mark.parametrize("name", MODELS)
def test_the_fit_is_that_of_the_other_rows(name, rare, family):
    data = draw(family, rare)
    with pytest.warns(SeparationWarning, match="site.*other 596"):
        fit = MODELS[name](data, family).fit()
    rest = MODELS[name](data[:596], family).fit(keep="site")
    assert fit.converged
    assert_allclose(fit.params[["x", "z", "u"]], rest.params[["x", "z", "u"]], rtol=1e-4)
    assert_allclose(fit.bse[["x", "z"]], rest.bse[["x", "z"]], rtol=1e-4)
    assert fit.params.isna().sum() == (3 if rare == "first" else 1)
    assert "with all terms in" in str(fit.summary())


@pytest.mark.parametrize("rare", ["first", "last"])
def test_the_other_rows_have_predictions(rare, tmp_path):
    data = draw("binomial", rare)
    with pytest.warns(SeparationWarning):
        fit = MODELS["plain"](data, "binomial").fit()
    rest = MODELS["plain"](data[:596], "binomial").fit(keep="site")
    fit.save(tmp_path / "fit")
    for results in fit, mepenal.load(tmp_path / "fit"):
        found = results.get_prediction(data).summary_frame()
        assert_allclose(found["mean"][:596], rest.predict(), rtol=1e-4)
        assert found[:596].notna().all(axis=None)
        assert found[596:].isna().all(axis=None)


def test_the_bootstrap_gives_the_level_no_number():
    with pytest.warns(SeparationWarning):
        fit = MODELS["plain"](draw("binomial", "last"), "binomial").fit()
    replicates = fit.bootstrap(8, n_jobs=1, rng=0, progress=False)
    assert not replicates.n_failed
    assert replicates.params["site[T.last]"].isna().all()
    assert replicates.params["x"].between(0.2, 1).all()


def test_a_start_where_the_loss_is_already_flat_is_no_minimum():
    rng = np.random.default_rng(0)
    exog = np.c_[rng.normal(size=200), np.arange(200) < 40]
    model = PenalizedGLM(np.maximum(exog[:, 1], rng.random(200) < 0.5), exog, "binomial")
    problem = Problem.of(model.design, Options(None), model.family)
    loss = GLMLoss(problem.basis(), problem.outcome)
    start = loss.basis.coordinates(np.array([16.0, 0.0, 80.0, 0.0]))
    assert loss.columns_along(loss.minimize(np.arange(3), start).runaway).tolist() == [2]
