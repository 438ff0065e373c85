import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

from mepenal import (
    RIV,
    SIMEX,
    Calibration,
    CorrectedGLM,
    ModifiedMoments,
    PenalizedGLM,
    Surv,
    criteria,
    errors,
    simulate,
)
from mepenal.estimators.cox.scores import ConditionalScore, CorrectedScore
from mepenal.estimators.known.problem import ErrorProblem
from mepenal.estimators.ties import shrinkage
from mepenal.exceptions import EstimationError, UnstableEstimateWarning, WeakInstrumentWarning
from mepenal.fitting.problem import Problem
from mepenal.outcomes.cox import CoxOutcome
from mepenal.outcomes.risk_sets import FollowUp
from mepenal.selection.options import Options
from mepenal.solvers.roots import differences

FORMULA = "Surv(time, event) ~ x1 + z1 + z2 + z3"
KNOWN = errors.Known(var={"x1": 2 / 3})
KINDS = [RIV, CorrectedGLM, Calibration, SIMEX]


def build(kind, data, formula=FORMULA, known=KNOWN, **keywords):
    if kind is RIV:
        return RIV.from_formula(formula.replace("x1", "[x1 ~ w1]", 1), data, "cox", **keywords)
    keywords |= {"draws": 20} if kind is SIMEX else {}
    return kind.from_formula(formula, data, known, family="cox", **keywords)


def test_scores_match_a_second_implementation(flchain, from_r):
    known = errors.Known(var={"np.log(kappa)": 0.03})
    for kind, name in (CorrectedGLM, "conditional_score"), (RIV, "instrument_score"):
        other = from_r["trial"][name]
        fit = build(kind, flchain, other["formula"], known).fit(None, cov_type="HC0")
        assert_allclose(fit.params[other["terms"]], other["coef"], rtol=1e-6)
        assert_allclose(fit.bse[other["terms"]], other["se"], rtol=1e-6)


@pytest.mark.parametrize(
    ("score", "dist"), [(ConditionalScore, "normal"), (CorrectedScore, "laplace")]
)
def test_jacobians_and_influences_are_derivatives(cohort, score, dist):
    data = cohort[:40].assign(time=cohort.time.round(1) + 0.1, var=np.linspace(0.1, 0.4, 40))
    known, coef = errors.Known(var={"x1": "var"}, dist=dist), np.array([0.4, 0.3, -0.2])
    model = build(CorrectedGLM, data, "Surv(time, event) ~ x1 * z1 + strata(site)", known)
    whole = Problem.of(model.design, Options(), model.family)

    def at(coef, weights):
        outcome = whole.outcome.weighted(weights)
        problem = Problem(whole.design, whole.options, outcome, whole.sample, whole.variables)
        problem = ErrorProblem(problem, model.measure(model.design), whole.regressors)
        problem.weights = weights
        return score(problem, problem.error, coef)

    weights = np.linspace(0.5, 2, 40)
    by_coef = differences(lambda b: at(b, weights).rows.total(weights), coef)
    by_weight = differences(lambda w: at(coef, w).rows.total(w), weights)
    assert_allclose(at(coef, weights).jacobian(), -by_coef, atol=1e-6)
    assert_allclose(at(coef, weights).whole(), by_weight.T, atol=1e-6)


@pytest.fixture(scope="module")
def large():
    return simulate.design("cox", n=8000, n_exact=3, u_dist="skewed")(rng=3).frame()


@pytest.mark.parametrize("kind", KINDS)
def test_the_slopes_the_terms_and_the_baseline_are_recovered(large, kind):
    fit = build(kind, large).fit()
    assert fit.selected == ["x1", "z1"]
    assert_allclose(fit.params[:2], [1, 0.5], atol=3 * fit.bse["x1"])
    assert fit.bse["x1"] < 0.06
    assert fit.naive().params["x1"] < 0.55
    curve = fit.survival({"x1": 1, "z1": 0, "z2": 0, "z3": 0}, 0.1).summary_frame().iloc[0]
    assert abs(curve.survival - np.exp(-0.1 * np.exp(1.75))) < 3 * curve.se < 0.06
    assert fit.test_proportional_hazards().pvalue.min() > 0.01


@pytest.mark.parametrize("kind", KINDS)
def test_errors_agree_with_the_delete_a_group_jackknife(kind):
    """This holds only if the error's size, estimated from 150 rows, and the first stage count."""
    data = simulate.design("cox", n=1500, error_var=0.3)(rng=4).frame()
    again = np.random.default_rng(0).normal(data.true_x1, np.sqrt(0.3))
    data = data.assign(again=np.where(data.index < 150, again, np.nan), group=data.index % 25)
    formula, twice = "Surv(time, event) ~ x1 + z1", errors.Replicates({"x1": ["x1", "again"]})
    # SIMEX's draws change with the rows, which would swamp the jackknife.
    peer = CorrectedGLM if kind is SIMEX else kind
    quick = {"method": "linear"} if kind is Calibration else {}
    parts = [build(peer, data[data.group != g], formula, twice, **quick) for g in range(25)]
    parts = [part.fit(None).params for part in parts]
    fit = build(kind, data, formula, twice, groups="group").fit(None)
    assert_allclose(fit.bse, np.sqrt(24 * np.var(parts, axis=0)), rtol=0.15)


def test_plugging_in_is_the_cox_fit_of_the_best_linear_predictor(cohort):
    formula = "Surv(time, event) ~ x1 + z1 + strata(site)"
    cohort["x1"] += cohort.site
    fit = build(Calibration, cohort, formula).fit(None, integrate=False)
    exact = np.column_stack([cohort.z1, np.eye(4)[cohort.site]])
    residual = cohort.x1 - exact @ np.linalg.lstsq(exact, cohort.x1)[0]
    cohort["x1"] -= residual * (2 / 3) / (residual @ residual / (len(cohort) - 5))
    expected = PenalizedGLM.from_formula(formula, cohort, "cox").fit(None)
    assert_allclose(fit.params, expected.params, rtol=1e-5)


def test_berkson_error_and_a_square_are_calibrated():
    data = simulate.design("cox", n=4000, berkson=True, error_var=0.5)(rng=5).frame()
    formula = "Surv(time, event) ~ x1 + I(x1**2) + z1"
    fit = build(Calibration, data, formula, errors.Berkson(var={"x1": 0.5})).fit(None)
    assert (abs(fit.params - [1, 0, 0.5]) < 3 * fit.bse).all()
    assert fit.naive().params["x1"] < 0.9


def test_laplace_error_takes_the_corrected_score_while_it_has_a_variance():
    known = errors.Known(var={"x1": 2 / 3}, dist="laplace")
    design = simulate.design("cox", error_dist="laplace", x_params=[0.4], n_exact=3)
    fit = build(CorrectedGLM, design(rng=6).frame(), known=known).fit(None)
    assert abs(fit.params["x1"] - 0.4) < 3 * fit.bse["x1"] < 0.15
    steep = simulate.design("cox", error_dist="laplace", x_params=[1.5], n_exact=3)(rng=6).frame()
    with pytest.raises(EstimationError, match="RIV"):
        build(CorrectedGLM, steep, known=known).fit(None)


@pytest.mark.parametrize("kind", [RIV, CorrectedGLM])
def test_a_large_error_in_the_log_hazard_warns(kind):
    data = simulate.design("cox", x_params=[1.5], n_exact=3)(rng=7).frame()
    with pytest.warns(UnstableEstimateWarning, match="Calibration"):
        build(kind, data).fit(None)


@pytest.mark.parametrize("kind", KINDS)
def test_cross_validation_and_a_monotone_likelihood(cohort, kind):
    assert "x1" in build(kind, cohort).fit(criterion=criteria.CV(3)).selected
    cohort.loc[cohort.site == 3, "event"] = 0
    with pytest.raises(EstimationError, match=r"monotone in C\(site\)\[T.3\]"):
        build(kind, cohort, FORMULA + " + C(site)").fit()


def test_weak_instruments_warn():
    data = simulate.design("cox", x_params=[0.2], loadings=0.03, n_exact=3)(rng=8).frame()
    with pytest.warns(WeakInstrumentWarning):
        build(RIV, data).fit(None)


def test_what_a_method_cannot_correct_is_refused(cohort):
    with pytest.raises(ValueError, match=r"delayed entry.*CorrectedGLM"):
        build(Calibration, cohort, "Surv(time / 2, time, event) ~ x1").fit()
    with pytest.raises(ValueError, match="one law in all the rows"):
        build(RIV, cohort, "Surv(time, event) ~ x1 + z1 + x1:z1").fit()
    with pytest.raises(EstimationError, match="do not determine x1"):
        build(RIV, cohort.assign(w1=cohort.site), FORMULA + " + strata(site)").fit()
    with pytest.raises(ValueError, match="fits a mean"):
        build(ModifiedMoments, cohort, known=errors.Known(var={"x1": 0.3}, dist="laplace")).fit()
    with pytest.raises(ValueError, match="only its sandwich"):
        build(SIMEX, cohort).fit(cov_method="jackknife")


def test_simex_intervals_allow_for_the_extrapolant(large):
    model = build(SIMEX, large)
    fit, plain = (model.fit(None, cov_type=kind, draws=4) for kind in (None, "HC0"))
    gap = fit.params - build(CorrectedGLM, large).fit(None).params
    assert_allclose(fit.bse, np.hypot(plain.bse, gap), rtol=0.01)
    assert fit.bse["x1"] > 1.02 * plain.bse["x1"]


def test_calibration_is_right_when_times_are_grouped():
    rng = np.random.default_rng(0)
    x, time = rng.normal(size=4000), rng.exponential(size=4000)
    time = np.ceil(2 * time * np.exp(-x))
    data = {"time": time.clip(0, 3), "event": time <= 3, "x1": rng.normal(x, np.sqrt(2 / 3))}
    groups, formula = np.arange(4000) % 10, "Surv(time, event) ~ x1"

    def fit(kind=None, **rows):
        return build(Calibration, data, formula, method="linear", **rows).fit(None, cov_type=kind)

    whole = fit("cluster", groups=groups)
    assert abs(whole.params["x1"] - 1) < 3 * whole.bse["x1"] < 0.2
    moves = [fit(weights=1 + 0.01 * (groups == g)).params - whole.params for g in range(10)]
    assert_allclose(whole.bse, np.sqrt(np.sum(np.square(moves)) * 10 / 9) / 0.01, rtol=0.02)


def test_calibration_of_grouped_times_is_a_cloglog_fit_even_with_very_high_hazards():
    rng = np.random.default_rng(0)
    x = rng.exponential(size=500)
    event = 1.0 * (rng.exponential(5 * np.exp(-x)) < 1)
    data = {"time": np.ones(500), "event": event, "x1": x}
    known = errors.Known(var={"x1": 1e-6})
    fit = Calibration.from_formula("Surv(time, event) ~ x1", data, known, family="cox").fit(None)
    family = sm.families.Binomial(sm.families.links.CLogLog())
    grouped = sm.GLM(event, sm.add_constant(x), family).fit().params[1]
    assert fit.params["x1"] == pytest.approx(grouped, rel=0.02)


@pytest.mark.parametrize("kind", [RIV, CorrectedGLM, SIMEX])
@pytest.mark.parametrize("law", ["normal", "skewed"])
def test_the_other_intervals_allow_for_grouped_times(kind, law):
    data = simulate.design("cox", n=8000, n_exact=3, u_dist=law)(rng=9).frame()
    model = build(kind, data.assign(time=np.ceil(5 * data.time)))
    with pytest.warns(UnstableEstimateWarning, match="events are tied"):
        fit = model.fit(None)
    assert model.fit(None, cov_type="HC0").conf_int().loc["x1", 1] < 1 < fit.conf_int().loc["x1", 1]


def test_the_shrinkage_is_that_of_a_cloglog_fit_with_a_margin():
    rng = np.random.default_rng(0)
    x = rng.normal(size=5000)
    event = 1.0 * (rng.exponential(2 * np.exp(-x / 2)) < 1)
    efron = (
        PenalizedGLM(Surv(np.ones(5000), event), x, "cox").fit(None, cov_type="HC0").params.iloc[0]
    )
    family = sm.families.Binomial(sm.families.links.CLogLog())
    grouped = sm.GLM(event, sm.add_constant(x), family).fit().params[1]
    outcome = CoxOutcome.of(FollowUp(np.ones(5000)), event, None, None)
    assert shrinkage(outcome, efron * x) == pytest.approx(2 * (grouped / efron - 1), rel=0.03)


def test_calibration_warns_of_a_steep_slope_from_few_events():
    design = simulate.design("cox", n=150, x_params=[2.5], n_exact=3)
    with pytest.warns(UnstableEstimateWarning, match="can be far too large"):
        build(Calibration, design(rng=0).frame()).fit(None)


def test_calibration_is_unmoved_by_a_row_whose_hazard_underflows(cohort):
    data = cohort.copy()
    data.loc[data.index[~data.event.astype(bool)][0], "z1"] = -1e4
    rest = data[data.z1 > -1e4]
    fits = (build(Calibration, d, method="linear").fit(None) for d in (data, rest))
    assert_allclose(*(fit.params["z1"] for fit in fits), rtol=0.5)
