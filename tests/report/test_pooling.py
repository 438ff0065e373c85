import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from mepenal import RIV, PenalizedGLM, load, pool


@pytest.mark.parametrize("case", ["gaussian", "binomial", "nothing_imputed"])
def test_nhanes_matches_mice(data_file, read_data, case):
    peer = json.loads(data_file("survey/reference.json").read_text())["pooling"][case]
    formula, family = peer["model"]["formula"], peer["model"]["family"]
    results = pool(
        PenalizedGLM.from_formula(formula, rows, family).fit(penalty=None, cov_type="nonrobust")
        for _, rows in read_data("survey/nhanes_imputed").groupby("imputation")
    )
    found = results.summary_frame().rename(columns={"std_err": "se"})
    found = found.assign(ci_lower=found.lower, ci_upper=found.upper, df=results.df_inference)
    found["fmi"] = results.estimate.extras["missing_information"]
    for name in "coef", "se", "pvalue", "ci_lower", "ci_upper", "df", "fmi":
        assert_allclose(found[name], pd.Series(peer[name]), rtol=1e-6, atol=1e-12)


def imputed(seed, count=5, nobs=300, loading=1.0, slope=0.15):
    """Blank 40% of z, and draw it from a regression that is fitted to resampled complete rows."""
    rng = np.random.default_rng(seed)
    w, z, idle, t, u, e = rng.normal(size=(6, nobs))
    x = loading * w + 0.5 * z + t
    data = pd.DataFrame({"y": x + slope * z + e, "x": x + u, "w": w, "z": z, "idle": idle})
    lost, others = rng.random(nobs) < 0.4, data.drop(columns="z").assign(one=1).to_numpy()
    for _ in range(count):
        rows = rng.choice(np.flatnonzero(~lost), (~lost).sum())
        coef, squares = np.linalg.lstsq(others[rows], z[rows], rcond=None)[:2]
        drawn = others @ coef + np.sqrt(squares / len(rows)) * rng.normal(size=nobs)
        yield data.assign(z=np.where(lost, drawn, z))


def fits(data, **options):
    return [RIV.from_formula("y ~ z + idle + [x ~ w]", rows).fit(**options) for rows in data]


def test_different_selections_are_refitted_and_not_averaged_with_zeros(tmp_path):
    data = list(imputed(0, count=12, slope=0.2))
    each = fits(data)
    assert {"z" in fit.selected for fit in each} == {True, False}
    results = pool(each)
    common = [RIV.from_formula("y ~ z + [x ~ w]", rows).fit(penalty=None).params for rows in data]
    assert_allclose(results.params[common[0].index], np.mean(common, axis=0), rtol=0.02)
    whole = fits(data, penalty=None)
    between = pd.DataFrame([fit.params for fit in whole]).var()
    expected = np.sqrt(sum(fit.bse**2 for fit in whole) / 12 + 13 / 12 * between)
    assert_allclose(results.bse.dropna(), expected.drop("idle"))
    assert_allclose(results.t_test("z").pvalue, results.pvalues["z"])
    assert results.wald_test("x, z").pvalue < 0.001
    assert "12, pooled by Rubin's rules" in str(results.summary())
    assert "as given" in str(results.given_selection().summary())
    results.save(tmp_path / "pooled")
    assert str(load(tmp_path / "pooled").summary()) == str(results.summary())
    assert results.get_prediction(data[0][:3]).conf_int().notna().all(axis=None)


@pytest.mark.filterwarnings("ignore::mepenal.exceptions.WeakInstrumentWarning")
@pytest.mark.parametrize("loading", [1.0, 0.15])
def test_intervals_cover_with_strong_and_weak_instruments(loading):
    held = []
    for seed in range(60):
        limits = (
            pool(fits(imputed(seed, loading=loading), keep=["x", "z"])).conf_int().loc[["x", "z"]]
        )
        held.append((limits[0] < [1, 0.15]) & (limits[1] > [1, 0.15]))
    assert np.mean(held) > 0.9


def test_unlike_fits_are_refused():
    first, second = imputed(0, count=2)
    with pytest.raises(TypeError, match="two or more"):
        pool(fits([first]))
    with pytest.raises(ValueError, match="differ in their columns"):
        pool([*fits([first]), RIV.from_formula("y ~ z + [x ~ w]", second).fit()])
    with pytest.raises(ValueError, match="knots, levels or centres"):
        pool(PenalizedGLM.from_formula("y ~ center(z)", rows).fit() for rows in (first, second))


@pytest.mark.filterwarnings("ignore::mepenal.exceptions.WeakInstrumentWarning")
def test_a_pooled_set_has_limits_at_any_level():
    # With four degrees of freedom, SciPy rounds a tiny critical value to zero.
    data = [each.assign(a=each.index % 5, b=each.index % 9) for each in imputed(0, loading=0.15)]
    models = (RIV.from_formula("y ~ z + [x ~ w]", each, groups=["a", "b"]) for each in data)
    results = pool([model.fit(None) for model in models])
    assert results.conf_int(1 - 1e-9).notna().all(axis=None)
