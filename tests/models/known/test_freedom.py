"""Corrections beside fixed effects and other large numbers of columns."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from mepenal import SIMEX, Calibration, CorrectedGLM, ModifiedMoments, OrthogonalQuantile
from mepenal.errors import Known, Replicates
from mepenal.exceptions import EstimationError

FORMULA = "y ~ x + C(unit)"
KNOWN = Known({"x": 0.25})


def panel(units=150, rows=2, var=0.25, seed=0):
    """The slope is 1. `x` has the error variance `var`, and `uneven` that in the column `v`."""
    rng, unit = np.random.default_rng(seed), np.arange(units * rows) // rows
    effect, v = rng.normal(size=units)[unit], rng.uniform(0.05, 0.5, len(unit))
    true, noise = 0.5 * effect + rng.normal(size=len(unit)), rng.normal(size=(3, len(unit)))
    data = {"unit": unit, "v": v, "w": 0.2 + 10 * v, "y": rng.normal(3 * effect + true, 0.5)}
    data["x"], data["again"] = true + np.sqrt(var) * noise[:2]
    return pd.DataFrame(data).assign(uneven=true + np.sqrt(v) * noise[2])


def from_differences(data, x, var, weights=1.0, intercept=False):
    """The corrected slope in the differences of pairs, which need no fixed effects.

    The error that the intercept takes up stays in the correction, unless it is counted too.
    """
    x, y, var, w = (np.resize(v, len(data)).reshape(-1, 2) for v in (x, data.y, var, weights))
    uncounted = 0.0 if intercept else (w**2 * var).sum() / w.sum()
    dx, dy, w = np.diff(x)[:, 0], np.diff(y)[:, 0], w.prod(axis=1) / w.sum(axis=1)
    return w @ (dx * dy) / (w @ (dx**2 - var.sum(axis=1)) - uncounted)


LINEAR = {
    "least squares": (CorrectedGLM, "normal", {}, 1e-8),
    "conditional score": (CorrectedGLM, "normal", {"method": "conditional_score"}, 1e-8),
    "calibration": (Calibration, "normal", {}, 1e-8),
    "modified moments": (ModifiedMoments, "laplace", {}, 1e-6),
    "simex": (SIMEX, "normal", {}, 0.01),
}


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("name", LINEAR)
def test_fixed_effects_of_two_rows_give_the_fit_in_differences(name, weights):
    (model, dist, settings, tolerance), data = LINEAR[name], panel()
    errors = Known({"x": 0.25}, dist=dist)
    fit = model.from_formula(FORMULA, data, errors, weights=weights, **settings).fit(penalty=None)
    counted = model in (Calibration, SIMEX)
    expected = from_differences(data, data.x, 0.25, data.w if weights else 1.0, counted)
    assert fit.params["x"] == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("name", ["least squares", "modified moments", "simex"])
def test_each_row_loses_its_own_leverage(name):
    (model, dist, _, tolerance), data = LINEAR[name], panel()
    errors = Known({"uneven": "v"}, dist=dist)
    fit = model.from_formula("y ~ uneven + C(unit)", data, errors, weights="w").fit(penalty=None)
    expected = from_differences(data, data.uneven, data.v, data.w, model is SIMEX)
    assert fit.params["uneven"] == pytest.approx(expected, rel=tolerance)


def test_replicates_beside_fixed_effects():
    data, errors = panel(), Replicates({"m": ["x", "again"]}, drift=False)
    fit = CorrectedGLM.from_formula("y ~ m + C(unit)", data, errors).fit(penalty=None)
    var = ((data.x - data.again) ** 2).mean() / 4
    expected = from_differences(data, (data.x + data.again) / 2, var)
    assert fit.params["m"] == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("model", [CorrectedGLM, SIMEX, Calibration])
def test_kept_effects_are_not_too_many_to_select_or_debias_beside(model):
    data = panel().assign(idle=np.cos(np.arange(300)))
    built = model.from_formula(FORMULA + " + idle", data, KNOWN, groups="unit")
    fit, expected = built.fit(keep="C(unit)"), from_differences(data, data.x, 0.25)
    assert fit.params["idle"] == 0
    assert fit.params["x"] == pytest.approx(expected, rel=0.01)
    assert fit.debiased().params["x"] == pytest.approx(built.fit(penalty=None).params["x"])


def test_effects_that_seem_to_leave_no_variance_are_fitted_and_selected():
    data = panel(var=1.5).assign(y=lambda d: d.y + 100 * np.sin(d.unit))
    model = CorrectedGLM.from_formula(FORMULA, data, Known({"x": 1.5}))
    expected = from_differences(data, data.x, 1.5)
    assert model.fit(penalty=None).params["x"] == pytest.approx(expected)
    assert model.fit().params["x"] == pytest.approx(expected)


def test_a_penalised_fit_allows_for_the_columns_that_it_selects():
    rng = np.random.default_rng(0)
    columns = rng.normal(size=(400, 150))
    y = rng.normal(columns[:, 0], 0.5)
    columns[:, 0] += rng.normal(0, 0.7, 400)
    model = CorrectedGLM(y, columns, Known(sd={"x1": 0.7}))
    refitted = model.fit(protect=False)
    assert_allclose(model.fit(refit=False).params["x1"], refitted.params["x1"], rtol=0.02)


def test_a_median_is_debiased_by_double_selection_among_many_columns():
    rng = np.random.default_rng(0)
    columns = rng.normal(size=(400, 50))
    y = rng.normal(columns[:, 0], 0.5)
    columns[:, 0] += rng.normal(0, 0.5, 400)
    fit = OrthogonalQuantile(y, columns, Known(sd={"x1": 0.5})).fit().debiased(terms=["x1"])
    assert "double selection" in str(fit.summary())
    assert abs(fit.params["x1"] - 1) < 3 * fit.bse["x1"] < 0.25


def test_many_mismeasured_columns_use_up_rows_too():
    rng, slopes = np.random.default_rng(0), []
    errors = Known({f"x{j + 1}": 0.1 for j in range(60)})
    for _ in range(20):
        true = rng.normal(size=(200, 60))
        model = CorrectedGLM(true.sum(axis=1), rng.normal(true, 0.1**0.5), errors)
        slopes.append(model.fit(penalty=None).params.iloc[1:].mean())
    assert np.mean(slopes) == pytest.approx(1, abs=0.02)  # Counting n rows gives 1.05.


@pytest.mark.parametrize("keywords", [{"penalty": None}, {"keep": "C(unit)"}])
@pytest.mark.parametrize(
    ("model", "family", "errors"),
    [
        (CorrectedGLM, "binomial", KNOWN),
        (CorrectedGLM, "poisson", KNOWN),
        (SIMEX, "poisson", KNOWN),
        (Calibration, "binomial", KNOWN),
        (Calibration, "gaussian", Known({"x": "v"})),
        (OrthogonalQuantile, "gaussian", KNOWN),
        (ModifiedMoments, "poisson", Known({"x": 0.25}, dist="laplace")),
    ],
)
def test_other_estimators_refuse_incidental_parameters(model, family, errors, keywords):
    data = panel(rows=3).assign(y=lambda d: 1.0 * (d.y > 0))
    with pytest.raises(EstimationError, match="incidental parameters"):
        model.from_formula(FORMULA, data, errors, family=family).fit(**keywords)
