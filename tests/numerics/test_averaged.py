import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

from mepenal.outcomes.averaged import average
from mepenal.outcomes.families import Gamma, Logit, Poisson, Probit
from mepenal.outcomes.lognormal import GammaLognormal, PoissonLognormal

FAMILIES = [Logit(), Probit(), Poisson(), Gamma()]
ETA = np.linspace(-6, 5, 12)


def outcome(family):
    return np.arange(12) % 2.0 if family.name == "binomial" else np.arange(12) % 5 + 0.5


def slope(function, step=1e-4):
    return (np.array(function(step)) - np.array(function(-step))) / (2 * step)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("s2", [0.0, 0.7, 9.0])
@pytest.mark.parametrize("by_row", [False, True])
def test_mean_is_the_integral(family, s2, by_row):
    grid = np.linspace(-12, 12, 2001)
    expected = family.mean(ETA[:, None] + np.sqrt(s2) * grid) @ stats.norm.pdf(grid) * 0.012
    assert_allclose(average(family, np.full(12, s2) if by_row else s2).mean(ETA), expected, 1e-6)


def test_logit_tails_keep_their_relative_accuracy():
    eta = np.array([-800.0, -60.0, -35.0, 60.0, 800.0])
    value, score, _ = average(Logit(), 2.0).loss(np.ones(5), eta)
    assert_allclose(value, [799, 59, 34, 0, 0], atol=1e-9)
    assert_allclose(score, [1, 1, 1, 0, 0], atol=1e-9)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("s2", [1.3, np.linspace(0.2, 4, 12)])
def test_derivatives_match_finite_differences(family, s2):
    y, averaged = outcome(family), average(family, s2)
    close = {"rtol": 1e-3, "atol": 2e-5}
    _, score, curvature = averaged.loss(y, ETA)
    assert_allclose(slope(lambda h: averaged.loss(y, ETA + h))[:2], [-score, -curvature], **close)
    gain = averaged.slope(ETA) / averaged.variance(averaged.mean(ETA))
    assert_allclose(averaged.gain(ETA), gain, **close)
    assert_allclose(score, gain * (y - averaged.mean(ETA)), **close)
    assert_allclose(averaged.information(ETA), gain * averaged.slope(ETA), **close)
    expected = [
        slope(lambda h: average(family, s2 + h).loss(y, ETA).score),
        slope(lambda h: averaged.information(ETA + h)),
        slope(lambda h: average(family, s2 + h).information(ETA)),
        gain * slope(lambda h: averaged.slope(ETA + h)),
    ]
    if family.name == "poisson" and np.ndim(s2):
        expected[0], expected[2] = -curvature / 2, expected[1] / 2  # The dispersion is held.
    assert_allclose(averaged.sensitivity(y, ETA), expected, **close)


def log_likelihood(density, s2):
    grid = np.linspace(-9, 9, 6001) * np.sqrt(s2)
    mixed = density(grid) * stats.norm.pdf(grid, scale=np.sqrt(s2))
    return np.log(integrate.trapezoid(mixed, grid))


@pytest.mark.parametrize("s2", [0.5, 9.0])
def test_lognormal_likelihoods_are_the_integrals(s2):
    y, eta = np.array([0.0, 0, 1, 7, 300]), np.array([-3.0, 2, 0, 1, 4])

    def counts(h):
        mean = np.exp(eta[:, None] + h)
        return log_likelihood(lambda t: stats.poisson.pmf(y[:, None], mean * np.exp(t)), s2)

    def gamma(h, shape=3.0):
        scale = np.exp(eta[:, None] + h) / shape
        return log_likelihood(
            lambda t: stats.gamma.pdf(y[:, None] + 1, shape, 0, scale * np.exp(t)), s2
        )

    value, score, curvature = PoissonLognormal(Poisson(), s2).loss(y, eta)
    assert_allclose(value, stats.poisson.logpmf(y, y) - counts(0), atol=1e-7)
    assert_allclose(score, slope(counts), atol=1e-6)
    assert_allclose(curvature, -slope(lambda h: slope(lambda k: counts(h + k)), 1e-3), atol=1e-5)
    mixed = GammaLognormal(Gamma(), s2, 3.0)
    assert_allclose(mixed.loss(y + 1, eta).score, slope(gamma), atol=1e-6)
    assert_allclose(
        mixed.shape_score(y + 1, eta), slope(lambda h: gamma(0, 3 * np.exp(h))), atol=1e-6
    )
