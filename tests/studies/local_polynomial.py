"""Pointwise coverage of LocalPolynomial at a reliability of 0.8, averaged over its grid.

Usage: python tests/studies/local_polynomial.py [REPLICATIONS]
"""

import sys
from functools import partial

import numpy as np

from mepenal import LocalPolynomial, simulate
from mepenal.errors import Known

CURVES = {"sine": lambda x: np.sin(2 * x), "logistic": lambda x: 2 / (1 + np.exp(-2 * x))}
GRID = np.linspace(-1.5, 1.5, 13)


def design(curve, n, rng):
    x = rng.normal(size=(n, 1))
    y = curve(x[:, 0]) + rng.normal(0, 0.5, n)
    labels, readings = [f"x1={point:g}" for point in GRID], rng.laplace(x, 0.125**0.5)
    return simulate.Draw(y, curve(GRID), mismeasured=readings, intercept=False, labels=labels)


def fit(draw, **keywords):
    errors = Known({"x1": 0.25}, dist="laplace")
    return LocalPolynomial(draw.endog, draw.observed, errors, grid=GRID).fit(**keywords)


if __name__ == "__main__":
    designs = {
        f"{name}, n={n}": partial(design, curve, n)
        for name, curve in CURVES.items()
        for n in (500, 2000)
    }
    estimators = {"default": fit, "degree 1": partial(fit, degree=1)}
    scores = simulate.run(designs, estimators, int(sys.argv[1]) if len(sys.argv) > 1 else 100)
    print(simulate.table(scores, "mse", "coverage", "failed").to_string())
