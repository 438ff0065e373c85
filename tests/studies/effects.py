"""Bias and coverage of marginal effects, dose-response curves and tables by quartile.

Run ``python tests/studies/effects.py [runs] [part of a design's name]``. The truths are those of
the population, so the intervals, which take the rows as given, get no help.
"""

import sys
import warnings
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy.special import expit

from mepenal import RIV, Calibration, CorrectedGLM
from mepenal.errors import Known, Reliability, Replicates

SHAPES = {
    "line": lambda x: 0.5 * x,
    "steep": lambda x: 1.5 * x,
    "square": lambda x: 0.3 * x**2,
}
LAWS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "lognormal": lambda rng, n: (
        (np.exp(rng.normal(size=n) / 2) - np.exp(1 / 8)) / np.sqrt(np.exp(1 / 2) - np.exp(1 / 4))
    ),
    "gamma": lambda rng, n: (rng.gamma(2, size=n) - 2) / np.sqrt(2),
}
KNOWN, TWICE = Known(var={"w": 0.49}), Replicates({"w": ["w", "again"]})


class Population(NamedTuple):
    """The curve, the law of x and the error's SD; `noise` is the SD of a Gaussian outcome."""

    shape: str
    law: str = "normal"
    error: float = 0.7
    noise: float | None = None


def draw(rng, n, population):
    """Draw an outcome and two readings."""
    shape, law, error, noise = population
    z = rng.integers(2, size=n)
    x = 0.3 * (z - 0.5) + LAWS[law](rng, n)
    w, again = (x + error * rng.normal(size=(2, n))).round(1)
    eta = -2 + SHAPES[shape](x) + 0.2 * z
    mean = eta if noise else expit(eta)
    y = rng.normal(mean, noise) if noise else rng.binomial(1, mean)
    return pd.DataFrame({"x": x, "z": z, "w": w, "again": again, "mean": mean, "y": y})


@cache
def truths(population):
    """Return the marginal effects of w and z, and the contrasts of curve and quartiles."""
    rows, f = draw(np.random.default_rng(0), 400_000, population), SHAPES[population.shape]
    mean, family = rows["mean"].to_numpy(), sm.families.Binomial()
    gain = mean * (1 - mean)
    if population.noise:
        gain, family = np.ones(len(rows)), sm.families.Gaussian()
    groups = pd.get_dummies(pd.qcut(rows.x, 4)).assign(z=rows.z).to_numpy(float)
    levels = sm.GLM(mean, groups, family).fit().params
    return {
        "margeff": [
            (gain * (f(rows.x + 1e-4) - f(rows.x - 1e-4))).mean() / 2e-4,
            0.2 * gain.mean(),
        ],
        "curve": [f(-1.5), f(1.5)],
        "grouped": levels[1:4] - levels[0],
    }


def estimates(results, kind):
    """Return estimates beside their limits, with ratios on the log scale."""
    if kind == "margeff":
        found = results.get_margeff(columns=["w", "z"])
        return np.column_stack([found.margeff, found.conf_int()])
    found = results.effect("w", 0, [-1.5, 1.5]) if kind == "curve" else results.grouped("w")
    table = found.summary_frame()[["effect", "lower", "upper"]].to_numpy()[kind != "curve" :]
    return table if results.model.family.linear else np.log(table)


def stated(errors, terms, rows, rng, model=Calibration):
    if errors is None:
        # A published reliability, drawn afresh in each run.
        errors = Reliability({"w": 0.676 + 0.05 * rng.normal()}, se={"w": 0.05})
    return model.from_formula(f"y ~ z + {terms}", rows, errors, family="binomial")


def gaussian(rows, rng):
    return Calibration.from_formula("y ~ z + w", rows, TWICE)


def instrumented(rows, rng):
    return RIV.from_formula("y ~ z + [w ~ again]", rows, "binomial")


LINE, BOTH = partial(stated, KNOWN, "w"), ("margeff", "curve")
PAIRS = partial(stated, TWICE, "w", model=CorrectedGLM)
DESIGNS = {
    "quartiles, line": (20_000, Population("line"), LINE, ["grouped"]),
    "quartiles, square": (20_000, Population("square"), LINE, ["grouped"]),
    "quartiles, skewed": (20_000, Population("line", "lognormal"), LINE, ["grouped"]),
    "quartiles, gamma": (4000, Population("line", "gamma", noise=1), gaussian, ["grouped"]),
    "quartiles, precise": (1000, Population("steep", error=0.2, noise=0.3), gaussian, ["grouped"]),
    "effects, line": (4000, Population("line"), LINE, BOTH),
    "effects, square": (4000, Population("square"), partial(stated, KNOWN, "w + I(w**2)"), BOTH),
    "effects, skewed": (4000, Population("line", "lognormal"), LINE, BOTH),
    "effects, steep, replicates": (4000, Population("steep"), PAIRS, BOTH),
    "effects, steep, published": (4000, Population("steep"), partial(stated, None, "w"), BOTH),
    "effects, line, instrument": (4000, Population("line"), instrumented, BOTH),
    "effects, steep, instrument": (4000, Population("steep"), instrumented, BOTH),
}


def study(name, runs):
    n, population, model, kinds = DESIGNS[name]
    rng, found = np.random.default_rng(1), {kind: [] for kind in kinds}
    for _ in range(runs):
        results = model(draw(rng, n, population), rng).fit()
        for kind in kinds:
            found[kind].append(estimates(results, kind))
    for kind, figures in found.items():
        (estimate, lower, upper), truth = np.moveaxis(figures, 2, 0), truths(population)[kind]
        covered, sd = ((lower <= truth) & (truth <= upper)).mean(axis=0), estimate.std(axis=0)
        bias = (estimate.mean(axis=0) - truth) / sd
        print(name, kind, "SD", sd.round(3), "bias/SD", bias.round(2), "coverage", covered.round(3))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in DESIGNS:
        if "".join(sys.argv[2:3]) in name:
            study(name, int(sys.argv[1]) if sys.argv[1:] else 300)
