"""Selection may not move a coefficient far, and a claim must hold with all the terms in."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from mepenal import (
    RIV,
    SIMEX,
    Calibration,
    CorrectedGLM,
    ModifiedMoments,
    OrthogonalQuantile,
    PenalizedGLM,
    simulate,
)
from mepenal.errors import Known
from mepenal.exceptions import CovarianceWarning, WeakInstrumentWarning
from mepenal.variance.covariance import NoCovariance

COVARIATES = [f"z{j}" for j in range(12)]
TERMS = " + ".join(COVARIATES)
KNOWN, LAPLACE = Known({"x": 0.25}), Known({"x": 0.25}, dist="laplace")
MODELS = {
    "riv": lambda data: RIV.from_formula(f"y ~ [x ~ w] + {TERMS}", data),
    "clusters": lambda data: RIV.from_formula(f"y ~ [x ~ w] + {TERMS}", data, groups="group"),
    "logit": lambda data: RIV.from_formula(f"event ~ [x ~ w] + {TERMS}", data, "binomial"),
    "corrected": lambda data: CorrectedGLM.from_formula(f"y ~ x + {TERMS}", data, KNOWN),
    "simex": lambda data: SIMEX.from_formula(f"y ~ x + {TERMS}", data, KNOWN, draws=10),
    "calibration": lambda data: Calibration.from_formula(f"y ~ x + {TERMS}", data, KNOWN),
    "quantile": lambda data: OrthogonalQuantile.from_formula(f"y ~ x + {TERMS}", data, KNOWN),
    "moments": lambda data: ModifiedMoments.from_formula(f"y ~ x + {TERMS}", data, LAPLACE),
}


def confounded(seed, rows=500):
    """The exposure has no effect, and twelve confounders have small ones."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(rows, 12)), columns=COVARIATES)
    total = data.sum(axis=1)
    true, y = rng.normal(0.3 * total, 0.7), rng.normal(0.1 * total)
    x, w = rng.normal(true, 0.5, (2, rows))
    return data.assign(y=y, event=y > 0, x=x, w=w, true=true, group=np.arange(rows) % 50)


def distance(fit, whole, name="x"):
    return abs(fit.params[name] - whole.params[name]) / whole.bse[name]


@pytest.mark.parametrize("name", MODELS)
def test_the_limits_hold_and_intervals_hold_both_fits(name):
    broken = 0
    for seed in range(4):
        model = MODELS[name](confounded(seed))
        fit, free, whole = model.fit(), model.fit(protect=False), model.fit(penalty=None)
        tripped = distance(free, whole) > 1.5
        broken += tripped
        assert distance(fit, whole) <= (0.25 if tripped else 1.5)
        assert set(free.selected) <= set(fit.selected)
        assert max(distance(fit, whole, z) for z in COVARIATES) < np.sqrt(np.log(500 * 14**2)) + 0.2
        kept = ["Intercept", *fit.selected]
        assert_allclose(fit.bse[kept], whole.bse[kept], rtol=1e-3)
        for other in [whole, fit.given_selection()] if (fit.params == 0).any() else [whole]:
            wider = (fit.conf_int() - other.conf_int()).loc[kept] * [-1, 1]
            assert (wider > -1e-4).all(axis=None)
            assert (fit.pvalues[kept] > other.pvalues[kept] - 1e-4).all()
    assert broken


def test_an_exact_exposure_is_protected_by_name():
    models = [PenalizedGLM.from_formula(f"y ~ true + {TERMS}", confounded(s)) for s in range(3)]

    def furthest(**keywords):
        return max(distance(m.fit(**keywords), m.fit(penalty=None), "true") for m in models)

    assert furthest(protect=False) > 3
    assert max(furthest(protect="true"), furthest(keep="true")) <= 0.25
    assert min(furthest(), furthest(keep="true", protect="z0")) > 0.25


def test_the_summary_says_what_was_returned_and_why():
    model = MODELS["riv"](confounded(0))
    text = " ".join(str(model.fit().summary()).split())
    assert "Returned to the model, as the estimate of x would otherwise move too far: z" in text
    assert "Returned" not in str(model.fit(protect=False).summary())
    rng = np.random.default_rng(0)
    x, noise = np.linalg.qr(np.c_[np.ones(400), rng.normal(size=(400, 2))])[0].T[1:] * 20
    text = " ".join(str(PenalizedGLM(0.1 * x + noise, x).fit(protect="x1").summary()).split())
    assert "as a zero would be too far from the estimate without selection: x1." in text


@pytest.mark.parametrize("groups", [None, "group"])
@pytest.mark.parametrize("seed", range(4))
def test_origins_and_reference_levels_change_nothing(seed, groups):
    data = confounded(seed).assign(f=lambda d: np.digitize(d.z0 + d.z1 + d.z2, [-1, 0, 1]))
    formula = "y ~ [x + x:z3 ~ w + w:z3] + C(f) + (z3 + z4 + z5)**2 + z6 + z7 + z8"
    moved = data.assign(x=data.x + 30, z3=data.z3 - 50, z4=9 * data.z4 + 70, f=(data.f + 2) % 4)
    before, after = (RIV.from_formula(formula, d, groups=groups).fit() for d in (data, moved))
    assert before.selected == after.selected
    assert_allclose(after.fittedvalues, before.fittedvalues, atol=1e-6)
    if "x" in before.selected and "x:z3" not in before.selected:
        assert after.bse["x"] == pytest.approx(before.bse["x"])


def test_effects_nested_in_the_clusters_are_never_dropped():
    model = PenalizedGLM.from_formula("y ~ true + C(group)", confounded(0), groups="group")
    assert "C(group)[T.1]" in model.fit().selected


def test_a_term_within_an_instrument_is_never_dropped():
    data = confounded(0).assign(f=lambda d: d.group % 3)
    model = RIV.from_formula("y ~ C(f) + [x ~ w:C(f)]", data)
    assert "C(f)[T.1]" in model.fit().selected
    assert "C(f)[T.1]" not in model.fit(protect=False).selected


def test_naive_keeps_the_terms_unless_it_selects_again():
    draw = simulate.design("G1")(0)
    fit = simulate.riv()(draw)
    assert fit.naive().selected == fit.selected
    again = PenalizedGLM(draw.endog, draw.observed).fit(protect="x1")
    assert_allclose(fit.naive(reselect=True).params, again.params)
    assert len(again.selected) > len(fit.selected)


def test_with_no_reference_fit_there_are_no_errors():
    # The protected terms alone are more than half the rows.
    rng = np.random.default_rng(0)
    columns = rng.normal(size=(40, 60))
    with pytest.warns(CovarianceWarning, match="no standard errors that allow for the selection"):
        fit = PenalizedGLM(rng.normal(size=40), columns).fit(
            protect=[f"x{j + 1}" for j in range(25)], keep="x1"
        )
    assert fit.bse.isna().all()
    assert fit.given_selection().bse["x1"] > 0


def test_the_union_premium_is_not_the_pooled_one():
    data = pytest.importorskip("linearmodels.datasets.wage_panel").load()
    formula = "lwage ~ union + married + expersq + C(year) + C(nr)"
    fit = PenalizedGLM.from_formula(formula, data, groups="nr").fit()
    assert fit.params["union"] == pytest.approx(0.080, abs=0.005)  # Wooldridge, table 14.2.


@pytest.mark.parametrize("model", [SIMEX, Calibration, CorrectedGLM])
def test_a_dummy_on_two_rows_is_seldom_selected(model):
    # Its sandwich rests on one difference of residuals. Taken as it is, a third are selected.
    rng, settings, kept = np.random.default_rng(0), {"draws": 4} if model is SIMEX else {}, []
    for true, error, noise in rng.normal(size=(50, 3, 200)):
        data = {"y": true + noise, "x": true + error / 2, "rare": 1.0 * (np.arange(200) < 2)}
        fit = model.from_formula("y ~ x + rare", data, KNOWN, **settings).fit()
        kept.append("rare" in fit.selected)
    assert np.mean(kept) <= 0.1


@pytest.mark.parametrize("kind", ["clusters", "corrected", "calibration"])
def test_the_penalty_supplies_the_candidates(kind):
    # A proxy for two columns leads the path. Penalties differ in when they let those in.
    rng, differ = np.random.default_rng(0), 0
    for _ in range(20):
        z = rng.normal(size=(200, 8))
        z[:, [5, 6]] = 0.7 * (z[:, [1, 3]] + z[:, [2, 4]]) + 0.3 * z[:, [5, 6]]
        y, x = rng.normal(0.3 * z[:, 1:5].sum(axis=1)), np.c_[rng.normal(z[:, 0], 0.2), z[:, 1:]]
        if kind == "clusters":
            model = PenalizedGLM(y, z, groups=np.arange(200) // 2)
        else:
            model = {"corrected": CorrectedGLM}.get(kind, Calibration)(y, x, Known({"x1": 0.04}))
        differ += model.fit("lasso").selected != model.fit("mcp").selected
    assert differ


def test_the_header_says_when_the_penalty_did_not_choose():
    draw = simulate.design("P2")(0)
    fit = PenalizedGLM(draw.endog, draw.error_free, "poisson").fit()
    assert "unused: BIC chose by backward elimination" in str(fit.summary())


def test_few_terms_return_where_the_first_stage_moves_with_them():
    # In this sample, trusting the predicted moves with no refit returns all sixteen controls.
    draw = simulate.design("wide", n_exact=300)(0)
    fit = simulate.riv()(draw)
    assert 0 < len(fit.selected) - len(fit.model.fit(protect=False).selected) <= 8


@pytest.mark.parametrize("name", ["riv", "clusters", "corrected"])
def test_errors_that_are_put_off_are_those_found_at_once(name):
    model = MODELS[name](confounded(1))
    late = model.fit(protect=False)
    params = late.params
    assert late._found.cov is None
    assert late._found.reference is None
    prompt = model.estimate(model.design, late.options)
    for fit in pickle.loads(pickle.dumps(late)), late:
        assert_allclose(fit.estimate.reference.cov.matrix, prompt.reference.cov.matrix)
        assert_allclose(fit.estimate.params, params)


def test_a_warning_about_the_coefficients_is_not_put_off():
    data = confounded(0).assign(w=lambda d: d.w + np.random.default_rng(9).normal(0, 15, len(d)))
    with pytest.warns(WeakInstrumentWarning):
        MODELS["riv"](data).fit(protect=False, keep="x")


def test_a_warning_about_the_errors_comes_with_them(monkeypatch):
    def refuse(*_):
        raise NoCovariance("the fit is singular")

    monkeypatch.setattr("mepenal.fitting.fit.covariance", refuse)
    fit = MODELS["riv"](confounded(0)).fit(protect=False)
    with pytest.warns(CovarianceWarning, match="no standard errors"):
        assert fit.bse.isna().all()
