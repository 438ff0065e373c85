"""Large arrays are not copied, so an edit to one must not go unnoticed."""

import copy

import numpy as np
import pandas as pd
import pytest

from mepenal import RIV
from mepenal.design.loans import Loans
from mepenal.exceptions import DataError

LAYOUTS = {
    "rows": lambda values: values,
    "columns": lambda values: values.T,
    "part of each row": lambda values: values[:, 3:],
    "part of each column": lambda values: values.T[3:],
    "every other": lambda values: values[::2, ::2],
    "vector": lambda values: values.ravel()[1::3],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_smallest_edits_are_noticed_in_any_layout(layout):
    values = LAYOUTS[layout](np.random.default_rng(0).normal(size=(1500, 801)))
    loans, original = Loans(), values.copy()
    held, finite = loans.hold(values)
    assert finite
    assert held is values
    edits = {
        (0,): np.nextafter(values.flat[0], 9),
        (-1,): 0,
        (5, 900): values.flat[[900, 5]],
        (7, 11): -values.flat[[7, 11]],
    }
    for places, new in edits.items():
        assert not loans.edited()
        values.flat[list(places)] = new
        assert loans.edited()
        values[...] = original
    for wrong in np.nan, -np.inf:
        values.flat[-1] = wrong
        assert not Loans().hold(values)[1]


@pytest.fixture
def table():
    table = np.random.default_rng(0).normal(size=(30_000, 14))
    table[:, 1] += table[:, 2] + table[:, 3]
    table[:, 0] += table[:, 1]
    return table


def fit(table, how):
    if how == "arrays":
        return RIV(table[:, 0], table[:, 4:], table[:, 1], table[:, 2:4]).fit()
    data = pd.DataFrame(table, columns=[f"v{j}" for j in range(14)], copy=False)
    return RIV.from_formula("v0 ~ . | v1 | v2 + v3", data).fit()


@pytest.mark.parametrize("how", ["arrays", "formula"])
def test_nothing_reads_a_cell_that_was_edited_after_the_fit(table, how):
    results = fit(table, how)
    stage, twin = results.first_stage, copy.deepcopy(results)
    table[12_345, 7] += 1e-6
    late = [
        *(results.summary, results.predict, results.diagnostics, results.debiased),
        *(results.bootstrap, results.naive, results.anderson_rubin, results.sensitivity),
        *(results.plot_path, stage.summary, lambda: stage.bse, lambda: results.resid),
        copy.deepcopy(results).predict,
    ]
    for call in late:
        with pytest.raises(DataError, match="edited"):
            call()
    assert twin.resid.notna().all()


@pytest.mark.parametrize("how", ["arrays", "formula"])
@pytest.mark.parametrize("copied", ["small", "incomplete"])
def test_data_that_were_copied_may_be_edited(table, how, copied):
    table = table[:500] if copied == "small" else table
    table[0, 0] = np.nan if copied == "incomplete" else 0
    expected, results = fit(table.copy(), how).resid, fit(table, how)
    table[:] = 0
    pd.testing.assert_series_equal(results.resid, expected)


@pytest.mark.skipif(pd.__version__ < "3", reason="older releases write in place")
@pytest.mark.parametrize("how", ["arrays", "formula"])
def test_a_large_data_frame_may_be_edited(table, how):
    data = pd.DataFrame(table).add_prefix("v")
    if how == "arrays":
        edited = data.iloc[:, 4:].copy()
        results = RIV(data.v0, edited, data.v1, data[["v2", "v3"]]).fit()
    else:
        edited, results = data, RIV.from_formula("v0 ~ . | v1 | v2 + v3", data).fit()
    edited.iloc[:, :] = 0.0
    np.testing.assert_allclose(results.resid, fit(table, how).resid)
