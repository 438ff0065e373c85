import numpy as np
import pytest
from numpy.testing import assert_allclose

from mepenal import RIV, PenalizedGLM, simulate
from mepenal.fitting.controls import Controls
from mepenal.fitting.problem import Problem


def fit(seed, n_exact, n=150, **options):
    design = simulate.MeasurementError(
        n=n, z_params=(1, 0.33, 0.7), n_exact=n_exact, rho=0.5, positions=(3,), u_var=0.5
    )
    draw = design(seed)
    return RIV(draw.endog, draw.exog, draw.mismeasured, draw.instruments).fit(**options)


def test_with_few_columns_it_is_the_full_fit():
    results = fit(0, 8)
    full = results.model.fit(penalty=None)
    assert_allclose(results.debiased().summary_frame(), full.summary_frame())
    assert "as given" not in str(results.debiased().summary())


@pytest.mark.parametrize("n_exact", [8, 200])
def test_intervals_cover_a_term_that_selection_often_drops(n_exact):
    def covers(results):
        lower, upper = results.conf_int().loc["z2"]
        return lower <= 0.33 <= upper

    fits = [fit(seed, n_exact) for seed in range(80)]
    assert np.mean([covers(results) for results in fits]) < 0.7
    assert np.mean([covers(results.debiased("z2")) for results in fits]) >= 0.87


def test_among_many_columns_every_term_gets_an_interval():
    results = fit(1, 90, n=80, cov_type="jackknife")  # Separate fits give Wald intervals.
    every = results.debiased()
    assert every.bse.notna().all()
    assert_allclose(
        every.summary_frame().loc["z7"], results.debiased("z7").summary_frame().loc["z7"]
    )
    assert (every.pvalues.iloc[5:] < 0.05).mean() < 0.15
    assert_allclose(every.t_test("z7 = 0").pvalue, every.pvalues["z7"])
    assert "double selection" in str(every.summary())
    with pytest.raises(ValueError, match="separate fits"):
        every.wald_test("z7 = z8")
    with pytest.raises(ValueError, match="whole model"):
        every.predict()
    assert 0 < results.debiased(["z7", "z8"]).wald_test("z7 = z8").pvalue < 1


def test_a_confounder_that_selection_misses_is_restored():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(200, 300))
    z[:, 0] = z[:, 1] + 0.3 * z[:, 0]
    y = 0.5 * z[:, 1] + rng.normal(size=200)
    results = PenalizedGLM(y, z).fit(keep="x1", protect=False).given_selection()
    assert "x2" not in results.selected
    assert results.pvalues["x1"] < 1e-4
    assert results.debiased("x1").pvalues["x1"] > 0.01
    default = results.model.fit(keep="x1")
    assert "x2" in default.selected
    assert default.pvalues["x1"] > 0.01


def test_a_confounder_that_shows_only_beside_another_is_found():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(200, 600))
    hidden = z[:, 1].copy()
    z[:, 1] += z[:, 2]
    z[:, 0] = hidden + 0.3 * z[:, 0]
    model = PenalizedGLM(rng.normal(size=200), z)
    assert abs(np.corrcoef(z[:, 0], z[:, 2])[0, 1]) < 0.1
    results = model.fit()
    controls = Controls(Problem.of(model.design, results.options, model.family), results.estimate)
    assert controls.predictors(1, without={1}) == {2, 3}


@pytest.mark.filterwarnings("ignore::mepenal.exceptions.CovarianceWarning")
def test_a_ridge_fit_can_be_debiased():
    lower, upper = fit(2, 200, penalty="ridge").debiased("z1").conf_int(0.01).loc["z1"]
    assert 0.3 < lower < 1 < upper < 1.8


def test_an_unknown_term_is_named():
    with pytest.raises(ValueError, match="'zz'"):
        fit(0, 8).debiased("zz")


def test_double_selection_gives_predictions_but_no_intervals_for_them():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 120))
    fit = PenalizedGLM(x[:, 0] + rng.normal(size=80), x).fit()
    with pytest.raises(ValueError, match="given_selection"):
        fit.get_prediction(x[:2]).conf_int()
    given = fit.given_selection().get_prediction(x[:2]).summary_frame()
    assert_allclose(given["mean"], fit.predict(x[:2]))
    assert (given["mean_se"] > 0).all()
