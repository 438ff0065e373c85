"""RIV's default estimates and intervals with weak, many and selected instruments."""

import io
import json
import runpy
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from linearmodels.iv import IV2SLS
from numpy.testing import assert_allclose
from scipy import optimize, stats

from mepenal import RIV, load
from mepenal.estimators.weak.scores import likelihood_ratio
from mepenal.exceptions import EstimationError, WeakInstrumentWarning

pytestmark = pytest.mark.filterwarnings("ignore::mepenal.exceptions.WeakInstrumentWarning")

STUDY = runpy.run_path(Path(__file__).parents[1] / "studies" / "designs_instruments.py")
CARD = "lwage ~ exper + expersq + black + smsa + south + [educ ~ {}]"
KINDS = {
    "Anderson-Rubin": ("x", 1),
    "conditional likelihood ratio": ("x", 3),
    "jackknife score": ("x", 15),
    "score test with selected instruments": ("x", 80),
    "Anderson-Rubin, two variables": ("x + t", 4),
}


def example(variables, count, n=600, seed=0):
    rng = np.random.default_rng(seed)
    w, (a, b, u, e, d) = rng.normal(size=(n, count)), rng.normal(size=(5, n))
    x, t = 0.3 * w[:, :3].sum(axis=1) + 0.5 * a + u, 0.4 * w[:, -1] + d
    y = 1 + x + a + b + ("t" in variables) * t + rng.normal(size=n) * np.hypot(1, w[:, 0])
    data = pd.DataFrame(w).add_prefix("w")
    formula = f"y ~ a + b + [{variables} ~ {' + '.join(data)}]"
    rows = {"wt": rng.uniform(1, 3, n), "g": np.arange(n) % 60}
    return formula, data.assign(y=y, x=x + e, t=t, a=a, b=b, **rows)


def intervals_line(results):
    return dict(results.description.facts)["Intervals"]


@pytest.fixture(scope="module")
def peers(data_file):
    cases = json.loads(data_file("panels/reference.json").read_text(encoding="utf-8"))

    def read(section):
        for name, case in cases[section].items():
            data = pd.read_csv(data_file(case["file"]))
            data = data if case["rows"] == "all" else data.query(case["rows"])
            yield name, case, RIV.from_formula(case["model"].split(": ")[-1].split(" (")[0], data)

    return read


def test_liml_and_fuller_match_linearmodels(peers):
    for name, case, model in peers("k_class"):
        fit = partial(model.fit, None, method=name.split("_")[1].rstrip("1"))
        robust, classical, terms = fit(cov_type="HC0"), fit(cov_type="nonrobust"), [*case["coef"]]
        assert_allclose(fit().params[terms], [*case["coef"].values()], rtol=1e-6)
        assert_allclose(robust.bse[terms], [*case["se_robust"].values()], rtol=1e-6)
        errors = classical.bse[terms] * np.sqrt(1 - len(terms) / case["n"])
        assert_allclose(errors, [*case["se_classical_over_n"].values()], rtol=1e-6)


def test_classical_sets_match_ivmodels(peers):
    for _, case, model in peers("weak_sets"):
        found = model.fit(None, cov_type="nonrobust").anderson_rubin()
        assert_allclose(found.sets["educ"], case["anderson_rubin_f"], rtol=1e-6)
        test = found._linear
        noise = np.eye(test.count)[:, :, None, None] * test.noise

        def excess(slope, test=test, noise=noise):
            contrast = test.reduced.contrast(np.array([slope]))[None]
            return likelihood_ratio(test.moments, noise, contrast)[0] - 0.05

        ends = [optimize.brentq(excess, 0.9 * end, 1.1 * end) for end in case["clr"][0]]
        # The peer finds these ends to an absolute tolerance.
        assert_allclose(ends, case["clr"][0], rtol=0, atol=1e-6)


@pytest.mark.parametrize(("alpha", "rtol"), [(0.05, 1e-6), (0.01, 1e-6), (0.2, 2e-3)])
def test_one_instrument_gives_the_anderson_rubin_set(alpha, rtol):
    results = RIV.from_formula(*example("x", 1), weights="wt").fit(None)
    test = results.anderson_rubin(alpha)
    assert_allclose(results.conf_int(alpha).loc["x"], test.conf_int().loc["x"], rtol=rtol)
    assert results.pvalues["x"] == pytest.approx(test.pvalue, rel=1e-5)


@pytest.mark.parametrize("groups", [None, "g"])
def test_hful_and_the_jackknife_set_match_their_definitions(groups):
    formula, data = example("x", 15, n=240)
    results = RIV.from_formula(formula, data, groups=groups).fit(None)
    exact, n = np.c_[np.ones(240), data[["a", "b"]]], 240
    sweep = np.eye(n) - exact @ np.linalg.pinv(exact)
    both, w = sweep @ data[["y", "x"]].to_numpy(), sweep @ data.filter(regex=r"w\d").to_numpy()
    codes = np.arange(n) if groups is None else data.g.to_numpy()
    members, hat = 1.0 * (np.unique(codes)[:, None] == codes), w @ np.linalg.pinv(w)
    others = hat - hat * (members.T @ members) / (sweep.diagonal() if groups is None else 1)
    jack, plain = both.T @ others @ both, both.T @ both
    least = np.linalg.eigvals(np.linalg.solve(plain, jack)).min()
    products = jack - (least - (1 - least) / n) / (1 - (1 - least) / n) * plain
    assert results.params["x"] == pytest.approx(products[1, 0] / products[1, 1], rel=1e-9)
    assert_allclose(exact.T @ results.resid, 0, atol=1e-9)
    assert "HFUL" in str(results.summary())
    for end in results.conf_int().loc["x"]:
        x, e, f = both[:, 1], both @ [1, -end], n / (n - 3)
        scores, pairs = members @ (x @ others * e), members @ (hat * np.outer(x, e)) @ members.T
        variance = f * scores @ scores + f**2 * (
            (pairs * pairs.T).sum() - (np.diag(pairs) ** 2).sum()
        )
        assert scores.sum() ** 2 / variance == pytest.approx(stats.chi2.isf(0.05, 1), rel=1e-4)


@pytest.mark.parametrize("keywords", [{"method": "2sls"}, {"cov_type": "HC0"}])
def test_naming_2sls_or_a_sandwich_keeps_to_2sls(keywords):
    formula, data = example("x", 15)
    exact = data[["a", "b"]].assign(Intercept=1.0)
    peer = IV2SLS(data.y, exact, data.x, data.filter(regex=r"w\d")).fit().params
    results = RIV.from_formula(formula, data).fit(None, **keywords)
    assert_allclose(results.params[peer.index], peer, rtol=1e-9)
    assert intervals_line(results) == ("Wald" if "cov_type" in keywords else "jackknife score")


def test_methods_that_make_no_sense_are_refused():
    formula, data = example("x", 3)
    with pytest.raises(ValueError, match="one of 2sls, liml, fuller"):
        RIV.from_formula(formula, data).fit(method="gmm")
    with pytest.raises(ValueError, match="no penalised form"):
        RIV.from_formula(formula, data).fit(method="liml", refit=False)
    with pytest.raises(ValueError, match="exact terms in the first stage"):
        RIV.from_formula(formula, data, first_stage="instruments").fit(method="fuller")
    with pytest.raises(ValueError, match="method"):
        RIV.from_formula(formula, data.assign(y=data.y > 1), "binomial").fit(method="liml")


def test_an_exact_coefficient_moves_with_the_slope():
    formula, data = example("x", 3, n=3000, seed=1)
    data = data.assign(x=data.x + 2 * np.random.default_rng(0).normal(size=3000))
    results = RIV.from_formula(formula, data).fit(None)
    exact = np.c_[np.ones(3000), data[["a", "b"]]]
    reader = np.linalg.pinv(exact)[1]
    held = 1.96 * np.linalg.norm(reader * results.resid)
    moves = (reader @ data.x) * (results.conf_int().loc["x"] - results.params["x"]).to_numpy()
    expected = results.params["a"] + np.hypot(held, moves[::-1]) * [-1, 1]
    assert intervals_line(results) == "conditional likelihood ratio"
    assert_allclose(results.conf_int().loc["a"], expected, rtol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [{}, {"weights": "wt", "groups": "g"}], ids=["rows", "clusters"])
class TestEveryKind:
    @pytest.fixture
    def case(self, kind, rows):
        formula, data = example(*KINDS[kind])

        def fit(data):
            return RIV.from_formula(formula, data, **rows).fit(keep="x")

        return fit, data, fit(data)

    def test_p_values_and_intervals_agree(self, case, kind):
        results = case[2]
        assert intervals_line(results) == kind.split(",")[0]
        for name, ends in results.conf_int(0.07).iterrows():
            for end in ends[np.isfinite(ends)]:
                pvalue = results.t_test(f"{name} = {end:.12f}").pvalue
                assert pvalue == pytest.approx(0.07, rel=1e-4)

    def test_units_origins_and_row_order_change_nothing(self, case):
        fit, data, results = case
        moved = data.assign(
            x=5 - 1e4 * data.x, a=data.a + 2000, w0=1e-6 * data.w0, y=3 * data.y + 9
        )
        other = fit(moved.sample(frac=1, random_state=0)).conf_int()
        assert_allclose(other.loc["x"][::-1] * -1e4 / 3, results.conf_int().loc["x"], rtol=1e-4)
        assert_allclose(other.loc["a"] / 3, results.conf_int().loc["a"], rtol=1e-4)

    def test_a_loaded_fit_has_the_same_sets(self, case):
        results, file = case[2], io.BytesIO()
        results.save(file)
        file.seek(0)
        assert_allclose(load(file).summary_frame(0.02), results.summary_frame(0.02), rtol=1e-12)

    def test_dask_gives_the_same_sets_and_diagnostics(self, case):
        fit, data, results = case
        lazy = fit(dd.from_pandas(data, npartitions=2))
        assert_allclose(lazy.conf_int(), results.conf_int(), rtol=1e-6)
        assert_allclose(lazy.diagnostics(), results.diagnostics(), rtol=1e-6)


def test_a_joint_test_allows_for_the_set_whatever_the_reference_level():
    formula, data = example("x", 1)
    data["y"] += 0.3 * (data.g % 4)
    fits = [
        RIV.from_formula(f"{formula} + C(level)", data.assign(level=(data.g + shift) % 4)).fit(None)
        for shift in (0, 1)
    ]
    levels = ", ".join(f"{name} = 0" for name in fits[0].params.index if "level" in name)
    assert fits[0].f_test(levels).pvalue == pytest.approx(fits[1].f_test(levels).pvalue, rel=0.05)
    far = f"x = {fits[0].conf_int(0.01).loc['x', 1]}, b = {fits[0].params['b']}"
    # The slope alone adds the square of its deviate, and b next to nothing.
    expected = stats.chi2.sf(stats.chi2.isf(0.01, 1), 2)
    assert fits[0].f_test(far).pvalue == pytest.approx(expected, rel=0.25)


@pytest.mark.parametrize("count", [3, 15])
def test_absorbed_effects_give_the_sets_and_tests_of_their_indicators(count):
    formula, data = example("x", count, n=900)
    data["unit"] = np.arange(900) // 3
    swept = RIV.from_formula(formula, data, absorb="unit")
    laid_out = RIV.from_formula(f"{formula} + C(unit)", data)
    own, other = (model.fit(None, method="2sls").conf_int().loc["x"] for model in (swept, laid_out))
    # With absorbed effects an interval also holds Wald's.
    wald = swept.fit(None, cov_type="jackknife").conf_int().loc["x"]
    assert_allclose(own, [min(other[0], wald[0]), max(other[1], wald[1])], rtol=1e-5)
    first, second = (model.fit(None, cov_type="nonrobust") for model in (swept, laid_out))
    same = first.diagnostics().index.drop("Sargan")
    assert_allclose(first.diagnostics().loc[same], second.diagnostics().loc[same], rtol=1e-6)


def test_a_strong_fit_has_wald_intervals_and_no_warning():
    model, *_ = STUDY["DESIGNS"]["strong, 3 instruments"](np.random.default_rng(0))
    with warnings.catch_warnings(action="error"):
        assert intervals_line(model.fit()) == "Wald"


@pytest.mark.parametrize(
    ("design", "runs"),
    [
        (STUDY["DESIGNS"]["weak, 10 instruments"], 40),
        (STUDY["DESIGNS"]["selected, loadings 0.5, slope 3"], 30),
        (STUDY["DESIGNS"]["two variables, weak"], 30),
        (STUDY["quarters"](2.6, 0.8, n=1500, cells=12), 20),
    ],
    ids=["weak", "selected", "two variables", "quarter of birth"],
)
def test_intervals_cover_where_walds_fail(design, runs):
    assert STUDY["coverage"](design, runs)["exposure"] >= stats.binom.ppf(0.01, runs, 0.95) / runs


@pytest.mark.parametrize(
    ("name", "formula", "effect"),
    [
        ("panels/k401ksubs", "nettfa ~ inc + age + marr + fsize + [p401k ~ e401k]", "p401k"),
        ("card", CARD.format("nearc4"), "educ"),
        ("card", CARD.format("nearc2 + nearc4"), "educ"),
        ("mroz", "lwage ~ exper + expersq + [educ ~ motheduc + fatheduc]", "educ"),
    ],
)
def test_textbook_studies_keep_their_effect_and_their_diagnostics(read_data, name, formula, effect):
    data = read_data(name).dropna(subset=formula.split()[0])
    peer = IV2SLS.from_formula(formula.replace("~", "~ 1 +", 1), data).fit()
    model = RIV.from_formula(formula, data)
    results, written = model.fit(), model.fit(None)
    assert effect in results.selected
    assert abs(results.params[effect] - peer.params[effect]) < 1.5 * peer.std_errors[effect]
    for fit in results, model.fit(protect=False):
        assert_allclose(fit.diagnostics(), written.diagnostics())
        assert_allclose(fit.first_stage.params, written.first_stage.params)
        assert_allclose(fit.anderson_rubin().conf_int(), written.anderson_rubin().conf_int())


def test_selection_cannot_strengthen_an_instrument(read_data):
    data = read_data("card")
    others = " + ".join(["smsa66", *data.filter(regex="reg66[1-8]")])
    model = RIV.from_formula(f"{CARD.format('nearc2 + nearc4')} + {others}", data)
    written = model.fit(None).diagnostics().loc["Partial F (educ)", "statistic"]
    with pytest.warns(WeakInstrumentWarning, match=rf"F = {written:.3g}\).*allow for that"):
        assert len(model.fit().selected) < 15


def test_cox_intervals_cover_where_walds_fail():
    covered = []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        w, (u, error) = rng.normal(size=(300, 5)), 0.7 * rng.normal(size=(2, 300))
        x, (failure, censoring) = 0.06 * w.sum(axis=1) + u, rng.exponential(size=(2, 300))
        failure *= np.exp(-1.5 * x)
        data = pd.DataFrame(w).add_prefix("w").assign(x=x + error, event=failure < censoring)
        data["time"] = np.minimum(failure, censoring)
        formula = "Surv(time, event) ~ [x ~ w0 + w1 + w2 + w3 + w4]"
        with warnings.catch_warnings(action="ignore"), suppress(EstimationError):
            results = RIV.from_formula(formula, data, family="cox").fit(None)
            lower, upper = results.conf_int().loc["x"]
            covered.append([lower < 1.5 < upper, abs(results.params.x - 1.5) < 2 * results.bse.x])
    own, wald = np.mean(covered, axis=0)
    assert wald < 0.8
    assert own > 0.92


@pytest.mark.parametrize(("alpha", "rtol"), [(0.05, 1e-9), (0.2, 0.01)])
def test_debiasing_every_term_keeps_the_set_of_each_terms_own_fit(alpha, rtol):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(60, 35))).add_prefix("z")
    formula, (w, u, e) = f"y ~ {' + '.join(data)} + [x ~ w]", rng.normal(size=(3, 60))
    x = 0.7 * w + data.z0 + u
    results = RIV.from_formula(formula, data.assign(w=w, x=x + e, y=x - 3 * data.z0)).fit()
    every, file = results.debiased(), io.BytesIO()
    assert "Anderson-Rubin" in intervals_line(every)
    for name in "x", "z0", "z7":
        alone = results.debiased(terms=[name])
        assert_allclose(every.conf_int(alpha).loc[name], alone.conf_int(alpha).loc[name], rtol)
        assert every.pvalues[name] == pytest.approx(alone.pvalues[name], rel=0.05)
    assert_allclose(every.t_test("-x").conf_int(), -every.conf_int().loc[["x"], ::-1])
    every.save(file)
    file.seek(0)
    assert_allclose(load(file).conf_int(), every.conf_int())
