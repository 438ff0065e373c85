"""One study that every model can analyse, and the cases that the properties are tried on."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pytest

import mepenal
from mepenal import errors

READINGS = ["x", "first", "second", "true", "ref1", "ref2", "later"]
SURVEY = {"weights": "weight", "groups": "firm", "strata": "region", "subset": "adult"}
CLUSTERS = {"weights": "weight", "groups": "firm"}
TWO_WAY = {"groups": ["firm", "year"]}
ABSORBED = {"absorb": ["firm", "year"], "weights": "weight"}


def draw(seed, n):
    rng = np.random.default_rng(seed)
    z, w, w2, idle = rng.normal(size=(4, n))
    data = pd.DataFrame({"z": z, "w": w, "w2": w2, "idle": idle, "g": rng.choice(list("abc"), n)})
    true, part = 0.7 * w + 0.4 * w2 + 0.3 * z + rng.normal(0, 0.5, n), rng.random(n) < 0.5
    smokes = rng.random(n) < 0.4
    eta = 0.7 * true + 0.6 * z + 0.8 * (data.g == "b") + 0.8 * smokes
    time, end = rng.exponential(np.exp(-eta)), rng.exponential(3, n)
    return data.assign(
        firm=rng.integers(40, size=n),
        year=rng.integers(12, size=n),
        region=lambda d: d.firm // 4,
        site=rng.choice(["north", "south"], n),
        weight=rng.integers(1, 4, n),
        adult=rng.random(n) < 0.85,
        x=rng.normal(true, 0.4),
        first=lambda d: d.x,
        second=np.where(rng.random(n) < 0.8, rng.normal(true + 0.1, 0.4), np.nan),
        true=np.where(part, true, np.nan),
        **{name: np.where(part, rng.normal(true, 0.3), np.nan) for name in READINGS[-3:]},
        smoker=np.where(smokes ^ (rng.random(n) < 0.1), "yes", "no"),
        checked=pd.Series(np.where(smokes, "yes", "no")).where(part),
        gaussian=rng.normal(eta, 0.7),
        binomial=1.5 * eta + rng.logistic(size=n) > 0.6,
        probit=rng.normal(eta) > 0.4,
        poisson=rng.poisson(np.exp(0.7 * eta)),
        time=np.minimum(time, end),
        event=time < end,
    )


DESCRIPTIONS = {
    "reliability": lambda _: errors.Reliability({"x": 0.85}, se={"x": 0.03}),
    "attenuation": lambda _: errors.Attenuation({"x": 0.85}, se={"x": 0.03}),
    "replicates": lambda _: errors.Replicates({"x": ["first", "second"]}),
    "resurvey": lambda _: errors.Resurvey({"x": "later"}),
    "reference": lambda _: errors.Reference({"x": ["ref1", "ref2"]}),
    "outside": lambda other: errors.Reference({"x": ["ref1", "ref2"]}, data=other),
    "raking": lambda _: errors.Validation({"x": "true"}),
    "representative": lambda _: errors.Validation({"x": "true"}, representative=True),
    "checked": lambda _: errors.Validation({"smoker": "checked"}),
    "rates": lambda _: errors.Misclassified(
        sensitivity={"smoker": 0.9}, specificity={"smoker": 0.9}
    ),
    "list": lambda _: [errors.Resurvey({"x": "later"}), errors.Reliability({"z": 0.95})],
}


@dataclass
class Case:
    """A model, a family, a description of the error or RIV's method, and a sampling design."""

    model: str
    family: str
    how: str | None = None
    rows: dict = field(default_factory=dict)

    def __str__(self):
        return "-".join(filter(None, [self.model, self.family, self.how, *self.rows]))

    def errors(self, change=lambda table: table):
        return [DESCRIPTIONS[self.how](change(draw(2, 200)))] if self.how in DESCRIPTIONS else []

    def fit(self, data, change=lambda table: table, more="", options=(), **rows):
        """Fit the data, with a change made to them and to any outside study."""
        left = "Surv(time, event)" if self.family == "cox" else self.family
        x = "[x ~ w + w2]" if self.model == "RIV" else "x"
        formula = f"{left} ~ {x} + z + g + smoker + idle{more}"
        model = getattr(mepenal, self.model).from_formula(
            formula, change(data), *self.errors(change), family=self.family, **self.rows | rows
        )
        return model.fit(**self.method, **dict(options))

    @property
    def method(self):
        return {"method": self.how} if self.model == "RIV" and self.how else {}


CASES = [
    Case("PenalizedGLM", "cox", None, SURVEY),
    Case("PenalizedGLM", "poisson", None, ABSORBED),
    Case("PenalizedGLM", "probit", None, TWO_WAY),
    Case("RIV", "gaussian", "liml", SURVEY),
    Case("RIV", "gaussian", "fuller", ABSORBED),
    Case("RIV", "binomial", "control_function", CLUSTERS),
    Case("RIV", "cox", None, TWO_WAY),
    Case("CorrectedGLM", "gaussian", "replicates", ABSORBED),
    Case("CorrectedGLM", "gaussian", "list", SURVEY),
    Case("CorrectedGLM", "poisson", "attenuation", TWO_WAY),
    Case("CorrectedGLM", "binomial", "checked", SURVEY),
    Case("CorrectedGLM", "cox", "replicates", CLUSTERS),
    Case("CorrectedGLM", "cox", "rates", CLUSTERS),
    Case("CorrectedGLM", "cox", "raking"),
    Case("Calibration", "gaussian", "reference", TWO_WAY),
    Case("Calibration", "binomial", "outside", CLUSTERS),
    Case("Calibration", "poisson", "rates"),
    Case("Calibration", "probit", "resurvey"),
    Case("Calibration", "cox", "reliability", SURVEY),
    Case("Calibration", "cox", "representative"),
]


@pytest.fixture(params=CASES, ids=str)
def case(request):
    return request.param


@pytest.fixture(params=[case for case in CASES if "absorb" in case.rows], ids=str)
def absorbing(request):
    return request.param


@pytest.fixture
def data():
    return draw(1, 480)


@pytest.fixture
def in_other_units():
    """Give x the unit 50, and move the origins, the reference level and the labels."""

    def change(table):
        return table.assign(
            **{name: 50 * table[name] + 2000 for name in READINGS},
            z=3 + 1e-3 * table.z,
            w=table.w - 500,
            g=pd.Categorical(table.g, ["unused", "c", "b", "a"]),
            firm="firm " + (97 - table.firm).astype(str),
            weight=1000 * table.weight,
            time=365 * table.time,
        )

    return change
