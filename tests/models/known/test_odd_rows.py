"""A few odd rows must not cost the coefficients that the other rows determine."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mepenal import SIMEX, Calibration, CorrectedGLM, ModifiedMoments, OrthogonalQuantile
from mepenal.errors import Known, Validation
from mepenal.exceptions import SeparationWarning

KNOWN = Known({"x": 0.5})
MODELS = [
    (CorrectedGLM, KNOWN),
    (SIMEX, KNOWN),
    (Calibration, KNOWN),
    (ModifiedMoments, Known({"x": 0.2}, dist="laplace")),
]


@pytest.mark.parametrize("settings", [{}, {"tau": 0.75}, {"ratio": 0.5}])
@pytest.mark.parametrize(
    ("column", "value", "count"), [("y", -999, 1), ("y", 1e9, 1), ("y", 60, 5), ("x", 999, 1)]
)
def test_outliers_barely_move_a_quantile(column, value, count, settings, noisy):
    data, odd = noisy(), noisy()
    odd.loc[: count - 1, column] = value
    clean, fit = (
        OrthogonalQuantile.from_formula("y ~ x + z", rows, KNOWN, **settings).fit()
        for rows in (data, odd)
    )
    assert_allclose(fit.params, clean.params, atol=0.03)
    assert_allclose(fit.bse, clean.bse, rtol=0.15)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("lone", ["first", "last"])
@pytest.mark.parametrize(("model", "errors"), MODELS)
def test_a_separated_level_costs_only_its_own_rows(model, errors, lone, family, noisy):
    data = noisy(family).assign(site=["g", "h"] * 500)
    data.loc[999, ["site", "y"]] = lone, 0
    with pytest.warns(SeparationWarning, match="site.*other 999"):
        fit = model.from_formula("y ~ x + z + site", data, errors, family=family).fit()
    rest = model.from_formula("y ~ x + z + site", data[:999], errors, family=family).fit(None)
    assert_allclose(fit.params[["x", "z"]], rest.params[["x", "z"]], rtol=1e-4)
    assert_allclose(fit.bse[["x", "z"]], rest.bse[["x", "z"]], rtol=1e-3)
    infinite = ["Intercept", "site[T.g]", "site[T.h]"] if lone == "first" else ["site[T.last]"]
    assert list(fit.params.index[fit.params.isna()]) == infinite
    assert "Separation" in str(fit.summary())


@pytest.mark.parametrize(("model", "errors"), MODELS)
def test_a_huge_value_that_predicts_its_row(model, errors, noisy):
    data = noisy("binomial")
    data.loc[999, ["z", "y"]] = 1e9, 1
    with pytest.warns(SeparationWarning):
        fit = model.from_formula("y ~ x + z", data, errors, family="binomial").fit()
    rest = model.from_formula("y ~ x + z", data[:999], errors, family="binomial").fit()
    assert_allclose(fit.params, rest.params, rtol=1e-4)


@pytest.mark.parametrize("u", [np.arange(1000) == 999, np.append(np.cos(np.arange(999)), 1e9)])
def test_an_odd_row_need_not_be_validated(u, noisy):
    data, errors = noisy().assign(u=1.0 * u), Validation({"x": "checked"}, representative=True)
    fit = Calibration.from_formula("y ~ x + z + u", data, errors).fit(penalty=None)
    rest = Calibration.from_formula("y ~ x + z", data[:999], errors).fit(penalty=None)
    assert_allclose(fit.params[:3], rest.params, rtol=1e-5)
