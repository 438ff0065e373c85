from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mepenal
from mepenal import SIMEX, Calibration, CorrectedGLM
from mepenal.errors import Known, Reliability, Replicates, Validation
from mepenal.exceptions import DataError, FormulaError, IdentificationError, UnstableEstimateWarning

COV = np.array([[0.5, 0.3], [0.3, 0.8]])
READINGS = {"a": ["a0", "a1", "a2"], "b": ["b0", "b1", "b2"]}


@pytest.fixture(scope="module")
def readings():
    rng, n = np.random.default_rng(0), 40_000
    true = rng.normal(size=(n, 2))
    data = {"y": true @ [1, -1] + rng.normal(size=n)}
    for occasion in range(3):
        values = true + rng.multivariate_normal([0, 0], COV, n)
        values[rng.random((n, 2)) < 0.4 * bool(occasion)] = np.nan
        data |= {f"a{occasion}": values[:, 0], f"b{occasion}": values[:, 1]}
    return pd.DataFrame(data)


def size_of(formula, data, errors):
    model = CorrectedGLM.from_formula(formula, data, errors)
    return model.measure(model.design)


def test_unbalanced_replicates_give_each_row_its_covariance(readings):
    size = size_of("y ~ a + b", readings, Replicates(READINGS))
    present = readings.notna()
    single = (present.sum(axis=1) == 3).idxmax()
    mixed = (present.a1 & present.a2 & present.b1 & ~present.b2).idxmax()
    assert_allclose(size.matrix(size.entries[single]), COV, atol=0.015)
    assert_allclose(
        size.matrix(size.entries[mixed]), COV * [[1 / 3, 1 / 3], [1 / 3, 1 / 2]], atol=0.01
    )


def test_correlated_errors_in_replicates_are_corrected(readings):
    fit = CorrectedGLM.from_formula("y ~ a + b", readings, Replicates(READINGS)).fit(penalty=None)
    assert (abs(fit.params - [0, 1, -1]) < 3 * fit.bse).all()


def test_a_variables_own_reliability_gives_the_same_fit(readings):
    model = CorrectedGLM.from_formula(
        "y ~ a + b", readings[:500], Replicates(READINGS, drift=False)
    )
    implied = 1 - model.measure(model.design).params[0] / readings[READINGS["a"]][:500].mean(
        axis=1
    ).var(ddof=0)
    same = model.with_reliability({"a": implied})
    assert_allclose(same.fit(penalty=None).params, model.fit(penalty=None).params)


def test_each_source_matches_its_textbook_estimate(noisy):
    data = noisy().assign(sd=lambda d: 0.5 + 0.1 * (d.u > 0))
    for errors, expected in [
        (Known(sd={"x": 0.5}), 0.25),
        (Known(sd={"x": "sd"}), (data.sd**2).mean()),
        (Reliability({"x": 0.7}), 0.3 * data.x.var(ddof=0)),
        (Validation({"x": "checked"}, representative=True), (data.x - data.checked).var()),
    ]:
        assert size_of("y ~ x", data, errors).params == pytest.approx([expected])
    twice = size_of("y ~ m", data, Replicates({"m": ["first", "again"]}, drift=False))
    assert_allclose(twice.variances[:2, 0], ((data.x - data.again) ** 2).mean() / np.array([4, 2]))


@pytest.mark.parametrize(
    ("errors", "error", "message"),
    [
        (Replicates({"m": ["first", "nothing"]}), IdentificationError, "two or more readings"),
        (Validation({"m": "nothing"}), DataError, "a true value"),
        (Known({"m": "u"}), DataError, "cannot be negative"),
    ],
)
def test_data_that_cannot_size_the_error_are_refused(errors, error, message, noisy):
    data = noisy().assign(nothing=np.nan)
    data = data if isinstance(errors, Replicates) else data.assign(m=data.x)
    with pytest.raises(error, match=message):
        CorrectedGLM.from_formula("y ~ m", data, errors).fit()


@pytest.mark.parametrize(
    ("shift", "factor", "flaw"), [(0.5, 1, "off centre"), (0, 1.4, "correlated")]
)
def test_validation_rows_expose_an_error_that_is_not_classical(shift, factor, flaw, noisy):
    data = noisy().assign(x=lambda d: shift + factor * d.x)
    with pytest.warns(UnstableEstimateWarning, match=flaw):
        CorrectedGLM.from_formula(
            "y ~ x + z", data, Validation({"x": "checked"}, representative=True)
        ).fit()
    assert "classical and" not in str(
        CorrectedGLM.from_formula(
            "y ~ x", noisy(), Validation({"x": "checked"}, representative=True)
        )
        .fit()
        .summary()
    )


@pytest.mark.parametrize("dist", ["normal", "laplace", "multivariate_laplace"])
def test_the_cumulant_is_that_of_a_mean_of_readings(dist):
    rng, n = np.random.default_rng(1), 100_000
    mixing = rng.exponential(size=(2, n, 1 + (dist == "laplace"))) if dist != "normal" else 1
    first, second = np.sqrt(mixing) * rng.normal(size=(2, n, 2))
    data = pd.DataFrame(np.hstack([first, second]), columns=["a0", "b0", "a1", "b1"]).assign(
        y=rng.random(n)
    )
    size = size_of("y ~ a + b", data, Replicates({"a": ["a0", "a1"], "b": ["b0", "b1"]}, dist))
    slopes = np.array([[0.8, 0.8]])
    terms = np.exp((first + second) / 2 @ slopes[0])
    factor = np.exp(size.at(0.5 * (size.first == size.second)).cumulant(slopes)[0][0])
    assert factor == pytest.approx(terms.mean(), abs=4 * terms.std() / np.sqrt(n))
    assert_allclose(size.mean, 0.5 * np.eye(2), atol=0.015)


LOG = "np.log(v - 50)"


@pytest.fixture
def scales(noisy):
    """The same data on the scale of the error, and as measured."""
    logs = noisy(n=400)
    columns = ["first", "again", "checked", "x"]
    return logs, logs.assign(**(50 + np.exp(logs[columns]))).rename(columns={"x": "v"})


def assert_same_fit(model, expected, **options):
    got, expected = (each.fit(penalty=None, **options) for each in (model, expected))
    assert_allclose(got.params, expected.params, rtol=1e-6)
    assert_allclose(got.bse, expected.bse, rtol=1e-4)


@pytest.mark.parametrize(
    ("model", "terms", "options"),
    [
        (CorrectedGLM, "{0} * z", {}),
        (Calibration, "{0} + I({0}**2)", {"method": "linear"}),
        (SIMEX, "{0} + z", {"rng": 0}),
    ],
)
@pytest.mark.parametrize(
    ("source", "columns"),
    [(Replicates, ["first", "again"]), (partial(Validation, representative=True), "checked")],
)
def test_readings_are_transformed_as_the_name_says(model, terms, options, source, columns, scales):
    logs, raw = scales
    assert_same_fit(
        model.from_formula("y ~ " + terms.format("np.log(v-50)"), raw, source({LOG: columns})),
        model.from_formula("y ~ " + terms.format("x"), logs, source({"x": columns})),
        **options,
    )


def test_transformed_replicates_in_arrays_partitions_and_the_dot(scales):
    dd = pytest.importorskip("dask.dataframe")
    logs, raw = scales
    readings = ["first", "again"]
    expected = CorrectedGLM.from_formula("y ~ z + x", logs, Replicates({"x": readings}))
    errors, raw = Replicates({LOG: readings}), raw[["y", "z", "v", *readings]]
    for model in [
        CorrectedGLM(raw.y, raw[["z", *readings]], errors),
        CorrectedGLM.from_formula(f"y ~ z + {LOG}", dd.from_pandas(raw, npartitions=3), errors),
        CorrectedGLM.from_formula(f"y ~ . + {LOG}", raw, errors),
        CorrectedGLM.from_formula("y ~ .", raw, errors),
    ]:
        assert_same_fit(model, expected)


def test_new_rows_hold_the_variable_or_its_readings(scales, tmp_path):
    errors = Replicates({LOG: ["first", "again"]})
    fit = CorrectedGLM.from_formula(f"y ~ {LOG}", scales[1].drop(columns="v"), errors).fit()
    fit.save(tmp_path / "fit")
    expected = fit.params["Intercept"] + fit.params[LOG] * np.log([20, 30])
    for results in fit, mepenal.load(tmp_path / "fit"):
        assert_allclose(results.predict({"v": [70, 80]}), expected)
        assert_allclose(results.predict({"first": [60, 80], "again": [90, np.nan]}), expected)


@pytest.mark.parametrize("name", ["SBP (mmHg)", "mg/dl", "mean.sbp"])
def test_a_name_with_symbols_is_no_transform(name, noisy):
    data, readings = noisy(), ["first", "again"]
    assert_same_fit(
        CorrectedGLM.from_formula(f"y ~ Q({name!r})", data, Replicates({name: readings})),
        CorrectedGLM.from_formula("y ~ x", data, Replicates({"x": readings})),
    )


@pytest.mark.parametrize(
    ("terms", "name", "error", "message"),
    [
        ("np.log(m - 60)", "np.log(m - 60)", DataError, "'first', which must hold m as measured"),
        ("center(v)", "center(v)", FormulaError, "learn nothing"),
        ("I(v / z)", "I(v / z)", FormulaError, "several columns"),
        (f"{LOG} + v:z", LOG, FormulaError, "another scale"),
        ("np.log(m) + np.sqrt(m)", "np.log(m)", FormulaError, "another scale"),
        (LOG, "v", ValueError, "Replicates and Validation then transform their columns"),
    ],
)
def test_transforms_that_cannot_be_applied_are_refused(terms, name, error, message, scales):
    errors = Replicates({name: ["first", "again"]}, drift=False)
    with pytest.raises(error, match=message):
        CorrectedGLM.from_formula(f"y ~ {terms}", scales[1], errors).fit()


def test_framingham_pressures_are_logged_and_then_averaged(framingham):
    exams = {f"exam{i}": framingham[[f"sbp{i}1", f"sbp{i}2"]].mean(axis=1) for i in (2, 3)}

    def slope(name, readings):
        formula, errors = f"chd ~ {name} + age + smoke + chol3", Replicates({name: readings})
        data = framingham.assign(**exams)
        model = CorrectedGLM.from_formula(formula, data, errors, family="binomial")
        return model.fit(penalty=None).params[name]

    transformed = slope("np.log(sbp - 50)", list(exams))
    assert transformed == pytest.approx(slope("log_sbp", ["log_sbp2", "log_sbp3"]), rel=1e-8)
    assert transformed == pytest.approx(1.95, abs=0.03)


def test_calibration_on_true_values_takes_a_reading_in_any_units(noisy):
    data, errors = noisy(), Validation({"x": "checked"}, representative=True)
    usual = Calibration.from_formula("y ~ x + z", data, errors)
    shrunk = Calibration.from_formula("y ~ x + z", data.assign(x=3 - 0.1 * data.x), errors)
    assert_same_fit(shrunk, usual, cov_type="HC0")
    fit = shrunk.fit(criterion="cv", rng=0)
    assert abs(fit.params["x"] - 0.7) < 3 * fit.bse["x"]
    assert f"x {data.x.corr(data.checked) ** 2:.3g}" in str(fit.summary())
    with pytest.raises(IdentificationError, match="reliability"):
        shrunk.fit(method="linear")


def test_calibration_warns_where_it_takes_the_error_as_classical(noisy):
    data = noisy().assign(x=lambda d: 1.4 * d.x)
    model = Calibration.from_formula(
        "y ~ x + z", data, Validation({"x": "checked"}, representative=True)
    )
    with pytest.warns(UnstableEstimateWarning, match="correlated"):
        model.fit(method="linear")
