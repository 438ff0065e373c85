"""Criteria, the design effect, cross-validation and the structure of terms."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import expit, gammaln
from sklearn.model_selection import KFold

from mepenal import RIV, PenalizedGLM, criteria, penalties
from mepenal import simulate as sim
from mepenal.criteria import CV
from mepenal.sampling.design import Sampling


def linear_data(nobs, width, seed=0):
    rng = np.random.default_rng(seed)
    exog = rng.normal(size=(nobs, width))
    return exog[:, :3] @ [1, -0.5, 0.3] + rng.normal(size=nobs) * (1 + np.abs(exog[:, 0])), exog


def regress(columns, target):
    design = np.column_stack([np.ones(len(target)), columns])
    coef = np.linalg.lstsq(design, target, rcond=None)[0]
    return coef, design @ coef


def supports(path):
    return path.params.to_numpy()[:, 1:] != 0


@pytest.mark.parametrize("name", ["AIC", "BIC", "RIC", "MBIC", "EBIC", "Cp", "GCV"])
def test_criterion_has_its_textbook_value_and_is_minimised(name):
    (endog, exog), n, d = linear_data(120, 30), 120, 30
    results = PenalizedGLM(endog, exog).fit(criterion=getattr(criteria, name)(adjust=False))
    chosen = supports(results.path)
    rss = np.array([((endog - regress(exog[:, s], endog)[1]) ** 2).sum() for s in chosen])
    k, fit = chosen.sum(axis=1), n * np.log(rss / n)
    variance = ((endog - regress(exog, endog)[1]) ** 2).sum() / (n - d - 1)
    choices = gammaln(d + 1) - gammaln(k + 1) - gammaln(d - k + 1)
    expected = {
        "AIC": fit + 2 * k,
        "BIC": fit + np.log(n) * k,
        "RIC": fit + 2 * np.log(d) * k,
        "MBIC": fit + (np.log(n) + 2 * np.log(d / 4)) * k,
        "EBIC": fit + np.log(n) * k + 2 * (1 - np.log(n) / (4 * np.log(d))) * choices,
        "Cp": rss / variance - n + 2 * (k + 1),
        "GCV": rss / n / (1 - (k + 1) / n) ** 2,
    }[name]
    assert_allclose(results.path.criterion, expected, atol=1e-7)
    assert (results.params.to_numpy()[1:] != 0).tolist() == chosen[expected.argmin()].tolist()


@pytest.mark.parametrize("nobs", [200, 6000], ids=["by rows", "by products"])
@pytest.mark.parametrize("first_stage", ["full", "instruments"])
def test_design_effect_is_the_trace_of_the_sandwich(first_stage, nobs):
    draw = sim.MeasurementError(n=nobs, n_exact=20)(0)
    y, z, x, w = draw.endog, draw.exog, draw.mismeasured, draw.instruments
    predictors = np.hstack([w, z]) if first_stage == "full" else w
    fitted = regress(predictors, x)[1]
    columns = np.hstack([fitted, z]) - np.hstack([fitted, z]).mean(axis=0)
    coef, mean = regress(columns, y)
    scores = (
        columns * (y - mean)[:, None]
        - regress(predictors, columns)[1] * ((x - fitted) @ coef[1:2])[:, None]
    )
    effect = np.trace(np.linalg.solve(columns.T @ columns, scores.T @ scores)) / 21
    effect *= nobs / (nobs - 21) / np.mean((y - mean) ** 2)
    path = RIV(y, z, x, w, first_stage=first_stage).fit().path
    assert np.asarray(path.criterion)[0] == pytest.approx(nobs * np.log(y.var()) / effect, rel=1e-5)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
@pytest.mark.parametrize("criterion", ["bic", "cv"])
def test_an_early_stop_finds_the_best_of_the_whole_path(criterion, family):
    for seed in range(3 if family == "gaussian" else 1):
        endog, exog = linear_data(1500, 70, seed)
        results = PenalizedGLM(endog if family == "gaussian" else endog > 0, exog, family).fit(
            criterion=criterion
        )
        best = np.nanargmin(np.round(results.path.criterion, 7))
        assert (results.params.to_numpy()[1:] != 0).tolist() == supports(results.path)[
            best
        ].tolist()


@pytest.mark.parametrize("spread", [0, 0.06], ids=["sparse", "dense"])
def test_cross_validation_stops_early_only_where_that_changes_nothing(spread):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        exog = rng.normal(size=(1000, 80))
        endog = exog[:, 0] + exog @ rng.normal(0, spread, 80) + rng.normal(size=1000)
        results = PenalizedGLM(endog, exog).fit(criterion="cv")
        best = np.nanargmin(np.round(results.path.criterion, 9))
        assert results.alpha == np.asarray(results.path.alphas)[best]


@pytest.mark.parametrize("family", [sm.families.Binomial(), sm.families.Poisson()])
def test_each_candidate_has_the_deviance_of_its_own_glm(family):
    rng = np.random.default_rng(0)
    exog = rng.normal(size=(400, 12))
    endog = rng.poisson(np.exp(exog[:, :3] @ [1, -0.5, 0.3]))
    endog = np.minimum(endog, 1) if isinstance(family, sm.families.Binomial) else endog
    path = PenalizedGLM(endog, exog, family).fit("lasso", criteria.AIC(adjust=False)).path
    distinct, levels = np.unique(supports(path), axis=0, return_index=True)
    fits = [sm.GLM(endog, np.c_[np.ones(400), exog[:, s]], family).fit() for s in distinct]
    expected = [fit.deviance + 2 * fit.df_model for fit in fits]
    assert_allclose(np.asarray(path.criterion)[levels], expected, atol=2e-4)


def test_the_adaptive_lasso_finds_its_pilot_among_many_columns():
    false = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        exog = rng.normal(size=(100, 300))
        endog = exog[:, :3] @ [2, -2, 1.5] + rng.normal(size=100)
        selected = PenalizedGLM(endog, exog).fit("adaptive_lasso").selected
        assert selected[:3] == ["x1", "x2", "x3"]
        false.append(len(selected) - 3)
    assert np.mean(false) < 0.5


@pytest.mark.parametrize("width", [10, 400], ids=["tall", "wide"])
def test_a_huge_term_does_not_hide_the_others(width):
    rng = np.random.default_rng(0)
    exog = rng.normal(size=(200, width))
    endog = exog[:, :3] @ [1e4, 1, -1] + rng.normal(size=200)
    assert PenalizedGLM(endog, exog).fit().selected[:3] == ["x1", "x2", "x3"]


@pytest.mark.parametrize("rule", ["min", "1se"])
def test_cross_validation_matches_refits_by_hand(rule):
    (endog, exog), labels = linear_data(90, 6), np.arange(90) % 3
    results = PenalizedGLM(endog, exog).fit("lasso", CV(labels, rule), refit=False)
    alphas, errors = np.asarray(results.path.alphas), []
    for fold in range(3):
        train = PenalizedGLM(endog[labels != fold], exog[labels != fold])
        params = train.fit("lasso", alpha=alphas, refit=False).path.params.to_numpy()
        predicted = params[:, :1] + params[:, 1:] @ exog[labels == fold].T
        errors.append(((endog[labels == fold] - predicted) ** 2).mean(axis=1))
    mean, error = np.mean(errors, axis=0), np.std(errors, axis=0, ddof=1) / np.sqrt(3)
    assert_allclose(results.path.criterion, mean, rtol=1e-4)
    limit = mean.min() + (error[mean.argmin()] if rule == "1se" else 0)
    assert results.alpha == alphas[(mean <= limit).argmax()]


def test_riv_cross_validates_the_two_stage_refit():
    draw, labels = sim.design("leak-null")(3), np.arange(200) % 4
    y, z, x, w = draw.endog, draw.exog, draw.mismeasured, draw.instruments
    model, alphas, errors = RIV(y, z, x, w), [2.0, 0.7, 0.1, 0.02], []
    for fold in range(4):
        train, test = labels != fold, labels == fold
        kept = PenalizedGLM(x[train], np.hstack([w, z])[train])
        kept = kept.fit(criterion=criteria.BIC(adjust=False), keep="x1").params.to_numpy()[2:] != 0
        path = RIV(y[train], z[train], x[train], w[train]).fit(alpha=alphas).path
        for support in supports(path):
            exact, wider = z[:, support[1:]], np.hstack([w, z[:, support[1:] | kept]])
            first = regress(wider[train], x[train])[0]
            own = regress(np.hstack([w, exact])[train], x[train])[1]
            coef = regress(np.hstack([own[:, support[:1]], exact[train]]), y[train])[0]
            columns = np.hstack([(first[0] + wider @ first[1:])[:, support[:1]], exact])
            errors.append(np.mean((y - coef[0] - columns @ coef[1:])[test] ** 2))
    path = model.fit(criterion=CV(labels), alpha=alphas).path
    assert_allclose(path.criterion, np.reshape(errors, (4, 4)).mean(axis=0), rtol=1e-7)


def test_folds_may_be_labels_a_series_or_a_splitter():
    endog, exog = linear_data(60, 4)
    data = pd.DataFrame(exog, columns=list("abcd"), index=np.arange(60)[::-1]).assign(y=endog)
    data.iloc[5, 0] = np.nan
    model, labels = PenalizedGLM.from_formula("y ~ a + b + c + d", data), np.arange(60) // 20
    forms = [labels, pd.Series(labels, data.index).sort_index(), KFold(3).split(exog)]
    curves = [model.fit(criterion=CV(folds)).path.criterion for folds in forms]
    assert_allclose(curves[1:], [curves[0]] * 2)


def test_random_folds_are_seeded_and_keep_clusters_and_events_even():
    groups, events = np.arange(200) // 5, (np.arange(200) % 20 == 0).astype(float)
    assert [events[rows].sum() for rows in Sampling(200).folds(5, events, 0)] == [2] * 5
    assert all(
        np.ptp(np.unique(groups[rows], return_counts=True)[1]) == 0 and len(rows) == 40
        for rows in Sampling(200, None, groups, 40).folds(5, None, 0)
    )
    model = PenalizedGLM(*linear_data(60, 4))
    first, again, other = (
        np.asarray(model.fit(criterion="cv", rng=s).path.criterion) for s in (1, 1, 2)
    )
    assert (first == again).all()
    assert (first != other).any()


def structured_data(seed=0, nobs=400):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(nobs, 3)), columns=list("abc"))
    data["g"], data["h"] = rng.choice(list("pqrs"), (2, nobs))
    eta = data.a * data.b + 1.2 * (data.g == "r")
    return data.assign(y=rng.normal(eta), event=rng.random(nobs) < expit(1.5 * eta))


@pytest.mark.parametrize(("outcome", "family"), [("y", "gaussian"), ("event", "binomial")])
@pytest.mark.parametrize("refit", [True, False])
def test_selection_ignores_origins_and_reference_levels(refit, outcome, family):
    data, formula = structured_data(), f"{outcome} ~ (a + b + c)**2 + I(c**2) + g + h"
    moved = data.assign(a=data.a + 50, c=data.c * 7 + 2000, g=data.g.replace("r", "a"))
    first, second = (
        PenalizedGLM.from_formula(formula, d, family).fit(refit=refit) for d in (data, moved)
    )
    assert {"a", "b", "a:b", "g[T.q]", "g[T.r]", "g[T.s]"} <= set(first.selected)
    assert len(first.selected) == len(second.selected)
    assert first.alpha == pytest.approx(second.alpha)
    assert_allclose(first.fittedvalues, second.fittedvalues, atol=1e-5)


def test_hierarchy_can_be_turned_off_and_terms_kept_or_grouped():
    model = PenalizedGLM.from_formula("y ~ a * b + c + g + h", structured_data())
    flat = model.fit(penalties.SCAD(hierarchy=False)).selected
    assert "a:b" in flat
    assert "a" not in flat
    assert "c" not in model.fit().selected
    assert "c" in model.fit(keep="c").selected
    assert "c" in model.fit(penalties.SCAD(groups=[["c", "g"]])).selected


def test_ridge_counts_its_effective_size():
    endog, exog = linear_data(80, 6)
    path = PenalizedGLM(endog, exog).fit("ridge", criteria.AIC(adjust=False)).path
    params, spectrum = path.params.to_numpy(), np.linalg.eigvalsh(np.corrcoef(exog.T))
    rss = ((endog - params[:, :1] - params[:, 1:] @ exog.T) ** 2).sum(axis=1)
    df = (spectrum / (spectrum + np.asarray(path.alphas)[:, None])).sum(axis=1)
    assert_allclose(path.criterion, 80 * np.log(rss / 80) + 2 * df, atol=1e-5)


def test_pure_noise_among_many_columns_mostly_gives_the_empty_model():
    draws = (np.random.default_rng(seed).normal(size=(60, 201)) for seed in range(30))
    assert np.median([len(PenalizedGLM(d[:, 0], d[:, 1:]).fit().selected) for d in draws]) == 0


def test_variance_adjustment_removes_false_terms_that_depend_on_the_error():
    estimators = {"default": sim.naive(), "plain": sim.naive(criterion=criteria.EBIC(adjust=False))}
    scores = sim.run(["S2-setting1"], estimators, 15, n_jobs=1).query("term == 'all'")
    scores = scores.set_index(["estimator", "metric"]).value
    assert scores["default", "pdr"] > 0.97
    assert scores["default", "fdr"] < 0.12
    assert scores["plain", "fdr"] > 0.35


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"penalty": "lsso"}, "one of"),
        ({"penalty": penalties.SCAD}, "instance"),
        ({"penalty": None, "alpha": 0.1}, "penalty is None"),
        ({"penalty": "ridge", "refit": True}, "drops no term"),
        ({"penalty": "sequential_lasso", "alpha": 0.1}, "no alpha"),
        ({"penalty": "dantzig"}, "several columns"),
        ({"penalty": penalties.Lasso(groups=[["a", "b"], ["b", "c"]])}, "overlap"),
        ({"penalty": penalties.Lasso(weights={"a": -1})}, "0 or more"),
        ({"alpha": -1}, "0 or more"),
        ({"keep": ["aa"]}, "nearest"),
        ({"cov_type": "cluster"}, "groups="),
        ({"criterion": CV(np.arange(7))}, "7 labels"),
        ({"lamda": 1}, "lamda"),
    ],
)
def test_senseless_arguments_are_refused(keywords, message):
    model = PenalizedGLM.from_formula("y ~ a + b + c + g", structured_data())
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(**keywords)


@pytest.mark.parametrize("penalty", ["dantzig", "sequential_lasso"])
def test_least_squares_selectors_refuse_other_families(penalty):
    with pytest.raises(ValueError, match="Gaussian"):
        PenalizedGLM.from_formula("event ~ a + b", structured_data(), "binomial").fit(penalty)


def test_gcv_passes_over_fits_too_large_to_choose():
    rng = np.random.default_rng(0)
    exog = rng.normal(size=(60, 100))
    results = PenalizedGLM(rng.poisson(np.exp(exog[:, 0])), exog, "poisson").fit(
        "lasso", "gcv", refit=False
    )
    assert results.converged
    assert "x1" in results.selected
