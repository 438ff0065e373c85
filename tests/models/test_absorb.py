"""Absorbed effects, against pyfixest and against the same models with indicators."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import mepenal
from mepenal import RIV, CorrectedGLM, PenalizedGLM, errors
from mepenal.exceptions import DataError, SeparationWarning

# The counts are few for a model that has every indicator.
pytestmark = pytest.mark.filterwarnings("ignore:A few large counts")

PLAIN = {"penalty": None, "cov_type": "HC0"}
FACTORS = ["unit", "year", "site"]


def panel(seed=0, units=60, most=5):
    """Each unit has from two to `most` rows. The true x has the slope 1, and z has 0.5."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(2, most + 1, units)
    unit = np.arange(units).repeat(sizes)
    n, own = len(unit), rng.normal(size=units)[unit]
    year, site = np.arange(n) - (sizes.cumsum() - sizes)[unit], rng.integers(4, size=n)
    z, w, v, u, e = rng.normal(size=(5, n))
    truth = own + w + v + 0.3 * year
    mean = truth + 0.5 * z + own + 0.2 * site
    columns = {"unit": unit, "year": year, "site": site, "z": z, "w": w, "own": own}
    columns |= {"x": truth + 0.7 * u, "y": mean + e, "weight": rng.lognormal(0, 0.5, n)}
    columns |= {"count": rng.poisson(np.exp(2 + 0.2 * mean)), "cross": mean + truth * z + e}
    return pd.DataFrame(columns)


def corrected(formula, data, **rows):
    return CorrectedGLM.from_formula(formula, data, errors.Known(sd={"x": 0.7}), **rows)


def poisson(formula, data, **rows):
    return PenalizedGLM.from_formula(formula, data, "poisson", **rows)


MODELS = {
    "least squares": (PenalizedGLM.from_formula, "y ~ x + z"),
    "instrumented": (RIV.from_formula, "y ~ z + [x ~ w]"),
    "corrected": (corrected, "y ~ x + z"),
    "corrected product": (corrected, "cross ~ x * z"),
    "poisson": (poisson, "count ~ x + z"),
}


def both(name, data, factors, **rows):
    build, formula = MODELS[name]
    indicators = "".join(f" + C({factor})" for factor in factors)
    return build(formula, data, absorb=factors, **rows), build(formula + indicators, data, **rows)


def test_matches_pyfixest(data_file):
    cases = json.loads(data_file("panels/reference.json").read_text(encoding="utf-8"))
    for case in [*cases["absorbed"].values(), cases["two_way"]["wagepan_absorbed"]]:
        folder = "" if case["file"] == "cigarettes.csv" else "panels/"
        data = pd.read_csv(data_file(folder + case["file"]))
        data = data if case["rows"] == "all" else data.query(case["rows"])
        kind, formula = case["model"].split(": ")
        formula, factors, *stage = formula.split(" | ")
        groups = None if case["vcov"] == "hetero" else case["vcov"]["CRV1"].split("+")
        rows = {"absorb": factors.split(" + "), "groups": groups}
        if stage:
            model = RIV.from_formula(f"{formula} + [{stage[0]}]", data, **rows)
        else:
            family = "poisson" if kind == "fepois" else "gaussian"
            model = PenalizedGLM.from_formula(formula, data, family, **rows)
        fit = model.fit(penalty=None)
        assert fit.nobs == case["n"]
        assert_allclose(fit.params[list(case["coef"])], list(case["coef"].values()), rtol=1e-6)
        assert_allclose(fit.bse[list(case["coef"])], list(case["se_default"].values()), rtol=1e-6)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("count", "weights"), [(1, None), (2, "weight"), (3, None)])
def test_equals_the_model_with_indicators(name, count, weights):
    models = both(name, panel(), FACTORS[:count], weights=weights)
    swept, full = (model.fit(**PLAIN) for model in models)
    assert_allclose(swept.params, full.params[swept.params.index], rtol=1e-7)
    assert_allclose(swept.bse, full.bse[swept.params.index], rtol=1e-6)
    assert_allclose(swept.fittedvalues, full.fittedvalues, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("name", ["least squares", "instrumented", "corrected", "poisson"])
def test_classical_errors_count_the_effects(name):
    # The sites split the units into sets that no row links, so they add no effects.
    data = panel().assign(site=lambda d: d.unit % 4)
    swept = both(name, data, FACTORS)[0].fit(penalty=None, cov_type="nonrobust")
    full = both(name, data, FACTORS[:2])[1].fit(penalty=None, cov_type="nonrobust")
    assert_allclose(swept.bse, full.bse[swept.params.index], rtol=1e-6)


def test_a_chain_of_firms_linked_by_one_mover_each():
    rng, firms = np.random.default_rng(1), 400
    movers = np.arange(firms - 1).repeat(2)
    stayers = rng.integers(firms, size=900).repeat(2)
    data = pd.DataFrame({"firm": np.append(movers + np.arange(len(movers)) % 2, stayers)})
    data["worker"], data["weight"] = data.index // 2, rng.lognormal(0, 2, len(data))
    x, e = rng.normal(size=(2, len(data)))
    data = data.assign(x=x + data.firm, y=x + e, root=np.sqrt(data.firm))
    rows = {"absorb": ["firm", "worker"], "weights": "weight"}
    fit = PenalizedGLM.from_formula("y ~ x + root", data, **rows).fit(**PLAIN)
    # Each mover is fitted exactly by the link that it makes, so the stayers give the slope.
    rows["absorb"] = "worker"
    alone = PenalizedGLM.from_formula("y ~ x", data[len(movers) :], **rows).fit(**PLAIN)
    assert fit.params.tolist() == pytest.approx([alone.params["x"], 0], rel=1e-8)
    assert "explained by the absorbed effects" in str(fit.summary())


def test_rows_that_the_effects_fit_exactly_are_dropped():
    data = panel().rename(index=str)
    data.loc[data.unit == 0, "count"] = 0
    # Once the first of these goes, alone at its site, the second is alone in its unit.
    data.loc[["20", "21"], "unit"], data.loc["20", "site"] = 99, 9
    data.loc["40", "site"] = np.nan
    used = data[(data.unit != 0) & (data.unit != 99)].dropna()
    used = used[used.groupby("unit").unit.transform("size") > 1]
    model = poisson("count ~ x + z", data, absorb=["unit", "site"])
    fit, full = model.fit(**PLAIN), poisson("count ~ x + z + C(unit) + C(site)", used).fit(**PLAIN)
    assert fit.resid.index.equals(used.index)
    assert data.index[model.design.positions].equals(used.index)
    assert_allclose(fit.params, full.params[["x", "z"]], rtol=1e-7)
    assert f"effects fit: {(data.unit == 0).sum()}." in str(fit.summary())
    with pytest.raises(DataError, match="fit every row exactly"):
        poisson("count ~ x", data.assign(row=data.index), absorb="row")


def test_counts_that_are_separated():
    data = panel().assign(rare=lambda d: 1.0 * (d.index % 40 == 3))
    data.loc[data.rare == 1, "count"] = 0
    rest = poisson("count ~ x", data[data.rare == 0], absorb=FACTORS).fit(**PLAIN)
    for column in "rare", "I(1 - rare)":
        with pytest.warns(SeparationWarning, match="rare"):
            fit = poisson(f"count ~ x + {column}", data, absorb=FACTORS).fit(**PLAIN)
        assert np.isnan(fit.params[column])
        assert (fit.params["x"], fit.bse["x"]) == pytest.approx((rest.params["x"], rest.bse["x"]))
    # Only these zeros link two sets of units and sites, so their mean goes to zero with no slope.
    data["site"] = np.where(data.rare == 1, 0, data.site + 4 * (data.unit % 2))
    data.loc[(data.rare == 1) & (data.unit % 2 == 0), "count"] = 5
    fits = [
        poisson("count ~ x + z", rows, absorb=["unit", "site"]).fit(**PLAIN)
        for rows in (data, data[(data.rare == 0) | (data.unit % 2 == 0)])
    ]
    assert_allclose(fits[0].params, fits[1].params, rtol=1e-6)
    assert fits[0].nobs == fits[1].nobs


def movers(seed, workers):
    """Draw sparse counts for workers who seldom move, and never far. The slope is 0.7."""
    rng, worker = np.random.default_rng(seed), np.arange(workers).repeat(4)
    moves = (rng.random((workers, 4)) < 0.1) * rng.integers(-2, 3, (workers, 4))
    firm = (rng.integers(workers // 4, size=(workers, 1)) + moves.cumsum(axis=1)).ravel()
    own = rng.normal(size=workers)[worker] + rng.normal(size=workers)[firm]
    x = own + rng.normal(size=len(own))
    count = rng.poisson(np.exp(0.7 * x + own) * rng.gamma(0.5, 2, len(x)))
    rare = 1.0 * (rng.random(len(x)) < 0.02) * (count == 0)
    return pd.DataFrame({"worker": worker, "firm": firm, "x": x, "count": count, "rare": rare})


@pytest.mark.parametrize("seed", range(4))
def test_sparse_counts_of_workers_who_seldom_move(seed):
    data, factors = movers(seed, 1000), ["worker", "firm"]
    fit = poisson("count ~ x", data, absorb=factors).fit(penalty=None)
    # At the maximum, the residuals add up to zero in every level and along x.
    resid = (data["count"] - fit.fittedvalues).dropna()
    assert_allclose([*resid.groupby(data.firm).sum(), (resid * data.x).sum()], 0, atol=1e-4)
    assert len(fit.bootstrap(2, rng=0).params) == 2
    with pytest.warns(SeparationWarning, match="rare"):
        separated = poisson("count ~ x + rare", data, absorb=factors).fit(penalty=None)
    rest = poisson("count ~ x", data[data.rare == 0], absorb=factors).fit(penalty=None)
    assert separated.params["x"] == pytest.approx(rest.params["x"])


@pytest.mark.parametrize(("most", "weights"), [(2, None), (4, "weight")])
def test_the_correction_is_consistent_with_few_rows_a_unit(most, weights):
    data = panel(2, 15_000, most)
    data["site"] = np.random.default_rng(0).integers(3000, size=len(data))
    fit = corrected("y ~ x + z", data, absorb=FACTORS, weights=weights).fit(penalty=None)
    assert fit.params["x"] == pytest.approx(1, abs=0.03)


def test_a_reliability_is_that_of_the_variable_as_measured():
    data = panel()
    ratio = 1 - 0.49 / data.x.var(ddof=0)
    stated = errors.Reliability({"x": ratio})
    fit = CorrectedGLM.from_formula("y ~ x + z", data, stated, absorb="unit").fit(penalty=None)
    assert_allclose(fit.params, corrected("y ~ x + z", data, absorb="unit").fit(None).params)
    assert f"x {ratio:.3g}" in str(fit.summary())


def test_generated_instruments_hold_no_unit_mean_of_the_error():
    model = RIV.from_formula("cross ~ z + x:z + [x ~ w]", panel(3, 20_000, 2), absorb="unit")
    assert_allclose(model.fit(**PLAIN).params[["x", "z", "x:z"]], [1, 0.5, 1], atol=0.08)


@pytest.mark.parametrize("name", ["least squares", "instrumented", "corrected", "poisson"])
def test_bic_drops_false_terms_with_two_rows_a_unit(name):
    data, (build, formula) = panel(4, 300, 2), MODELS[name]
    noise = pd.DataFrame(np.random.default_rng(5).normal(size=(600, 40))).add_prefix("n")
    formula = " + ".join([formula, *noise])
    fit = build(formula, data.join(noise), absorb=FACTORS).fit(protect=False)
    # By chance 0.5 of the 40 pass, and 3 if the effects are not counted.
    assert {"x", "z"} <= set(fit.selected)
    assert len(fit.selected) <= 4


@pytest.mark.parametrize("groups", [None, "unit"])
def test_the_bootstrap_draws_whole_units(groups):
    fit = corrected("y ~ x + z", panel(6, 300, 2), absorb="unit", groups=groups).fit(penalty=None)
    draws = fit.bootstrap(60, rng=0).params["x"]
    assert draws.mean() == pytest.approx(fit.params["x"], abs=fit.bse["x"] / 2)
    assert draws.std() == pytest.approx(fit.bse["x"], rel=0.3)


@pytest.mark.parametrize("name", ["instrumented", "poisson"])
def test_prediction_survives_saving(name):
    data = panel().assign(unit=lambda d: "u" + d.unit.astype(str))
    swept, full = (model.fit(**PLAIN) for model in both(name, data, FACTORS))
    new, file = data[::7].assign(x=0.5, year=1), io.BytesIO()
    new.loc[7, "z"] = new.loc[14, "unit"] = np.nan
    swept.save(file)
    file.seek(0)
    for fit in swept, mepenal.load(file):
        assert_allclose(fit.predict(new), full.predict(new), rtol=1e-6)
        with pytest.raises(DataError, match="unit has the level 'other'"):
            fit.predict(new.assign(unit="other"))
        with pytest.raises(DataError, match="each absorbed factor: year"):
            fit.predict(new.drop(columns="year"))


def test_levels_that_no_rows_link_have_no_prediction():
    data = panel().assign(site=lambda d: d.unit % 2)
    fit = PenalizedGLM.from_formula("y ~ x", data, absorb=FACTORS).fit()
    assert_allclose(fit.predict(data), fit.fittedvalues)
    with pytest.raises(DataError, match="no rows of the fit link"):
        fit.predict(data.assign(site=0))


def test_refusals():
    data = panel()
    with pytest.raises(ValueError, match="Cross-validation cannot"):
        PenalizedGLM.from_formula("y ~ x + z", data, absorb="unit").fit(criterion="cv")
    with pytest.raises(DataError, match="explained by the absorbed effects"):
        PenalizedGLM.from_formula("y ~ own", data, absorb="unit").fit()
    with pytest.raises(ValueError, match="absorb= is for"):
        RIV.from_formula("count ~ [x ~ w]", data, "poisson", absorb="unit")


@pytest.mark.parametrize("groups", ["unit", None])
def test_one_treated_unit_gives_no_variance(groups):
    data = panel(7, 30, 5 if groups else 2)
    data["treated"] = 1.0 * (data.unit == 0) * (data.year > 0)
    rows = {"absorb": ["unit", "year"], "groups": groups}
    fit = PenalizedGLM.from_formula("y ~ treated + x", data, **rows).fit(penalty=None)
    assert fit.conf_int().loc["treated"].tolist() == [-np.inf, np.inf]
    assert np.isfinite(fit.conf_int().loc["x"]).all()


def test_intervals_cover_when_one_state_nearly_carries_a_column():
    rng, (state, year), covered = np.random.default_rng(8), np.divmod(np.arange(300), 10), []
    for _ in range(100):
        x, y = (state == 0) * (year > 4) + 0.002 * rng.normal(size=300), rng.normal(size=300)
        fit = PenalizedGLM(y, x, absorb=[state, year], groups=state).fit(penalty=None)
        covered.append(fit.pvalues.iloc[0] > 0.05)
    assert np.mean(covered) > 0.88  # It is about 0.65 on the swept column's own leverages.


def test_counts_whose_effects_are_far_from_zero():
    data = panel().assign(shift=lambda d: 40.0 * d.site - 400)
    plain, shifted = (
        poisson("count ~ x", data, absorb=FACTORS, offset=offset).fit(**PLAIN)
        for offset in (None, "shift")
    )
    assert_allclose(shifted.fittedvalues, plain.fittedvalues, rtol=1e-7)


def test_effects_follow_a_transform_when_a_lone_row_is_dropped():
    data = panel()
    data.loc[0, "unit"] = 99
    used = data[data.groupby("unit").unit.transform("size") > 1]
    fits = (PenalizedGLM.from_formula("y ~ np.exp(z)", d, absorb="unit") for d in (data, used))
    assert_allclose(*(model.fit(None).get_margeff().summary_frame() for model in fits))


def overdispersed(seed, units=20, years=15):
    rng = np.random.default_rng(seed)
    unit, year = np.divmod(np.arange(units * years), years)
    own = 1.5 * rng.normal(size=units)[unit]
    x, z = rng.normal(0.3 * own, size=(2, len(unit)))
    count = rng.poisson(np.exp(1 + own + 0.4 * x) * rng.exponential(size=len(unit)))
    return pd.DataFrame({"unit": unit, "year": year, "x": x, "z": z, "count": count})


@pytest.mark.filterwarnings("ignore::mepenal.exceptions.SeparationWarning")
def test_intervals_for_uneven_counts_are_as_wide_as_with_indicators():
    ratios = []
    for seed in range(12):
        models = both("poisson", overdispersed(seed), ["unit", "year"])
        ratios.append(np.divide(*(np.ptp(m.fit(None).conf_int().loc["x"]) for m in models)))
    assert np.median(ratios) == pytest.approx(1, abs=0.07)


def test_a_row_with_no_mean_lends_its_level_no_leverage():
    data = panel()
    data["other"] = -data.z
    data.loc[0, ["other", "count"]] = 1e4, 0
    models = (
        poisson("count ~ x + other", d, absorb="unit", groups="unit") for d in (data, data[1:])
    )
    assert_allclose(*(model.fit(None).conf_int() for model in models), rtol=0.01)


@pytest.mark.parametrize("pairs", [8, 400])
def test_a_paired_trial_has_the_interval_of_the_pairs_differences(pairs):
    rng = np.random.default_rng(0)
    cluster = np.arange(2 * pairs).repeat(3)
    data = pd.DataFrame({"cluster": cluster, "pair": cluster // 2, "treated": cluster % 2})
    data["y"] = rng.normal(rng.normal(size=2 * pairs)[cluster] + data.pair)
    model = PenalizedGLM.from_formula("y ~ treated", data, absorb="pair", groups="cluster")
    means = data.groupby("cluster").y.mean().to_numpy()
    expected = stats.ttest_rel(means[1::2], means[::2]).confidence_interval()
    assert_allclose(model.fit(None).conf_int().loc["treated"], expected, rtol=1e-3)
