import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def noisy():
    """Draw data with ``eta = 0.3 + slope x + 0.5 z + product x z + square x^2``; u is idle.

    `x` is one reading of `true`, and `again` a second, in half the rows.
    """

    def draw(
        family="gaussian", n=1000, slope=0.7, var=0.5, product=0, square=0, laplace=False, seed=0
    ):
        rng = np.random.default_rng(seed)
        z, u = rng.normal(size=(2, n))
        true = 0.4 * z + 0.9 * rng.uniform(-1, 1, n) * np.sqrt(3)
        eta = 0.3 + slope * true + 0.5 * z + product * true * z + square * true**2
        if family == "gaussian":
            y = eta + rng.normal(size=n)
        elif family == "binomial":
            y = 1.0 * (rng.logistic(size=n) < eta)
        else:
            y = rng.poisson(np.exp(eta)) if family == "poisson" else rng.gamma(2, np.exp(eta) / 2)
        errors = rng.laplace(0, 0.5**0.5, (2, n)) if laplace else rng.normal(size=(2, n))
        x, again = true + np.sqrt(var) * errors
        again[1::2] = np.nan
        return pd.DataFrame({"y": y, "x": x, "z": z, "u": u, "again": again, "true": true}).assign(
            first=x, checked=np.where(np.arange(n) % 4 == 0, true, np.nan)
        )

    return draw


@pytest.fixture(scope="session")
def unbalanced():
    """Draw ``eta = 0.3 + 0.7 a - 0.5 b + 0.5 z + product a b``, and each variable's readings.

    There are one to three of each, and the errors on one occasion are correlated.
    """

    def draw(n, product=0, seed=0):
        rng = np.random.default_rng(seed)
        z = rng.normal(size=n)
        a, b = true = 0.4 * z + rng.normal(size=(2, n))
        eta = 0.3 + 0.7 * a - 0.5 * b + 0.5 * z + product * a * b
        data = {"y": eta + rng.normal(size=n), "event": rng.logistic(size=n) < eta, "z": z}
        for k in range(3):
            values = true + 0.6 * rng.normal(size=(2, n)) + 0.4 * rng.normal(size=n)
            data[f"a{k}"], data[f"b{k}"] = np.where(rng.random((2, n)) < 0.3 * k, np.nan, values)
        return pd.DataFrame(data), {name: [f"{name}{k}" for k in range(3)] for name in "ab"}

    return draw
