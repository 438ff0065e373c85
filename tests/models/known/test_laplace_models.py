import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mepenal
from mepenal import CorrectedGLM, LocalPolynomial, ModifiedMoments
from mepenal.errors import Known, Reliability, Replicates
from mepenal.exceptions import EstimationError, IdentificationError
from mepenal.laplace import multivariate_laplace

LAPLACE = Known({"x": 0.5}, dist="laplace")
READINGS = Replicates({"x": ["first", "again"]}, "laplace")


def off(results, truth):
    return (np.abs(results.params - truth) / results.bse).max()


def poisson_score(params, y, X):
    return (y - np.exp(X @ params))[:, None] * X


def powers(params, y, X):
    return (y - X @ params)[:, None] * X[:, 1:2] ** np.arange(4)


def wave(params, X):
    return params[0] * np.sin(params[1] * X[:, 1])


def curve_data(n=5000, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    first, again = rng.laplace(x, 0.35, (2, n))
    again[1::2] = np.nan
    return pd.DataFrame({"y": rng.normal(np.sin(2 * x), 0.3), "first": first, "again": again})


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("errors", [LAPLACE, READINGS])
def test_a_family_score_is_the_corrected_score(family, errors, noisy):
    data = noisy(family, n=3000, slope=0.4, product=0.1, laplace=True)
    data = data.drop(columns="x") if errors is READINGS else data
    ours, peer = (
        model.from_formula("y ~ x * z", data, errors, family=family).fit(penalty=None)
        for model in (ModifiedMoments, CorrectedGLM)
    )
    assert_allclose(ours.params, peer.params, atol=1e-3)
    assert_allclose(ours.bse, peer.bse, rtol=0.03)


def test_a_users_score_gives_the_familys_fit_and_selection(noisy):
    data = noisy("poisson", n=3000, slope=0.4, laplace=True).drop(columns="x")
    own = ModifiedMoments.from_formula("y ~ x + z + u", data, READINGS, moments=poisson_score)
    family = ModifiedMoments.from_formula("y ~ x + z + u", data, READINGS, family="poisson")
    assert_allclose(own.fit().params, family.fit(penalty=None).params, atol=1e-5)
    assert_allclose(own.fit(cov_type="HC0").bse, family.fit(None, cov_type="HC0").bse, rtol=1e-3)
    assert own.fit(penalty="scad").selected == family.fit().selected == ["x", "z"]


def test_the_logit_is_consistent_for_any_distribution(noisy):
    data = noisy("binomial", n=50_000, slope=1.5, laplace=True)
    results = ModifiedMoments.from_formula("y ~ x + z", data, LAPLACE, family="binomial").fit()
    assert off(results, [0.3, 1.5, 0.5]) < 4 < off(results.naive(), [0.3, 1.5, 0.5])


@pytest.mark.parametrize("dist", ["laplace", "multivariate_laplace"])
def test_each_form_is_the_operator_of_its_own_law(dist):
    cov = np.array([[0.5, 0.2], [0.2, 0.4]]) if dist != "laplace" else np.diag([0.5, 0.4])
    a, b = (x := np.random.default_rng(0).normal(size=(200, 2)) * 2).T
    errors = Known(cov=pd.DataFrame(cov, ["x1", "x2"], ["x1", "x2"]), dist=dist)
    model = ModifiedMoments(
        a + b,
        x,
        errors,
        moments=lambda t, y, X: (X[:, 1] * X[:, 2]) ** 2 - t[0],
        start={"moment": 1},
    )
    modified = (a * b) ** 2 - 0.5 * b**2 - 0.4 * a**2 - 4 * cov[0, 1] * a * b
    expected = modified.mean() + (0.5 * 0.4 if dist == "laplace" else 0)
    assert model.fit().params["moment"] == pytest.approx(expected, abs=2e-3)


def test_the_error_can_be_estimated_jointly():
    rng = np.random.default_rng(0)
    x = rng.exponential(size=20_000)
    y, z, guess = rng.normal(1 + x), rng.laplace(x, 0.5), Known({"x1": 0.2}, dist="laplace")
    results = ModifiedMoments(y, z, guess, moments=powers, estimate_error=True).fit()
    extras = results.estimate.extras
    assert off(results, [1, 1]) < 4
    assert abs(extras["error_cov"][0, 0] - 0.5) < 4 * extras["error_se"][0, 0] < 0.15
    assert extras["j_test"]["df"] == 1
    wrong = ModifiedMoments(y, z, guess, moments=powers).fit().estimate.extras["j_test"]
    assert wrong["pvalue"] < 1e-6 < extras["j_test"]["pvalue"]
    right = ModifiedMoments(y, z, Known({"x1": 0.5}, dist="laplace"), moments=powers)
    assert (right.fit().bse < right.fit(two_step=False).bse).all()


def test_a_covariance_can_be_estimated_jointly():
    rng, cov = np.random.default_rng(0), np.array([[0.4, 0.15], [0.15, 0.3]])
    x = rng.exponential(size=(20_000, 2))
    y, z = rng.normal(x @ [1, -1], 0.3), x + multivariate_laplace(cov=cov).rvs(len(x), rng)

    def moments(params, y, X):
        a, b = X[:, 1:].T
        residual = y - X @ params
        return residual[:, None] * np.column_stack([X, a * a, a * b, b * b, a**3, b**3])

    guess = Known({"x1": 0.2, "x2": 0.2}, dist="multivariate_laplace")
    results = ModifiedMoments(y, z, guess, moments=moments, estimate_error=True).fit()
    assert off(results, [0, 1, -1]) < 4
    extras = results.estimate.extras
    assert (abs(extras["error_cov"] - cov) < np.minimum(4 * extras["error_se"], 0.1)).all()


@pytest.mark.parametrize("unit", [1, 1e-8])
def test_a_nonlinear_mean_with_named_parameters(unit, tmp_path):
    data = curve_data().assign(x=lambda d: d["first"] * unit)
    errors, start = Known({"x": 0.245 * unit**2}, dist="laplace"), {"a": 1, "b": 1.5 / unit}
    results = ModifiedMoments.from_formula("y ~ x", data, errors, mean=wave, start=start).fit()
    assert off(results, [1, 2 / unit]) < 4 < off(results.naive(), [1, 2 / unit])
    peak = results.get_prediction({"x": [unit * np.pi / 4]})
    assert abs(peak.predicted_mean[0] - 1) < 4 * peak.se_mean[0] < 0.15
    results.save(tmp_path / "fit")
    assert str(mepenal.load(tmp_path / "fit").summary()) == str(results.summary())


def test_what_moments_cannot_do_is_refused(noisy):
    data = noisy("poisson", slope=1.5, var=0.05)

    def fit(errors=LAPLACE, **keywords):
        return ModifiedMoments.from_formula("y ~ x", data, errors, **keywords).fit()

    for keywords in {"family": "poisson"}, {"moments": poisson_score}:
        with pytest.raises(EstimationError, match="no solution"):
            fit(**keywords)
    with pytest.raises(ValueError, match="dist='laplace'"):
        fit(Known({"x": 0.5}))
    with pytest.raises(IdentificationError, match="2 moments cannot determine 3"):
        fit(moments=poisson_score, estimate_error=True)
    with pytest.raises(IdentificationError, match="do not determine"):
        fit(moments=lambda t, y, X: (y - t[0] - t[1])[:, None] * X, start={"a": 1, "b": 1})
    with pytest.raises(ValueError, match="one row for each"):
        fit(moments=lambda t, y, X: t)


def test_a_local_line_solves_its_modified_equations():
    data, grid, h = curve_data(1000), [-1, 0.3, 1], 0.4
    errors = Known({"first": 0.245}, dist="laplace")
    model = LocalPolynomial.from_formula("y ~ first", data, errors, grid=grid)
    for point, found in zip(grid, model.fit(degree=1, bandwidth=h).params, strict=True):
        u = (data["first"].to_numpy() - point) / h
        bends = [u**2 - 1, u**3 - 3 * u, u**4 - 5 * u**2 + 2]
        k = [np.exp(-(u**2) / 2) * (u**j - 0.1225 / h**2 * bends[j]) for j in range(3)]
        matrix = [[k[i + j].sum() for j in range(2)] for i in range(2)]
        assert found == pytest.approx(
            np.linalg.solve(matrix, k[:2] @ data.y.to_numpy())[0], abs=2e-3
        )


def test_the_curve_is_recovered_from_unequal_replicates():
    results = LocalPolynomial.from_formula("y ~ x", curve_data(50_000), READINGS).fit()
    truth = np.sin(2 * results.model.grid)
    assert off(results, truth) < 4
    assert off(results.naive(), truth) > 20
    assert results.predict({"x": [np.pi / 4]})[0] == pytest.approx(1, abs=0.06)


def test_units_and_shifts_do_not_move_the_curve():
    data, errors = curve_data(1000), Reliability({"first": 0.8}, "laplace")
    moved = data.assign(first=data["first"] + 1e9, y=data.y * 1e-8)[::-1]
    before, after = (
        LocalPolynomial.from_formula("y ~ first", d, errors).fit() for d in (data, moved)
    )
    assert after.params.index.is_unique
    assert_allclose(after.params * 1e8, before.params, atol=1e-4)
    assert_allclose(after.bse * 1e8, before.bse, rtol=1e-3)


@pytest.mark.parametrize(
    ("model", "keywords"),
    [(LocalPolynomial, {}), (ModifiedMoments, {"mean": wave, "start": {"a": 1, "b": 1.5}})],
)
def test_the_results_methods_work(model, keywords):
    results = model.from_formula("y ~ x", curve_data(1000), READINGS, **keywords).fit()
    name = results.params.index[1]
    assert name in str(mepenal.compare({"naive": results.naive(), "ours": results}))
    assert "Reliability of x" in str(results.sensitivity(values=[0.85, 1]).summary())
    assert name in str(results.bootstrap(4).summary())
    assert "Laplace" in str(results.summary())


def test_a_curve_is_drawn_and_saved(tmp_path):
    results = LocalPolynomial.from_formula("y ~ x", curve_data(1000), READINGS).fit()
    results.save(tmp_path / "curve")
    new = {"x": [0.5, 50]}
    assert_allclose(mepenal.load(tmp_path / "curve").predict(new), results.predict(new))
    assert np.isnan(results.predict(new)[1])
    assert results.plot_curve() is not None


def test_what_a_curve_cannot_do_is_refused(noisy):
    data = noisy(laplace=True)
    with pytest.raises(ValueError, match="one mismeasured regressor"):
        LocalPolynomial.from_formula("y ~ x + z", data, LAPLACE).fit()
    with pytest.raises(EstimationError, match="no minimum"):
        LocalPolynomial.from_formula("y ~ x", data, LAPLACE).fit(bandwidth=0.02)
    with pytest.raises(ValueError, match="increasing"):
        LocalPolynomial.from_formula("y ~ x", data, LAPLACE, grid=[1, 0])
