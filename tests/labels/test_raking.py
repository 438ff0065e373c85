"""Validation samples: raking, its guard, and the models that cannot rake."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.special import expit

import mepenal
from mepenal import SIMEX, Calibration, CorrectedGLM, OrthogonalQuantile, PenalizedGLM, Surv
from mepenal.errors import Known, Validation
from mepenal.exceptions import DataError, EstimationError, UnstableEstimateWarning

CHECKED = Validation({"w": "true"})


@pytest.fixture
def data():
    return simulated(3000)


def simulated(n):
    rng = np.random.default_rng(0)
    x, z, e, noise = rng.normal(size=(4, n))
    grade = np.array(["low", "mid", "top"])[rng.integers(3, size=n)]
    frame = pd.DataFrame(
        {"x": x, "z": z, "w": x + 0.7 * e, "y": x + 0.5 * z + noise, "u": rng.random(n)}
    )
    frame["b"], frame["t"] = 1 * (rng.logistic(size=n) < x - 1), rng.exponential(np.exp(-x))
    frame["grade"], frame["label"] = grade, np.where(rng.random(n) < 0.2, "mid", grade)
    return frame.assign(true=frame["x"].where(frame["u"] < 0.2))


def fit(formula, data, errors=CHECKED, kind=CorrectedGLM, **keywords):
    return kind.from_formula(formula, data, errors, **keywords).fit(penalty=None)


@pytest.mark.parametrize(
    "name",
    [
        "differential, cases",
        "by reading, strata",
        "two variables",
        "poisson, cases",
        "cox, cases",
        "weighted",
        "gaussian, by outcome",
        "classifier",
        "predicted outcome",
        "predicted outcome, cox",
    ],
)
def test_large_samples_give_the_truth(designs, name):
    model, _, truth, exposure = designs.DESIGNS[name](np.random.default_rng(0), n=60_000)
    found = model.fit(penalty=None)
    assert (np.abs(found.params[truth.index] - truth) < 3 * found.bse[truth.index]).all()
    assert found.bse[exposure] < 0.06 * truth[exposure]


@pytest.mark.parametrize(
    ("formula", "truth", "family"),
    [
        ("y ~ np.exp(w / 2) * z + I(w > 0)", {"w": "x"}, "gaussian"),
        ("b ~ label * z + w", {"label": "grade", "w": "x"}, "binomial"),
        ("np.exp(y) ~ z", {"y": "x"}, "gamma"),
        ("y.abs() ~ w", {"w": "x"}, "gaussian"),
        ("Q('y') ~ z", {"y": "x"}, "gaussian"),
        ("I(w > 0) ~ z", {"w": "x"}, "probit"),
        ("Surv(u, b) ~ w + strata(grade)", {"u": "t", "w": "x"}, "cox"),
    ],
)
def test_validating_every_row_gives_the_fit_of_the_true_values(data, formula, truth, family):
    found = fit(formula, data, Validation(truth), family=family)
    exact = data.assign(**{name: data[column] for name, column in truth.items()})
    expected = PenalizedGLM.from_formula(formula, exact, family).fit(penalty=None)
    assert_allclose(found.params, expected.params, atol=1e-7)
    assert_allclose(found.bse, expected.bse, rtol=0.02)


def test_standard_errors_match_the_effect_of_each_cluster():
    data = simulated(50_000)  # The two differ by a term of the order of 1 / sqrt(n).
    data["true"] = data["x"].where(data["u"] < np.where(data["b"], 0.9, 0.3))
    groups, rows = np.arange(len(data)) % 20, {"family": "binomial"}
    whole = CorrectedGLM.from_formula("b ~ w + z", data, CHECKED, groups=groups, **rows)
    whole = whole.fit(penalty=None, cov_type="cluster")
    moved = [fit("b ~ w + z", data, weights=1 + 1e-4 * (groups == g), **rows) for g in range(20)]
    influence = np.array([other.params - whole.params for other in moved]) / 1e-4
    assert_allclose(whole.bse, np.sqrt((influence**2).sum(axis=0) * 20 / 19), rtol=0.03)


def test_a_reading_may_have_any_units(data):
    usual, other = fit("y ~ w + z", data), fit("y ~ w + z", data.assign(w=5 - 1000 * data["w"]))
    assert_allclose(other.summary_frame().iloc[:, :2], usual.summary_frame().iloc[:, :2], rtol=1e-6)


def test_arrays_and_column_types_agree_with_formulas(data):
    expected = fit("Surv(t, b) ~ w + z", data, family="cox")
    arrays = CorrectedGLM(
        Surv(data["t"], data["b"]), data[["w", "true", "z"]], CHECKED, family="cox"
    )
    assert_allclose(arrays.fit(penalty=None).params, expected.params)
    label, true = data["w"] > 0, (data["x"] > 0).astype("boolean").where(data["u"] < 0.2)
    slopes = [
        fit("y ~ w", data.assign(w=code(label), true=code(true))).params.iloc[1]
        for code in (
            lambda v: v,
            lambda v: v.astype(float),
            lambda v: v.map({False: "a", True: "b"}),
        )
    ]
    assert_allclose(slopes, slopes[0])


def test_selection_bootstrap_saving_and_sensitivity(data, tmp_path):
    model = CorrectedGLM.from_formula("y ~ w + z + label", data, CHECKED)
    found = model.fit()
    assert found.selected == model.fit(criterion="cv").selected[:2] == ["w", "z"]
    assert found.bootstrap(60, rng=0).bse["w"] == pytest.approx(found.bse["w"], rel=0.3)
    found.save(tmp_path / "fit", include_data=True)
    assert str(mepenal.load(tmp_path / "fit").summary()) == str(found.summary())
    assert found.sensitivity(values=[1]).params["w"].item() == pytest.approx(
        found.naive().params["w"]
    )


def test_the_first_stage_is_weighted_by_the_chance_of_validation(data):
    data["true"] = data["x"].where(data["u"] < np.where(data["b"], 1, 0.1))
    weights = 1 / data["true"].notna().groupby(data["b"]).transform("mean")
    expected = smf.wls("true ~ z + w", data, weights=weights).fit().params
    assert_allclose(fit("b ~ w + z", data, family="binomial").first_stage.params["w"], expected)


@pytest.mark.parametrize(("on", "named"), [("w", "w"), ("z", "z"), ("y", "the outcome")])
def test_undeclared_sampling_is_refused_until_it_is_declared(data, on, named):
    data["band"] = data[on].abs() > 1 if on != "z" else data[on] > 0
    data["p"] = np.where(data["band"], 0.4, 0.1)
    data["true"] = data["x"].where(data["u"] < data["p"])
    for declared in {}, {"probability": 0.2}:
        with pytest.raises(DataError, match=f"depends on {named} "):
            fit("y ~ w + z", data, Validation({"w": "true"}, **declared))
    for declared in {"strata": "band"}, {"probability": "p"}:
        found = fit("y ~ w + z", data, Validation({"w": "true"}, **declared))
        assert abs(found.params["w"] - 1) < 3 * found.bse["w"]


def test_whole_clusters_may_be_validated(data):
    data["site"] = np.arange(len(data)) // 50
    data["z"] = data["site"] // 3 + 1.5 * (data["site"] % 3 == 0)  # Chance, among 60 clusters.
    data["true"] = data["x"].where(data["site"] % 3 == 0)
    with pytest.raises(DataError, match="not declared"):
        fit("y ~ w + z", data)
    assert fit("y ~ w + z", data, groups="site").params["w"] == pytest.approx(1, abs=0.1)


def test_few_validated_rows(data):
    with pytest.warns(UnstableEstimateWarning, match="25 validated rows"):
        fit("y ~ w + z", data.assign(true=data["x"][:25]))
    with pytest.raises(EstimationError, match="too few"):
        fit("y ~ w + z", data.assign(true=data["x"][:3]))
    with pytest.raises(DataError, match="two rows are validated among"):
        fit("b ~ w", data.assign(true=data["true"].where(data["b"] == 0)), family="binomial")
    with pytest.raises(EstimationError, match="no finite fit"):
        fit("b ~ w", data.assign(true=data["true"] * 0 + data["b"]), family="binomial")


@pytest.mark.parametrize("kind", [SIMEX, OrthogonalQuantile])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w": lambda d: d.w + 0.3}, "off centre"),
        ({"w": lambda d: d.w + 0.3 * d.x}, "correlated with the true value"),
        ({"w": lambda d: d.w + 0.3 * (d.y - d.x)}, "error in w depends on the outcome"),
        (
            {"true": lambda d: d.x.where(d.u < expit(d.y - 2))},
            "true value of w depends on the outcome",
        ),
    ],
)
def test_models_that_cannot_rake_refuse_what_they_see(data, kind, change, message):
    with pytest.raises(DataError, match=f"{message}.*CorrectedGLM"):
        fit("y ~ w + z", data.assign(**change), kind=kind)


def test_dask_cannot_rake(data):
    dd = pytest.importorskip("dask.dataframe")
    lazy = dd.from_pandas(data, npartitions=3)
    with pytest.raises(ValueError, match=r"rows in memory.*representative=True"):
        fit("y ~ w + z", lazy)


def test_a_validated_outcome_may_name_the_strata(data):
    data["true"] = (data["x"] > 0).where(data["u"] < np.where(data["b"], 0.5, 0.1))
    given, default = (
        fit("b ~ z", data, Validation({"b": "true"}, strata=strata), family="binomial")
        for strata in ("b", None)
    )
    assert_allclose(given.params, default.params)


@pytest.mark.filterwarnings("error")
def test_classical_error_passes_and_representative_rows_only_warn(data):
    listed = fit("y ~ w + z", data, [CHECKED, Known({"z": 0.0})])
    errors = Validation({"w": "true"}, representative=True)
    assert_allclose(listed.params, fit("y ~ w + z", data, errors).params)
    assert fit("y ~ w + z", data, errors, Calibration).bse["w"] < fit("y ~ w + z", data).bse["w"]
    for kind in Calibration, CorrectedGLM:
        with pytest.warns(UnstableEstimateWarning, match="depends on the outcome"):
            fit("y ~ w + z", data.assign(w=data["w"] + 0.3 * (data["y"] - data["x"])), errors, kind)


@pytest.mark.parametrize(
    ("keywords", "model", "message"),
    [
        ({"probability": 2}, {}, "at most 1"),
        ({"probability": "t"}, {}, "give its inverse"),
        ({"strata": "true"}, {}, "missing in some rows"),
        ({"strata": "b", "representative": True}, {}, "Leave one out"),
        ({"strata": "b"}, {"kind": SIMEX}, "is for CorrectedGLM"),
        ({}, {"kind": Calibration, "method": "linear"}, "representative=True"),
        ({}, {"absorb": "grade"}, "no absorb="),
    ],
)
def test_bad_input(data, keywords, model, message):
    with pytest.raises(ValueError, match=message):
        fit("y ~ w + z", data, Validation({"w": "true"}, **keywords), **model)
