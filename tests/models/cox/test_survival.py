import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mepenal
from mepenal import CorrectedGLM, PenalizedGLM, Surv, errors, simulate

FORMULA = "Surv(time, event) ~ x1 + z1 + strata(site)"
NEW = pd.DataFrame({"x1": [0.0, 1.0], "z1": [0.5, -1.0], "site": [0, 2]}, ["low", "high"])


def cox(formula, data, **keywords):
    return PenalizedGLM.from_formula(formula, data, "cox", **keywords).fit(penalty=None)


@pytest.mark.parametrize("case", ["plain_efron", "plain_breslow", "weights_efron", "all_efron"])
def test_curves_residuals_and_concordance_match_r(flchain, from_r, case):
    r = from_r["flchain"]["coxph"][case]
    fit = cox(r["formula"], flchain, ties=r["ties"], weights=r["weights"])
    assert_allclose(fit.resid[:5], r["martingale_first5"], rtol=1e-6)
    if "times" in r:
        assert_allclose(fit.survival(flchain[:1], r["times"]), [r["survival_first_row"]], rtol=1e-6)
        assert fit.concordance() == pytest.approx(r["concordance"])


def test_concordance_counts_the_pairs_at_risk_within_strata(cohort):
    data = cohort.assign(time=cohort.time.round(1) + 1, entry=cohort.time.round(1) // 0.2 * 0.25)
    data = data.assign(x1=data.x1.round(), weight=1 + data.index % 3).query("entry < time")
    fit = cox("Surv(entry, time, event) ~ x1 + strata(site)", data, weights="weight")
    time, event, entry, x, site, w = data[
        ["time", "event", "entry", "x1", "site", "weight"]
    ].values.T
    later = (time > time[:, None]) | (time == time[:, None]) & (event == 0)
    pairs = np.outer(w * event, w) * later * (entry < time[:, None]) * (site == site[:, None])
    agree = (np.sign(x[:, None] - x) + 1) / 2
    assert fit.concordance() == pytest.approx((pairs * agree).sum() / pairs.sum())


@pytest.mark.parametrize("corrected", [False, True])
def test_a_curve_s_error_agrees_with_the_jackknife(cohort, corrected):
    cohort = cohort.assign(group=cohort.index // 20)
    cohort["time"] *= np.exp(np.sin(cohort.group))  # A frailty, which the model's error would miss.

    def fit(data, **rows):
        if not corrected:
            return cox(FORMULA, data, **rows)
        known = errors.Reliability({"x1": 0.8})
        return CorrectedGLM.from_formula(FORMULA, data, known, family="cox", **rows).fit(None)

    parts = [np.ravel(fit(cohort[cohort.group != g]).survival(NEW, [0.2, 0.4])) for g in range(30)]
    frame = fit(cohort, groups="group").survival(NEW, [0.2, 0.4]).summary_frame()
    assert_allclose(frame.se, np.sqrt(29 * np.var(parts, axis=0)), rtol=0.12)
    assert ((frame.lower < frame.survival) & (frame.survival < frame.upper)).all()


def test_curves_start_at_one_and_are_unknown_past_the_data(cohort):
    fit = cox(FORMULA, cohort)
    frame = fit.survival(NEW.assign(x1=[0, np.nan]), [0, 5]).summary_frame()
    assert frame.loc["low", 0].tolist() == [1, 0, 1, 1]
    assert frame[1:].isna().all(axis=None)
    with pytest.raises(ValueError, match="0 or more"):
        fit.survival(NEW, -1)
    with pytest.raises(ValueError, match="not among the model's"):
        fit.survival(NEW.assign(site=9), 0.5)
    with pytest.raises(ValueError, match="for a Cox model"):
        PenalizedGLM.from_formula("time ~ x1", cohort).fit().survival(NEW, 1)


def test_arrays_a_saved_file_and_the_plot_give_the_same_curves(cohort):
    pytest.importorskip("matplotlib").use("Agg")
    fit, file = cox(FORMULA, cohort), io.BytesIO()
    expected = fit.survival(NEW)
    outcome = Surv(cohort.time, cohort.event, strata=cohort.site)
    arrays = PenalizedGLM(outcome, cohort[["x1", "z1"]].to_numpy(), "cox").fit(penalty=None)
    assert_allclose(arrays.survival(NEW.to_numpy()[:, :2], strata=[0, 2]), expected)
    fit.save(file)
    loaded = mepenal.load(io.BytesIO(file.getvalue()))
    assert_allclose(loaded.survival(NEW), expected)
    assert loaded.summary().as_text() == fit.summary().as_text()
    assert_allclose([line.get_ydata() for line in expected.plot().lines], expected)


def test_the_summary_gives_hazard_ratios_and_names_the_event(cohort):
    fit = cox(FORMULA, cohort.assign(event=cohort.event + 1))
    text = fit.summary().as_text()
    for phrase in ("hazard ratio", "(event: 2)", "Efron", f"{np.exp(fit.params['x1']):.3f}"[:4]):
        assert phrase in text


def test_hazards_that_cross_are_found():
    rng, pvalues = np.random.default_rng(0), []
    for shape in [1.0] * 60 + [2.0]:
        x, z = rng.integers(2, size=300), rng.standard_normal(300)
        time = (rng.exponential(size=300) * np.exp(-z)) ** np.where(x, 1 / shape, 1)
        fit = PenalizedGLM(Surv(time, time < 9), np.c_[x, z], "cox").fit(penalty=None)
        pvalues.append(fit.test_proportional_hazards().pvalue["x1"])
    assert 0.4 < np.mean(pvalues[:-1]) < 0.65
    assert pvalues[-1] < 1e-6


def test_curves_have_no_intervals_after_double_selection():
    draw = simulate.design("cox", n=100, n_exact=60)(rng=0)
    fit = PenalizedGLM(draw.endog, draw.observed, "cox").fit()
    curves, given = (each.survival(draw.observed[:2], 0.1) for each in (fit, fit.given_selection()))
    with pytest.raises(ValueError, match="dropped terms"):
        curves.summary_frame()
    assert_allclose(given.summary_frame().survival, curves.probabilities[0.1])
    pytest.importorskip("matplotlib")
    assert [len(each.plot().collections) for each in (curves, given)] == [0, 2]
