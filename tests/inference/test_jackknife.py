import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from mepenal import RIV, PenalizedGLM
from mepenal.variance.leverage import Regressors

pytestmark = pytest.mark.filterwarnings("ignore::mepenal.exceptions.WeakInstrumentWarning")


def by_definition(columns, residuals, groups, contrast):
    """Hansen's adjusted jackknife from the whole hat matrix: its error and degrees of freedom."""
    reader = columns @ np.linalg.solve(columns.T @ columns, contrast)
    rest = np.eye(len(columns)) - columns @ np.linalg.pinv(columns)
    weights = np.zeros((groups.max() + 1, len(columns)))
    for g, row in enumerate(weights):
        own = groups == g
        row[own] = np.linalg.pinv(rest[own][:, own] + 0, hermitian=True, rcond=1e-9) @ reader[own]
    m = weights @ rest @ weights.T
    scale = np.trace(m) / (reader @ reader)
    return np.sqrt(((weights @ residuals) ** 2).sum() / scale), np.trace(m) ** 2 / (m**2).sum()


def skewed(n=60, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.lognormal(size=(n, 3)), columns=["a", "b", "weight"])
    data.loc[0, "a"] = 3000.0
    data["g"] = np.minimum(rng.integers(0, 16, n), 11)
    return data.assign(y=data.a * 0.01 + rng.normal(size=n) * data.b)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("clustered", [False, True])
def test_matches_its_definition(clustered, weighted):
    data = skewed()
    keywords = {"groups": "g" if clustered else None, "weights": "weight" if weighted else None}
    fit = PenalizedGLM.from_formula("y ~ a + b", data, **keywords).fit(penalty=None)
    roots = np.sqrt(data.weight.to_numpy()) if weighted else np.ones(len(data))
    columns = np.column_stack([np.ones(len(data)), data.a, data.b]) * roots[:, None]
    groups = data.g.to_numpy() if clustered else np.arange(len(data))
    residuals = fit.resid.to_numpy() * roots
    expected = np.array([by_definition(columns, residuals, groups, c) for c in np.eye(3)])
    assert_allclose(fit.bse, expected[:, 0], rtol=1e-6)
    assert_allclose(fit.df_inference, expected[:, 1], rtol=1e-6)
    error = by_definition(columns, residuals, groups, np.array([1.0, 2.0, -1.0]))[0]
    assert_allclose(fit.t_test([[1.0, 2.0, -1.0]]).sd, error, rtol=1e-6)


def test_the_mean_of_three_clusters_has_about_their_degrees_of_freedom():
    groups = np.arange(120) // 6
    arms = 1.0 * np.column_stack([groups < 3, (groups >= 3) & (groups < 6)])
    fit = PenalizedGLM(np.random.default_rng(0).normal(size=120), arms, groups=groups).fit(None)
    means = np.array([[1.0, 1, 0], [1, 0, 1]])
    assert_allclose(fit.estimate.reported.cov.of(means).df, 2, atol=0.4)


def test_matches_clubsandwich(data_file):
    cases = json.loads(data_file("panels/reference.json").read_text(encoding="utf-8"))["leverage"]
    families = {"logit": "binomial", "Poisson": "poisson"}
    compared = 0
    for name, case in cases.items():
        if "clubSandwich_CR3" not in case:
            continue
        folder = "panels/" if name.startswith("wagepan") else ""
        data = pd.read_csv(data_file(folder + case["file"]))
        data = data if case["rows"] == "all" else data.query(case["rows"])
        kind, formula = case["model"].split(" (")[0].split(": ")
        groups = case["cluster"]
        if groups is not None and groups not in data:
            groups = data.filter(regex=r"reg66\d").idxmax(axis=1)
        model = RIV if kind == "2SLS" else PenalizedGLM
        model = model.from_formula(formula, data, families.get(kind, "gaussian"), groups=groups)
        fit, peer = model.fit(penalty=None), case["clubSandwich_CR3"]
        terms = list(peer["df"])
        assert_allclose(fit.bse[terms], list(peer["se_scaled"].values()), rtol=1e-6, err_msg=name)
        # Beside hundreds of columns the degrees of freedom are a floor.
        rtol = 0.03 if len(fit.params) > 100 else 1e-6
        df = fit.df_inference[terms]
        assert_allclose(df, list(peer["df"].values()), rtol=rtol, err_msg=name)
        for cov_type in ["HC2", "HC3"] * (groups is None and kind != "2SLS"):
            errors = model.fit(penalty=None, cov_type=cov_type.lower()).bse[terms]
            assert_allclose(errors, list(case[f"sandwich_{cov_type}"]["se"].values()), rtol=1e-6)
        compared += 1
    assert compared >= 10


@pytest.mark.parametrize("clustered", [False, True])
def test_a_unit_with_no_residual_gives_no_variance(clustered):
    data = skewed().assign(treated=lambda d: 1.0 * ((d.g == 3) if clustered else (d.index == 5)))
    model = PenalizedGLM.from_formula("y ~ b + treated", data, groups="g" if clustered else None)
    fit = model.fit()
    assert "treated" in fit.selected
    assert np.isnan([fit.bse["treated"], fit.pvalues["treated"]]).all()
    assert fit.conf_int().loc["treated"].tolist() == [-np.inf, np.inf]
    assert 0 < fit.bse["Intercept"] < np.inf
    assert "no variance for treated" in " ".join(str(fit.summary()).split())


def test_a_rare_dummy_is_adjusted_in_a_large_sample_and_the_rest_is_not():
    rng = np.random.default_rng(1)
    y, x = rng.normal(size=(2, 30_000))
    plain = PenalizedGLM(y, x)
    assert_allclose(plain.fit(None).bse, plain.fit(None, cov_type="HC0").bse)
    rare = PenalizedGLM(y, np.column_stack([x, np.arange(len(y)) < 3])).fit(None)
    assert rare.df_inference["x2"] == pytest.approx(2, abs=0.01)


def test_leaving_out_rows_of_negligible_leverage_barely_moves_an_interval(monkeypatch):
    rng = np.random.default_rng(3)
    x = np.column_stack([rng.lognormal(size=(3000, 12)), np.arange(3000) < 20])
    model = PenalizedGLM(rng.normal(size=3000), x)
    whole = model.fit(None)
    monkeypatch.setattr("mepenal.variance.jackknife._MANY_CELLS", 1.0)
    quick = model.fit(None)
    excess = 1 / whole.df_inference - 1 / quick.df_inference
    assert 0 < excess.max() < 0.005
    assert_allclose(*(np.diff(fit.conf_int()) for fit in (quick, whole)), rtol=0.006)


@pytest.mark.parametrize("groups", [None, "g"])
def test_dask_gives_the_same(groups):
    data = skewed(200).assign(w=lambda d: d.b + np.sin(d.index))
    fits = [
        RIV.from_formula("y ~ a + [b ~ w]", each, groups=groups, weights="weight").fit(None)
        for each in (data, dd.from_pandas(data, npartitions=5))
    ]
    assert_allclose(*(fit.summary_frame() for fit in fits), rtol=1e-6)


@pytest.mark.parametrize("design", ["leverage", "clusters"])
def test_intervals_and_joint_tests_hold_their_level(design):
    rng, missed = np.random.default_rng(2), []
    for _ in range(300):
        if design == "leverage":
            x, groups = rng.lognormal(size=(30, 3)), None
            y = x[:, 0] * rng.normal(size=30)
        else:
            groups = np.arange(160) // 20
            x = rng.normal(size=(160, 3)) + rng.normal(size=(8, 3))[groups]
            y = rng.normal(size=160) + rng.normal(size=8)[groups]
        model = PenalizedGLM(y, x, groups=groups)
        fit, plain = (
            model.fit(None),
            model.fit(None, cov_type="HC0" if groups is None else "cluster"),
        )
        joint = [each.wald_test(np.eye(4)[1:]).pvalue for each in (fit, plain)]
        missed.append(np.array([fit.pvalues["x1"], *joint]) < 0.05)
    single, joint, plain_joint = np.mean(missed, axis=0)
    assert max(single, joint) < 0.09
    assert plain_joint > 0.2


def test_a_baseline_hazard_takes_the_freedom_of_one_cluster(monkeypatch):
    data = skewed().assign(event=lambda d: d.index % 4 > 0)
    model = PenalizedGLM.from_formula("Surv(weight, event) ~ b", data, "cox", groups="g")
    allowing = model.fit(penalty=None).bse
    monkeypatch.setattr("mepenal.fitting.problem.Regressors", lambda *parts: Regressors(*parts[:3]))
    assert_allclose((allowing / model.fit(penalty=None).bse) ** 2, 12 / 11)


@pytest.mark.parametrize("effects", ["", "C(g) +"])
def test_a_joint_test_keeps_its_size_when_a_few_clusters_hold_most_rows(effects):
    rng, g, pvalues = np.random.default_rng(0), np.arange(27).repeat([60] * 7 + [3] * 20), []
    for _ in range(60):
        f = rng.integers(6, size=len(g))
        data = {"y": rng.normal(rng.normal(0, 0.4, (27, 6))[g, f]), "f": f, "g": g}
        results = PenalizedGLM.from_formula(f"y ~ {effects} C(f)", data, groups="g").fit(None)
        pvalues.append(results.wald_test_terms().table.pvalue.iloc[-1])
    assert np.mean(np.less(pvalues, 0.05)) < 0.12
