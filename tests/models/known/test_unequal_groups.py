"""True values that vary more in one group must not pass for an effect."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

from mepenal import Calibration
from mepenal.errors import Known, Reference, Replicates, Validation
from mepenal.exceptions import DataError, IdentificationError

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


def skewed(n, family, seed=0):
    """Return two variables whose spread grows with age; only the first has an effect."""
    rng = np.random.default_rng(seed)
    age = rng.uniform(-1, 1, n)
    true, other = (rng.gamma(4, 0.5, (2, n)) - 2) * (0.8 + 0.4 * age) + 0.5 * age
    y = rng.normal(0.6 * true) if family == "gaussian" else rng.poisson(np.exp(0.6 * true - 1))
    checked = np.where(np.arange(n) % 4, np.nan, true)
    first, second = checked + rng.normal(0, 0.5, (2, n))
    x, other = rng.normal([true, other], 0.7)
    columns = {"x": x, "other": other, "checked": checked, "first": first, "second": second}
    return pd.DataFrame({"y": y, "age": age, **columns})


@pytest.mark.parametrize(
    ("terms", "family", "errors"),
    [
        ("x + I(x ** 2)", "gaussian", Known(sd={"x": 0.7})),
        ("x + I(x ** 2)", "gaussian", Reference(TWO)),
        ("x + I(x ** 2)", "gaussian", Validation({"x": "checked"}, representative=True)),
        ("x + other", "poisson", Known(sd={"x": 0.7, "other": 0.7})),
        ("x", "poisson", Reference(TWO)),
        ("x", "poisson", Reference(TWO, data=skewed(20_000, "poisson", 1))),
        ("x", "poisson", Validation({"x": "checked"}, representative=True)),
    ],
)
def test_calibration_covers_skewed_true_values(terms, family, errors):
    data = skewed(20_000, family)
    fit = Calibration.from_formula(f"y ~ {terms} + age", data, errors, family=family).fit(None)
    limits = fit.conf_int(0.002)[1:]
    truth = 0.6 * (limits.index == "x")
    assert ((limits[0] < truth) & (limits[1] > truth)).all()


@pytest.mark.parametrize(
    "errors", [Validation({"x": "checked"}), Reference(TWO), Replicates({"x": ["x", "first"]})]
)
def test_a_substudy_in_two_of_many_clusters_is_refused(errors):
    data = cohort(2000, "gaussian").assign(site=np.arange(2000) // 100)
    assert Calibration.from_formula("y ~ x", data, errors, groups="site").fit().converged
    data.loc[data.site > 1, ["checked", "first", "second"]] = np.nan
    with pytest.raises(DataError, match="only 2 of the 20 clusters"):
        Calibration.from_formula("y ~ x", data, errors, groups="site").fit()


def test_a_reading_with_three_values_has_one_bend():
    data = skewed(20_000, "poisson")
    data["x"] = 1.0 * (data.x > 0) + (data.x > 2)
    fit = Calibration.from_formula("y ~ x + age", data, Reference(TWO), family="poisson").fit(None)
    assert fit.params["x"] == pytest.approx(0.6, rel=0.15)


def test_a_small_substudy_is_not_given_a_square():
    estimates = []
    for seed in range(40):
        data = skewed(2000, "poisson", seed)
        data.loc[240:, ["first", "second"]] = np.nan
        model = Calibration.from_formula("y ~ x + age", data, Reference(TWO), family="poisson")
        with suppress(IdentificationError):
            estimates.append(model.fit(None, cov_type="HC0").params["x"])
    assert np.quantile(estimates, 0.1) > 0.4
