"""Gaussian RIV: its first stages, its covariance, its guards and its invariances."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from linearmodels.iv import IV2SLS
from numpy.testing import assert_allclose

from mepenal import RIV
from mepenal import simulate as sim
from mepenal.exceptions import IdentificationError, WeakInstrumentWarning
from mepenal.sampling.design import Sampling
from mepenal.variance.covariance import NoCovariance
from mepenal.variance.equations import Equations
from mepenal.variance.sandwich import covariance


def blocks(draw):
    return draw.endog, draw.exog, draw.mismeasured, draw.instruments


def interacting(nobs=500, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(nobs, 6)), columns=["w", "v", "a", "b", "c", "u"])
    true = data.w + data.v + 0.6 * data.b + data.u
    y = 1 + true + data.a + true * data.a + rng.normal(size=nobs)
    return data.assign(
        x=true + rng.normal(size=nobs), y=y, wt=rng.uniform(1, 3, nobs), g=np.arange(nobs) % 40
    )


@pytest.mark.parametrize("terms", ["x + a + b + c", "x * a + b + c"])
@pytest.mark.parametrize("rows", [{}, {"weights": "wt"}, {"groups": "g"}])
def test_default_is_the_unpenalised_fit_of_the_selected_terms(rows, terms):
    data = interacting()
    results = RIV.from_formula(f"y ~ {terms} | w + v + a + b + c", data, **rows).fit()
    results = results.given_selection()
    exact = [name for name in results.selected if "x" not in name]
    formula = f"y ~ {' + '.join(results.selected)} | {' + '.join(['w', 'v', *exact])}"
    plain = RIV.from_formula(formula, data, **rows).fit(penalty=None).given_selection()
    assert len(results.selected) < len(results.params) - 1
    assert_allclose(results.params[plain.params.index], plain.params, rtol=1e-9)
    assert_allclose(results.bse[plain.params.index], plain.bse, rtol=1e-9)


@pytest.mark.parametrize("given", [True, False], ids=["w:a given", "instrument generated"])
def test_interaction_matches_linearmodels(given):
    data = interacting().assign(one=1.0, xa=lambda d: d.x * d.a)
    first = data[["one", "a", "w", "v"]]
    data["extra"] = data.a * (
        data.w if given else first @ np.linalg.lstsq(first, data.x, rcond=None)[0]
    )
    peer = IV2SLS(data.y, data[["one", "a"]], data[["x", "xa"]], data[["w", "v", "extra"]]).fit()
    formula = "y ~ a + x + x:a | a + w + v" + (" + w:a" if given else "")
    results = RIV.from_formula(formula, data).fit(penalty=None, cov_type="HC0")
    assert_allclose(results.params, peer.params, rtol=1e-9)
    assert_allclose(results.bse, peer.std_errors, rtol=1e-9)


@pytest.mark.parametrize("cov_type", ["HC0", "HC1"])
def test_penalised_covariance_with_separate_brackets_is_the_stacked_sandwich(cov_type):
    data, n = interacting(300), 300
    data["t"] = data.c + np.random.default_rng(1).normal(size=n)
    model = RIV.from_formula("y ~ [x ~ w + v] + [t ~ c] + a", data, first_stage="instruments")
    results = model.fit("ridge", alpha=0.3, cov_type=cov_type)
    ones, y, a = np.ones(n), data.y.to_numpy(), data.a.to_numpy()
    predictors = [np.c_[ones, data.w, data.v], np.c_[ones, data.c]]
    measured = [data.x.to_numpy(), data.t.to_numpy()]
    stages = [
        np.linalg.lstsq(w, x, rcond=None)[0] for w, x in zip(predictors, measured, strict=True)
    ]
    fits = [w @ stage for w, stage in zip(predictors, stages, strict=True)]
    columns, params = np.c_[ones, *fits, a], results.params.to_numpy()
    scores = [columns * (y - columns @ params)[:, None]]
    scores += [w * (x - fit)[:, None] for w, x, fit in zip(predictors, measured, fits, strict=True)]
    jacobian = np.zeros((9, 9))
    jacobian[:4, :4] = columns.T @ columns + n * 0.3 * np.diag(columns.var(axis=0))
    for w, slope, own in zip(predictors, params[1:3], [slice(4, 7), slice(7, 9)], strict=True):
        jacobian[:4, own], jacobian[own, own] = slope * columns.T @ w, w.T @ w
    influence = np.linalg.solve(jacobian, np.hstack(scores).T)[:4]
    expected = influence @ influence.T * (n / (n - 4) if cov_type == "HC1" else 1)
    assert_allclose(results.cov_params(), expected, rtol=1e-7)


def test_a_penalised_fit_on_a_ridge_of_the_objective_has_no_standard_errors():
    equations = replace(Equations.of_rows([np.eye(2)], np.eye(2)), axes=np.eye(2))
    with pytest.raises(NoCovariance, match="not convex"):
        covariance(equations, Sampling(2), penalty=np.diag([0, -1e3]))


@pytest.mark.parametrize("name", ["G1", "leak-active", "leak-null"])
def test_consistent_where_the_naive_fit_is_not(name):
    draw = sim.design(name, n=100_000)(0)
    results = RIV(*blocks(draw)).fit()
    assert results.selected == ["x1", "z1", "z4"]
    assert np.nanmax(np.abs(results.params - draw.params) / results.bse) < 4
    assert abs(results.naive().params["x1"] - draw.params[1]) > 0.3


def test_intervals_cover():
    def given(draw):
        return RIV(*blocks(draw)).fit(protect=False).given_selection()

    scores = sim.run(["leak-active"], {"given": given}, 400, n_jobs=1)
    assert 0.925 < scores.query("metric == 'coverage'").value.iloc[0] < 0.975


@pytest.mark.parametrize("keywords", [{}, {"refit": False}])
def test_a_noise_instrument_warns_and_gives_no_confident_estimate(keywords):
    confident = warned = 0
    for seed in range(60):
        y, z, x, _ = blocks(sim.design("G1")(seed))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = RIV(y, z, x, np.random.default_rng([seed, 1]).normal(size=200)).fit(
                **keywords
            )
        warned += any(w.category is WeakInstrumentWarning for w in caught)
        confident += results.params["x1"] == 0 or results.bse["x1"] < 0.25
    assert warned >= 59
    assert confident <= 2


def test_many_instruments_are_selected_and_lose_most_of_the_bias():
    design = sim.MeasurementError(n=250, n_instruments=200, loadings=[[0.5]] * 5, error_var=2)
    estimators = {"default": sim.riv(), "all": sim.riv(penalty=None)}
    scores = sim.run({"many": design}, estimators, 40, n_jobs=1).query(
        "metric == 'bias' and term == 'x1'"
    )
    bias = scores.set_index("estimator").value.abs()
    assert bias["default"] < bias["all"] / 4


def test_many_useless_instruments_leave_the_best_one_and_a_warning():
    y, z, x, _ = blocks(sim.design("G1")(0))
    with pytest.warns(WeakInstrumentWarning, match="allowing for their selection"):
        results = RIV(y, z, x, np.random.default_rng(1).normal(size=(200, 60))).fit()
    assert "kept 1 of the 60 instruments" in " ".join(str(results.summary()).split())


@pytest.mark.filterwarnings("ignore::mepenal.exceptions.WeakInstrumentWarning")
def test_eminent_domain_runs_with_its_collinear_columns(read_data):
    data = read_data("eminent_domain")
    exact, instruments = (" + ".join(data.filter(regex=f"^{letter}")) for letter in "xz")
    results = RIV.from_formula(f"y ~ {exact} | d | {instruments}", data).fit(keep="d")
    assert results.converged
    assert abs(results.params["d"] - 0.011) < 4 * results.bse["d"]
    assert "first stage kept" in str(results.summary())


def test_more_columns_than_rows():
    draw = sim.design("wide")(0)
    assert RIV(*blocks(draw)).fit().selected == ["x1", "x2", "x3", "z1", "z4", "z7"]
    with pytest.raises(IdentificationError, match="reproduce"):
        RIV(*blocks(draw), first_stage="full").fit()


def test_instruments_that_identify_nothing_are_refused():
    data = interacting()
    with pytest.raises(IdentificationError, match="do not identify x"):
        RIV.from_formula("y ~ a | x | copy", data.assign(copy=2 * data.a)).fit()
    with pytest.raises(IdentificationError, match="reproduce x"):
        RIV.from_formula("y ~ a | x | copy", data.assign(copy=data.x - data.a)).fit()


@pytest.mark.parametrize(
    "keywords", [{}, {"refit": False}, {"criterion": "aic"}, {"penalty": None}]
)
def test_units_origins_and_row_order_change_nothing(keywords):
    data, formula = interacting(), "y ~ x * a + b + c | w + v + a + b + c"
    moved = data.assign(
        x=1e8 * data.x, a=data.a + 2000, b=1e-8 * data.b, w=data.w + 1e6, y=5 * data.y + 1e4
    )
    first = RIV.from_formula(formula, data).fit(**keywords)
    second = RIV.from_formula(formula, moved.sample(frac=1, random_state=0)).fit(**keywords)
    assert first.selected == second.selected
    assert_allclose(second.fittedvalues.sort_index(), 5 * first.fittedvalues + 1e4, atol=1e-5)
    assert second.tvalues["x:a"] == pytest.approx(first.tvalues["x:a"], rel=1e-6)


def test_integer_weights_are_repeated_rows_and_an_offset_is_subtracted():
    data = interacting().assign(count=lambda d: d.wt.round().astype(int))
    weighted = RIV.from_formula("y ~ a + b | x | w + v", data, weights="count", offset="c")
    repeated = data.loc[data.index.repeat(data["count"])].assign(y=lambda d: d.y - d.c)
    settings = {"penalty": "mcp", "alpha": 0.3, "refit": False}
    expected = RIV.from_formula("y ~ a + b | x | w + v", repeated).fit(**settings).params
    assert_allclose(weighted.fit(**settings).params, expected, atol=1e-6)


def test_no_intercept_matches_linearmodels():
    data = interacting().assign(a=lambda d: d.a + 3)
    peer = IV2SLS(data.y, data[["a"]], data[["x"]], data[["w", "v"]]).fit()
    model = RIV(data.y, data[["a"]], data.x, data[["w", "v"]], intercept=False)
    results = model.fit(penalty=None, cov_type="HC0")
    assert_allclose(results.params[["a", "x"]], peer.params, rtol=1e-9)
    assert_allclose(results.bse[["a", "x"]], peer.std_errors, rtol=1e-9)
