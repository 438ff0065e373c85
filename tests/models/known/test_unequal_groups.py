"""True values that vary more in one group must not pass for an interaction."""

import numpy as np
import pandas as pd
import pytest

from mepenal import Calibration
from mepenal.errors import Known, Reference, Validation

TWO = {"x": ["first", "second"]}


def cohort(n, family, seed=0):
    rng = np.random.default_rng(seed)
    old = rng.integers(2, size=n)
    true = rng.normal(0.5 * old, 0.6 + 0.6 * old)
    eta = 0.5 * true + 0.2 * old
    y = rng.normal(eta) if family == "gaussian" else rng.poisson(np.exp(eta))
    checked = np.where(np.arange(n) % 4, np.nan, true)
    first, second = checked + rng.normal(0, 0.5, (2, n))
    columns = {"x": rng.normal(true, 0.65), "checked": checked, "first": first, "second": second}
    return pd.DataFrame({"y": y, "old": old, **columns})


@pytest.mark.parametrize(
    ("family", "errors"),
    [
        ("gaussian", Known(sd={"x": 0.65})),
        ("gaussian", Validation({"x": "checked"}, representative=True)),
        ("gaussian", Reference(TWO)),
        ("gaussian", Reference(TWO, data=cohort(20_000, "gaussian", 1))),
        ("poisson", Known(sd={"x": 0.65})),
        ("poisson", Reference(TWO)),
    ],
)
def test_calibration_finds_no_interaction(family, errors):
    fit = Calibration.from_formula("y ~ x * old", cohort(20_000, family), errors, family=family)
    lower, upper = fit.fit(None).conf_int(0.002).loc[["x", "x:old"]].to_numpy().T
    assert ((lower < [0.5, 0]) & (upper > [0.5, 0])).all()
