"""Designs with the awkward features of real cohorts and trials, for `default_coverage.py`."""

from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit

from mepenal import RIV, Calibration, CorrectedGLM, PenalizedGLM, errors

KNOWN = errors.Known(sd={"x": 0.6})
REFERENCE = errors.Reference({"x": ["first", "second"]})
SQUARE = "x + I(x ** 2)"
TRUTH = pd.Series({"x": 0.4, "z": 0.3})


def cohort(rng, n, scatter=None):
    """Return two readings of a true value that z predicts, and the linear predictor."""
    z = rng.standard_normal(n)
    true = 0.3 * z + (rng.standard_normal(n) if scatter is None else scatter)
    x, again = rng.normal(true, 0.6, (2, n))
    return pd.DataFrame({"x": x, "again": again, "z": z, "true": true}), 0.4 * true + 0.3 * z


def outcome(rng, family, eta):
    if family == "binomial":
        return 1 * (rng.random(len(eta)) < expit(eta))
    return rng.normal(eta) if family == "gaussian" else rng.poisson(np.exp(eta))


def few_clusters(kind, family, rng):
    site, shared = rng.integers(8, size=800), rng.standard_normal((8, 12))
    data, eta = cohort(rng, 800)
    idle = pd.DataFrame(rng.normal(shared[site, 1:] / 2)).add_prefix("idle")
    eta += 0.4 * shared[site, 0] * (family != "binomial")
    data = data.join(idle).assign(y=outcome(rng, family, eta))
    formula = f"y ~ x + z + {' + '.join(idle)}"
    model = kind.from_formula(formula, data, KNOWN, family=family, groups=site)
    return model, {}, pd.concat([TRUTH, 0 * idle.mean()]), "x"


def time_at_risk(rng):
    data, eta = cohort(rng, 3000)
    time, end = rng.exponential(np.exp(-eta)), rng.uniform(0, 2, 3000)
    data = data.assign(y=time < end, time=np.minimum(time, end))
    return RIV.from_formula("y ~ z + [x ~ again]", data, "poisson", exposure="time"), {}, TRUTH, "x"


def skewed(family, rng):
    data, eta = cohort(rng, 3000, rng.gamma(3, 0.6, 3000) - 1.8)
    data["y"] = outcome(rng, family, eta - (3 if family == "binomial" else 1))
    return RIV.from_formula("y ~ z + [x ~ again]", data, family), {"penalty": None}, TRUTH, "x"


def related_offset(rng):
    data, eta = cohort(rng, 5000)
    data["known"] = rng.normal(data.true, 0.5)
    data["y"] = outcome(rng, "binomial", eta + data.known)
    model = Calibration.from_formula("y ~ x + z", data, KNOWN, family="binomial", offset="known")
    return model, {}, TRUTH, "x"


def unequal_spreads(family, rng):
    old = rng.integers(2, size=3000)
    data, eta = cohort(rng, 3000, rng.normal(0, 0.7 + 0.5 * old))
    data = data.assign(old=old, y=outcome(rng, family, eta))
    model = Calibration.from_formula("y ~ x * old + z", data, KNOWN, family=family)
    return model, {"penalty": None}, pd.concat([TRUTH, pd.Series({"x:old": 0})]), "x:old"


def growing_spread(family, terms, described, rng):
    """The true values are skewed, and vary more where z is high."""
    data, _ = cohort(rng, 3000)
    true = 0.3 * data.z + (rng.gamma(4, 0.5, 3000) - 2) * np.exp(data.z.clip(-2, 2) / 4)
    data["x"], data["first"], data["second"] = rng.normal(true, 0.6, (3, 3000))
    data.loc[750:, ["first", "second"]] = np.nan
    data["y"] = outcome(rng, family, 0.4 * true + 0.3 * data.z - 1)
    model = Calibration.from_formula(f"y ~ {terms} + z", data, described, family=family)
    return model, {"penalty": None}, pd.concat([TRUTH, pd.Series({"I(x ** 2)": 0})]), "x"


def paired_trial(rng):
    cluster = np.arange(24).repeat(rng.integers(5, 30, 24))
    data = pd.DataFrame({"cluster": cluster, "pair": cluster // 2, "x": cluster % 2})
    data["y"] = rng.normal(0.4 * data.x + data.pair + rng.normal(0, 0.5, 24)[cluster])
    model = PenalizedGLM.from_formula("y ~ x", data, absorb="pair", groups="cluster")
    return model, {"keep": "x"}, TRUTH, "x"


def uneven_counts(rng):
    unit, year = np.divmod(np.arange(600), 6)
    data, eta = cohort(rng, 600)
    eta += 1.5 * rng.standard_normal(100)[unit] + np.log(rng.exponential(size=600))
    data = data.assign(x=data.true, y=outcome(rng, "poisson", eta), unit=unit, year=year)
    model = PenalizedGLM.from_formula("y ~ x + z", data, "poisson", absorb=["unit", "year"])
    return model, {"penalty": None}, TRUTH, "x"


DESIGNS = {
    "Calibration, 13 columns in 8 clusters": partial(few_clusters, Calibration, "gaussian"),
    "CorrectedGLM logit, 13 columns in 8 clusters": partial(few_clusters, CorrectedGLM, "binomial"),
    "RIV Poisson, time at risk": time_at_risk,
    "RIV Poisson, second reading of a skewed value": partial(skewed, "poisson"),
    "RIV rare logit, second reading of a skewed value": partial(skewed, "binomial"),
    "Calibration logit, related offset": related_offset,
    "Calibration, groups of unequal spread": partial(unequal_spreads, "gaussian"),
    "Calibration Poisson, groups of unequal spread": partial(unequal_spreads, "poisson"),
    "Calibration Poisson, growing spread": partial(growing_spread, "poisson", "x", KNOWN),
    "Calibration Poisson, growing spread, references": partial(
        growing_spread, "poisson", "x", REFERENCE
    ),
    "Calibration square, growing spread": partial(growing_spread, "gaussian", SQUARE, KNOWN),
    "Calibration square, growing spread, references": partial(
        growing_spread, "gaussian", SQUARE, REFERENCE
    ),
    "absorbed pairs of clusters": paired_trial,
    "absorbed Poisson, uneven counts": uneven_counts,
}
