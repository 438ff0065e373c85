"""What a first stage must hold besides the terms, and what it must not."""

import numpy as np
import pandas as pd
import pytest

from mepenal import RIV, Calibration, errors
from mepenal.exceptions import DataError

pytestmark = pytest.mark.filterwarnings("ignore:The first stage is curved, or the offset")

REFERENCES = {"x": ["first", "second"]}


def cohort(n, seed=0, strength=0.7):
    """The true slope is 0.5, and both the offset and the site predict the true value."""
    rng = np.random.default_rng(seed)
    site, (z, u, noise) = rng.integers(3, size=n), rng.normal(size=(3, n))
    true = 0.5 * z + u + strength * site
    offset = strength * (true - strength) + 0.5 * noise
    x, first, second = rng.normal(true, 0.7, (3, n))
    data = pd.DataFrame({"x": x, "first": first, "second": second, "z": z, "site": site})
    eta, smokes = 0.5 * true + 0.2 * z, offset + rng.logistic(size=n) / 2 > 0
    data = data.assign(o=offset, case=rng.logistic(size=n) < eta + offset, event=True)
    data["label"] = 1 * (rng.random(n) < np.where(smokes, 0.8, 0.1))
    data["ill"] = rng.logistic(size=n) < 0.5 * smokes + offset
    data["time"], data["plain"] = rng.exponential(np.exp([-eta - offset, -eta]))
    return data


RATES = errors.Misclassified(sensitivity={"label": 0.8}, specificity={"label": 0.9})


@pytest.mark.parametrize(
    ("formula", "known", "family", "offset"),
    [
        ("case ~ x + z", errors.Known(sd={"x": 0.7}), "binomial", "o"),
        ("case ~ x + z", errors.Reference(REFERENCES), "binomial", "o"),
        ("ill ~ label", RATES, "binomial", "o"),
        ("Surv(time, event) ~ x + z", errors.Known(sd={"x": 0.7}), "cox", "o"),
        ("Surv(plain, event) ~ x + z + strata(site)", errors.Reference(REFERENCES), "cox", None),
    ],
)
def test_calibration_holds_the_offset_and_the_strata(formula, known, family, offset):
    data = cohort(30_000, strength=1.5)
    fit = Calibration.from_formula(formula, data, known, family=family, offset=offset).fit(None)
    name = "label" if known is RATES else "x"
    assert abs(fit.params[name] - 0.5) < 3 * fit.bse[name]


def test_an_outside_substudy_cannot_hold_strata_that_matter():
    def fit(strength):
        known = errors.Reference(REFERENCES, data=cohort(500, 1, strength))
        formula = "Surv(plain, event) ~ x + z + strata(site)"
        return Calibration.from_formula(
            formula, cohort(2000, 0, strength), known, family="cox"
        ).fit()

    assert fit(0.0).params["x"] == pytest.approx(0.5, abs=0.12)
    with pytest.raises(DataError, match="write them as terms"):
        fit(0.7)


@pytest.mark.parametrize("end", [0.3, 4])
def test_time_at_risk_is_part_of_the_outcome(end):
    data = cohort(30_000, strength=0.0)
    data = data.assign(event=1 * (data.plain < end), time=data.plain.clip(upper=end))
    data.loc[0, "event"] = 2
    rows = {"family": "poisson", "exposure": "time"}
    for model in (
        RIV.from_formula("event ~ z + [x ~ first]", data, **rows),
        Calibration.from_formula("event ~ z + x", data, errors.Known(sd={"x": 0.7}), **rows),
    ):
        fit = model.fit(None)
        assert (abs(fit.params - [0, 0.2, 0.5]) < 3.5 * fit.bse).all()


def test_the_intercept_of_counts_allows_for_an_offset_that_predicts_the_true_value():
    data = cohort(30_000)
    true = (data.x + data["first"] + data.second) / 3  # Any variable can serve as the truth.
    rng = np.random.default_rng(1)
    data["x"], data["first"] = rng.normal(true, 0.7, (2, len(data)))
    data["count"] = rng.poisson(np.exp(0.5 * true + data.o - 2))
    rows = {"family": "poisson", "offset": "o"}
    for model in (
        RIV.from_formula("count ~ [x ~ first]", data, **rows),
        Calibration.from_formula("count ~ x", data, errors.Known(sd={"x": 0.7}), **rows),
    ):
        limits = model.fit(None).conf_int(0.01)
        assert ((limits[0] < [-2, 0.5]) & (limits[1] > [-2, 0.5])).all()
