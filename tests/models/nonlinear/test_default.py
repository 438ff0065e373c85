import numpy as np
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import optimize, stats

from mepenal import RIV, PenalizedGLM, simulate
from mepenal.criteria import CV
from mepenal.estimators.iv_glm import alternation
from mepenal.exceptions import (
    FormulaError,
    SeparationWarning,
    UnstableEstimateWarning,
    WeakInstrumentWarning,
)

ONE = "0.3 + 0.8 * x1 - 0.5 * z"
CASES = {
    "one": ("y ~ x1 + z | w1 + z", ONE, [0.3, 0.8, -0.5], stats.norm),
    "skewed": ("y ~ x1 + z | w1 + z", ONE, [0.3, 0.8, -0.5], stats.expon),
    "three": (
        "y ~ x1 + x2 + x3 + z | w1 + w2 + w3 + w4 + z",
        ONE + " - 0.6 * x2 + 0.4 * x3",
        [0.3, 0.8, -0.6, 0.4, -0.5],
        stats.norm,
    ),
    "interaction": (
        "y ~ x1 * z | w1 + z",
        ONE + " + 0.2 * x1 * z",
        [0.3, 0.8, -0.5, 0.2],
        stats.norm,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_recovers_the_truth(name, case, draw, families):
    formula, predictor, truth, error = CASES[case]
    data = draw(name, predictor, 100_000, error=error)
    results = RIV.from_formula(formula, data, families[name][0]).fit(penalty=None)
    assert results.converged
    assert results.bse.max() < 0.03
    assert (abs(results.params - truth) < 4 * results.bse).all()


def test_plugging_in_the_first_stage_is_biased_and_riv_is_not(draw):
    data = draw("logit", "0.5 + 2 * x1 - z", 30_000)
    data["fitted"] = smf.ols("x1 ~ w1 + z", data).fit().fittedvalues
    plug_in = smf.logit("y ~ fitted + z", data).fit(disp=False)
    results = RIV.from_formula("y ~ x1 + z | w1 + z", data, "binomial").fit()
    assert 2 - plug_in.params["fitted"] > 8 * results.bse["x1"]
    assert (abs(results.params - [0.5, 2, -1]) < 3 * results.bse).all()


def stacked_equations(name, mean, data, interaction):
    """Write out the equations for b, the latent error and the first stage, with Gauss-Hermite."""
    nodes, masses = np.polynomial.hermite_e.hermegauss(40)
    y, z, one = data.y.to_numpy(), data.z.to_numpy(), np.ones(len(data))
    measured = data[["x1"] if interaction else ["x1", "x2"]].to_numpy()
    predictors, p = np.c_[one, data[["z", "w1", "w2", "w4"]]], measured.shape[1]
    first_stage = np.linalg.lstsq(predictors, measured, rcond=None)[0].ravel()

    def parts(theta, gamma, held):
        b, fitted = theta[:4], predictors @ gamma.reshape(-1, p)
        columns = np.c_[one, fitted, z, fitted[:, 0] * z] if interaction else np.c_[one, fitted, z]
        slopes = (b[1] + b[3] * z)[:, None] if interaction else np.outer(one, b[1:3])
        c = theta[4] * slopes if interaction else theta[4:]
        s2 = (slopes * c).sum(axis=1)
        eta = (columns @ b)[:, None] + np.sqrt(abs(s2))[:, None] * nodes
        m0, m1 = mean(eta) @ masses, (mean(eta + 1e-3) - mean(eta - 1e-3)) @ masses / 2e-3
        m0, m1 = m0 / masses.sum(), m1 / masses.sum()
        common = np.mean(held[4] * (held[1] + held[3] * z) ** 2) if interaction else s2
        variance = {"poisson": m0 + m0**2 * np.expm1(common), "gamma": m0**2}.get(
            name, m0 * (1 - m0)
        )
        residual, v = (y - m0)[:, None], measured - fitted
        return (
            (m1 / variance)[:, None],
            columns,
            slopes,
            residual,
            residual * v - c * m1[:, None],
            v,
        )

    def equations(params, held):
        theta, gamma = params[: 4 + p], params[4 + p :]
        a, columns = parts(theta, first_stage, held)[:2]
        slopes = parts(held, first_stage, held)[2] if interaction else 1
        residual, second, v = parts(theta, gamma, held)[3:]
        first = (predictors[:, :, None] * v[:, None]).reshape(len(y), -1)
        return np.c_[a * columns * residual, a * slopes * second, first]

    return equations, first_stage


@pytest.mark.parametrize("interaction", [False, True])
def test_matches_the_stacked_equations_and_their_finite_differences(
    name, interaction, draw, families, monkeypatch
):
    monkeypatch.setattr(alternation, "_PRIOR_VARIANCE", np.inf)
    monkeypatch.setattr(alternation.Method, "steadied", lambda self, estimate, *_: estimate)
    term = "x1 * z" if interaction else "x2"
    data = draw(name, f"{ONE} + 0.2 * {term}", 500, seed=3)
    groups = np.arange(500) // 4
    left = "x1 * z" if interaction else "x1 + x2 + z"
    model = RIV.from_formula(
        f"y ~ {left} | w1 + w2 + w4 + z", data, families[name][0], groups=groups
    )
    results = model.fit(penalty=None, cov_type="cluster")

    equations, gamma = stacked_equations(name, families[name][1], data, interaction)
    start = np.r_[results.params, [0.5] if interaction else [0.5, 0.1]]
    theta = optimize.fsolve(lambda t: equations(np.r_[t, gamma], t).sum(axis=0)[: len(t)], start)
    params = np.r_[theta, gamma]
    steps = 1e-5 * np.eye(len(params))
    jacobian = [(equations(params + h, theta) - equations(params - h, theta)).sum(0) for h in steps]
    influence = equations(params, theta) @ np.linalg.inv(np.array(jacobian) / 2e-5)
    sums = influence[:, :4].reshape(125, 4, 4).sum(axis=1)
    assert_allclose(results.params, theta[:4], atol=1e-5)
    assert_allclose(results.cov_params(), sums.T @ sums * 125 / 124 * 499 / 496, 1e-4, 1e-7)


@pytest.mark.parametrize("term", ["x2", "x1:z"])
def test_model_based_and_robust_errors_agree_when_the_model_holds(name, term, draw, families):
    data = draw(name, "0.3 + 0.8 * x1 - 0.5 * z", 20_000)
    model = RIV.from_formula(f"y ~ x1 + z + {term} | w1 + w2 + z", data, families[name][0])
    assert_allclose(model.fit(None, cov_type="nonrobust").bse, model.fit(None).bse, rtol=0.06)


def test_framingham(framingham):
    formula = "chd ~ log_sbp3 + chol3 + age + smoke | log_sbp2 + chol3 + age + smoke"
    results = RIV.from_formula(formula, framingham, "binomial").fit(penalty=None)
    assert results.params["log_sbp3"] == pytest.approx(2.01, abs=0.03)
    assert results.bse["log_sbp3"] == pytest.approx(0.52, abs=0.03)


@pytest.mark.parametrize(("design", "mcc", "mse"), [("L1", 0.88, 2.1), ("P2", 0.92, 0.2)])
def test_selects_and_covers_in_small_samples(design, mcc, mse):
    scores = simulate.run([design], {"riv": simulate.riv()}, 40, n_jobs=1, progress=False)
    values = scores.drop_duplicates("metric").set_index("metric").value
    assert values["mcc"] > mcc
    assert values["mse"] < mse
    assert values["coverage"] > 0.86
    assert values["failed"] == 0


@pytest.mark.parametrize("seed", [9, 13, 66])
def test_needless_interactions_do_not_unsettle_heavy_tailed_counts(seed):
    formula = "y ~ x1 * (z1 + z2) + z4 | w1 + z1 + z2 + z4"
    results = RIV.from_formula(formula, simulate.design("P2")(seed).frame(), "poisson").fit(None)
    assert results.params["x1"] == pytest.approx(1.5, abs=0.6)


FULL = "y ~ x1 * z + x2 + z2 + z3 | w1 + w2 + z + z2 + z3"


def test_units_origins_and_row_order_change_nothing(name, draw, families):
    data = draw(name, ONE + " + 0.5 * x1 * z", 1000)
    moved = data.assign(x1=data.x1 * 1e-6, z=data.z + 2000, w1=data.w1 + 1e6, z2=data.z2 * 1e8)
    first, second = (
        RIV.from_formula(FULL, frame, families[name][0]).fit() for frame in (data, moved[::-1])
    )
    assert first.selected == second.selected == ["x1", "z", "x1:z"]
    assert second.params["x1:z"] * 1e-6 == pytest.approx(first.params["x1:z"], rel=1e-5)
    assert second.bse["x1:z"] * 1e-6 == pytest.approx(first.bse["x1:z"], rel=1e-5)
    assert_allclose(second.predict(moved), first.predict(data), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("settings", [{}, {"method": "likelihood"}])
def test_whole_number_weights_repeat_rows(settings, draw):
    data = draw("poisson", ONE)
    data["weight"] = 1 + np.arange(len(data)) % 3
    repeated = data.loc[data.index.repeat(data.weight)].rename_axis("row").reset_index()
    formula = "y ~ x1 + z | w1 + w4 + z"
    weighted = RIV.from_formula(formula, data, "poisson", weights="weight").fit(None, **settings)
    clustered = RIV.from_formula(formula, repeated, "poisson", groups="row").fit(None, **settings)
    assert_allclose(weighted.params, clustered.params, rtol=1e-5)
    assert_allclose(weighted.bse, clustered.bse, rtol=3e-3)


@pytest.mark.filterwarnings("ignore:The first stage is curved, or the offset")
def test_an_offset_may_predict_the_mismeasured_variable(name, draw, families):
    data = draw(name, "0.3 + 0.8 * x1 + z", 30_000)
    results = RIV.from_formula("y ~ x1 + z2 | w1 + z2", data, families[name][0], offset="z").fit()
    assert results.selected == ["x1"]
    assert (abs(results.params - [0.3, 0.8, 0]) < 4 * results.bse)[:2].all()


def test_a_dropped_predictor_of_x_is_no_instrument(draw):
    # Were z an instrument, its small direct effect would pull the slope by 0.035.
    data = draw("gamma", "0.5 * x1", 2000)
    formula = "y ~ x1 + z | w1 + z"
    base = RIV.from_formula(formula, data, "gamma").fit(alpha=0.3, protect=False)
    data["y"] *= np.exp(0.1 * data.z)
    moved = RIV.from_formula(formula, data, "gamma").fit(alpha=0.3, protect=False)
    assert base.selected == moved.selected == ["x1"]
    assert abs(moved.params["x1"] - base.params["x1"]) < 0.01


@pytest.mark.parametrize("refit", [True, False])
def test_without_a_mismeasured_term_it_is_the_ordinary_glm(name, refit, draw, families):
    data, family = draw(name, "0.3 + 0.8 * z2"), families[name][0]
    results = RIV.from_formula("y ~ x1 + z2 | w1 + z2", data, family).fit(alpha=0.1, refit=refit)
    plain = PenalizedGLM.from_formula("y ~ z2", data, family).fit(alpha=0.1, refit=refit)
    assert results.selected == ["z2"]
    assert_allclose(results.params.drop("x1"), plain.params, rtol=1e-6)
    assert_allclose(
        results.given_selection().bse.drop("x1"), plain.given_selection().bse, rtol=1e-5
    )
    assert "nothing is corrected" in str(results.summary())


@pytest.mark.parametrize(
    ("latent", "settings"), [(None, {}), (None, {"method": "likelihood"}), (stats.uniform, {})]
)
@pytest.mark.parametrize("name", ["logit", "gamma"])
def test_a_vanishing_penalty_gives_the_unpenalised_fit(name, latent, settings, draw, families):
    data = draw(name, ONE, 2000)
    model = RIV.from_formula("y ~ x1 + z | w1 + z", data, families[name][0], latent=latent)
    free, penalised = (
        model.fit(None, cov_type="HC0", **settings),
        model.fit("lasso", alpha=1e-9, refit=False, **settings),
    )
    assert_allclose(penalised.params, free.params, atol=2e-3)
    assert_allclose(penalised.bse, free.bse, rtol=1e-3)


def test_a_constant_mismeasured_column_is_left_out(draw):
    data = draw("poisson", "0.3 + 0.8 * z2").assign(x1=2.0)
    results = RIV.from_formula("y ~ x1 + z2 + z3 | w1 + z2 + z3", data, "poisson").fit()
    plain = PenalizedGLM.from_formula("y ~ z2 + z3", data, "poisson").fit()
    assert_allclose(results.params.drop("x1"), plain.params, rtol=1e-6)


def test_lasso_meets_its_optimality_conditions(draw):
    data = draw("gamma", ONE)
    model = RIV.from_formula("y ~ x1 + z + z2 | w1 + z + z2", data, "gamma")
    results = model.fit("lasso", alpha=0.15, refit=False)
    fitted = smf.ols("x1 ~ w1 + z + z2", data).fit().fittedvalues
    columns = np.c_[np.ones(len(data)), fitted, data.z, data.z2]
    mean = np.exp(columns @ results.params + results.estimate.extras["latent_variance"] / 2)
    scores = (data.y / mean - 1) @ columns / len(data)
    assert results.selected == ["x1", "z"]
    assert_allclose(scores[:3], [0, 0.15, -0.15] * columns.std(axis=0)[:3], atol=1e-6)
    assert abs(scores[3]) < 0.15 * data.z2.std()


@pytest.mark.parametrize("refit", [True, False])
def test_cross_validation(refit, draw):
    model = RIV.from_formula(FULL, draw("logit", "1.2 * x1 - z", 1000), "binomial")
    assert model.fit(criterion=CV(folds=4, rule="1se"), refit=refit).selected == ["x1", "z"]


def test_cross_validation_with_a_full_first_stage(draw):
    data = draw("logit", "1.2 * x1 - z", 1000)
    model = RIV.from_formula(FULL, data, "binomial", first_stage="full")
    assert model.fit(criterion=CV(folds=4, rule="1se")).selected == ["x1", "z"]


def test_cross_validation_with_an_interaction_and_few_rows(draw):
    model = RIV.from_formula("y ~ x1 * z | w1 + z", draw("gamma", "2 * x1 + x1 * z", 200), "gamma")
    assert model.fit(criterion=CV(folds=3)).selected == ["x1", "z", "x1:z"]


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_more_columns_than_rows(family):
    slopes = {"x_params": (1.2,), "z_params": (1.2, 0, 0, -1.2)}
    d = simulate.MeasurementError(n=400, family=family, n_exact=800, u_var=0.5, **slopes)(0)
    results = RIV(d.endog, d.exog, d.mismeasured, d.instruments, family).fit()
    assert results.selected == ["x1", "z1", "z4"]
    assert (abs(results.params - d.params) < 3.5 * results.bse).sum() == 4


@pytest.mark.parametrize("penalty", [None, "scad"])
def test_separation_is_named(penalty, draw):
    data = draw("logit", ONE)
    data["flag"] = data.y * (np.arange(len(data)) % 3 > 0)
    model = RIV.from_formula("y ~ x1 + z + flag | w1 + z + flag", data, "binomial")
    with pytest.warns(SeparationWarning, match="flag"):
        results = model.fit(penalty)
    assert not results.converged
    assert results.bse.isna().all()


def test_an_unsolved_fit_says_so(draw, monkeypatch):
    monkeypatch.setattr(alternation, "_MOST_ROUNDS", 1)
    model = RIV.from_formula("y ~ x1 + z | w1 + z", draw("logit", ONE), "binomial")
    with pytest.warns(UserWarning, match="not solved"):
        results = model.fit()
    assert not results.converged
    assert np.isnan(results.params["x1"])
    assert "not solved" in str(results.summary())


def test_a_useless_instrument_gives_a_warning_and_a_wide_interval(name, draw, families):
    model = RIV.from_formula("y ~ x1 + z | w4 + z", draw(name, "0.8 * x1"), families[name][0])
    with pytest.warns(WeakInstrumentWarning):
        results = model.fit()
    assert results.selected == ["x1", "z"]
    assert results.bse["x1"] > 0.4


@pytest.mark.parametrize(
    "term", ["x1 * x2", "x1 + x2 + I(x1**2)", "C(x1 > 0)", "x1 + I(1.0 * (x1 > 0))"]
)
def test_refuses_what_is_not_linear_in_the_error(term, draw):
    with pytest.raises(FormulaError, match="x1"):
        RIV.from_formula(f"y ~ {term} | w1 + w2 + w3", draw("logit", ONE), "binomial").fit()


@pytest.mark.parametrize(
    ("latent", "settings", "message"),
    [
        (None, {"weighting": "optimal"}, "weighting must be"),
        (None, {"method": "ml"}, "method must be"),
        (None, {"method": "likelihood", "weighting": "identity"}, "no moments"),
        (None, {"weighting": "identity", "criterion": "cv"}, "Cross-validation"),
        (None, {"cov_type": "nonrobust", "method": "likelihood"}, "model-based"),
        (stats.laplace, {"method": "likelihood"}, "as normal"),
        (stats.t(30), {}, "no mean"),
        (stats.lognorm(0.3), {}, "no mean"),
        (stats.cauchy, {}, "finite variance"),
        ("laplace", {}, "SciPy distribution"),
        (stats.t, {}, "SciPy distribution"),
    ],
)
def test_refuses_senseless_choices(latent, settings, message, draw):
    data = draw("poisson", ONE, 50)
    with pytest.raises((ValueError, TypeError), match=message):
        RIV.from_formula("y ~ x1 | w1", data, "poisson", latent=latent).fit(**settings)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("lone", ["first", "last"])
def test_diagnostics_are_those_of_the_rows_that_separation_leaves(family, lone, draw):
    data = draw("logit", ONE, 1000).assign(site=["g", "h"] * 500)
    data.loc[990:, ["site", "y"]] = lone, 0
    formula = "y ~ z + site + [x1 ~ w1 + w4]"
    with pytest.warns(SeparationWarning):
        fit = RIV.from_formula(formula, data, family).fit()
    rest = RIV.from_formula(formula, data[:990], family).fit(None)
    assert "Over-identification" in str(fit.summary())
    assert_allclose(fit.diagnostics(), rest.diagnostics(), rtol=1e-3, atol=1e-6)
    assert fit.anderson_rubin().statistic == pytest.approx(rest.anderson_rubin().statistic)


def test_the_default_interval_allows_for_a_curved_first_stage():
    rng = np.random.default_rng(0)
    true = rng.gamma(4, 0.5, 30_000)
    x, again = rng.normal(true, 0.6, (2, 30_000))
    data = {"y": rng.poisson(np.exp(0.4 * true - 2)), "x": x, "again": again}
    with pytest.warns(UnstableEstimateWarning, match="looks curved"):
        fit = RIV.from_formula("y ~ [x ~ again]", data, "poisson").fit()
    assert fit.conf_int().loc["x", 0] < 0.4 < fit.given_selection().conf_int().loc["x", 0]
    mended = RIV.from_formula("y ~ [x ~ again + I(again ** 2)]", data, "poisson").fit()
    assert abs(mended.params["x"] - 0.4) < 3 * mended.bse["x"] < 0.04
