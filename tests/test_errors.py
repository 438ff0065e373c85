import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

from mepenal import errors
from mepenal.laplace import multivariate_laplace

COV = np.array([[1, 0.4], [0.4, 0.8]])


def frame(values):
    return pd.DataFrame(values, index=["a", "b"], columns=["a", "b"])


def test_density_has_the_published_value_and_total_mass_one():
    law = multivariate_laplace([0, 0], COV)
    assert law.pdf([0.5, -0.3]) == pytest.approx(0.139158, abs=1e-6)
    for k, sphere in (2, 2 * np.pi), (3, 4 * np.pi):
        law, axis = multivariate_laplace(np.zeros(k)), np.eye(k)[0]
        shell = lambda r, law=law, axis=axis, k=k: r ** (k - 1) * law.pdf(r * axis)  # noqa: E731
        assert sphere * integrate.quad(shell, 0, np.inf)[0] == pytest.approx(1, abs=1e-6)


def test_one_dimension_is_the_usual_laplace():
    x = np.array([-3, 1, 2.5])
    expected = stats.laplace(1, np.sqrt(3 / 2)).logpdf(x)
    np.testing.assert_allclose(multivariate_laplace.logpdf(x, 1, 3), expected)


def test_density_is_infinite_at_the_mean_and_has_a_log_far_away():
    logs = multivariate_laplace.logpdf([[0, 0], [1e4, 0], [1e12, 0]], cov=np.eye(2))
    assert logs[0] == np.inf
    np.testing.assert_allclose(logs[1:], -np.sqrt(2) * np.array([1e4, 1e12]), rtol=1e-3)


def test_draws_have_the_characteristic_function():
    draws = multivariate_laplace.rvs([1, -1], COV, size=200_000, random_state=0)
    u = np.array([0.9, 0.7])
    expected = np.exp(1j * (u @ [1, -1])) / (1 + u @ COV @ u / 2)
    assert abs(np.exp(1j * draws @ u).mean() - expected) < 0.006
    assert multivariate_laplace(cov=COV, seed=1).rvs().shape == (2,)


def test_correlated_laplace_errors_are_multivariate():
    assert errors.Known(cov=frame(COV), dist="laplace").dist == "multivariate_laplace"
    assert errors.Known(cov=frame(np.eye(2)), dist="laplace").dist == "laplace"


def test_a_covariance_is_read_by_its_labels():
    np.testing.assert_array_equal(errors.Known(cov=frame(COV).loc[["b", "a"]]).cov, COV)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: errors.Known(), "exactly one"),
        (lambda: errors.Known(var={"a": 1}, sd={"a": 1}), "exactly one"),
        (lambda: errors.Known(0.5), "mapping"),
        (lambda: errors.Known({}), "at least one"),
        (lambda: errors.Known({"a": -1}), "'a' must be a number from 0"),
        (lambda: errors.Berkson(sd={"a": np.nan}), "'a' must be a number from 0"),
        (lambda: errors.Known({"a": 1}, dist="cauchy"), "dist must be"),
        (lambda: errors.Known(cov=COV), "DataFrame"),
        (lambda: errors.Known(cov=frame([[1, 2], [2, 1]])), "semi-definite"),
        (lambda: errors.Known(cov=frame([[1, 0], [0.5, 1]])), "symmetric"),
        (lambda: errors.Reliability({"a": 70}), "at most 1"),
        (lambda: errors.Reliability({"a": 0}), "above 0"),
        (lambda: errors.Replicates({"a": "a1"}), "two or more"),
        (lambda: errors.Replicates({"a": ["a1", "a1"]}), "different"),
        (lambda: errors.Validation({"a": "t", "b": "t"}), "'t' is listed for several"),
        (lambda: errors.Validation({"a": "a"}), "another column"),
        (lambda: multivariate_laplace([0, 0, 0], COV), "shape"),
        (lambda: multivariate_laplace(cov=[[1, 2], [2, 1]]), "positive definite"),
    ],
)
def test_bad_descriptions_are_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
