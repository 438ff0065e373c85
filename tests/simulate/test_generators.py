import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from mepenal import simulate
from mepenal.simulate import MeasurementError

PROBIT = sm.families.Binomial(sm.families.links.Probit())
FAMILIES = [
    ("gaussian", sm.families.Gaussian()),
    ("binomial", sm.families.Binomial()),
    (PROBIT, PROBIT),
    ("poisson", sm.families.Poisson()),
    ("gamma", sm.families.Gamma(sm.families.links.Log())),
]


@pytest.mark.parametrize("name", simulate.DESIGNS)
def test_named_designs_are_reproducible_and_complete(name):
    first, second = (simulate.design(name, n=30)(rng=3) for _ in range(2))
    assert_array_equal(first.frame(), second.frame())
    assert len(first.names) == len(first.params) == first.observed.shape[1] + first.intercept


@pytest.mark.parametrize(("name", "sign"), [("G1", 1), ("G2", -1)])
def test_the_instrument_stands_second_in_the_chain(name, sign):
    draw = simulate.design(name, n=50_000)(rng=0)
    chain = np.column_stack([draw.exog[:, 0], sign * draw.instruments, draw.exog[:, 1:]])
    distance = np.abs(np.subtract.outer(range(8), range(8)))
    assert_allclose(np.cov(chain.T), 0.7**distance, atol=0.025)
    assert np.var(draw.latent - 1.5 * draw.instruments) == pytest.approx(0.5, rel=0.03)
    assert np.var(draw.mismeasured - draw.latent) == pytest.approx(2, rel=0.03)


@pytest.mark.parametrize("clusters", [None, 2000])
@pytest.mark.parametrize(("family", "peer"), FAMILIES)
def test_the_outcome_follows_the_stated_model(family, peer, clusters):
    draw = MeasurementError(
        n=6000, family=family, intercept=0.3, x_params=(0.4, -0.3), z_params=(0.5,), n_exact=2,
        clusters=clusters,
    )(rng=1)  # fmt: skip
    fit = sm.GLM(draw.endog, sm.add_constant(draw.error_free), peer).fit()
    assert np.all(np.abs(fit.params - draw.params) < 5 * fit.bse)


@pytest.mark.parametrize("berkson", [False, True])
def test_the_error_is_independent_of_the_right_variable(berkson):
    draw = MeasurementError(n=50_000, berkson=berkson)(rng=2)
    error = (draw.mismeasured - draw.latent)[:, 0]
    base = draw.mismeasured if berkson else draw.latent
    assert abs(np.corrcoef(error, base[:, 0])[0, 1]) < 0.02


@pytest.mark.parametrize(
    ("dist", "skew", "kurtosis"), [("normal", 0, 0), ("laplace", 0, 3), ("skewed", 2**0.5, 3)]
)
def test_error_distributions_have_their_moments(dist, skew, kurtosis):
    draw = MeasurementError(n=200_000, error_var=2, error_dist=dist)(rng=4)
    moments = stats.describe((draw.mismeasured - draw.latent)[:, 0])
    assert_allclose([moments.mean, moments.variance, moments.skewness], [0, 2, skew], atol=0.06)
    assert moments.kurtosis == pytest.approx(kurtosis, abs=0.4)


def test_loadings_leaks_and_covariances():
    covariance = [[1, 0.5], [0.5, 2]]
    draw = MeasurementError(
        n=50_000, x_params=(1, 1), n_exact=2, n_instruments=3, loadings=[[1, 0], [0.5, 2]],
        leak=[[0, 0.7]], error_var=covariance,
    )(rng=5)  # fmt: skip
    slopes = np.linalg.lstsq(np.c_[draw.instruments, draw.exog], draw.latent, rcond=None)[0]
    assert_allclose(slopes, [[1, 0], [0.5, 2], [0, 0], [0, 0.7], [0, 0]], atol=0.02)
    assert_allclose(np.cov((draw.mismeasured - draw.latent).T), covariance, atol=0.05)
    assert_allclose(draw.error_var, [1, 2])


@pytest.mark.parametrize("clusters", [None, 10_000])
def test_overdispersed_counts(clusters):
    counts = MeasurementError(
        n=20_000, family="poisson", intercept=np.log(4), x_params=(), dispersion=0.5,
        clusters=clusters,
    )(rng=6).endog  # fmt: skip
    assert_allclose([counts.mean(), counts.var()], [4, 12], rtol=0.06)


def test_rows_of_a_cluster_are_correlated():
    draw = MeasurementError(n=40_000, x_params=(0,), n_exact=1, clusters=20_000, icc=0.3)(rng=7)
    for values in draw.endog, draw.exog, draw.instruments, draw.latent:
        assert np.corrcoef(values.reshape(-1, 2).T)[0, 1] == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize(("name", "affected"), [("S1-setting1", -1), ("S2-setting2", 0)])
def test_hes_covariates_depend_on_the_error_but_are_uncorrelated(name, affected):
    draws = [simulate.design(name, n=50)(rng=seed) for seed in range(400)]
    assert draws[0].exog.shape == (50, 109)
    error = np.concatenate([draw.endog - draw.exog @ draw.params[1:] for draw in draws])
    column, other = (np.concatenate([d.exog[:, j] for d in draws]) for j in (affected, ~affected))
    moments = [np.mean(column * error), np.mean(column**2 * error), column.var(), other.var()]
    assert_allclose(moments, [0, 4, 5, 1], atol=0.12, rtol=0.1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rho": 2}, "rho"),
        ({"n_exact": 2}, "n_exact"),
        ({"positions": (9,)}, "positions"),
        ({"error_var": -1}, "negative"),
        ({"u_var": (1, 2)}, "one variance"),
        ({"error_dist": "cauchy"}, "laplace"),
        ({"family": "binomial", "dispersion": 1}, "dispersion"),
        ({"family": "beta"}, "not supported"),
        ({"clusters": 0}, "clusters"),
    ],
)
def test_impossible_designs_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        simulate.design("G1", **changes)
