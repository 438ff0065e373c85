"""Two ways to ask one question must give one answer, whatever the model and the design."""

import io
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mepenal

TEXTBOOK = {"penalty": None, "cov_type": "cluster"}


def slope(fit, unit=1.0):
    """Return the estimate for x, with its standard error and interval."""
    return unit * np.array([fit.params["x"], fit.bse["x"], *fit.conf_int().loc["x"]])


def predictions(case, fit, rows, time=0.5):
    if (case.family, case.how) in (("cox", "rates"), ("cox", "raking")):  # They have no baseline.
        return np.diff(fit.predict(rows, which="linear"))
    if fit.model.family.survival:
        return np.ravel(fit.survival(rows, time))
    return fit.predict(rows).to_numpy()


def assert_same(case, found, expected, rows, rtol=1e-5):
    assert_allclose(slope(found), slope(expected), rtol=rtol)
    assert_allclose(predictions(case, found, rows), predictions(case, expected, rows), rtol=rtol)


def test_units_origins_levels_and_row_order(case, data, in_other_units):
    expected = case.fit(data)
    found = case.fit(data.sample(frac=1, random_state=0), in_other_units)
    assert found.wald_test_terms().table.index.equals(expected.wald_test_terms().table.index)
    assert_allclose(slope(found, 50), slope(expected), rtol=2e-3)
    moved = predictions(case, found, in_other_units(data[:4]), 365 * 0.5)
    assert_allclose(moved, predictions(case, expected, data[:4]), rtol=2e-3)


def test_integer_weights_are_repeated_rows(case, data):
    plain = replace(case, rows={"groups": "firm", "absorb": case.rows.get("absorb")})
    ties = {"ties": "breslow"} if case.family == "cox" else {}  # Efron's rule counts rows.
    found = plain.fit(data, options=TEXTBOOK, weights="weight", **ties)
    expected = plain.fit(data.loc[data.index.repeat(data.weight)], options=TEXTBOOK, **ties)
    # Allowances for the degrees of freedom count the rows.
    assert_allclose(found.params["x"], expected.params["x"], rtol=0.01)
    assert_allclose(found.bse["x"], expected.bse["x"], rtol=0.05)


def test_a_subset_or_a_gap_is_a_row_removed(case, data):
    gaps = data.assign(z=data.z.mask(data.index < 20), idle=data.idle.where(data.adult, np.inf))
    expected = case.fit(data[20:][data.adult[20:]])
    assert_same(case, case.fit(gaps, subset="adult"), expected, data[:4])


def test_absorbed_effects_are_kept_indicators(absorbing, data):
    options = {"penalty": None, "cov_type": "HC0"}
    expected = absorbing.fit(data, more=" + C(firm) + C(year)", options=options, absorb=None)
    found = absorbing.fit(data, options=options)
    assert_allclose(slope(found)[:2], slope(expected)[:2], rtol=1e-3)
    assert_allclose(found.predict(data), expected.predict(data), atol=0.02)


def test_arrays_are_the_formula(case, data):
    expected = case.fit(data, options={"penalty": None})
    columns = data[["x", "z", "idle"]].assign(
        b=data.g == "b", c=data.g == "c", smoker=data.smoker == "yes"
    )
    if case.how in ("outside", "rates", "checked"):
        pytest.skip("The description names columns that the arrays would recode.")
    rows = {role: data[names] for role, names in case.rows.items()}
    endog = mepenal.Surv(data.time, data.event) if case.family == "cox" else data[case.family]
    if case.model == "RIV":
        blocks = [columns.drop(columns="x"), data.x, data[["w", "w2"]]]
    else:
        parts = [errors if isinstance(errors, list) else [errors] for errors in case.errors()]
        further = [name for listed in parts for part in listed for name in part.columns]
        columns = columns.drop(columns=["x"] * (case.how == "replicates"))
        blocks = [pd.concat([columns, data[further]], axis=1), *case.errors()]
    model = getattr(mepenal, case.model)(endog, *blocks, family=case.family, **rows)
    assert_allclose(slope(model.fit(penalty=None, **case.method)), slope(expected), rtol=1e-3)


def test_copies_and_tests_agree_with_the_fit(case, data):
    fit, file = case.fit(data), io.BytesIO()
    fit.save(file)
    for copy in mepenal.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(fit)):
        assert_same(case, copy, fit, data[:4])
        assert copy.summary().as_html() == fit.summary().as_html()
        assert str(mepenal.compare({1: copy})) == str(mepenal.compare({1: fit}))

    pooled = mepenal.pool([fit, fit])
    assert_allclose(slope(pooled)[:2], slope(fit)[:2])
    assert_allclose(pooled.predict(data), fit.predict(data))
    assert pooled.wald_test_terms().table.index.equals(fit.wald_test_terms().table.index)

    for end in fit.conf_int(0.1).loc["x"]:
        assert_allclose(fit.t_test(f"x = {end:.12f}").pvalue, 0.1, rtol=1e-3)
