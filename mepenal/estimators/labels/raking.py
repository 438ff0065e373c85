"""Generalised raking: the validated rows' fit, under weights that reproduce the naive one.

The weights make the validated rows' totals of the naive scores equal those of all the rows
(Deville and Sarndal 1992; Breslow and others 2009). Nothing is assumed of the error.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from mepenal.estimators.known.problem import Correction, ErrorProblem
from mepenal.estimators.known.roots import stable_root
from mepenal.estimators.labels.phases import ENOUGH, TRUE, VALIDATED, Phases, means_by
from mepenal.exceptions import EstimationError, Note, UnstableEstimateWarning
from mepenal.fitting.estimate import Details
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.matrix import combined, cross_products, laid_out
from mepenal.outcomes.cox import CoxOutcome
from mepenal.outcomes.outcome import Outcome
from mepenal.solvers.roots import Evaluation
from mepenal.variance.equations import Equations

_REMEDY = (
    "Validate more rows, or fit fewer terms; or, if they are a random sample and the error does "
    "not depend on the outcome, give Validation representative=True."
)


def solve_raking(problem: ErrorProblem) -> Correction:
    """Fit the validated rows' true values, with each row's influence through the weights."""
    design, linear = problem.design, problem.family.linear
    phases, whole = Phases(design, problem.family), problem.whole.outcome
    rows, exog = phases.validated.nonzero()[0], laid_out(problem.exog)
    naive = laid_out(whole.scores(whole.loss(problem.predictor(problem.naive)), exog))
    raked = _Weights(phases, naive, problem.weights)
    weights = problem.weights[rows] * raked.factors[rows]

    true = measured = exog[rows]
    if len(problem.mixing):
        values = design.extra[TRUE + "regressors"][rows][:, problem.involved[1]]
        values = values - design.exog.take(problem.columns[problem.involved[0]])[rows]
        true = measured + values @ problem.mixing
    # True values may have other units than the readings, so they get a basis of their own.
    shares = weights / weights.sum()
    upper: Any = np.linalg.qr(true * np.sqrt(shares)[:, None], "r")
    if len(rows) <= len(problem.columns):
        raise EstimationError(f"The {len(rows):,} validated rows are too few. {_REMEDY}")
    if (lost := np.abs(upper.diagonal()) <= 1e-7 * np.linalg.norm(upper, axis=0)).any():
        raise EstimationError(
            f"The validated rows do not vary in {problem.whole.listing(problem.columns[lost])}, "
            f"given the other columns. {_REMEDY}"
        )
    basis, outcome = true @ np.linalg.inv(upper), _true_outcome(problem, rows, weights)
    offset = np.broadcast_to(problem.offset, design.nobs)[rows]

    def evaluate(coef: Floats) -> Evaluation:
        loss = outcome.loss(basis @ coef + offset)
        return weights * loss.score @ basis, lambda: outcome.hessian(loss, basis, weights)

    if linear:
        coef = shares * (outcome.endog - offset) @ basis
    else:
        coef = stable_root(evaluate, shares * (measured @ problem.naive) @ basis, weights.sum())
    if coef is None:
        raise EstimationError(
            f"The {len(rows):,} validated rows have no finite fit, as some column predicts their "
            f"outcomes perfectly. {_REMEDY}"
        )
    loss = outcome.loss(basis @ coef + offset)

    def equations() -> Equations:
        scores = raked.influence(laid_out(outcome.scores(loss, basis)))
        return Equations.of_rows([scores], outcome.hessian(loss, basis, weights) @ upper)

    def fitted() -> Floats:
        return np.linalg.lstsq(measured, true)[0]

    dispersion = shares @ loss.score**2 if linear else 1.0
    details = Details(notes=_few_rows(problem, outcome))
    return Correction(
        np.linalg.solve(upper, coef),
        equations,
        dispersion,
        details,
        fitted=fitted,
        differential=True,
    )


class _Weights:
    """Factors for the validated rows' weights, which match the totals of some auxiliary columns.

    Each stratum's total weight is matched too. Rows that were certain to be validated stand for
    themselves alone.
    """

    def __init__(self, phases: Phases, scores: Floats, weights: Floats) -> None:
        self.phases, self._scores = phases, scores
        self.drawn = drawn = (phases.validated & phases.sampled).nonzero()[0]
        self.factors, self._strata = 1.0 * phases.validated, phases.strata[drawn]
        inside = weights * phases.sampled
        sizes, base = np.bincount(phases.strata, inside), weights[drawn] / phases.chance[drawn]
        within = scores[drawn] - means_by(self._strata, scores[drawn], base)[self._strata]
        values, vectors = np.linalg.eigh(cross_products(within, base))
        kept = values > 1e-12 * values[-1]
        self._whitener = vectors[:, kept] * np.sqrt(base.sum() / values[kept])
        self._own = own = scores[drawn] @ self._whitener
        wanted = inside @ scores @ self._whitener

        def tilted(tilt: Floats) -> Floats:
            raw = base * np.exp(own @ tilt)
            return raw * sizes[self._strata] / np.bincount(self._strata, raw)[self._strata]

        def evaluate(tilt: Floats) -> Evaluation:
            raked = tilted(tilt)
            return wanted - raked @ own, lambda: cross_products(self._within(own, raked), raked)

        tilt: Any = np.zeros(own.shape[1])
        if len(drawn):
            enough = len(drawn) > len(tilt) + np.count_nonzero(sizes)
            if not enough or (tilt := stable_root(evaluate, tilt)) is None:
                raise EstimationError(
                    f"No weights make the {phases.validated.sum():,} validated rows stand for the "
                    f"rest in {scores.shape[1]} columns: they are too few, or lack a level. "
                    + _REMEDY
                )
        self._raked = tilted(tilt)
        self.factors[drawn] = self._raked / weights[drawn]

    def influence(self, scores: Floats) -> Floats:
        """Predict the validated rows' scores for every row, and add their weighted residuals."""
        phases, raked, strata = self.phases, self._raked, self._strata
        if not len(strata):
            return scores
        own, within = scores[phases.sampled[phases.validated]], self._within(self._own, raked)
        dual = within @ np.linalg.inv(cross_products(within, raked)) * raked[:, None]
        slopes = dual.T @ own
        left = own - self._own @ slopes
        levels = means_by(strata, left, raked)
        rows = combined(self._scores, self._whitener @ slopes)
        rows += levels if len(levels) == 1 else levels.T.take(phases.strata, 1, mode="clip").T
        leverage = np.einsum("ij,ij->i", dual, within) + raked / np.bincount(strata, raked)[strata]
        gain = (self.factors[self.drawn] - 1) / np.maximum(1 - leverage, 1e-6)
        scores = scores.copy()
        scores[phases.sampled[phases.validated]] += (left - levels[strata]) * gain[:, None]
        rows[phases.validated.nonzero()] = scores
        return rows

    def _within(self, values: Floats, weights: Floats) -> Floats:
        return values - means_by(self._strata, values, weights)[self._strata]


def _true_outcome(problem: ErrorProblem, rows: Ints, weights: Floats) -> Outcome:
    design, extra = problem.design, problem.design.extra
    endog = extra.get(TRUE + "endog", design.endog)[rows]
    if design.follow_up is None:
        return Outcome(problem.family, endog)
    times: dict[str, Any] = {
        role: extra[TRUE + role] for role in ("exit", "entry") if TRUE + role in extra
    }
    return CoxOutcome.of(replace(design.follow_up, **times).take(rows), endog, None, weights)


def _few_rows(problem: ErrorProblem, outcome: Outcome) -> list[Note]:
    count, width = int(problem.design.extra[VALIDATED].sum()), len(problem.columns)
    if count >= ENOUGH * width and outcome.capacity(count) >= width:
        return []
    text = (
        f"The {count:,} validated rows, or their events, are few for {width} coefficients, so the "
        f"estimates may be too large and their intervals too short. {_REMEDY}"
    )
    return [Note(text, UnstableEstimateWarning)]
