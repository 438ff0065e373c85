import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.linear_model import QuantileRegressor

from mepenal import OrthogonalQuantile
from mepenal.errors import Known, Replicates
from mepenal.exceptions import EstimationError

KNOWN = Known({"x": 0.5})


def fit(formula, data, errors=KNOWN, **keywords):
    return OrthogonalQuantile.from_formula(formula, data, errors, **keywords).fit(penalty=None)


@pytest.mark.parametrize("tau", [0.5, 0.13, 0.9])
def test_with_no_error_it_is_quantile_regression(tau, noisy):
    data = noisy(n=501).assign(w=lambda d: 1 + d.u**2)
    peer = QuantileRegressor(quantile=tau, alpha=0).fit(data[["x", "z"]], data.y, data.w)
    ours = fit("y ~ x + z", data, Known({"x": 0}), tau=tau, weights="w")
    assert_allclose(ours.params, [peer.intercept_, *peer.coef_], atol=1e-7)
    corrected = fit("y ~ x + z", data, tau=tau, ratio=0.5, weights="w")
    assert_allclose(corrected.naive().params, ours.params, atol=1e-7)


@pytest.mark.parametrize("seed", range(4))
def test_it_reaches_the_best_line_through_two_points(seed, noisy):
    data = noisy(n=61, slope=2, seed=seed)
    x, y = data.x.to_numpy(), data.y.to_numpy()
    i, j = np.array(list(itertools.combinations(range(61), 2))).T
    slopes = (y[i] - y[j]) / (x[i] - x[j])

    def loss(intercept, slope):
        return abs(y[:, None] - intercept - np.outer(x, slope)).sum(axis=0) / np.sqrt(
            1 + 0.5 * slope**2
        )

    best = loss(y[i] - slopes * x[i], slopes).min()
    assert loss(*fit("y ~ x", data, ratio=0.5).params)[0] == pytest.approx(best, rel=2e-3)


@pytest.mark.parametrize("tau", [0.5, 0.8])
def test_recovers_the_quantile_given_the_true_values(tau, noisy):
    data = noisy(n=50_000, slope=1.5, product=0.3)
    ours = fit("y ~ m * z", data, Replicates({"m": ["first", "again"]}), tau=tau)
    truth = [0.3 + stats.norm.ppf(tau), 1.5, 0.5, 0.3]
    assert (abs(ours.params - truth) < 4 * ours.bse).all()
    assert (ours.bse < 0.03).all()


def test_standard_errors_match_the_spread(noisy):
    fits = [fit("y ~ x + z", noisy(n=500, slope=1, seed=seed), tau=0.75) for seed in range(250)]
    spread = np.std([each.params for each in fits], axis=0)
    assert_allclose(np.mean([each.bse for each in fits], axis=0), spread, rtol=0.15)


def test_a_tied_outcome_is_fitted(noisy):
    data = noisy(n=3000, slope=2).assign(y=lambda d: d.y.round(), x=lambda d: d.x.round())
    ours = fit("y ~ x", data, Known({"x": 0.5 + 1 / 12}))
    assert abs(ours.params["x"] - 2.2) < 0.4


@pytest.mark.parametrize(
    ("formula", "keywords", "message"),
    [
        ("y ~ x", {"tau": 50}, "tau must be"),
        ("y ~ x - 1", {"tau": 0.9}, "needs an intercept"),
        ("y ~ x", {"ratio": {"z": 1}}, "ratio must be"),
        ("y ~ x", {"family": "poisson"}, "linear quantile"),
        ("y ~ x + I(x**2)", {}, "cannot correct"),
        ("y ~ x", {"errors": Known({"x": 0.5}, dist="laplace")}, "spherical"),
    ],
)
def test_bad_settings_are_refused(formula, keywords, message, noisy):
    with pytest.raises(ValueError, match=message):
        fit(formula, noisy("poisson", n=100), **keywords)


def test_an_error_that_explains_all_the_scatter_is_refused(noisy):
    with pytest.raises(EstimationError, match="all the scatter"):
        fit("y ~ x", noisy().assign(y=lambda d: d.true), Known({"x": 0.7}))
