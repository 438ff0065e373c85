import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mepenal.linalg.codes import renumbered
from mepenal.linalg.elementary import capped_exp, positive_log


@pytest.mark.parametrize("order", "CF")
def test_series_agree_with_numpy(order):
    values = np.asarray(np.linspace(-690, 300, 30_000).reshape(-1, 3), order=order)
    for part in values, values[::-2, 1:], values / 1e4:
        assert_allclose(capped_exp(part), np.exp(part), rtol=1e-13)
        assert_allclose(positive_log(np.exp(part)), np.log(np.exp(part)), rtol=1e-15)


def test_series_at_their_ends():
    values = np.resize([-np.inf, -1e4, 0, 1e4, np.inf, np.nan], 6000)
    assert_allclose(capped_exp(values), np.exp(np.minimum(values, 300)), rtol=1e-13)
    assert_array_equal(positive_log(np.resize([1, np.nan], 6000)), np.resize([0, np.nan], 6000))


@pytest.mark.parametrize("codes", [[2, 0, 1, 2], [5, 0, 5, 3], [10**12, 4, 4, -1]])
def test_codes_agree_with_numpy(codes):
    found, places = renumbered(np.array(codes))
    assert_array_equal(found, np.unique(codes))
    assert_array_equal(found[places], codes)
