import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from mepenal import PenalizedGLM, Surv, criteria, simulate
from mepenal.exceptions import DataError, EstimationError, FormulaError, UnstableEstimateWarning

FORMULA = "Surv(time, event) ~ x1 + z1 + z2 + z3"


def cox(formula, data, **keywords):
    return PenalizedGLM.from_formula(formula, data, family="cox", **keywords)


@pytest.mark.parametrize("ties", ["efron", "breslow"])
@pytest.mark.parametrize("case", ["plain", "weights", "strata", "entry", "cluster", "all"])
def test_matches_coxph(flchain, from_r, case, ties):
    r = from_r["flchain"]["coxph"][f"{case}_{ties}"]
    model = cox(r["formula"], flchain, ties=ties, weights=r["weights"], groups=r["groups"])
    fit = model.fit(penalty=None, cov_type="cluster" if r["groups"] else "HC0")
    assert list(fit.params.index) == r["terms"]
    assert_allclose(fit.params, r["coef"], rtol=1e-7)
    factor = fit.sampling.factor(len(fit.params))
    assert_allclose(fit.bse / np.sqrt(factor), r["se_robust"], rtol=1e-7)
    # Our weights have a mean of 1, and R takes them as counts.
    scale = flchain.weight.mean() if r["weights"] else 1
    modelled = model.fit(penalty=None, cov_type="nonrobust").bse
    assert_allclose(modelled / np.sqrt(scale), r["se_model"], rtol=1e-7)


def test_lasso_matches_glmnet(flchain, from_r):
    r = from_r["flchain"]["glmnet"]
    model = cox("Surv(time, event) ~ " + " + ".join(r["terms"]), flchain, ties="breslow")
    for alpha, coef in zip(r["lambda"], r["coef"], strict=True):
        assert_allclose(model.fit("lasso", alpha=alpha, refit=False).params, coef, atol=2e-5)


def test_rows_split_in_time_change_nothing(cohort):
    cohort = cohort.assign(entry=0.0, id=cohort.index)
    late = cohort[cohort.time > 0.3]
    early = cohort.assign(
        time=cohort.time.clip(upper=0.3), event=cohort.event * (cohort.time <= 0.3)
    )
    split = pd.concat([early, late.assign(entry=0.3)], ignore_index=True)
    whole = cox(FORMULA, cohort).fit(penalty=None, cov_type="HC0")
    parts = cox(FORMULA.replace("(time", "(entry, time"), split, groups="id")
    parts = parts.fit(penalty=None, cov_type="cluster")
    assert_allclose(parts.params, whole.params)
    assert_allclose(parts.bse / np.sqrt(parts.sampling.factor(4)), whole.bse)


def test_arrays_and_every_coding_of_the_event_agree(cohort):
    expected = cox(FORMULA + " + strata(site)", cohort).fit(penalty=None).params
    exog, died = cohort[expected.index], cohort.event > 0
    codings = {
        "2": cohort.event + 1,
        "True": died,
        "dead": died.map({True: "dead", False: "alive"}),
    }
    for name, event in codings.items():
        model = PenalizedGLM(Surv(cohort.time[::-1], event, strata=cohort.site), exog, family="cox")
        assert model.design.event == name
        assert_allclose(model.fit(penalty=None).params, expected)
    halves = cohort.assign(a=cohort.site // 2, b=cohort.site % 2)
    for strata in ("strata(a, b)", "strata(a) + strata(b)"):
        fit = cox(f"Surv(12 * time, event == 1) ~ x1 + z1 + z2 + z3 + {strata}", halves).fit(None)
        assert_allclose(fit.params, expected)
    table = PenalizedGLM(cohort[["time", "event"]].to_numpy(), exog, family="cox")
    assert_allclose(table.fit(None).params, cox(FORMULA, cohort).fit(None).params)


def test_a_factor_takes_contrasts_and_strata_absorb_their_columns(cohort):
    assert len(cox("Surv(time, event) ~ C(site) - 1", cohort).fit(penalty=None).params) == 3
    fit = cox("Surv(time, event) ~ x1 + I(site / 3) + strata(site)", cohort).fit(penalty=None)
    assert "Left out as constant" in fit.summary().as_text()
    assert np.isnan(fit.bse.iloc[1])


@pytest.mark.parametrize(
    ("penalty", "criterion"),
    [("scad", c) for c in criteria.BY_NAME]
    + [(p, None) for p in ("mcp", "lasso", "adaptive_lasso", "elastic_net", "bridge")],
)
def test_selection_finds_the_true_terms(cohort, penalty, criterion):
    selected = cox(FORMULA, cohort).fit(penalty, criterion).selected
    assert selected == ["x1", "z1"] if criterion is None else selected[:2] == ["x1", "z1"]


def test_nothing_need_be_selected(cohort):
    assert cox("Surv(time, event) ~ z2 + z3", cohort).fit().selected == []


def test_the_criterion_counts_events():
    data = simulate.design("cox", n=100, z_params=(0.33,))(rng=2).frame()
    # Rows that leave before any event add nothing, and must not raise the cost of a term.
    padded = pd.concat([data, pd.concat([data.assign(time=0.0, event=0)] * 400)])
    model = cox("Surv(time, event) ~ x1 + z1", padded)
    statistic = model.fit(penalty=None, cov_type="nonrobust").tvalues["z1"] ** 2
    assert np.log(data.event.sum()) + 1 < statistic < np.log(len(padded)) - 1
    assert "z1" in model.fit(criterion=criteria.BIC(adjust=False), protect=False).selected


def test_the_bootstrap_agrees_with_the_sandwich(cohort):
    fit = cox(FORMULA + " + strata(site)", cohort).fit(penalty=None)
    assert_allclose(fit.bootstrap(150, progress=False).bse, fit.bse, rtol=0.2)


@pytest.mark.parametrize(
    ("formula", "error", "message"),
    [
        ("Surv(time - 0.5, event) ~ x1", DataError, "cannot be negative"),
        ("Surv(time, time, event) ~ x1", DataError, "later than its entry"),
        ("Surv(time, 0 * event) ~ x1", DataError, "no events"),
        ("Surv(time, site) ~ x1", DataError, "two values"),
        ("Surv(event, time) ~ x1", DataError, "times come first"),
        ("Surv(time) ~ x1", FormulaError, r"Surv\(time, event\)"),
        ("time ~ x1", FormulaError, r"Surv\(time, event\)"),
        ("Surv(time, event) ~ x1 * strata(site)", FormulaError, "slope in each stratum"),
        ("Surv(time, event * (site > 0)) ~ x1 + C(site)", EstimationError, "monotone in C"),
        ("Surv(time, event) ~ x1 + rank", EstimationError, "monotone in"),
    ],
)
@pytest.mark.parametrize("penalty", [None, "scad"])
def test_bad_input_is_named(cohort, formula, error, message, penalty):
    with pytest.raises(error, match=message):
        cox(formula, cohort.assign(rank=-cohort.time)).fit(penalty)


def test_keywords_that_do_not_apply_are_refused(cohort):
    with pytest.raises(FormulaError, match="family='cox'"):
        PenalizedGLM.from_formula(FORMULA, cohort)
    with pytest.raises(FormulaError, match="family='cox'"):
        PenalizedGLM.from_formula("time ~ x1 + strata(site)", cohort)
    with pytest.raises(ValueError, match="'efron' or 'breslow'"):
        cox(FORMULA, cohort, ties="exact")
    with pytest.raises(ValueError, match="no exposure"):
        cox(FORMULA, cohort, exposure="time")
    with pytest.raises(ValueError, match="Dask"):
        cox(FORMULA, pytest.importorskip("dask.dataframe").from_pandas(cohort, 2))


def test_a_stratum_with_no_events_is_refused_but_not_in_a_resample(cohort):
    formula, first = FORMULA + " + strata(site)", cohort.index[cohort.site == 3][0]
    cohort.loc[cohort.site == 3, "event"] = 0
    with pytest.raises(DataError, match=r"no events in the stratum 3,.*subset="):
        cox(formula, cohort)
    assert cox(formula, cohort, subset=cohort.site < 3).fit().nobs == (cohort.site < 3).sum()
    cohort.loc[first, "event"] = 1  # One fold, and a third of the resamples, lack this event.
    fit = cox(formula, cohort).fit(criterion="cv")
    assert fit.converged
    assert fit.bootstrap(10, progress=False).n_failed == 0


def test_the_default_interval_allows_for_grouped_times():
    rng = np.random.default_rng(0)
    x = rng.normal(size=8000)
    time = np.ceil(2 * rng.exponential(np.exp(-x)))
    model = PenalizedGLM(Surv(time.clip(max=4), time <= 4), x, "cox")
    with pytest.warns(UnstableEstimateWarning, match="events are tied"):
        fit = model.fit(None)
    assert model.fit(None, cov_type="HC0").conf_int().iloc[0, 1] < 1 < fit.conf_int().iloc[0, 1]
