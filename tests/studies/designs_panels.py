"""Panels with absorbed effects, for studies of coverage.

Each design takes a generator, and returns a model, the keywords of its fit, the true coefficients
and the name of the exposure.
"""

from functools import partial

import numpy as np
import pandas as pd

from mepenal import RIV, CorrectedGLM, PenalizedGLM, errors

TRUTH = pd.Series({"x": 0.5, "z0": 0.3, "z1": 0.1, "z2": 0.0, "z3": 0.0, "z4": 0.0})
EXACT = " + ".join(TRUTH.index[1:])
EFFECTS = ["unit", "year"]


def panel(rng, units, most):
    """Draw from two to `most` years of each unit, whose effect is correlated with the true x."""
    sizes = rng.integers(2, most + 1, units)
    unit = np.arange(units).repeat(sizes)
    n, own = len(unit), rng.normal(size=units)[unit]
    data = pd.DataFrame(rng.normal(size=(n, 5)), columns=TRUTH.index[1:])
    data["unit"], data["year"] = unit, np.arange(n) - (sizes.cumsum() - sizes)[unit]
    data["w"], data["weight"] = rng.normal(size=n), rng.lognormal(0, 0.5, n)
    data["x"] = own + 0.7 * data.w + 0.4 * data.z1 + 0.7 * rng.normal(size=n)
    data["mean"] = data[TRUTH.index] @ TRUTH + 0.5 * own + 0.1 * data.year
    data["y"] = data["mean"] + rng.normal(size=n)
    data["x1"], data["x2"] = data.x.to_numpy() + 0.7 * rng.normal(size=(2, n))
    return data


def instrumented(rng):
    data = panel(rng, 200, 2).assign(x=lambda d: d.x1)
    return RIV.from_formula(f"y ~ {EXACT} + [x ~ w]", data, absorb=EFFECTS), {}, TRUTH, "x"


def corrected(rng, most, **rows):
    data, twice = panel(rng, 200, most).drop(columns="x"), errors.Replicates({"x": ["x1", "x2"]})
    model = CorrectedGLM.from_formula(f"y ~ x + {EXACT}", data, twice, absorb=EFFECTS, **rows)
    return model, {}, TRUTH, "x"


def counts(rng, **rows):
    data = panel(rng, 150, 4)
    data["y"] = rng.poisson(np.exp(data["mean"]) * rng.gamma(3, 1 / 3, len(data)))
    model = PenalizedGLM.from_formula(f"y ~ x + {EXACT}", data, "poisson", absorb=EFFECTS, **rows)
    return model, {}, TRUTH, "x"


def few_treated(rng, treated):
    """Treat some of 30 states in the last 5 of 10 years. Their errors are twice as large."""
    state, year = np.divmod(np.arange(300), 10)
    noise = 0.5 * rng.normal(size=(30, 10)).cumsum(axis=1).ravel() + rng.normal(size=300)
    data = pd.DataFrame({"unit": state, "year": year, "z": rng.normal(size=300)})
    data["x"] = 1.0 * (state < treated) * (year >= 5)
    data["y"] = 0.5 * data.x + 0.3 * data.z + noise * np.where(state < treated, 2, 1)
    model = PenalizedGLM.from_formula("y ~ x + z", data, absorb=EFFECTS, groups="unit")
    return model, {"keep": "x"}, pd.Series({"x": 0.5, "z": 0.3}), "x"


DESIGNS = {
    "2SLS, two rows a unit": instrumented,
    "corrected, two rows a unit": partial(corrected, most=2),
    "corrected, unbalanced, weighted": partial(corrected, most=5, weights="weight", groups="unit"),
    "overdispersed counts": counts,
    "overdispersed counts, clustered": partial(counts, groups="unit"),
    "2 treated states of 30": partial(few_treated, treated=2),
    "4 treated states of 30": partial(few_treated, treated=4),
}
