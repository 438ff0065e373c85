import numpy as np
import pytest
from numpy.testing import assert_allclose

from mepenal import RIV, CorrectedGLM, errors, simulate


def test_a_direct_effect_is_taken_off_the_outcome(diabetes):
    results = RIV.from_formula("sbp ~ age + hdl | bmi | waist + hip", diabetes).fit(keep="bmi")
    found = results.sensitivity("hip", [0, 0.3])
    rows = diabetes.loc[results.fittedvalues.index]
    moved = RIV.from_formula("I(sbp - 0.3 * hip) ~ age | bmi | waist + hip", rows).fit(penalty=None)
    whole = RIV.from_formula("I(sbp - 0.3 * hip) ~ age + hdl | bmi | waist + hip", rows).fit(None)
    for value, selected, errors_of in (0, results, results), (0.3, moved, whole):
        assert_allclose(found.params.loc[value], selected.params[found.params.columns])
        assert_allclose(found.bse.loc[value], errors_of.bse[found.params.columns])
    union = [found.summary_frame().loc[0.3, "lower"], results.conf_int().loc["bmi", 1]]
    assert union[0] <= whole.conf_int().loc["bmi", 0] + 1e-9
    assert_allclose(found.conf_int().loc["bmi"], union)


def test_the_default_range_ends_where_the_effect_is_explained_away(diabetes):
    found = RIV.from_formula("sbp ~ age | bmi | waist", diabetes).fit(penalty=None).sensitivity()
    assert found.summary_frame()["coef"].iloc[-1] == pytest.approx(0, abs=1e-9)
    assert "Direct effect of waist" in str(found)


def test_the_true_direct_effect_restores_a_poisson_slope():
    rng = np.random.default_rng(0)
    w, u, error = rng.normal(size=(3, 20_000))
    x = w + 0.5 * u
    y = rng.poisson(np.exp(0.4 * x + 0.2 * w))
    frame = RIV(y, None, x + error, w, "poisson").fit().sensitivity(values=[0, 0.2]).summary_frame()
    assert frame.loc[0, "lower"] > 0.5
    assert abs(frame.loc[0.2, "coef"] - 0.4) < 4 * frame.loc[0.2, "std_err"]


def test_reliability_divides_the_naive_slope():
    data = simulate.MeasurementError(n=500, error_var=0.5)(0).frame()
    results = CorrectedGLM.from_formula("y ~ x1", data, errors.Known(var={"x1": 0.5})).fit()
    found = results.sensitivity()
    naive = results.naive().params["x1"]
    assert_allclose(found.params["x1"], naive / found.params.index, rtol=5e-3)
    assert found.assumed == pytest.approx(1 - 0.5 / data["x1"].var(), abs=0.01)


def test_an_impossible_reliability_is_reported():
    data = simulate.MeasurementError(n=500, z_params=(1,), leak=(3,))(0).frame()
    results = CorrectedGLM.from_formula("y ~ x1 + z1", data, errors.Known(var={"x1": 1})).fit()
    found = results.sensitivity("x1", [0.3, 0.9])
    assert found.params["x1"].isna().tolist() == [True, False]
    assert "1 of the fits failed" in str(found)
    with pytest.raises(ValueError, match="at most 1"):
        results.sensitivity(values=[1.5])
    with pytest.raises(ValueError, match="'z1' is not among"):
        results.sensitivity("z1")
