"""The estimators and the published figures of Tables 1 and 2 of Song (2016).

The design is ``design("song", n=, error_var=)``: x is standard normal, y is Poisson with mean
``exp(t x)`` at t = 1, and the error is Laplace. The source does not give its kernel, criterion or
search intervals; those here reproduce its figures.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from mepenal.errors import Known
from mepenal.linalg.arrays import Floats
from mepenal.models.calibration import Calibration
from mepenal.simulate.draw import Draw
from mepenal.tweedie import KernelEstimate, NormalMixture
from mepenal.tweedie.bins import Bins
from mepenal.tweedie.quadrature import gauss_rule, posterior_rule

if TYPE_CHECKING:
    from mepenal.report.results import Results

#: Published MSE and bias, by the error's variance and n, and then by estimator.
TABLE_1 = {
    (0.1, 100): {"GL": (0.0318, -0.0290), "Cal": (0.0064, -0.0086), "HT": (87.7185, 5.6400)},
    (0.1, 200): {"GL": (0.0172, -0.0188), "Cal": (0.0031, -0.0104), "HT": (88.1186, 5.4400)},
    (0.1, 300): {"GL": (0.0125, -0.0117), "Cal": (0.0022, -0.0090), "HT": (86.9986, 5.9999)},
    (0.1, 500): {"GL": (0.0059, -0.0061), "Cal": (0.0013, -0.0033), "HT": (85.6386, 6.6799)},
    (0.5, 100): {"GL": (0.0354, -0.0354), "Cal": (0.0172, -0.0264), "HT": (94.5986, 2.2000)},
    (0.5, 200): {"GL": (0.0189, -0.0099), "Cal": (0.0085, -0.0083), "HT": (95.0786, 1.9600)},
    (0.5, 300): {"GL": (0.0128, -0.0111), "Cal": (0.0063, -0.0092), "HT": (96.3586, 1.3200)},
    (0.5, 500): {"GL": (0.0085, -0.0088), "Cal": (0.0038, -0.0041), "HT": (97.0786, 0.9600)},
    (0.9, 100): {"GL": (0.0489, -0.0423), "Cal": (0.0328, -0.0376), "HT": (100.9985, -1.0000)},
    (0.9, 200): {"GL": (0.0211, -0.0265), "Cal": (0.0138, -0.0236), "HT": (100.7585, -0.8800)},
    (0.9, 300): {"GL": (0.0176, -0.0150), "Cal": (0.0117, -0.0143), "HT": (101.1585, -1.0800)},
    (0.9, 500): {"GL": (0.0083, -0.0125), "Cal": (0.0055, -0.0132), "HT": (100.4385, -0.7200)},
}

#: Published MSE and bias, by n and the error's scale b, and then by the a of `kernel`.
TABLE_2 = {
    (100, 0.2): {0.2: (0.0062, -0.0358), 0.5: (0.0078, -0.0240), 0.8: (0.0076, -0.0235)},
    (100, 0.5): {0.2: (0.0529, -0.1829), 0.5: (0.0536, -0.1104), 0.8: (0.0497, -0.1399)},
    (100, 0.8): {0.2: (0.1881, -0.3549), 0.5: (0.2351, -0.2281), 0.8: (0.3000, -0.0787)},
    (200, 0.2): {0.2: (0.0033, -0.0210), 0.5: (0.0038, -0.0173), 0.8: (0.0034, -0.0245)},
    (200, 0.5): {0.2: (0.0405, -0.1724), 0.5: (0.0354, -0.1341), 0.8: (0.0309, -0.1265)},
    (200, 0.8): {0.2: (0.1566, -0.3573), 0.5: (0.2486, -0.1476), 0.8: (0.2368, -0.1268)},
    (300, 0.2): {0.2: (0.0024, -0.0232), 0.5: (0.0027, -0.0229), 0.8: (0.0026, -0.0222)},
    (300, 0.5): {0.2: (0.0341, -0.1525), 0.5: (0.0226, -0.1103), 0.8: (0.0220, -0.1003)},
    (300, 0.8): {0.2: (0.1351, -0.3350), 0.5: (0.2106, -0.1728), 0.8: (0.2640, -0.0523)},
    (500, 0.2): {0.2: (0.0018, -0.0213), 0.5: (0.0015, -0.0169), 0.8: (0.0018, -0.0210)},
    (500, 0.5): {0.2: (0.0337, -0.1633), 0.5: (0.0208, -0.1059), 0.8: (0.0172, -0.0876)},
    (500, 0.8): {0.2: (0.1385, -0.3410), 0.5: (0.1624, -0.1977), 0.8: (0.2250, -0.0674)},
}


def guo_li(draw: Draw) -> Floats:
    """Maximise the likelihood with ``exp(t x)`` replaced by its known mean (GL)."""
    return _maximise(draw, lambda t: np.exp(t**2 / 2), -1, 3)


def calibrated(draw: Draw) -> Floats:
    """Maximise it with ``E[exp(t x) | z]`` instead, from the known density (Cal)."""
    z, var = _readings(draw)
    normal = NormalMixture(1, 0, 1, var, "laplace")
    # One rule on a grid serves every t that the search tries.
    bins = Bins(z, 0.1, normal.noise)
    nodes, weights = posterior_rule(normal.logpdf, normal.breaks, normal.noise, bins.points)
    weights = (weights * bins.counts[:, None]).reshape(1, -1) / len(z)
    (nodes,), (weights,) = gauss_rule(nodes.reshape(1, -1), weights, 12)
    return _maximise(draw, lambda t: weights @ np.exp(t * nodes), -1, 3)


def hong_tamer(draw: Draw) -> Floats:
    """Maximise the modified likelihood (HT). It is unbounded, so this ends at a limit."""
    z, var = _readings(draw)
    return _maximise(draw, lambda t: (1 - var * t**2 / 2) * np.exp(t * z).mean(), -10, 10)


def kernel(a: float) -> Callable[[Draw], Floats]:
    """Return `calibrated` with a kernel estimate of bandwidth ``a n**(-1/5)`` for the density."""
    return partial(_kernel, a)


def default(draw: Draw) -> Results:
    """Fit `Calibration` with its defaults, which estimate the density."""
    z, var = _readings(draw)
    errors = Known(var={"x1": var}, dist="laplace")
    return Calibration(draw.endog, z, errors, family="poisson", intercept=False).fit(penalty=None)


def _kernel(a: float, draw: Draw) -> Floats:
    z, var = _readings(draw)
    estimate = KernelEstimate(z, var, "laplace", a * len(z) ** -0.2)
    return _maximise(draw, lambda t: estimate.exponential(z, t).mean(), 0, 2)


def _readings(draw: Draw) -> tuple[Floats, float]:
    if draw.error_var is None:
        raise TypeError("This design does not give the error's variance: set Draw.error_var.")
    return draw.observed.ravel(), float(draw.error_var[0])


def _maximise(draw: Draw, mean: Callable[[float], Any], low: float, high: float) -> Floats:
    """Maximise ``t mean(y z) - mean(t)`` by Brent's search."""
    from scipy.optimize import minimize_scalar

    product = draw.endog @ draw.observed.ravel() / len(draw.endog)
    found = minimize_scalar(
        lambda t: mean(t) - t * product, bounds=(low, high), options={"xatol": 1e-3}
    )
    return np.array([found.x])
