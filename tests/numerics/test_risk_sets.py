import numpy as np
import pytest
from numpy.testing import assert_allclose

from mepenal.outcomes.cox import CoxOutcome
from mepenal.outcomes.risk_sets import FollowUp, RiskSets
from mepenal.solvers.roots import differences


@pytest.fixture(params=["efron", "breslow"])
def rows(request):
    rng = np.random.default_rng(0)
    entry = rng.integers(0, 4, 80).astype(float)
    follow_up = FollowUp(
        entry + rng.integers(1, 6, 80), entry, rng.integers(0, 6, 80), request.param
    )
    events = (rng.random(80) < 0.6) & (follow_up.strata != 2)
    return follow_up, 1.0 * events, rng.uniform(0.5, 2, 80), rng.standard_normal((80, 3))


def test_the_four_sums_match_their_definitions(rows):
    follow_up, events, weights, values = rows
    sets = RiskSets(follow_up, events, weights)
    time, same = follow_up.exit[sets.rows, None], follow_up.strata[sets.rows, None]
    same = same == follow_up.strata
    tied = same & (follow_up.exit == time) & (events > 0)
    place = np.array([tied[j, sets.rows[:j]].sum() for j in range(len(tied))])
    fraction = place / tied.sum(axis=1) * (follow_up.ties == "efron")
    at_risk = (same & (follow_up.entry < time) & (time <= follow_up.exit)) - fraction[
        :, None
    ] * tied
    mean, by_slot = tied / tied.sum(axis=1, keepdims=True), values[: len(tied)]
    assert_allclose(sets.risk(values, weights), at_risk * weights @ values, atol=1e-12)
    assert_allclose(sets.risk(weights), at_risk @ weights)
    assert_allclose(sets.tied(values), mean @ values)
    assert_allclose(sets.cum(by_slot), at_risk.T @ by_slot, atol=1e-12)
    assert_allclose(sets.own(by_slot), mean.T @ by_slot)


def test_scores_and_hessian_are_derivatives(rows):
    follow_up, events, weights, values = rows
    coef = np.array([0.5, -0.3, 0.2])

    def score(coef, weights):
        loss = CoxOutcome.of(follow_up, events, None, weights).loss(values @ coef)
        return weights * loss.score @ values

    outcome = CoxOutcome.of(follow_up, events, None, weights)
    loss = outcome.loss(values @ coef)
    gradient = differences(lambda b: weights[None] @ outcome.loss(values @ b).value, coef)[0]
    assert_allclose(score(coef, weights), -gradient, atol=1e-7)
    hessian = outcome.hessian(loss, values, weights)
    assert_allclose(hessian, -differences(lambda b: score(b, weights), coef), atol=1e-7)
    assert_allclose(outcome.curvatures(loss, values, weights), hessian.diagonal())
    by_weight = differences(lambda w: score(coef, w), weights).T
    assert_allclose(outcome.scores(loss, values), by_weight, atol=1e-7)


def test_a_stratum_of_high_risk_costs_the_others_no_digits():
    sets = RiskSets(FollowUp(np.array([1.0, 2, 1, 2]), None, np.array([0, 0, 1, 1])), np.ones(4))
    assert_allclose(sets.risk(np.array([1, 1, 1e30, 1e30])), [2, 1, 2e30, 1e30])
