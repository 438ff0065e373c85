"""What must hold for every estimator that corrects for a known error."""

import pickle
from contextlib import suppress

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mepenal import (
    SIMEX,
    Calibration,
    CorrectedGLM,
    OrthogonalQuantile,
    PenalizedGLM,
    compare,
    simulate,
)
from mepenal.errors import Berkson, Known, Reliability, Replicates
from mepenal.exceptions import EstimationError, IdentificationError, SeparationWarning

KNOWN = Known({"x": 0.5})
ESTIMATORS = {
    "least squares": (CorrectedGLM, "gaussian", {}),
    "corrected score": (CorrectedGLM, "poisson", {}),
    "conditional score": (CorrectedGLM, "binomial", {}),
    "semiparametric": (CorrectedGLM, "binomial", {"method": "semiparametric"}),
    "quantile": (OrthogonalQuantile, "gaussian", {"tau": 0.7}),
    "linear simex": (SIMEX, "gaussian", {"draws": 10}),
    "poisson simex": (SIMEX, "poisson", {"draws": 10}),
}
QUICK = [name for name in ESTIMATORS if name != "semiparametric"]


def build(name, formula, data, errors=KNOWN, **keywords):
    model, family, settings = ESTIMATORS[name]
    return model.from_formula(formula, data, errors, family=family, **settings, **keywords)


def family(name):
    return ESTIMATORS[name][1]


@pytest.mark.parametrize("name", ESTIMATORS)
def test_selects_the_true_terms_and_refits_them(name, noisy):
    data = noisy(family(name))
    chosen = build(name, "y ~ x + z + u", data).fit()
    direct = build(name, "y ~ x + z", data).fit(penalty=None)
    assert chosen.selected == ["x", "z"]
    assert_allclose(chosen.params[:3], direct.params, rtol=1e-6)
    assert_allclose(chosen.given_selection().bse[:3], direct.given_selection().bse, rtol=1e-4)
    assert_allclose(chosen.bse[:3], chosen.model.fit(penalty=None).bse[:3], rtol=1e-4)


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize("formula", ["y ~ x + z + u", "y ~ x * z + u"])
def test_units_and_shifts_change_nothing(name, formula, noisy):
    data = noisy(family(name), n=400, slope=1, var=0.2, product=0.5 * ("*" in formula))
    moved = data.assign(
        x=data.x * 1e-8 + 2e-5, z=data.z + (1e6 if "*" in formula else 1e9), u=data.u * 1e8
    )
    errors = Reliability({"x": 0.85})
    before, after = (build(name, formula, d, errors).fit(keep="u") for d in (data, moved))
    assert before.selected == after.selected
    assert_allclose(after.fittedvalues, before.fittedvalues, rtol=1e-3, atol=1e-3)
    assert after.tvalues.iloc[-1] == pytest.approx(before.tvalues.iloc[-1], abs=1e-3)


@pytest.mark.parametrize("name", ["least squares", "quantile", "linear simex"])
@pytest.mark.parametrize("unit", [1e-8, 1e8])
def test_the_unit_and_origin_of_a_gaussian_outcome_change_nothing(name, unit, noisy):
    data = noisy(n=400)
    before = build(name, "y ~ x + z + u", data).fit()
    after = build(name, "y ~ x + z + u", data.assign(y=(data.y + 1e6) * unit)).fit()
    assert_allclose(after.params[1:] / unit, before.params[1:], rtol=1e-6)
    assert_allclose(after.bse / unit, before.bse, rtol=1e-5)


@pytest.mark.parametrize("name", [name for name in QUICK if "simex" not in name])
def test_weights_act_as_repeated_rows(name, noisy):
    data = noisy(family(name), n=500).assign(w=np.arange(500) % 3 + 1)
    errors = Replicates({"x": ["first", "again"]}, drift=False)
    # Least squares counts the rows that z uses up, and copies of a row are more rows than it is.
    formula = "y ~ x" if name == "least squares" else "y ~ x + z"
    weighted = build(name, formula, data.drop(columns="x"), errors, weights="w")
    repeated = build(name, formula, data.drop(columns="x").loc[data.index.repeat(data.w)], errors)
    tolerance = 0.02 if name == "quantile" else 1e-7  # Its loss has many nearly equal minima.
    assert_allclose(
        weighted.fit(penalty=None).params, repeated.fit(penalty=None).params, atol=tolerance
    )


@pytest.mark.parametrize("name", [name for name in QUICK if "simex" not in name])
def test_copies_of_a_row_in_one_cluster_add_nothing(name, noisy):
    data, errors = noisy(family(name), n=500), Reliability({"x": 0.7})
    once = build(name, "y ~ x + z", data, errors).fit(penalty=None, cov_type="HC0")
    copies = data.assign(g=data.index).loc[data.index.repeat(3)]
    clustered = build(name, "y ~ x + z + u", copies, errors, groups="g").fit().given_selection()
    assert clustered.selected == ["x", "z"]
    assert_allclose(clustered.bse[:3], once.bse, rtol=0.15 if name == "quantile" else 0.005)


@pytest.mark.parametrize("name", QUICK)
def test_an_offset_moves_its_coefficient(name, noisy):
    data = noisy(family(name), n=400)
    plain = build(name, "y ~ x + z", data).fit(penalty=None)
    moved = build(name, "y ~ x + z", data, offset=0.25 * data.z).fit(penalty=None)
    assert_allclose(
        moved.params + np.array([0, 0, 0.25]), plain.params, atol=5e-3 if "simex" in name else 1e-7
    )


@pytest.mark.parametrize("name", [name for name in ESTIMATORS if name != "quantile"])
def test_no_error_gives_the_naive_fit(name, noisy):
    fit = build(name, "y ~ x + z", noisy(family(name)), Known({"x": 0})).fit(penalty=None)
    assert_allclose(fit.params, fit.naive().params, rtol=1e-6)
    assert_allclose(fit.bse, fit.naive().bse, rtol=1e-5)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_an_error_that_leaves_no_variance_is_refused(name, noisy):
    data = noisy(family(name))
    with pytest.raises(IdentificationError, match=r"of x .* reliability of -0\.\d"):
        build(name, "y ~ x + z", data, Known({"x": 2})).fit()
    with pytest.raises(IdentificationError, match="given the exact columns"):
        build(name, "y ~ x + true", data, Known({"x": 0.7})).fit()
    with pytest.raises(ValueError, match="Use Calibration"):
        build(name, "y ~ x + z", data, Berkson({"x": 0.5})).fit()


@pytest.mark.parametrize("name", ["least squares", "conditional score", "linear simex"])
@pytest.mark.parametrize(
    "keywords",
    [{"penalty": p} for p in ("mcp", "lasso", "adaptive_lasso", "elastic_net", "bridge", "dantzig")]
    + [{"penalty": "sequential_lasso"}, {"refit": False}, {"alpha": 0.03}]
    + [{"criterion": c} for c in ("aic", "ebic", "gcv", "cp", "cv")],
    ids=str,
)
def test_every_penalty_and_criterion_finds_the_true_terms(name, keywords, noisy):
    fit = build(name, "y ~ x + z + u", noisy(family(name), slope=1)).fit(**keywords)
    assert {"x", "z"} <= set(fit.selected)
    assert abs(fit.params["x"] - 1) < 3 * fit.bse["x"]


@pytest.mark.parametrize("name", QUICK)
def test_a_vanishing_penalty_gives_the_full_fit_and_its_errors(name, noisy):
    model = build(name, "y ~ x + z + u", noisy(family(name)))
    full, ridge = model.fit(penalty=None, cov_type="HC0"), model.fit(penalty="ridge", alpha=1e-9)
    assert_allclose(ridge.params, full.params, rtol=1e-5)
    assert_allclose(ridge.bse, full.bse, rtol=1e-5)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_an_idle_mismeasured_variable_can_leave(name, noisy):
    data = noisy(family(name), slope=0)
    fit = build(name, "y ~ x + z", data).fit(protect=False).given_selection()
    assert fit.selected == ["z"]
    if name != "quantile":
        naive = PenalizedGLM.from_formula("y ~ z", data, family=family(name)).fit(penalty=None)
        assert_allclose(fit.bse[["Intercept", "z"]], naive.given_selection().bse, rtol=1e-4)


@pytest.mark.parametrize("name", QUICK)
def test_the_results_methods_work(name, noisy):
    data = noisy(family(name), n=400, slope=1).assign(copy=lambda d: 2 * d.z)
    fit = build(name, "y ~ x + z + copy + u", data, Reliability({"x": 0.7})).fit()
    assert "copy" in fit.summary().as_text()
    assert fit.path.params.shape[1] == 5
    assert "Reliability" in str(fit.summary())
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict(data), fit.fittedvalues)
    assert "naive" in str(compare({"naive": fit.naive(), "corrected": fit}))
    exact = fit.model.with_reliability({"x": 1}).fit(penalty=None)
    assert abs(exact.params["x"]) < 0.8 * abs(fit.params["x"])
    assert "Reliability of x" in str(fit.sensitivity(values=[0.7, 0.9, 1]).summary())
    assert "x" in str(fit.bootstrap(5).summary())


@pytest.mark.parametrize("model", [CorrectedGLM, SIMEX])
def test_separation_is_named(model, noisy):
    data = noisy("binomial", n=300).assign(flag=lambda d: d.y * (d.u > 0))
    with pytest.warns(SeparationWarning, match="flag"):
        fit = model.from_formula("y ~ x + flag", data, KNOWN, family="binomial").fit()
    assert not fit.converged
    assert fit.params.isna().all()


@pytest.mark.parametrize("model", [Calibration, CorrectedGLM])
def test_a_modifier_with_no_term_can_use_up_the_variance(model, noisy):
    data = noisy("binomial").assign(proxy=lambda d: d.x + 0.3 * d.u)
    errors = Known({"x": 0.3}, dist="laplace")
    with pytest.raises(IdentificationError, match="no variance left"):
        model.from_formula("y ~ x + x:proxy", data, errors, family="binomial").fit(None)


def test_a_large_correction_does_not_hide_a_term():
    # Here the Wald test alone accepts zero for x in a third of samples.
    found = []
    for seed in range(10):
        draw = simulate.design("L1", n=1000)(seed)
        fit = SIMEX(draw.endog, draw.observed, Known({"x1": 5}), family="binomial", draws=20)
        with suppress(EstimationError):  # So large an error sometimes leaves a pole.
            found.append({"x1", "x2", "x5"} <= set(fit.fit().selected))
    assert len(found) >= 6
    assert all(found)


def test_what_makes_no_sense_is_refused(noisy):
    data = noisy("binomial", n=300)
    with pytest.raises(TypeError, match=r"mepenal\.errors"):
        CorrectedGLM.from_formula("y ~ x", data, {"x": 0.5})
    with pytest.raises(TypeError, match="'draws'"):
        CorrectedGLM.from_formula("y ~ x", data, KNOWN, draws=10)
    with pytest.raises(ValueError, match="model-based"):
        build("quantile", "y ~ x", data).fit(cov_type="nonrobust")
    with pytest.raises(ValueError, match="model-based"):
        build("corrected score", "y ~ x", data).fit(cov_type="nonrobust")
    rng = np.random.default_rng(0)
    with pytest.raises(EstimationError, match="too many for 40 rows"):
        SIMEX(rng.normal(size=40), rng.normal(size=(40, 60)), Known({"x1": 0.1})).fit()


@pytest.mark.parametrize("model", [SIMEX, OrthogonalQuantile])
def test_a_level_with_one_row_neither_stops_selection_nor_wins_it(model):
    rng = np.random.default_rng(0)
    true, exact, error, noise = rng.normal(size=(4, 300))
    data = {"x": true + error / 2, "a": exact, "y": true + exact + noise}
    data["g"] = ["lone", *rng.choice(["p", "q"], 299)]
    results = model.from_formula("y ~ x + a + g", data, Known({"x": 0.25})).fit(protect=False)
    assert results.selected == ["x", "a"]


@pytest.mark.parametrize("name", QUICK)
def test_selects_among_more_columns_than_clusters(name, noisy):
    data = noisy(family(name), n=2000)
    model = build(name, "y ~ x * z * u", data, groups=data.index % 6)
    results = model.fit()
    assert {"x", "z"} <= set(results.selected)
    assert_allclose(results.bse["x"], model.fit(None).bse["x"], rtol=0.2)


def test_a_cluster_s_own_noise_does_not_win_selection():
    chosen = []
    for seed in range(20):
        rng, groups = np.random.default_rng(seed), np.arange(1200) % 8
        true, error, noise = rng.normal(size=(3, 1200))
        shared = rng.normal(size=(8, 2))[groups]
        columns = np.column_stack([true + error / 2, shared[:, 0], rng.normal(size=(1200, 8))])
        model = Calibration(
            true + shared[:, 1] + noise, columns, Known({"x1": 0.25}), groups=groups
        )
        chosen.append("x2" in model.fit(protect=False).selected)
    assert np.mean(chosen) < 0.25
