import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import linalg, optimize, special

from mepenal import CorrectedGLM, PenalizedGLM, simulate
from mepenal.errors import Known, Reliability, Replicates, Validation
from mepenal.exceptions import EstimationError, IdentificationError

KNOWN = Known({"x": 0.5})
TWICE = Replicates({"m": ["first", "again"]})


def fit(formula, data, errors=KNOWN, **keywords):
    return CorrectedGLM.from_formula(formula, data, errors, **keywords).fit(penalty=None)


def test_one_slope_is_divided_by_the_reliability(noisy):
    corrected = fit("y ~ x", noisy(), Reliability({"x": 0.6}))
    assert corrected.params["x"] == pytest.approx(corrected.naive().params["x"] / 0.6)


def textbook_rows(family, dist, data, params, left=1.0):
    """The equations for ``y ~ m * z`` and for one reading's variance, as they are printed."""
    coef, single = params[:4], params[4]
    counts = 1 + data.again.notna().to_numpy()
    x, z, y = data[["first", "again"]].mean(axis=1).to_numpy(), data.z.to_numpy(), data.y.to_numpy()
    var, slope = single / counts, coef[1] + coef[3] * z
    columns, moves = np.array([z**0, x, z, x * z]), np.array([0 * z, z**0, 0 * z, z])
    eta, room = coef @ columns, 1 - var * slope**2 / (2 * counts)
    factor, tilt = np.exp(var * slope**2 / 2), var * slope
    if dist == "laplace":
        factor, tilt = room**-counts, tilt / room
    if family == "gaussian":
        rows = (y - eta) * columns + tilt * moves * left
    elif family == "poisson":
        rows = y * columns - np.exp(eta) / factor * (columns - tilt * moves)
    elif family == "gamma":
        rows = y * np.exp(-eta) / factor * (columns + tilt * moves) - columns
    else:
        given = columns + y * tilt * moves
        rows = (y - special.expit(coef @ given - var * slope**2 / 2)) * given
    return np.vstack([rows, np.nan_to_num((data["first"] - data.again) ** 2 / 2 - single)])


def error_left(data):
    """Each row's share of its error, after z and the more reliable direction of m and m:z."""
    x, z = data[["first", "again"]].mean(axis=1).to_numpy(), data.z.to_numpy()
    var = ((data["first"] - data.again) ** 2).mean() / 2 / (1 + data.again.notna().to_numpy())
    left, moves = 1 - (z - z.mean()) ** 2 / z.var() / len(z), np.array([z**0, z])
    residuals = np.array([sm.OLS(x * move, moves.T).fit().resid for move in moves])
    least = linalg.eigvalsh(moves * left * var @ moves.T, residuals @ residuals.T)[0]
    return left * optimize.fixed_point(lambda s: 1 - 1 / (1 - s * least) / (len(z) - 2), 1.0)


@pytest.mark.parametrize(
    ("family", "dist"),
    [(family, "normal") for family in ("gaussian", "poisson", "gamma", "binomial")]
    + [("poisson", "laplace"), ("gamma", "laplace")],
)
def test_estimate_and_sandwich_match_the_stacked_equations(family, dist, noisy):
    data = noisy(family, slope=0.5, var=0.3, product=0.1)
    ours = fit("y ~ m * z", data, Replicates(TWICE.readings, dist, drift=False), family=family)
    left = error_left(data)

    def total(params):
        return textbook_rows(family, dist, data, params, left).sum(axis=1)

    root = optimize.root(total, [0.3, 0.5, 0.5, 0.1, 0.3], tol=1e-12).x
    influence = np.linalg.solve(
        optimize.approx_fprime(root, total), textbook_rows(family, dist, data, root, left)
    )
    assert_allclose(ours.params, root[:4], rtol=1e-7)
    cov = ours.given_selection().cov_params()
    assert_allclose(cov, (influence @ influence.T)[:4, :4], rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize("family", ["gaussian", "poisson", "binomial"])
@pytest.mark.parametrize("source", ["validation", "multivariate"])
def test_the_sandwich_of_two_correlated_errors_matches_the_jackknife(family, source, noisy):
    data = noisy(family, n=240, slope=0.5, var=0.1)
    error = data.x - data.true
    data = data.assign(v=data.u + 0.6 * error + 0.2 * error[::-1].to_numpy())
    errors = Validation({"x": "true", "v": "u"}, representative=True)
    if source == "multivariate":
        cov = pd.DataFrame([[0.1, 0.06], [0.06, 0.2]], ["x", "v"], ["x", "v"])
        errors = Known(cov=cov, dist="normal" if family == "binomial" else "laplace")
    whole = fit("y ~ x * z + v", data, errors, family=family)
    # The derivative in each row's weight is its influence, with no small-sample terms.
    rows = np.arange(0, 240, 8)
    groups = np.arange(240) // 8
    clustered = fit("y ~ x * z + v", data, errors, family=family, groups=groups)
    moved = [
        fit("y ~ x * z + v", data, errors, family=family, weights=1 + 1e-4 * (groups == g // 8))
        for g in rows
    ]
    influence = np.array([other.params - whole.params for other in moved]) / 1e-4
    expected = np.sqrt((influence**2).sum(axis=0) * 30 / 29 * 239 / 235)
    assert_allclose(clustered.given_selection().bse, expected, rtol=2e-3)


@pytest.mark.parametrize(
    ("family", "terms", "keywords"),
    [
        ("gaussian", {"product": 0.3}, {}),
        ("gaussian", {"product": 0.3}, {"method": "conditional_score"}),
        ("poisson", {"product": 0.1}, {}),
        ("gamma", {"product": 0.1, "laplace": True}, {}),
        ("binomial", {"product": 0.3}, {}),
    ],
)
def test_recovers_the_truth_where_the_naive_fit_does_not(family, terms, keywords, noisy):
    data = noisy(family, n=100_000, slope=0.5, **terms)
    errors = Replicates(TWICE.readings, "laplace" if "laplace" in terms else "normal")
    corrected = fit("y ~ m * z", data, errors, family=family, **keywords)
    truth, naive = [0.3, 0.5, 0.5, terms["product"]], corrected.naive()
    assert (abs(corrected.params - truth) < 4 * corrected.bse).all()
    assert abs(naive.params["m"] - 0.5) > 10 * naive.bse["m"]


@pytest.mark.parametrize(("posited", "laplace"), [("normal", False), ("uniform", True)])
def test_the_semiparametric_score_survives_a_wrong_guess(posited, laplace, noisy):
    # The true values are uniform given z under one guess, and the other is far too wide.
    data = noisy("binomial", n=6000, slope=1.5, square=-0.8, var=0.25, laplace=laplace)
    errors = Known({"x": 0.25}, dist="laplace" if laplace else "normal")
    corrected = fit("y ~ x + I(x**2) + z", data, errors, family="binomial", posited=posited)
    truth, naive = [0.3, 1.5, -0.8, 0.5], corrected.naive()
    assert (abs(corrected.params - truth) < 3 * corrected.bse).all()
    assert (abs(naive.params - truth) > 7 * naive.bse).iloc[1:3].all()


@pytest.mark.parametrize("errors", [TWICE, Known({"m": "var"})])
def test_the_semiparametric_score_is_close_to_the_conditional_one(errors, noisy):
    data = noisy("binomial", n=1500, slope=1)
    if errors is not TWICE:
        data = data.assign(var=np.linspace(0, 1, 1500))
        data["m"] = data.true + (data.x - data.true) * np.sqrt(2 * data["var"])
    conditional = fit("y ~ m + z", data, errors, family="binomial")
    other = fit("y ~ m + z", data, errors, family="binomial", method="semiparametric")
    # They weigh precise and noisy rows differently, so they agree only within their errors.
    assert (abs(other.params - conditional.params) < 0.5 * conditional.bse).all()
    assert_allclose(other.bse, conditional.bse, rtol=0.1)


@pytest.mark.parametrize("family", ["gaussian", "poisson", "binomial"])
def test_intervals_cover_with_few_replicates(family, noisy):
    covered = []
    for seed in range(120):
        data = noisy(family, n=600, slope=0.5, var=0.4, seed=seed)
        data.loc[150:, "again"] = np.nan
        result = CorrectedGLM(data.y, data[["first", "again", "z"]], TWICE, family=family).fit(None)
        covered.append(abs(result.params["m"] - 0.5) < 1.96 * result.bse["m"])
    assert 0.9 <= np.mean(covered) <= 0.995


def test_a_missing_root_is_an_error():
    # The corrected Poisson likelihood has a local maximum only if its score changes sign.
    found = []
    for seed in range(20):
        draw = simulate.design("song", n=500, error_var=0.5)(seed)
        x, y, grid = draw.mismeasured[:, 0], draw.endog, np.linspace(0, 1.99, 400)[:, None]
        score = y @ x - (np.exp(grid * x) * (x * (1 - grid**2 / 4) - grid / 2)).sum(axis=1)
        model = CorrectedGLM(
            y, x, Known({"x1": 0.5}, dist="laplace"), family="poisson", intercept=False
        )
        found.append((score < 0).any())
        if found[-1]:
            assert model.fit(None).params["x1"] == pytest.approx(
                grid[(score < 0).argmax(), 0], abs=0.01
            )
        else:
            with pytest.raises(EstimationError, match="corrected score has no solution"):
                model.fit(None)
    assert 0 < sum(found) < 20


def profiled_score(draw, slope):
    """The conditional score for x, once the other equations are solved as a logistic fit."""
    y, x, exact = draw.endog, draw.mismeasured[:, 0], sm.add_constant(draw.exog)
    shift = draw.error_var[0] * slope
    given = x + y * shift
    others = sm.GLM(y, exact, sm.families.Binomial(), offset=slope * (given - shift / 2)).fit()
    return (y - others.fittedvalues) @ given


def test_the_conditional_score_reports_its_first_root_or_truly_has_none():
    found, grid = [], np.arange(0.7, 1.7, 0.05)
    for seed in range(7):
        draw = simulate.design("L1", n=1000)(seed)
        model = CorrectedGLM(draw.endog, draw.observed, Known({"x1": 5}), family="binomial")
        negative = [profiled_score(draw, slope) < 0 for slope in grid]
        found.append(any(negative))
        if found[-1]:
            slope = model.fit(None).params["x1"]
            assert slope == pytest.approx(grid[np.argmax(negative)] - 0.025, abs=0.025)
        else:
            with pytest.raises(EstimationError, match=r"error is large.*Calibration or SIMEX"):
                model.fit(None)
    assert 0 < sum(found) < 7


def test_the_conditional_score_has_model_based_errors(noisy):
    model = CorrectedGLM.from_formula(
        "y ~ m + z", noisy("binomial", n=20_000), TWICE, family="binomial"
    )
    assert_allclose(model.fit(None, cov_type="nonrobust").bse, model.fit(None).bse, rtol=0.02)


def test_fullers_standard_errors(noisy):
    data = noisy(n=20_000)
    model = CorrectedGLM.from_formula("y ~ x + z", data, Reliability({"x": 0.65}))
    assert_allclose(model.fit(None, cov_type="nonrobust").bse, model.fit(None).bse, rtol=0.03)
    exact = CorrectedGLM.from_formula("y ~ x + z", data[:30], Known({"x": 0}))
    assert_allclose(
        exact.fit(None, cov_type="nonrobust").bse,
        sm.OLS.from_formula("y ~ x + z", data[:30]).fit().bse,
    )


@pytest.mark.parametrize("width", [8, 600])
def test_the_lasso_meets_the_corrected_optimality_conditions(width):
    rng = np.random.default_rng(0)
    true = rng.normal(size=(150, width))
    x, y = true + 0.4 * rng.normal(size=true.shape), true[:, :3] @ [2, -2, 1] + rng.normal(size=150)
    model = CorrectedGLM(y, x, Known({f"x{j + 1}": 0.16 for j in range(width)}))
    params = model.fit("lasso", alpha=0.3, refit=False).params.to_numpy()
    slopes, residual = params[1:], y - params[0] - x @ params[1:]
    # One condition gives the share of the error left. Each column takes about 1.16 rows of it.
    share = (0.3 * x[:, 0].std() - residual @ x[:, 0] / 150) / (0.16 * slopes[0])
    fitted = width if width < 75 else np.count_nonzero(slopes)
    assert 1 - share == pytest.approx(1.16 * (fitted - 1) / 150, rel=0.2)
    score = (residual @ x / 150 + share * 0.16 * slopes) / x.std(axis=0)
    assert_allclose(score[slopes != 0], 0.3 * np.sign(slopes[slopes != 0]), rtol=1e-5)
    assert abs(score).max() < 0.3 + 1e-5
    chosen = model.fit(protect=False)
    assert chosen.selected == ["x1", "x2", "x3"]
    assert (abs(chosen.params[1:4] - [2, -2, 1]) < 3 * chosen.bse[1:4]).all()
    if width > 150:
        with pytest.raises(EstimationError, match="larger alpha"):
            model.fit("lasso", alpha=0.001, refit=False)
        with pytest.raises(EstimationError, match="no penalty needs more"):
            model.fit(None)


def test_a_term_that_the_chosen_ones_mask_is_found_among_many():
    design = simulate.MeasurementError(
        n=500,
        x_params=[1, -1, 1],
        z_params=[1, -1, 0.7],
        n_exact=4997,
        n_instruments=0,
        rho=0.5,
        leak=[0, 0, 0, 0.8],
    )
    errors = Known({"x1": 1, "x2": 1, "x3": 1})
    fits = [CorrectedGLM(d.endog, d.observed, errors).fit() for d in map(design, range(10))]
    assert sum("x6" in each.selected for each in fits) >= 8


def test_columns_too_many_for_a_corrected_fit_are_judged_by_ebic():
    rng = np.random.default_rng(0)
    true = rng.normal(size=(400, 150))
    y, exog = true[:, :3].sum(axis=1) + rng.normal(size=400), rng.normal(true, 0.5**0.5)
    errors = Known({f"x{j + 1}": 0.5 for j in range(150)})
    assert CorrectedGLM(y, exog, errors).fit().estimate.criterion.startswith("EBIC")
    assert CorrectedGLM(y, exog, Known({"x1": 0.5})).fit().estimate.criterion.startswith("BIC")


def test_with_no_error_the_path_is_the_naive_one(noisy):
    data = noisy()
    ours = CorrectedGLM.from_formula("y ~ x * z + u", data, Known({"x": 0})).fit(refit=False)
    naive = PenalizedGLM.from_formula("y ~ x * z + u", data).fit(refit=False)
    assert_allclose(ours.path.params, naive.path.params, atol=1e-7)
    assert ours.alpha == pytest.approx(naive.alpha)


def test_a_combination_with_no_variance_is_refused(noisy):
    data = noisy().assign(v=lambda d: d.x + 0.3 * d.u)
    with pytest.raises(IdentificationError, match="combination of x"):
        fit("y ~ x + v", data, Known({"x": 0.3, "v": 0.3}))


@pytest.mark.parametrize(
    ("formula", "errors", "keywords", "message"),
    [
        ("y ~ x + I(x**2)", KNOWN, {}, r"cannot correct I\(x ?\*\* ?2\)"),
        ("y ~ x * u", Known({"x": 0.1, "u": 0.1}), {"family": "poisson"}, "cannot correct x:u"),
        ("y ~ x * u", Known({"x": 0.1, "u": 0.1}), {"family": "binomial"}, "one mismeasured"),
        ("y ~ x", KNOWN, {"family": "binomial", "method": "corrected_score"}, "this one is logit"),
        ("y ~ x", KNOWN, {"method": "magic"}, "method must be one of"),
        ("y ~ x", Known({"x": 0.1}, dist="laplace"), {"method": "conditional_score"}, "normal"),
    ],
)
def test_what_cannot_be_corrected_is_refused(formula, errors, keywords, message, noisy):
    with pytest.raises(ValueError, match=message):
        fit(formula, noisy("binomial"), errors, **keywords)


def test_a_score_with_no_variance_under_laplace_error_is_refused():
    rng = np.random.default_rng(0)
    x = rng.normal(size=20_000)
    data = {"y": rng.gamma(3, np.exp(1.15 * x) / 3), "x": rng.laplace(x, 0.5)}
    known = Known({"x": 0.5}, dist="laplace")
    model = CorrectedGLM.from_formula("y ~ x", data, known, family="gamma")
    with pytest.raises(EstimationError, match="no variance"):
        model.fit(None)
