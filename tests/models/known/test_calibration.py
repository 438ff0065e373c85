from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

import mepenal
from mepenal import Calibration, simulate
from mepenal.errors import Berkson, Known, Reliability, Replicates, Validation
from mepenal.exceptions import (
    DataError,
    EstimationError,
    IdentificationError,
    SeparationWarning,
)
from mepenal.simulate import song

KNOWN, LAPLACE = Known({"x": 0.5}), Known({"x": 0.5}, dist="laplace")


def fit(data, errors=KNOWN, formula="y ~ x + z", **keywords):
    return Calibration.from_formula(formula, data, errors, **keywords).fit(penalty=None)


def off(results, truth):
    """Return the largest distance from the truth, in standard errors."""
    return (np.abs(results.params - truth) / results.bse).max()


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_plugging_in_is_the_textbook_estimator(family, noisy):
    data = noisy(family)
    first = sm.OLS.from_formula("x ~ z", data).fit()
    calibrated = data.assign(x=data.x - 0.5 / first.scale * first.resid)
    peer = sm.GLM.from_formula(
        "y ~ x + z", calibrated, family=getattr(sm.families, family.title())()
    )
    ours = fit(data, family=family, method="linear", integrate=False)
    assert_allclose(ours.params, peer.fit().params, rtol=1e-5)


def test_validation_rows_keep_their_true_values_and_predict_the_rest(noisy):
    data = noisy().assign(x=lambda d: 3 + 2 * d.x)
    first = sm.OLS.from_formula("checked ~ x + z", data).fit()
    peer = sm.OLS.from_formula("y ~ x + z", data.assign(x=data.checked.fillna(first.predict(data))))
    errors = Validation({"x": "checked"}, representative=True)
    assert_allclose(fit(data, errors).params, peer.fit().params, rtol=1e-8)
    with pytest.raises(IdentificationError, match="does not vary among them"):
        fit(data.assign(rare=data.index % 4 == 1), errors, "y ~ x + rare")


@pytest.mark.parametrize(
    ("family", "slope", "errors", "keywords"),
    [
        ("gaussian", 1, KNOWN, {}),
        ("binomial", 2, KNOWN, {}),
        ("binomial", 2, LAPLACE, {}),
        ("poisson", 1, LAPLACE, {}),
        ("gamma", 1, KNOWN, {}),
    ],
)
def test_recovers_the_truth_where_the_naive_fit_does_not(family, slope, errors, keywords, noisy):
    data = noisy(family, n=20_000, slope=slope, laplace=errors is LAPLACE)
    results = fit(data, errors, family=family, **keywords)
    assert off(results, [0.3, slope, 0.5]) < 4 < off(results.naive(), [0.3, slope, 0.5])


@pytest.mark.parametrize("keywords", [{"method": "kernel"}, {"density": stats.expon()}, {}])
def test_a_skewed_variable_needs_its_density(keywords):
    rng = np.random.default_rng(0)
    x = rng.exponential(size=10_000)
    data = {"y": rng.logistic(size=x.size) < 3 * x - 2, "x": rng.normal(x, 0.5**0.5)}
    assert off(fit(data, formula="y ~ x", family="binomial", **keywords), [-2, 3]) < 3.5
    assert off(fit(data, formula="y ~ x", family="binomial", method="linear"), [-2, 3]) > 4


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_products_and_powers_are_calibrated_too(family, noisy):
    data = noisy(family, n=20_000, product=0.2, square=-0.3)
    results = fit(data, formula="y ~ x + z + x:z + I(x**2)", family=family)
    truth = pd.Series([0.3, 0.7, 0.5, 0.2, -0.3], ["Intercept", "x", "z", "x:z", "I(x ** 2)"])
    assert off(results, truth) < 4 < off(results.naive(), truth)


@pytest.mark.parametrize("dist", ["normal", "laplace", "multivariate_laplace"])
def test_two_variables(dist):
    rng = np.random.default_rng(1)
    x = rng.multivariate_normal([0, 0], [[1, 0.4], [0.4, 1]], 10_000)
    widths = {"normal": 0, "laplace": 2, "multivariate_laplace": 1}
    scale = rng.exponential(size=(len(x), widths[dist])) if widths[dist] else 1
    y, measured = rng.poisson(np.exp(x @ [0.8, 0.4])), rng.normal(x, np.sqrt(0.5 * scale))
    errors = Known({"x1": 0.5, "x2": 0.5}, dist=dist)
    results = Calibration(y, measured, errors, family="poisson").fit()
    assert off(results, [0, 0.8, 0.4]) < 4 < off(results.naive(), [0, 0.8, 0.4])


def test_berkson_error_has_closed_forms(noisy):
    errors, probit = Berkson({"x": 0.5}), sm.families.Binomial(sm.families.links.Probit())
    linear = fit(noisy(), errors)
    assert_allclose(linear.params, linear.naive().params)
    assert_allclose(linear.bse, linear.naive().bse)
    binary = fit(noisy("binomial"), errors, family=probit)
    flattened = binary.params / np.sqrt(1 + 0.5 * binary.params["x"] ** 2)
    assert_allclose(flattened, binary.naive().params, rtol=1e-5)
    gamma = fit(noisy("gamma"), Berkson({"x": 0.5}, dist="laplace"), family="gamma")
    inflation = -np.log(1 - 0.25 * gamma.params["x"] ** 2)
    assert_allclose(gamma.params + np.array([inflation, 0, 0]), gamma.naive().params, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "errors", "keywords"),
    [
        ("gaussian", Reliability({"x": 0.6}), {}),
        ("binomial", Validation({"x": "checked"}, representative=True), {}),
        ("binomial", Replicates({"x": ["first", "again"]}), {"method": "linear"}),
        ("poisson", Replicates({"x": ["first", "again"]}, "laplace"), {}),
        ("gaussian", KNOWN, {"density": stats.norm(0, 0.97**0.5)}),
    ],
)
def test_standard_errors_match_the_jackknife(family, errors, keywords, noisy):
    """With rows in clusters, the two estimate the same sum from the same data."""
    rng, count = np.random.default_rng(0), 30
    data = noisy(family, n=6000, slope=1, laplace=errors.dist == "laplace")
    data = data.assign(g=rng.permutation(6000) % count)
    data = data.drop(columns="x") if isinstance(errors, Replicates) else data
    if "density" in keywords:
        data["x"] = rng.normal(0.4 * data.z, 0.9)
        data = data.assign(y=rng.normal(data.x), x=rng.normal(data.x, 0.5**0.5))
    whole = fit(data, errors, family=family, groups="g", **keywords)
    options = replace(whole.options, covariance=False)
    design = whole.model.design
    rest = (design.take(np.flatnonzero(design.groups != g)) for g in range(count))
    params = [whole.model.estimate(part, options).params for part in rest]
    assert_allclose(whole.bse, np.sqrt((count - 1) * np.var(params, axis=0)), rtol=0.12)


@pytest.mark.parametrize(("family", "errors"), [("gaussian", KNOWN), ("poisson", LAPLACE)])
def test_units_shifts_and_row_order_change_nothing(family, errors, noisy):
    data = noisy(family, laplace=True)
    moved = data.assign(x=data.x * 1e-8 + 1e-3, z=data.z + 1e9, u=data.u * 1e8)[::-1]
    small = Known({"x": 0.5e-16}, dist=errors.dist)
    before, after = (
        Calibration.from_formula("y ~ x + z + u", d, e, family=family).fit()
        for d, e in [(data, errors), (moved, small)]
    )
    assert before.selected == after.selected == ["x", "z"]
    assert_allclose(after.params[1:3] * [1e-8, 1], before.params[1:3], rtol=1e-4)
    assert_allclose(after.tvalues[1:3], before.tvalues[1:3], rtol=1e-3)


def test_weights_offsets_and_a_zero_error(noisy):
    data = noisy("poisson", n=2000, laplace=True).assign(w=lambda d: d.index % 3 + 1)
    keywords = {"errors": LAPLACE, "family": "poisson", "method": "linear"}
    repeated = fit(data.loc[data.index.repeat(data.w)], **keywords)
    assert_allclose(fit(data, weights="w", **keywords).params, repeated.params, atol=1e-3)
    moved = fit(data, offset=0.25 * data.z, **keywords).params + np.array([0, 0, 0.25])
    assert_allclose(moved, fit(data, **keywords).params, atol=1e-5)
    exact = fit(data, Known({"x": 0}), family="poisson")
    assert_allclose(exact.params, exact.naive().params, rtol=1e-6)
    assert_allclose(exact.bse, exact.naive().bse, rtol=1e-5)


def test_the_results_methods_work(noisy):
    data = noisy("binomial", slope=1.5)
    results = Calibration.from_formula("y ~ x + z + u", data, KNOWN, family="binomial").fit()
    assert "integrated" in str(results.summary())
    assert "naive" in str(mepenal.compare({"naive": results.naive(), "ours": results}))
    assert "Reliability of x" in str(results.sensitivity(values=[0.7, 1]).summary())
    assert "x" in str(results.bootstrap(5).summary())


def test_no_solution_is_never_a_number(noisy):
    data = noisy("binomial", slope=4, var=0.01)
    with pytest.raises(EstimationError, match="no finite optimum"):
        fit(data, family="binomial", method="linear")
    with pytest.raises(IdentificationError, match="reliability"):
        fit(data, Known({"x": 2}), family="binomial")
    with pytest.warns(SeparationWarning, match="flag"):
        assert not fit(
            data.assign(flag=data.y * (data.u > 0)), KNOWN, "y ~ x + flag", family="binomial"
        ).converged


def test_a_mean_too_steep_for_the_sample_is_refused():
    draw = simulate.design("P1", n=1000)(2)
    with pytest.raises(EstimationError, match="too rare"):
        Calibration(draw.endog, draw.observed, Known({"x1": 5}), family="poisson").fit()


def test_settings_that_make_no_sense_are_refused(noisy):
    data = noisy()
    with pytest.raises(ValueError, match="method must be"):
        fit(data, method="spline")
    with pytest.raises(ValueError, match="one mismeasured variable"):
        fit(data, Known({"x": 0.5, "z": 0.1}), method="kernel")
    with pytest.raises(DataError, match="Check its units"):
        fit(data, density=stats.norm(120, 15))


def test_a_cell_of_each_published_table():
    design = simulate.design("song", n=200, error_var=0.5)
    recipes = {
        "GL": song.guo_li,
        "Cal": song.calibrated,
        "HT": song.hong_tamer,
        0.5: song.kernel(0.5),
    }
    draws, published = (
        [design(seed) for seed in range(300)],
        song.TABLE_1[0.5, 200] | song.TABLE_2[200, 0.5],
    )
    for name, recipe in recipes.items():
        mse = np.mean([(recipe(draw)[0] - 1) ** 2 for draw in draws])
        assert mse == pytest.approx(published[name][0], rel=0.3)
    default = np.mean([(song.default(draw).params.iloc[0] - 1) ** 2 for draw in draws[:60]])
    assert default < published[0.8][0] / 2


@pytest.mark.parametrize(("outcome", "family"), [("y", "gaussian"), ("event", "binomial")])
@pytest.mark.parametrize("product", [0, 0.4])
def test_two_variables_with_unbalanced_readings(outcome, family, product, unbalanced):
    data, readings = unbalanced(10_000, product)
    formula = f"{outcome} ~ a + b + z" + " + a:b" * bool(product)
    ours = Calibration.from_formula(formula, data, Replicates(readings), family=family).fit(None)
    truth = [0.3, 0.7, -0.5, 0.5, product][: len(ours.params)]
    assert (abs(ours.params - truth) < 3.5 * ours.bse).all()
    assert abs(ours.naive().params["a"] - 0.7) > 4 * ours.bse["a"]
