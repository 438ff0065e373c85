"""Designs with validation samples, misclassified categories and predicted labels.

Each of `DESIGNS` takes a generator, and returns the model, the keywords of ``fit``, the true
coefficients and the exposure's name.
"""

from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from mepenal import Calibration, CorrectedGLM
from mepenal.errors import Misclassified, Validation

TWO = np.array([[0.9, 0.2], [0.1, 0.8]])
THREE = np.array([[0.8, 0.1, 0.05], [0.15, 0.8, 0.15], [0.05, 0.1, 0.8]])


def outcome(rng, family, eta, level=-1.0):
    """Return the outcome's columns, and what stands left of the formula's tilde."""
    n = len(eta)
    if family == "cox":
        time, end = rng.exponential(np.exp(-eta) / 1.4), rng.uniform(0.5, 1, n)
        return {"t": np.minimum(time, end), "y": 1.0 * (time < end)}, "Surv(t, y)"
    draws = {
        "binomial": lambda: 1.0 * (rng.logistic(size=n) < eta + level),
        "poisson": lambda: rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, n)),
        "gamma": lambda: np.exp(eta) * rng.gamma(2, 0.5, n),
        "gaussian": lambda: eta + rng.exponential(size=n) - 1,
    }
    return {"y": draws[family]()}, "y"


def draw(rng, chances):
    return (rng.random(chances.shape[1]) > chances.cumsum(axis=0)[:-1]).sum(axis=0)


def survey(rng, n, weighted):
    rows = {"weights": rng.uniform(0.3, 3, n), "groups": rng.integers(100, size=n)}
    return rows if weighted else {}


def numbers(rng, family="binomial", error="classical", drawn="random", terms="w + z", **how):
    """A continuous exposure with a validation sample."""
    n = how.get("n", 5000)
    z, t, e, other = rng.normal(size=(4, n))
    if error == "multiplicative":
        t = (np.exp(0.6 * t) - np.exp(0.18)) / np.sqrt(np.exp(0.72) - np.exp(0.36))
    x, true = 0.3 * z + t, {"w": 0.5, "z": 0.2}
    true |= {name: 0.2 for name in ("w:z", "I(w ** 2)", "v") if name in terms}
    values = {"w": x, "z": z, "w:z": x * z, "I(w ** 2)": x**2, "v": (v := 0.5 * x + other)}
    columns, left = outcome(rng, family, sum(b * values[k] for k, b in true.items()), -2.5)
    y = columns["y"]
    w = {
        "classical": x + e,
        "shifted": x + e + 0.2 * y,
        "differential": x + (1 + 0.3 * y) * e + 0.5 * y,
        "multiplicative": (x + 3) * np.exp(0.3 * e) - 3,
        "units": 100 * (x + e) + 50,
    }[error]
    band = np.abs(w) > 2
    chance = {
        "random": np.full(n, 0.1),
        "cases": np.where(y > 0, 1, 0.1),
        "readings": np.where(y > 0, 1, np.where(band, 0.4, 0.05)),
        "outcome": expit(y - 2.5),
    }[drawn]
    known = np.where(rng.random(n) < chance, 1, np.nan)
    data = pd.DataFrame(columns | {"w": w, "z": z, "x": x * known, "band": band, "p": chance})
    data["v"], data["u"] = v + rng.normal(size=n), v * known
    truth = {"w": "x", "v": "u"} if "v" in true else {"w": "x"}
    errors = Validation(truth, **{k: how[k] for k in ("strata", "probability") if k in how})
    rows = survey(rng, n, how.get("weighted"))
    model = CorrectedGLM.from_formula(f"{left} ~ {terms}", data, errors, family=family, **rows)
    return model, {}, pd.Series(true), "w"


def categories(rng, family, n, levels=2, bent=False):
    z = rng.normal(size=n)
    odds = [0 * z, -1.5 + 0.8 * z + 0.8 * z**2 if bent else -0.85 + 0.8 * z, -0.85 - 0.5 * z]
    c = draw(rng, softmax(odds[:levels], axis=0))
    label = draw(rng, (TWO if levels == 2 else THREE)[:, c])
    columns, left = outcome(rng, family, np.array([0, 1, -0.5])[c] + 0.5 * z)
    true = pd.Series({"z": 0.5, "C(w)[T.1]": 1, "C(w)[T.2]": -0.5}).iloc[:levels]
    return pd.DataFrame(columns | {"z": z, "c": c, "w": label}), f"{left} ~ C(w) + z", true


def known_rates(rng, kind, family="binomial", n=2000, levels=2, bent=False, weighted=False):
    data, formula, true = categories(rng, family, n, levels, bent)
    errors = Misclassified({"w": TWO if levels == 2 else THREE})
    model = kind.from_formula(formula, data, errors, family=family, **survey(rng, n, weighted))
    return model, {}, true, "C(w)[T.1]"


def two_labels(rng, kind, n=4000):
    z = rng.normal(size=n)
    first = 1 * (rng.logistic(size=n) < 0.8 * z - 0.85)
    second = 1 * (rng.logistic(size=n) < first - 0.5)
    data = pd.DataFrame(
        outcome(rng, "binomial", first - 0.5 * second + 0.5 * z + 0.3 * first * z)[0]
    )
    data = data.assign(z=z, a=draw(rng, TWO[:, first]), b=draw(rng, TWO[:, second]))
    errors = Misclassified({"a": TWO, "b": TWO})
    model = kind.from_formula("y ~ a * z + b", data, errors, family="binomial")
    # Without the interaction, the coefficient of z would mean something else.
    return model, {"keep": "a:z"}, pd.Series({"a": 1, "b": -0.5, "z": 0.5, "a:z": 0.3}), "a"


def wrong_outcome(rng, level=-1.0, n=2000):
    z, t = rng.normal(size=(2, n))
    x = 0.4 * z + 0.84**0.5 * t
    y = outcome(rng, "binomial", x + 0.5 * z, level)[0]["y"].astype(int)
    data = pd.DataFrame({"y": draw(rng, TWO[:, y]), "x": x, "z": z})
    errors = Misclassified(sensitivity={"y": 0.8}, specificity={"y": 0.9})
    model = CorrectedGLM.from_formula("y ~ x + z", data, errors, family="binomial")
    return model, {}, pd.Series({"x": 1, "z": 0.5}), "x"


def validated(rng, family="binomial", n=2000, skill=None, nulls=0, representative=False):
    """A tenth of the labels are checked. With `skill`, a classifier that sees y gives them."""
    data, formula, true = categories(rng, family, n)
    if skill is not None:
        seen = data["y"] - 1.4 * data["t"] if family == "cox" else data["y"]
        seen = (seen - seen.mean()) / seen.std()
        score = skill * (data["c"] - 0.5) + 0.5 * seen + 0.3 * data["z"] + rng.normal(size=n)
        data["w"] = 1 * (score > 0.2)
    for name in [f"z{j}" for j in range(nulls)]:
        data[name], true[name], formula = rng.normal(size=n), 0.0, f"{formula} + {name}"
    data["c"] = data["c"].where(rng.random(n) < 0.1)
    errors = Validation({"w": "c"}, representative=representative)
    kind = Calibration if representative else CorrectedGLM
    return kind.from_formula(formula, data, errors, family=family), {}, true, "C(w)[T.1]"


def predicted_outcome(rng, family="binomial", n=2000):
    data, formula, true = categories(rng, family, n)
    y, data["w"] = data["y"], data["c"]
    score = 2 * (y - 0.5) + 0.5 * data["c"] + 0.3 * data["z"] + rng.normal(size=n)
    data["true"] = y.where(rng.random(n) < 0.1)
    data["y"] = score if family == "gaussian" else 1.0 * (score > 0.2)
    model = CorrectedGLM.from_formula(formula, data, Validation({"y": "true"}), family=family)
    return model, {}, true, "C(w)[T.1]"


DESIGNS = {
    "random": numbers,
    "cases": partial(numbers, drawn="cases"),
    "shifted": partial(numbers, error="shifted"),
    "differential": partial(numbers, error="differential"),
    "differential, cases": partial(numbers, error="differential", drawn="cases"),
    "multiplicative, cases": partial(numbers, error="multiplicative", drawn="cases"),
    "by reading, strata": partial(numbers, drawn="readings", strata="band"),
    "by reading, chances": partial(numbers, drawn="readings", probability="p"),
    "other units": partial(numbers, error="units", drawn="cases"),
    "weighted": partial(numbers, error="differential", drawn="cases", weighted=True),
    "square": partial(numbers, drawn="cases", terms="w + I(w ** 2) + z"),
    "two variables": partial(numbers, family="gaussian", error="shifted", terms="w * z + v"),
    "gaussian, by outcome": partial(numbers, family="gaussian", drawn="outcome", probability="p"),
    "poisson, cases": partial(numbers, family="poisson", error="shifted", drawn="cases"),
    "poisson": partial(numbers, family="poisson", error="shifted"),
    "gamma": partial(numbers, family="gamma", error="shifted"),
    "cox": partial(numbers, family="cox", error="differential"),
    "cox, cases": partial(numbers, family="cox", error="differential", drawn="cases"),
    "outcome's rates": wrong_outcome,
    "rare outcome's rates": partial(wrong_outcome, level=-3.0),
    "labels": validated,
    "labels, cox": partial(validated, family="cox"),
    "labels, representative": partial(validated, representative=True),
    "labels, representative, cox": partial(validated, family="cox", representative=True),
    "classifier": partial(validated, skill=2),
    "good classifier": partial(validated, skill=3.5),
    "classifier, cox": partial(validated, family="cox", skill=2),
    "classifier, 500 rows": partial(validated, n=500, skill=2),
    "classifier, 20 columns": partial(validated, skill=2, nulls=17),
    "predicted outcome": predicted_outcome,
    "predicted outcome, gaussian": partial(predicted_outcome, family="gaussian"),
    "predicted outcome, cox": partial(predicted_outcome, family="cox"),
}
for kind, method in (CorrectedGLM, "score"), (Calibration, "calibration"):
    DESIGNS |= {
        f"{method}, {name}": partial(known_rates, kind=kind, **changes)
        for name, changes in {
            **{each: {"family": each} for each in ("binomial", "gaussian", "poisson", "cox")},
            "bent": {"bent": True},
            "three levels": {"levels": 3},
            "weighted": {"weighted": True},
            "cox, 500 rows": {"family": "cox", "n": 500},
        }.items()
    }
    DESIGNS[f"{method}, two variables"] = partial(two_labels, kind=kind)
