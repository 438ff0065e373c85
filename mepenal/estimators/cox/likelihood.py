"""The likelihood of a Cox model, averaged over the true values that each row may have."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from mepenal.estimators.cox.baseline import Inflation, outcome_of
from mepenal.estimators.known.nodes import Nodes
from mepenal.estimators.known.problem import Correction, ErrorProblem
from mepenal.exceptions import EstimationError, Note, UnstableEstimateWarning
from mepenal.fitting.estimate import Details
from mepenal.linalg.arrays import Floats
from mepenal.linalg.elementary import LARGEST_EXPONENT
from mepenal.linalg.matrix import RowVectors
from mepenal.outcomes.risk_sets import RiskSets
from mepenal.solvers.newton import MOST_HALVINGS, MOST_STEPS, newton_step
from mepenal.variance.equations import Equations

# The most that one step moves the working coefficients, and the log of a baseline hazard.
_LONGEST_STEP, _LONGEST_BASELINE_STEP = 0.5, 1.5
# The fit stops once its next step is shorter than this many standard errors.
_TOLERANCE = 1e-4
# The share of their size that conjugate gradients leave of the residuals.
_LEFT = 1e-4
# The events that it takes to tell a unit of unexplained variance in the log hazard from chance.
_EVENTS_FOR_VARIANCE = 100


class MixedLikelihood:
    """The likelihood at some coefficients, and a step of the baseline hazard for each slot.

    Means are over a row's nodes, given its outcome too.

    Efron's rule takes tied events as spread evenly through their interval. Over a row's nodes that
    would shrink the slopes, as high hazards fail early in it. So an event counts as the chance of
    one in the interval (Prentice and Gloeckler 1978): Breslow's term times ``expm1(u) / u``, where
    u is the row's hazard over nearly all the tie's slots. `sets` must then follow Breslow's rule,
    and `others` counts those slots by row; it is None for the plain likelihood.

    Attributes
    ----------
    value : float
        The log likelihood.
    risk : ndarray
        Each row's mean relative hazard.
    rows : RowVectors
        Each row's score for the coefficients, given the baseline.
    """

    def __init__(
        self, sets: RiskSets, others: Floats | None, nodes: Nodes, coef: Floats, hazard: Floats
    ) -> None:
        self.sets, self.others, self.nodes = sets, others, nodes
        self.coef, self.hazard, eta = coef, hazard, nodes.predictors(coef)
        eta.clip(-LARGEST_EXPONENT, LARGEST_EXPONENT, out=eta)
        self.relative, self.cumulative = np.exp(eta), sets.cum(hazard)
        self.residual = sets.events - self.cumulative * self.relative
        eta *= sets.events
        eta += self.residual
        # The first two derivatives of the log of that factor, in the log of u.
        self._early = self._bend = np.zeros((1, len(sets.events)))
        if others is not None:
            u = self.relative * (others * sets.own(hazard)) + 1e-300
            ratio = u / -np.expm1(-u)
            self._early, self._bend = ratio - 1, ratio * (1 + u - ratio)
            eta += u - np.log(ratio)
            self.residual += self._early
        top = eta.max(axis=0)
        self.posterior = nodes.shares * np.exp(eta - top)
        total = self.posterior.sum(axis=0)
        self.posterior /= total
        self.value = sets.weights @ (np.log(total) + top) + sets.mass @ np.log(hazard)
        self.risk, self.early = self._mean(self.relative), self._mean(self._early)
        self.rows = nodes.vectors(self.posterior * self.residual)

    def step(self) -> tuple[Floats, Floats, float]:
        """Return Newton's step in the coefficients and the log hazards, and twice its gain."""
        sets = self.sets
        gap = sets.mass - self._by_slot(self.risk, self.early)
        score = self.rows.total(sets.weights) - gap @ self.follows
        step, own = newton_step(self.jacobian, score), self._solve(gap[:, None])[:, 0]
        return step, own - self.follows @ step, step @ score + abs(own @ gap)

    @cached_property
    def follows(self) -> Floats:
        """How far the best log hazards fall as each coefficient rises."""
        return self._solve(self._crossed)

    @cached_property
    def jacobian(self) -> Floats:
        """The information in the profile likelihood."""
        weights = self.sets.weights
        levels = self.cumulative * self.relative - self._bend - self.residual**2
        total = self.nodes.products(self.posterior * weights * levels)
        return total + self.rows.products(weights) - self._crossed.T @ self.follows

    @cached_property
    def scores(self) -> Floats:
        """Each row's profile score."""
        own, pull = self._response
        rows = self.rows.take() - (1 + self.early[:, None]) * own
        return rows + self.risk[:, None] * pull

    def change(self, nodes: Nodes) -> RowVectors:
        """Return the change in `scores` under other nodes, with the baseline's response held."""
        moved = MixedLikelihood(self.sets, self.others, nodes, self.coef, self.hazard)
        (own, pull), new, old = self._response, moved.rows, self.rows
        rows = replace(old, level=new.level - old.level, amounts=new.amounts - old.amounts).take()
        rows += (moved.risk - self.risk)[:, None] * pull
        if self.others is not None:
            rows -= (moved.early - self.early)[:, None] * own
        return RowVectors.of(rows)

    def correction(self, equations: Callable[[], Equations]) -> Correction:
        """Report the fit with each row's mean hazard, and warn if it has run away."""
        problem, shares, eta = self.nodes.problem, self.nodes.shares, np.log(self.relative)
        inflation = problem.predictor(self.coef) - np.log(self.risk)
        details = Details(risk=Inflation(problem.params(self.coef), inflation))
        variance = (shares * (eta - (shares * eta).sum(axis=0)) ** 2).sum(axis=0).mean()
        if variance >= max(1, len(self.hazard) / _EVENTS_FOR_VARIANCE):
            text = (
                f"Given the readings, the log hazard still has a variance of {variance:.3g}. With "
                f"only {len(self.hazard):,} events, this estimate can be far too large."
            )
            details.notes.append(Note(text, UnstableEstimateWarning))
        return Correction(self.coef, equations, details=details, grouped=self.others is not None)

    @cached_property
    def _response(self) -> tuple[Floats, Floats]:
        """What a row's event, and a unit of its hazard, add to the score through the baseline."""
        return self.sets.own(self.follows), self.sets.cum(self.hazard[:, None] * self.follows)

    def _mean(self, values: Floats) -> Floats:
        return np.einsum("ki,ki->i", self.posterior, values)

    def _by_slot(self, at_risk: Floats, tied: Floats) -> Floats:
        """Sum values over each risk set, times its hazard, less others over its tied events."""
        sums = (self.sets.risk(at_risk, self.sets.weights).T * self.hazard).T
        return sums if self.others is None else sums - self.sets.tied(tied, self.sets.weights)

    @cached_property
    def _crossed(self) -> Floats:
        values = self.relative + (self.relative - self.risk) * self.residual
        at_risk = tied = self.nodes.vectors(self.posterior * values).take()
        if self.others is not None:
            values = self._bend + (self._early - self.early) * self.residual
            tied = self.nodes.vectors(self.posterior * values).take()
        return self._by_slot(at_risk, tied)

    def _solve(self, right: Floats) -> Floats:
        """Divide by the information in the log hazards, by conjugate gradients.

        That matrix has a row for each event, so it is applied and never formed.
        """
        sets, hazard = self.sets, self.hazard[:, None]
        diagonal = self._by_slot(self.risk, self._mean(self._bend))[:, None]
        risk, early = self.relative - self.risk, self._early - self.early
        spread, joint, own = (self._mean(v)[:, None] for v in (risk**2, risk * early, early**2))

        def lost(direction: Floats) -> Floats:
            """Apply the variance of the log hazards' scores over the nodes."""
            cumulative = tied = sets.cum(hazard * direction)
            at_risk = spread * cumulative
            if self.others is not None:
                step = sets.own(direction)
                at_risk, tied = at_risk - joint * step, joint * cumulative - own * step
            return self._by_slot(at_risk, tied)

        solution, left = np.zeros_like(right), right.copy(order="K")
        direction = left / diagonal
        size = first = np.einsum("sp,sp->p", left, direction)
        for _ in range(MOST_STEPS):
            if not (size > _LEFT**2 * first).any():
                break
            pushed = diagonal * direction - lost(direction)
            length = size / np.abs(np.einsum("sp,sp->p", direction, pushed) + 1e-300)
            solution += length * direction
            left -= length * pushed
            scaled, last = left / diagonal, size
            size = np.einsum("sp,sp->p", left, scaled)
            direction = scaled + size / (last + 1e-300) * direction
        return solution


def maximise(problem: ErrorProblem, nodes_at: Callable[[Floats], Nodes]) -> MixedLikelihood:
    """Climb from regression calibration; `nodes_at` gives nodes that suit some coefficients."""
    sets, others, nodes = outcome_of(problem).sets, None, nodes_at(problem.guess)
    if len(nodes.shares) > 1 and sets.fraction.any():
        sets = RiskSets(replace(sets.follow_up, ties="breslow"), sets.events, sets.weights)
        # What is left of an event's own slot counts against a very high hazard without bound. So
        # an untied event keeps all of it, and a whole tie keeps one between them.
        others = sets.own(sets.sizes - 1 / sets.sizes)
    means = nodes.vectors(nodes.shares).take()
    coef = problem.glm(means, problem.guess).coef
    with np.errstate(all="ignore"):
        hazard = sets.mass / sets.risk(np.exp(means @ coef + problem.offset), sets.weights)
        point = MixedLikelihood(sets, others, nodes_at(coef), coef, hazard)
        for _ in range(MOST_STEPS):
            if not np.isfinite(point.value):
                break
            step, baseline, gain = point.step()
            longest = np.abs(step).max() / _LONGEST_STEP
            if gain < _TOLERANCE**2 and longest < 0.01:
                return point
            length = 1 / max(longest, np.abs(baseline).max() / _LONGEST_BASELINE_STEP, 1)
            for share in length * 0.5 ** np.arange(MOST_HALVINGS):
                coef, hazard = point.coef + share * step, point.hazard * np.exp(share * baseline)
                reached = MixedLikelihood(sets, others, nodes_at(coef), coef, hazard)
                if reached.value >= point.value - 1e-12 * abs(point.value):
                    break
            else:
                break
            point = reached
    raise EstimationError(
        "The calibrated likelihood has no finite optimum within reach: the readings predict the "
        "events better than an error of this size allows. Check the error's size, or fit fewer "
        "terms; integrate=False gives the approximate fit."
    )
