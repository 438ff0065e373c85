from functools import partial, reduce

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

from mepenal.exceptions import DataError
from mepenal.tweedie import KernelEstimate, KnownDensity, NormalMixture
from mepenal.tweedie.noise import Noise

POINTS = np.array([-1.2, 0.1, 0.7, 1.9])
ERRORS = {"normal": stats.norm(0, 0.5**0.5), "laplace": stats.laplace(0, 0.5)}


def readings(dist, n, seed=0):
    rng = np.random.default_rng(seed)
    x = np.where(rng.random(n) < 0.4, rng.normal(-1.5, 0.6, n), rng.normal(1, 0.8, n))
    return x + ERRORS[dist].rvs(n, random_state=rng)


@pytest.mark.parametrize(
    "given", [KnownDensity(stats.norm(), 0.5, "laplace"), NormalMixture(1, 0, 1, 0.5, "laplace")]
)
def test_reference_values_under_laplace_error(given):
    found = given.mean(0.7), given.power(0.7, 2), given.exponential(0.7)
    assert_allclose(found, [0.517345, 0.543475, 1.912511], atol=1e-6)
    assert given.expectation(0.7, np.sin) == pytest.approx(0.440626, abs=1e-6)


def test_reference_values_under_normal_error():
    given = NormalMixture([0.4, 0.6], [-1, 1], np.sqrt([0.3, 0.6]), var=0.5)
    powers = [given.power(0.7, k) for k in range(1, 5)]
    assert_allclose(powers, [0.694907, 0.895144, 1.089885, 1.669892], atol=1e-6)
    assert given.exponential(0.7, 0.8) == pytest.approx(1.972879, abs=1e-6)


@pytest.mark.parametrize("dist", ERRORS)
@pytest.mark.parametrize("density", [stats.gamma(2), stats.uniform(0.5, 2)])
def test_a_bounded_density_agrees_with_adaptive_quadrature(dist, density):
    def integral(function):
        def integrand(x):
            return function(x) * density.pdf(x) * ERRORS[dist].pdf(0.7 - x)

        return integrate.quad(integrand, *density.ppf([0, 1 - 1e-12]), points=[0.7])[0]

    found = KnownDensity(density, 0.5, dist).expectation(0.7, np.log)
    assert found == pytest.approx(integral(np.log) / integral(np.ones_like), abs=1e-5)


@pytest.mark.parametrize("var", [1e-8, 0.5, 100])
def test_far_readings_and_extreme_errors(var):
    z = np.array([[-15, 0.3], [4, 12]])
    assert_allclose(KnownDensity(stats.norm(), var).mean(z), z / (1 + var), rtol=1e-5)


def test_kernel_under_laplace_error_matches_its_closed_form():
    z, h, b, t = readings("laplace", 300), 0.3, 0.5, 0.8
    gap = z - POINTS[:, None]

    def tail(c, sign):
        return (np.exp(c * gap + (c * h) ** 2 / 2) * special.ndtr(sign * (gap / h + c * h))).mean(1)

    g, kernel = stats.norm.pdf(gap, scale=h).mean(1), KernelEstimate(z, 0.5, "laplace", h)
    assert_allclose(
        kernel.mean(POINTS), POINTS + (tail(-1 / b, 1) - tail(1 / b, -1)) / g, atol=2e-4
    )
    bracket = (1 - b * t / 2) * tail(t - 1 / b, 1) - (1 + b * t / 2) * tail(t + 1 / b, -1)
    assert_allclose(kernel.exponential(POINTS, t), np.exp(t * POINTS) * (1 + t * bracket / g), 2e-4)


def test_a_wide_kernel_under_normal_error_is_a_mixture():
    z = readings("normal", 30)
    kernel = KernelEstimate(z, 0.5, bandwidth=1.0)
    mixture = NormalMixture(np.ones(30), z, np.full(30, 0.5**0.5), 0.5)
    for k in range(7):
        assert_allclose(kernel.power(POINTS, k), mixture.power(POINTS, k), rtol=1e-3, atol=1e-4)
    assert_allclose(kernel.exponential(POINTS, -0.8), mixture.exponential(POINTS, -0.8), 1e-3)
    assert np.isnan(kernel.mean(100))


@pytest.mark.parametrize("dist", ERRORS)
def test_estimates_approach_the_truth(dist):
    z, truth = readings(dist, 100_000), NormalMixture([0.4, 0.6], [-1.5, 1], [0.6, 0.8], 0.5, dist)
    fitted, kernel = NormalMixture.fit(z, 0.5, dist), KernelEstimate(z, 0.5, dist)
    order = fitted.means.argsort()
    for name in "weights", "means", "sds":
        assert_allclose(getattr(fitted, name)[order], getattr(truth, name), atol=0.025)
    for estimate in fitted, kernel, kernel.deconvolved:
        assert_allclose(
            estimate.expectation(POINTS, np.sin), truth.expectation(POINTS, np.sin), atol=0.03
        )


@pytest.mark.parametrize("dist", ERRORS)
@pytest.mark.parametrize("estimate", [NormalMixture.fit, KernelEstimate])
@pytest.mark.parametrize(("unit", "shift"), [(1e-8, 0), (1, 1e9)])
def test_units_and_shifts_change_nothing(dist, estimate, unit, shift):
    z = readings(dist, 500)
    moved = estimate(shift + unit * z, 0.5 * unit**2, dist).mean(shift + unit * POINTS)
    assert_allclose((moved - shift) / unit, estimate(z, 0.5, dist).mean(POINTS), atol=2e-3)


def test_the_mean_of_laplace_readings_has_its_own_law():
    noise, u = Noise(0.25, "laplace", 2), np.array([[0.2, 0.6, 1.5]])
    exact = (1 + 4 * u) * np.exp(-4 * u)  # Two errors of scale 1/2, convolved and halved.
    assert np.ptp(noise.log_kernel(u) - np.log(exact)) < 1e-10
    variances, shares = noise.scale_mixture()
    assert_allclose(stats.norm.pdf(u.T, scale=variances**0.5) @ shares[0], exact[0], rtol=2e-3)


def test_bad_input_is_refused():
    z = readings("normal", 50)
    with pytest.raises(DataError, match="none is left"):
        NormalMixture.fit(z, 100)
    with pytest.raises(DataError, match="missing"):
        KernelEstimate([*z, np.nan], 0.5)
    with pytest.raises(ValueError, match="dist must be"):
        KernelEstimate(z, 0.5, "cauchy")
    with pytest.raises(ValueError, match="positive"):
        KnownDensity(stats.norm(), -1)
    with pytest.raises(TypeError, match="continuous"):
        KnownDensity(stats.poisson(2), 1)
    with pytest.raises(ValueError, match="expectation"):
        NormalMixture(1, 0, 1, 0.5).power(0, -1)


def test_a_mean_of_laplace_errors_has_the_density_of_their_convolution():
    grid, readings = np.linspace(-30, 30, 6001), np.array([1, 2, 5])
    ours = np.exp(Noise(1 / readings, "laplace", readings).log_kernel(grid / readings[:, None]))
    for density, count in zip(ours, readings, strict=True):
        total = reduce(partial(np.convolve, mode="same"), [np.exp(-(2**0.5) * abs(grid))] * count)
        assert_allclose(density / density.max(), total / total.max(), atol=1e-4)
