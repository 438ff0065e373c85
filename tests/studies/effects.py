"""Bias and coverage of marginal effects, dose-response curves and tables by quartile.

Run ``python tests/studies/effects.py [runs] [part of a design's name]``. The truths are those of
the population, so the intervals, which take the rows as given, get no help.
"""

import sys
import warnings
from functools import cache, partial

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
KNOWN = Known(var={"w": 0.49})


def draw(rng, n, shape, skewed):
    """Draw a binary outcome, and two readings with errors of SD 0.7."""
    z, t = rng.integers(2, size=n), rng.normal(size=n)
    if skewed:
        t = (np.exp(t / 2) - np.exp(1 / 8)) / np.sqrt(np.exp(1 / 2) - np.exp(1 / 4))
    x = 0.3 * (z - 0.5) + t
    w, again = (x + 0.7 * rng.normal(size=(2, n))).round(1)
    risk = expit(-2 + SHAPES[shape](x) + 0.2 * z)
    columns = {"x": x, "z": z, "w": w, "again": again, "risk": risk}
    return pd.DataFrame(columns | {"y": rng.binomial(1, risk)})


@cache
def truths(shape, skewed):
    """Return the marginal effects of w and z, and the log odds ratios of curve and quartiles."""
    rows, f = draw(np.random.default_rng(0), 400_000, shape, skewed), SHAPES[shape]
    gain = rows.risk * (1 - rows.risk)
    groups = pd.get_dummies(pd.qcut(rows.x, 4)).assign(z=rows.z).to_numpy(float)
    levels = sm.GLM(rows.risk.to_numpy(), groups, sm.families.Binomial()).fit().params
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
    return np.log(found.summary_frame()[["effect", "lower", "upper"]].to_numpy()[kind != "curve" :])


def stated(errors, terms, rows, rng, model=Calibration):
    if errors is None:
        # A published reliability, drawn afresh in each run.
        errors = Reliability({"w": 0.676 + 0.05 * rng.normal()}, se={"w": 0.05})
    return model.from_formula(f"y ~ z + {terms}", rows, errors, family="binomial")


def instrumented(rows, rng):
    return RIV.from_formula("y ~ z + [w ~ again]", rows, "binomial")


LINE, BOTH = partial(stated, KNOWN, "w"), ("margeff", "curve")
PAIRS = partial(stated, Replicates({"w": ["w", "again"]}), "w", model=CorrectedGLM)
DESIGNS = {
    "quartiles, line": (20_000, "line", False, LINE, ["grouped"]),
    "quartiles, square": (20_000, "square", False, LINE, ["grouped"]),
    "quartiles, skewed": (20_000, "line", True, LINE, ["grouped"]),
    "effects, line": (4000, "line", False, LINE, BOTH),
    "effects, square": (4000, "square", False, partial(stated, KNOWN, "w + I(w**2)"), BOTH),
    "effects, skewed": (4000, "line", True, LINE, BOTH),
    "effects, steep, replicates": (4000, "steep", False, PAIRS, BOTH),
    "effects, steep, published": (4000, "steep", False, partial(stated, None, "w"), BOTH),
    "effects, line, instrument": (4000, "line", False, instrumented, BOTH),
    "effects, steep, instrument": (4000, "steep", False, instrumented, BOTH),
}


def study(name, runs):
    n, shape, skewed, model, kinds = DESIGNS[name]
    rng, found = np.random.default_rng(1), {kind: [] for kind in kinds}
    for _ in range(runs):
        results = model(draw(rng, n, shape, skewed), rng).fit()
        for kind in kinds:
            found[kind].append(estimates(results, kind))
    for kind, figures in found.items():
        (estimate, lower, upper), truth = np.moveaxis(figures, 2, 0), truths(shape, skewed)[kind]
        covered, sd = ((lower <= truth) & (truth <= upper)).mean(axis=0), estimate.std(axis=0)
        bias = (estimate.mean(axis=0) - truth) / sd
        print(name, kind, "SD", sd.round(3), "bias/SD", bias.round(2), "coverage", covered.round(3))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in DESIGNS:
        if "".join(sys.argv[2:3]) in name:
            study(name, int(sys.argv[1]) if sys.argv[1:] else 300)
