"""Designs with substudies, published numbers, drift, resurveys and skewed exposures.

Each of `DESIGNS` takes a generator, and returns the model, the keywords of ``fit``, the true
coefficients and the exposure's name. ``python tests/studies/designs_substudies.py RUNS [PREFIX]``
prints the exposure's bias and coverage, and the share of the fits that were refused.
"""

import sys
import warnings
from functools import cache, partial

import numpy as np
import pandas as pd

from mepenal import SIMEX, Calibration, CorrectedGLM, OrthogonalQuantile, PenalizedGLM, errors
from mepenal.exceptions import EstimationError


def outcome(rng, family, eta):
    if family == "binomial":
        return 1.0 * (rng.logistic(size=len(eta)) < eta - 2)
    return rng.poisson(np.exp(eta - 1)) if family == "poisson" else rng.normal(eta)


def diet(rng, n, family="gaussian", beta=0.4, spread=1.0):
    """A biased questionnaire q, and two recalls that are noisy but unbiased."""
    z, t, e, first, second = rng.normal(size=(5, n))
    x = 0.3 * z + spread * t
    columns = {"q": 1 + 0.5 * x + 0.3 * z + 0.7 * e, "r1": x + 0.8 * first, "r2": x + 0.8 * second}
    return pd.DataFrame({"y": outcome(rng, family, beta * x + 0.2 * z), "z": z, "x": x, **columns})


def reference(rng, family="gaussian", beta=0.4, k=2, outside=None, carry="calibration", how=""):
    data, rows = diet(rng, 5000, family, beta), {}
    study = None if outside is None else diet(rng, 500, spread=outside)
    chance = np.where(data["y"] == 1, 0.4, 0.06) if how == "cases" else 0.1
    data.loc[rng.random(5000) > chance, ["r1", "r2"]] = np.nan
    if how == "weighted":
        data["q"] *= 100
        rows = {"weights": rng.uniform(0.3, 3, 5000), "groups": rng.integers(100, size=5000)}
    known = errors.Reference({"q": ["r1", "r2"][:k]}, data=study, carry=carry)
    model = Calibration.from_formula("y ~ q + z", data, known, family=family, **rows)
    return model, {}, pd.Series({"q": beta, "z": 0.2}), "q"


def two_variables(rng, family):
    data = diet(rng, 5000, "gaussian")
    other = 0.5 * data["x"] + rng.normal(size=5000)
    data["y"] = outcome(rng, family, 0.4 * data["x"] - 0.3 * other + 0.2 * data["z"])
    data["a"], data["b"] = rng.normal(other, 0.8), rng.normal(other + 0.5, 0.8)
    data.loc[500:, ["r1", "r2"]] = np.nan
    known = [errors.Reference({"q": ["r1", "r2"]}), errors.Replicates({"w": ["a", "b"]})]
    model = Calibration.from_formula("y ~ q + w + z", data, known, family=family)
    return model, {}, pd.Series({"q": 0.4, "w": -0.3, "z": 0.2}), "q"


def published(rng, source, family="gaussian", kind=Calibration, weighted=False):
    z, t, e = rng.normal(size=(3, 5000))
    x = 0.6 * z + 0.8 * t
    data = pd.DataFrame({"y": outcome(rng, family, 0.4 * x + 0.2 * z), "w": x + e / 2**0.5, "z": z})
    if source == "pairs":
        pairs = rng.normal(size=(100, 1)) + rng.normal([0, 0.3], 0.5**0.5, (100, 2))
        known = errors.Replicates({"w": ["a", "b"]}, data=pd.DataFrame(pairs, columns=["a", "b"]))
    else:
        value = {"Reliability": 1 / 1.5, "Attenuation": 0.64 / 1.14, "Known": 0.5}[source]
        known = getattr(errors, source)({"w": rng.normal(value, 0.05)}, se={"w": 0.05})
    weights = rng.uniform(0.3, 3, 5000) if weighted else None
    model = kind.from_formula("y ~ w + z", data, known, family=family, weights=weights)
    return model, {}, pd.Series({"w": 0.4, "z": 0.2}), "w"


def pressure(rng, how="random", family="binomial", n=10_000):
    """A baseline reading w, and a later one that has drifted, in some of the rows."""
    z, t, e, again = rng.normal(size=(4, n))
    x = 5 * z + 14 * t
    y, w = outcome(rng, family, 0.03 * x + 0.2 * z), x + 10 * e
    later = x + 10 + (14 if how == "noisier" else 10) * again - 15 * y * (how == "treated")
    chance = {"non-cases": 0.2 * (y == 0), "high": 0.8 * (w > 12)}.get(how, 0.2)
    later[rng.random(n) >= chance] = np.nan
    return pd.DataFrame({"y": y, "w": w, "later": later, "z": z})


def remeasured(rng, how, known, family="binomial", kind=Calibration):
    model = kind.from_formula("y ~ w + z", pressure(rng, how, family), known, family=family)
    return model, {}, pd.Series({"w": 0.03, "z": 0.2}), "w"


def few_pairs(rng, count, source, family="gaussian", kind=CorrectedGLM, law="normal", sd=0.7):
    """An error of some `law` whose size rests on a few people, inside the study or outside it."""
    z, t = rng.normal(size=(2, 2000))
    x = 0.6 * z + 0.8 * t
    w, later, a, b = x + getattr(rng, law)(0, sd / 2**0.5 if law == "laplace" else sd, (4, 2000))
    further = pd.DataFrame({"later": later, "x": x, "a": a, "b": b})[:count]
    data = pd.DataFrame({"y": outcome(rng, family, 0.8 * x + 0.2 * z), "w": w, "z": z})
    known = {
        "internal": DRIFT,
        "external": errors.Replicates({"w": ["a", "b"]}, data=further),
        "resurvey": RESURVEY,
        "validated": errors.Validation({"w": "x"}, representative=True),
    }[source]
    model = kind.from_formula("y ~ w + z", data.join(further), known, family=family)
    return model, {}, pd.Series({"w": 0.8, "z": 0.2}), "w"


def _skewed(rng, n, slope, sigma, multiplies):
    z, t, e = rng.normal(size=(3, n))
    growth = np.exp(sigma**2)
    mean, variance = (growth - 1) ** -0.5, 1.04 * (1 / 0.67 - 1)
    p = np.exp(sigma * t) / np.sqrt(growth * (growth - 1))
    x, s2 = p - mean + 0.2 * z, np.log1p(variance / (1 + mean**2))
    error = p * (np.exp(s2**0.5 * e - s2 / 2) - 1) if multiplies else variance**0.5 * e
    f = 2 * np.log1p(x / 5) if slope is None else slope * x
    y = outcome(rng, "binomial", f + 0.3 * z - 0.5)
    return pd.DataFrame({"y": y, "x": x, "w": x + error, "z": z}), variance


@cache
def _bent_truth():
    data = _skewed(np.random.default_rng(0), 2_000_000, None, 0.4, False)[0]
    return PenalizedGLM.from_formula("y ~ x + z", data, family="binomial").fit(None).params


def skewed(rng, slope, sigma=0.4, multiplies=False):
    data, variance = _skewed(rng, 10_000, slope, sigma, multiplies)
    known = errors.Known(var={"w": variance})
    truth = [slope, 0.3] if slope else _bent_truth()[["x", "z"]].to_numpy()
    model = Calibration.from_formula("y ~ w + z", data, known, family="binomial")
    return model, {}, pd.Series(truth, ["w", "z"]), "w"


DRIFT, RESURVEY = errors.Replicates({"w": ["w", "later"]}), errors.Resurvey({"w": "later"})
DESIGNS = {
    **{
        f"reference {family} {beta}, {place}, k={k}": partial(
            reference, family=family, beta=beta, k=k, outside=outside
        )
        for family, beta in [
            ("gaussian", 0.4),
            ("binomial", 0.4),
            ("binomial", 1),
            ("poisson", 0.4),
        ]
        for place, outside in [("internal", None), ("external", 1.0)]
        for k in (1, 2)
        if k > beta
    },
    "reference, carry error": partial(reference, outside=1.0, carry="error"),
    "reference, carry error, wider": partial(reference, outside=1.3, carry="error"),
    "reference, more cases": partial(reference, family="binomial", beta=1, how="cases"),
    "reference, weights and clusters": partial(reference, family="binomial", how="weighted"),
    **{f"two variables {f}": partial(two_variables, family=f) for f in ("gaussian", "binomial")},
    **{
        f"published {source} {family}": partial(published, source=source, family=family)
        for source in ("Reliability", "Attenuation", "pairs")
        for family in ("gaussian", "binomial")
    },
    "published Known poisson, corrected": partial(
        published, source="Known", family="poisson", kind=CorrectedGLM
    ),
    "published Attenuation weighted, corrected": partial(
        published, source="Attenuation", kind=CorrectedGLM, weighted=True
    ),
    "published Reliability, SIMEX": partial(published, source="Reliability", kind=SIMEX),
    "published Reliability, median": partial(
        published, source="Reliability", kind=OrthogonalQuantile
    ),
    **{f"drift {h}": partial(remeasured, how=h, known=DRIFT) for h in ("random", "non-cases")},
    "drift gaussian, corrected": partial(
        remeasured, how="random", known=DRIFT, family="gaussian", kind=CorrectedGLM
    ),
    **{
        f"resurvey {how}": partial(remeasured, how=how, known=RESURVEY)
        for how in ("random", "non-cases", "treated", "high", "noisier")
    },
    "resurvey poisson, corrected": partial(
        remeasured, how="high", known=RESURVEY, family="poisson", kind=CorrectedGLM
    ),
    **{
        f"few pairs {count}, {source}, {law}": partial(
            few_pairs, count=count, source=source, law=law, sd=0.6
        )
        for count, source, law in [
            (20, "internal", "normal"),
            (20, "external", "laplace"),
            (60, "internal", "laplace"),
            (30, "resurvey", "normal"),
            (30, "validated", "laplace"),
        ]
    },
    "few pairs 25, binomial, calibrated": partial(
        few_pairs, count=25, source="internal", family="binomial", kind=Calibration
    ),
    "few pairs 25, poisson": partial(
        few_pairs, count=25, source="external", family="poisson", sd=0.4
    ),
    **{
        f"skewed {kind} {slope or 'bent'}": partial(skewed, slope=slope, multiplies=multiplies)
        for kind, multiplies in [("additive", False), ("multiplicative", True)]
        for slope in (0.4, None, 1)
    },
    "skewed additive 1, more skewed": partial(skewed, slope=1, sigma=0.7),
}
#: Designs in which the data show that the description cannot serve.
REFUSED = {
    "one reference, strong slope": partial(reference, family="binomial", beta=1, k=1),
    **{
        f"replicates {h}": partial(remeasured, how=h, known=DRIFT)
        for h in ("treated", "high", "noisier")
    },
}


def run(design, runs):
    """Return the relative bias, the coverage, and the share of the fits that were refused."""
    found = []
    for seed in range(runs):
        model, keywords, truth, name = design(np.random.default_rng(seed))
        try:
            results = model.fit(**keywords)
        except EstimationError:
            continue
        lower, upper = results.conf_int().loc[name]
        found.append([results.params[name] / truth[name] - 1, lower <= truth[name] <= upper])
    return *np.mean(found or [[np.nan] * 2], axis=0), 1 - len(found) / runs


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for label, design in (DESIGNS | REFUSED).items():
        if label.startswith(tuple(sys.argv[2:] or [""])):
            figures = run(design, int(sys.argv[1]))
            print("{:44} {:+7.1%} {:6.1%} {:6.1%}".format(label, *figures), flush=True)
