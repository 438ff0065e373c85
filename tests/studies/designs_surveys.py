"""Surveys, two-way clusters and multiple imputation, for default_coverage.py."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
from scipy.special import expit

import mepenal
from mepenal.errors import Replicates

TRUTH = pd.Series({"Intercept": 0.0, "x": 0.5, "z": 0.4, "small": 0.05, "idle": 0.0})
TERMS = "y ~ z + small + idle + "


def draw(rng, effects, family):
    """`effects` returns a variable that is shared within clusters."""

    def mixed():
        shared = effects()
        return shared + rng.normal(size=len(shared))

    data = pd.DataFrame({name: mixed() for name in ("z", "small", "idle")})
    data["x"] = 0.3 * data.z + mixed()
    eta = data @ TRUTH[data.columns]
    data["y"] = eta + mixed() if family == "gaussian" else rng.random(len(eta)) < expit(eta)
    data[["x", "again"]] = data[["x"]].to_numpy() + 0.6 * rng.normal(size=(len(data), 2))
    return data


def model_of(kind, data, family, **rows):
    if kind == "RIV":
        return mepenal.RIV.from_formula(TERMS + "[x ~ again]", data, family=family, **rows)
    data, errors = data.rename(columns={"x": "first"}), Replicates({"x": ["first", "again"]})
    return getattr(mepenal, kind).from_formula(TERMS + "x", data, errors, family=family, **rows)


def survey(rng, kind="RIV", family="gaussian", strata=15, share=1.0):
    unit = np.arange(2 * strata).repeat(rng.integers(15, 60, 2 * strata))
    data = draw(rng, lambda: 0.4 * rng.normal(size=2 * strata)[unit], family)
    rows = {"strata": unit // 2, "groups": unit % 2, "subset": rng.random(len(unit)) < share}
    weights = np.exp(0.6 * rng.normal(size=len(unit)))
    return model_of(kind, data, family, weights=weights, **rows), {}, TRUTH, "x"


def rare(rng, strata=15, exposed=15):
    unit = np.arange(2 * strata).repeat(rng.integers(40, 120, 2 * strata))
    data = draw(rng, lambda: 0.2 * rng.normal(size=2 * strata)[unit], "gaussian")
    data["x"] = 1.0 * (rng.permutation(len(unit)) < exposed)
    data["y"] = data[TRUTH.index[1:]] @ TRUTH.iloc[1:] + rng.normal(size=len(unit))
    rows = {"strata": unit // 2, "groups": unit, "weights": rng.lognormal(0, 0.6, len(unit))}
    return mepenal.PenalizedGLM.from_formula(TERMS + "x", data, **rows), {"keep": "x"}, TRUTH, "x"


def two_way(rng, kind="RIV", family="gaussian", firms=50, years=8):
    firm, year = np.divmod(np.arange(firms * years), years)

    def effects():
        return 0.7 * (rng.normal(size=firms)[firm] + rng.normal(size=years)[year])

    data = draw(rng, effects, family)
    return model_of(kind, data, family, groups=[firm, year]), {}, TRUTH, "x"


def imputed(rng):
    """A third of z is missing, and is drawn from a regression on resampled complete rows."""
    data, fits = draw(rng, lambda: np.zeros(400), "gaussian"), []
    lost, others = rng.random(400) < 1 / 3, data.drop(columns="z").assign(one=1).to_numpy()
    for _ in range(5):
        rows = rng.choice(np.flatnonzero(~lost), (~lost).sum())
        coef, squares = np.linalg.lstsq(others[rows], data.z[rows], rcond=None)[:2]
        drawn = others @ coef + np.sqrt(squares / len(rows)) * rng.normal(size=400)
        fits.append(model_of("RIV", data.assign(z=data.z.mask(lost, drawn)), "gaussian").fit())
    return SimpleNamespace(fit=lambda: mepenal.pool(fits)), {}, TRUTH, "x"


DESIGNS = {
    "RIV, 15 strata": survey,
    "RIV, 8 strata, a third as the subset": partial(survey, strata=8, share=1 / 3),
    "CorrectedGLM, logistic, 15 strata": partial(survey, kind="CorrectedGLM", family="binomial"),
    "Calibration, 15 strata": partial(survey, kind="Calibration"),
    "PenalizedGLM, 15 strata, 15 rows exposed": rare,
    "RIV, 50 firms by 8 years": two_way,
    "CorrectedGLM, 25 firms by 25 years": partial(two_way, kind="CorrectedGLM", firms=25, years=25),
    "RIV, logistic, 50 firms by 8 years": partial(two_way, family="binomial"),
    "RIV, five imputations": imputed,
}
