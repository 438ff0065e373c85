import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

from mepenal import SIMEX, Calibration, CorrectedGLM, OrthogonalQuantile
from mepenal.errors import Attenuation, Berkson, Known, Reliability, Replicates, Resurvey
from mepenal.exceptions import DataError, IdentificationError

TWICE, LATER = {"w": ["w", "later"]}, Resurvey({"w": "later"})


def cohort(n=4000, how="random", seed=0):
    rng = np.random.default_rng(seed)
    z, t, e, again, other = rng.normal(size=(5, n))
    x = 0.6 * z + 0.8 * t
    data = pd.DataFrame(
        {"y": rng.normal(x + 0.2 * z), "w": x + 0.6 * e, "z": z, "v": other + x / 2}
    )
    data["case"] = 1.0 * (rng.logistic(size=n) < x - 1)
    later = x + 1 + (1.0 if how == "noisier" else 0.6) * again - (how == "treated") * data.case
    chance = {"high": 0.8 * (data.w > 0.7), "all": 1}.get(how, 0.3)
    return data.assign(later=later.where(rng.random(n) < chance))


def fit(data, errors, formula="y ~ w + z", kind=CorrectedGLM, cov_type="HC0", **keywords):
    return kind.from_formula(formula, data, errors, **keywords).fit(None, cov_type=cov_type)


@pytest.mark.parametrize("kind", [CorrectedGLM, Calibration, SIMEX, OrthogonalQuantile])
@pytest.mark.parametrize("source", [Reliability, Attenuation, Known])
def test_a_published_number_adds_its_slope_times_its_standard_error(kind, source):
    data, value = cohort(1500), 0.36 if source is Known else 0.7
    low, given, high = (fit(data, source({"w": value + d}), kind=kind) for d in (-0.02, 0, 0.02))
    found = fit(data, source({"w": value}, se={"w": 0.02}), kind=kind)
    assert_allclose(found.params, given.params)
    added = np.sqrt(found.bse**2 - given.bse**2)[1:]
    assert_allclose(added, abs(high.params - low.params)[1:] / 2, rtol=0.04)


@pytest.mark.parametrize("clusters", [None, 30])
def test_the_default_errors_and_the_bootstrap_include_a_published_number(clusters):
    data = cohort(600)
    groups = clusters and data.index % clusters
    for errors in Reliability({"w": 0.8}, se={"w": 0.05}), Known(sd={"w": 0.5}, se={"w": 0.08}):
        found = CorrectedGLM.from_formula("y ~ w + z + v", data, errors, groups=groups).fit(
            keep="z"
        )
        assert found.bse["w"] > 1.4 * fit(data, errors.replaced(se={})).bse["w"]
        drawn = found.model.fit(None).bootstrap(100, rng=0)
        assert drawn.bse["w"] == pytest.approx(found.bse["w"], rel=0.25)


def test_an_attenuation_factor_divides_the_adjusted_slope():
    data = cohort()
    naive = smf.ols("y ~ w + z", data).fit().params["w"]
    found = fit(data, Attenuation({"w": 0.6}, se={"w": 0.05}), kind=Calibration)
    assert found.params["w"] == pytest.approx(naive / 0.6)
    assert_allclose(found.first_stage.attenuation.loc["w"], [0.6, 0.05])


def test_outside_pairs_act_as_a_variance_with_its_standard_error():
    data, study = cohort(), cohort(300, "all", 1)
    halves = (study.w - study.later - (study.w - study.later).mean()) ** 2 / 2
    known = Known({"w": halves.sum() / 299}, se={"w": halves.sem()})
    found = fit(data.drop(columns="later"), Replicates(TWICE, data=study))
    assert_allclose(found.params, fit(data, known).params)
    assert_allclose(found.bse, fit(data, known).bse, rtol=0.003)
    assert found.bootstrap(150, rng=0).bse["w"] == pytest.approx(found.bse["w"], rel=0.25)


@pytest.mark.parametrize("how", ["random", "treated", "high", "noisier"])
def test_a_resurvey_is_right_where_replicates_are_refused(how):
    data = cohort(40_000, how)
    found = fit(data, LATER, "case ~ w + z", family="binomial")
    assert (abs(found.params - [-1, 1, 0]) < 3 * found.bse).all()
    slope = smf.ols("later ~ w + z + case", data).fit().params["w"]
    variance = (1 - slope) * smf.ols("w ~ z + case", data).fit().scale
    assert_allclose(found.model.measure(found.model.design).params, [variance])
    if how != "random":
        with pytest.raises(IdentificationError, match="Resurvey"):
            fit(data, Replicates(TWICE), "case ~ w + z", family="binomial")


def test_a_drift_that_depends_on_a_covariate_is_not_refused():
    data = cohort(20_000, "all")
    found = fit(data.assign(later=data.later + 0.2 * data.z), Replicates(TWICE))
    assert found.params["w"] == pytest.approx(1, rel=0.04)


def test_a_difference_too_small_to_matter_is_not_refused():
    data = cohort(100_000, "all")
    found = fit(data.assign(later=data.later + 0.02 * data.y), Replicates(TWICE))
    assert found.params["w"] == pytest.approx(1, rel=0.04)


@pytest.mark.parametrize(
    "errors", [LATER, Attenuation({"w": 0.6}), [LATER, Reliability({"v": 0.9})], Replicates(TWICE)]
)
def test_the_sandwich_matches_the_derivative_in_the_clusters_weights(errors):
    data, formula = cohort(3000), "y ~ w + v + z"
    groups = np.arange(3000) % 15

    def params(group, step):
        return fit(data, errors, formula, weights=1 + step * (groups == group)).params

    moves = np.array([(params(g, 1e-3) - params(g, -1e-3)) / 2e-3 for g in range(15)])
    found = fit(data, errors, formula, cov_type="cluster", groups=groups).bse
    assert_allclose(found[1:], np.sqrt((moves**2).sum(axis=0) * 15 / 14)[1:], rtol=0.01)


@pytest.mark.parametrize(
    ("formula", "kind"), [("y ~ w * z", CorrectedGLM), ("y ~ w + I(w**2)", Calibration)]
)
def test_drift_is_the_mean_difference_within_persons(formula, kind):
    data = cohort()
    gap = (data.later - data.w).mean()
    level = gap * data.later.notna().mean() / 2
    aligned = data.assign(w=data.w + level, later=data.later - gap + level)
    expected = fit(aligned, Replicates(TWICE, drift=False), formula, kind)
    assert_allclose(fit(data, Replicates(TWICE), formula, kind).params, expected.params, atol=1e-3)


def test_the_drifts_own_error_counts_where_it_falls_on_some_rows():
    data = cohort(how="all").assign(site=lambda d: d.index % 2)
    data["later"] = data.later.where(data.site == 1)
    gaps = (data.later - data.w).dropna()
    found = fit(data, Replicates(TWICE), "y ~ w + z + site")
    aligned = data.assign(later=data.later - gaps.mean())
    given = fit(aligned, Replicates(TWICE, drift=False), "y ~ w + z + site")
    added = np.sqrt(found.bse["site"] ** 2 - given.bse["site"] ** 2)
    assert added == pytest.approx(found.params["w"] * gaps.sem() / 2, rel=0.03)


def test_a_list_of_descriptions_is_their_joint_error():
    data = cohort(how="all").assign(sd=lambda d: 0.3 + 0.1 * (d.z > 0))
    listed = [Known(sd={"v": "sd"}), Replicates(TWICE)]
    mean = data.assign(w=(data.w + data.later) / 2)
    together = Known(sd={"w": (data.w - data.later).std() / 2, "v": "sd"})
    found = fit(data, listed, "y ~ w + v")
    assert_allclose(found.params, fit(mean, together, "y ~ w + v").params)
    arrays = CorrectedGLM(data.y, data[["w", "later", "v", "sd"]], listed).fit(None, cov_type="HC0")
    assert_allclose(arrays.bse, found.bse)
    same = found.sensitivity("v", [found.first_stage.reliability.loc["v", "estimate"]])
    assert_allclose(same.params.iloc[0], found.params)


@pytest.mark.parametrize(
    ("errors", "message"),
    [
        ([Known({"w": 0.1}), Reliability({"w": 0.8})], "described twice"),
        ([Known({"w": 0.1}), Berkson({"v": 0.1})], "Berkson"),
        ([Known({"w": 0.1}), Known({"v": 0.1}, dist="laplace")], "all normal"),
    ],
)
def test_lists_that_make_no_sense_are_refused(errors, message):
    with pytest.raises(ValueError, match=message):
        fit(cohort(100), errors, "y ~ w + v")


def test_standard_errors_need_their_numbers():
    with pytest.raises(ValueError, match="no number is stated"):
        Reliability({"w": 0.8}, se={"v": 0.1})
    with pytest.raises(ValueError, match="from 0 up"):
        Known({"w": 0.8}, se={"w": -1})


@pytest.mark.parametrize("kind", [CorrectedGLM, Calibration, SIMEX])
def test_a_binary_column_is_pointed_to_misclassified(kind):
    data = cohort(300, "all").assign(a=lambda d: 1 * (d.w > 0), b=lambda d: 1 * (d.later > 1))
    for errors in Known({"a": 0.05}), Reliability({"a": 0.8}), Replicates({"a": ["a", "b"]}):
        with pytest.raises(DataError, match="Misclassified"):
            fit(data, errors, "y ~ a", kind)


@pytest.mark.parametrize("multiplies", [False, True])
def test_the_first_stage_with_the_lower_deviance_is_kept(multiplies):
    rng = np.random.default_rng(0)
    x, e = np.exp(0.4 * rng.normal(size=30_000)) / 0.451, rng.normal(size=30_000)
    w = x * np.exp(0.265 * e - 0.265**2 / 2) if multiplies else x + 0.7 * e
    data = {"y": rng.logistic(size=30_000) < x - 5, "w": w}
    model = Calibration.from_formula("y ~ w", data, Known({"w": (w - x).var()}), family="binomial")
    found, other = model.fit(None), model.fit(None, method="mixture" if multiplies else "linear")
    assert abs(found.params["w"] - 1) < 3 * found.bse["w"] < abs(other.params["w"] - 1)
    assert ("log scale" in " ".join(str(found.summary()).split())) == multiplies


def test_a_close_choice_of_first_stage_widens_the_interval():
    rng = np.random.default_rng(0)
    x = np.exp(0.4 * rng.normal(size=4000)) / 0.451
    data = {"y": rng.logistic(size=4000) < 0.4 * x - 2, "w": rng.normal(x, 0.7)}
    model = Calibration.from_formula("y ~ w", data, Known({"w": 0.49}), family="binomial")
    found, *both = (model.fit(None, method=each) for each in ("auto", "mixture", "linear"))
    kept, other = sorted(both, key=lambda each: abs(each.params["w"] - found.params["w"]))
    added = found.bse["w"] ** 2 - kept.bse["w"] ** 2
    assert 0.05 < added / (kept.params["w"] - other.params["w"]) ** 2 <= 0.5


def test_doubt_of_a_published_number_drops_no_confounder():
    rng = np.random.default_rng(0)
    z, x = rng.normal(size=(2, 20_000))
    x += z
    data = {"y": 1 * (rng.logistic(0.7 * x + 0.15 * z) > 0), "x": rng.normal(x), "z": z}
    published = Attenuation({"x": 0.5}, se={"x": 0.08})
    fit = Calibration.from_formula("y ~ x + z", data, published, family="binomial").fit()
    assert fit.selected == ["x", "z"]
    assert fit.pvalues["z"] > 0.05
