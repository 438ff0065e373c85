"""Features that are right alone, and were once wrong or obscure together."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mepenal
from mepenal import RIV, Calibration, CorrectedGLM, LocalPolynomial, PenalizedGLM, errors
from mepenal.exceptions import DataError, FormulaError, SeparationWarning

COX = "Surv(time, event) ~ x"


def test_absorbed_factors_of_one_name_both_count(data):
    both = [data.firm, data.year.rename("firm")]
    found, expected = (
        PenalizedGLM.from_formula("gaussian ~ x", data, absorb=factors).fit().params
        for factors in (both, ["firm", "year"])
    )
    assert_allclose(found, expected)


@pytest.mark.parametrize("label", ["", ".", "north\xa0", "North"])
@pytest.mark.parametrize("role", ["groups", "strata", "absorb", "baseline"])
def test_blank_or_padded_labels_are_refused(data, role, label):
    data.loc[:30, "site"] = label
    cox = (f"{COX} + strata(site)", {"family": "cox"})
    formula, rows = cox if role == "baseline" else ("gaussian ~ x", {role: "site"})
    with pytest.raises(DataError, match="is blank or looks the same as another"):
        PenalizedGLM.from_formula(formula, data, **rows)


@pytest.mark.parametrize("role", ["groups", "strata", "absorb"])
def test_an_infinite_label_is_named(data, role):
    with pytest.raises(DataError, match="infinite label"):
        PenalizedGLM.from_formula("gaussian ~ x", data, **{role: data.firm.replace(3, np.inf)})


def test_many_keys_may_differ_in_case_alone(data):
    keys = [f"{'kK'[row % 2]}{row // 4}" for row in data.index]
    assert PenalizedGLM.from_formula("gaussian ~ x", data, groups=keys).fit().n_groups == 240


def test_a_calibration_equation_is_a_column_of_a_table(data):
    described = errors.Validation({"x": "true"}, representative=True)
    fit = Calibration.from_formula("gaussian ~ x + z", data, described).fit()
    table = mepenal.compare({"fit": fit, "stage": fit.first_stage})
    assert_allclose(table.summary_frame()["stage", "std_err"]["x"], fit.first_stage.bse["x"]["x"])
    assert "true x" in str(table)


def test_the_effect_of_a_dropped_column_has_the_pvalue_of_its_interval(data):
    model = RIV.from_formula("binomial ~ [x ~ w] + z", data, family="binomial")
    effects = model.fit(alpha=50, protect=False).get_margeff("mean")
    assert (effects.conf_int()[0, 0], effects.pvalues[0]) == (0, 1)


def test_within_rsquared_is_that_of_the_demeaned_data(data):
    fit = PenalizedGLM.from_formula("gaussian ~ x", data, absorb="firm").fit()
    columns = data[["gaussian", "x"]]
    within = columns - columns.groupby(data.firm).transform("mean")
    assert_allclose(fit.rsquared_within, within.corr().iloc[0, 1] ** 2)


def test_the_text_among_numbers_is_the_one_named(data):
    data["time"] = data.time.astype(object).mask(data.index == 7, "lost")
    with pytest.raises(DataError, match="such as 'lost'"):
        PenalizedGLM.from_formula(COX, data, family="cox")


@pytest.mark.parametrize(
    ("formula", "described", "rows", "message"),
    [
        (f"{COX} + strata(x > 0)", None, {"family": "cox"}, "x cannot define strata"),
        ("gaussian ~ x", None, {"offset": "x"}, "x cannot define offset="),
        ("gaussian ~ x", errors.Reference({"x": "gaussian"}), {}, "takes gaussian as a further"),
        ("gaussian ~ x + later", errors.Resurvey({"x": "later"}), {}, "takes later as a further"),
    ],
)
def test_a_column_cannot_have_two_roles(data, formula, described, rows, message):
    with pytest.raises(FormulaError, match=message):
        Calibration.from_formula(formula, data, described or errors.Known({"x": 0.1}), **rows)


def test_pooling_keeps_curves_and_separated_levels(data):
    known = errors.Known(sd={"x": 0.4}, dist="laplace")
    curve = LocalPolynomial.from_formula("gaussian ~ x", data, known).fit()
    data.loc[data.binomial & (data.index < 12), "g"] = "rare"
    with pytest.warns(SeparationWarning):
        logit = PenalizedGLM.from_formula("binomial ~ x + g", data, "binomial").fit(penalty=None)
    for fit in curve, logit:
        pooled = mepenal.pool([fit, fit])
        assert_allclose(pooled.params, fit.params)
        assert_allclose(pooled.get_prediction(data).se_mean, fit.get_prediction(data).se_mean)


def test_pooled_effects_are_the_mean_of_the_imputations(data):
    tables = data, data.assign(gaussian=data.gaussian + data.firm / 10)[data.firm > 0]
    fits = [PenalizedGLM.from_formula("gaussian ~ x", t, absorb="firm").fit() for t in tables]
    expected = (fits[0].predict() + fits[1].predict()) / 2
    assert_allclose(mepenal.pool(fits).predict(data), expected)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"weights": "weight"}, "weights"),
        ({"absorb": "year"}, "absorbed effects"),
        ({"groups": "firm"}, "kind of standard errors"),
        ({"offset": "idle"}, "offset"),
        ({"errors": errors.Known({"z": 0.1})}, "correction"),
    ],
)
def test_unlike_fits_are_not_pooled(data, other, message):
    first = {"errors": errors.Known({"x": 0.1}), "absorb": "firm"}
    models = (CorrectedGLM.from_formula("gaussian ~ x + z", data, **first | c) for c in ({}, other))
    with pytest.raises(ValueError, match=f"differ in their {message}"):
        mepenal.pool(model.fit() for model in models)


def test_fits_of_other_quantiles_or_saved_ones_of_other_models_are_not_pooled(data):
    known = errors.Known({"x": 0.1})
    model = mepenal.OrthogonalQuantile.from_formula("gaussian ~ x", data, known)
    with pytest.raises(ValueError, match="differ in their settings"):
        mepenal.pool(model.fit(penalty=None, tau=tau) for tau in (0.3, 0.5))
    corrected = CorrectedGLM.from_formula("gaussian ~ x", data, known).fit()
    files = io.BytesIO(), io.BytesIO()
    corrected.save(files[0])
    corrected.naive().save(files[1])
    with pytest.raises(ValueError, match="differ in their model"):
        mepenal.pool(mepenal.load(io.BytesIO(file.getvalue())) for file in files)


@pytest.mark.parametrize("term", ["x:np.log(time)", "strata(time > 1)", "event"])
def test_cox_terms_cannot_see_the_end_of_follow_up(data, term):
    with pytest.raises(FormulaError, match="not known until follow-up ends"):
        PenalizedGLM.from_formula(f"{COX} + {term}", data, family="cox")


def test_cox_terms_can_see_its_start(data):
    data["end"] = data.time + data.year
    found, expected = (
        PenalizedGLM.from_formula(f"Surv({time}, event) ~ x + year", data, "cox").fit(None).params
        for time in ("end - year", "time")
    )
    assert_allclose(found, expected)


def test_strata_that_were_meant_for_baseline_hazards_are_refused(data):
    with pytest.raises(ValueError, match=r"write strata\(site\) among the terms"):
        PenalizedGLM.from_formula(COX, data, family="cox", strata="site")


def test_an_outcome_that_the_effects_absorb_is_refused(data):
    with pytest.raises(DataError, match="region is constant within each level of firm"):
        PenalizedGLM.from_formula("region ~ x", data, absorb=["year", "firm"])


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_two_way_groups_come_from_any_table(data, library):
    module, ways = pytest.importorskip(library), data[["firm", "year"]]
    table = module.from_pandas(ways) if library == "polars" else module.table(ways)
    found, expected = (
        PenalizedGLM.from_formula("gaussian ~ x", data, groups=g).fit().bse for g in (table, ways)
    )
    assert_allclose(found, expected)
    with pytest.raises(TypeError, match="to_frame"):
        PenalizedGLM.from_formula("gaussian ~ x", data, groups=pd.MultiIndex.from_frame(ways))


def test_a_cox_fit_explains_what_it_cannot_do(data):
    fit, file = PenalizedGLM.from_formula(COX, data, family="cox").fit(), io.BytesIO()
    assert (fit.survival({"x": [1e4]}, 1).summary_frame() == 0).all(axis=None)
    with pytest.raises(ValueError, match="times must be a number"):
        fit.survival(data, pd.to_timedelta([1], "D"))
    with pytest.raises(ValueError, match="more than the limit"):
        fit.survival(data, np.arange(10**5))
    fit.save(file, include_data=True)
    with pytest.raises(ValueError, match="needs the model and its data"):
        mepenal.load(io.BytesIO(file.getvalue())).concordance()


def test_calibration_refuses_strata_that_would_take_hours(data):
    rows = data.sample(120_000, replace=True, random_state=0).assign(s=np.arange(120_000) // 20)
    formula, known = f"{COX} + strata(s)", errors.Known({"x": 0.1})
    with pytest.raises(DataError, match="at most 5,000 strata"):
        Calibration.from_formula(formula, rows, known, family="cox").fit()


def test_two_way_tests_and_predictions_hold_with_ten_years():
    """That covariance is then nearly always negative in some direction."""
    rng, pvalues = np.random.default_rng(0), []
    groups = np.column_stack(np.divmod(np.arange(400), 10))
    for _ in range(60):
        y, *columns = rng.normal(size=(8, 400))
        fit = PenalizedGLM(y, np.transpose(columns), groups=groups).fit(penalty=None)
        pvalues.append(fit.wald_test("x1, x2, x3, x4").pvalue)
        assert np.isfinite(fit.get_prediction().conf_int()).all(axis=None)
    assert np.mean(np.less(pvalues, 0.05)) < 0.1


@pytest.mark.filterwarnings("ignore::mepenal.exceptions.WeakInstrumentWarning")
@pytest.mark.parametrize(
    ("loading", "effect", "low", "high"), [(0.03, 0, 0, 0.1), (1, 0.13, 0.8, 1)]
)
def test_a_joint_test_of_a_weak_slope_and_exact_terms(loading, effect, low, high):
    """It keeps its level where the fit's residuals are far too small, and otherwise its power."""
    rng, pvalues = np.random.default_rng(0), []
    for _ in range(60):
        z, (w, u, v) = rng.normal(size=(400, 3)), rng.normal(size=(3, 400))
        fit = RIV(0.95 * u + 0.3 * v + effect * z.sum(axis=1), z, loading * w + u, w).fit(None)
        pvalues.append(fit.wald_test("x1, z1, z2, z3").pvalue)
    assert low <= np.mean(np.less(pvalues, 0.05)) <= high
