import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from mepenal.variance.intervals import invert_limits

EFFECT = np.array([0.0, 1e-3, -0.7, 1.96, -3.0, 8.0, 30.0])


@pytest.mark.parametrize("df", [2, 10, 1e6])
def test_inverted_limits_give_students_pvalues(df):
    def limits(alpha):
        margin = stats.t.isf(alpha / 2, df)
        return EFFECT - margin, EFFECT + margin

    found = invert_limits(limits, EFFECT, np.zeros(len(EFFECT)))
    assert_allclose(found, 2 * stats.t.sf(np.abs(EFFECT), df), rtol=1e-6)


def test_no_pvalue_is_below_the_level_at_which_limits_turn_infinite():
    def limits(alpha):
        margin = np.where(alpha < 0.02, np.inf, stats.norm.isf(alpha / 2))
        return EFFECT - margin, EFFECT + margin

    found = invert_limits(limits, EFFECT, np.zeros(len(EFFECT)))
    assert_allclose(found, np.maximum(2 * stats.norm.sf(np.abs(EFFECT)), 0.02), rtol=1e-6)
