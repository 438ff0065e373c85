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
from mepenal.least_squares.factoring import trusted_factor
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

    measured, moves = _some(exog, rows), np.empty((len(rows), 0))
    if len(problem.mixing):
        moves = design.extra[TRUE + "regressors"][rows][:, problem.involved[1]]
        moves -= design.exog.take(problem.columns[problem.involved[0]])[rows]
    true = measured + np.dot(problem.mixing.T, moves.T).T
    # True values may have other units than the readings, so they get a basis of their own.
    shares = weights / weights.sum()
    gram = cross_products(true, shares)
    upper: Any = trusted_factor(gram, gram.diagonal())
    if upper is None:
        upper = np.linalg.qr(true * np.sqrt(shares)[:, None], "r")
    if len(rows) <= len(problem.columns):
        raise EstimationError(f"The {len(rows):,} validated rows are too few. {_REMEDY}")
    if (lost := np.abs(upper.diagonal()) <= 1e-7 * np.linalg.norm(upper, axis=0)).any():
        raise EstimationError(
            f"The validated rows do not vary in {problem.whole.listing(problem.columns[lost])}, "
            f"given the other columns. {_REMEDY}"
        )
    basis, outcome = combined(true, np.linalg.inv(upper)), _true_outcome(problem, rows, weights)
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
        moved = np.linalg.lstsq(measured.T @ measured, measured.T @ moves)[0]
        return np.eye(len(moved)) + moved @ problem.mixing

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
        own = _some(scores, drawn)
        centres = means_by(self._strata, own, base)
        own -= _some(centres, self._strata)
        values, vectors = np.linalg.eigh(cross_products(own, base))
        kept = values > 1e-12 * values[-1]
        whitener = vectors[:, kept] * np.sqrt(base.sum() / values[kept])
        self._whitener, self._centres = whitener, centres @ whitener
        self._own = own = combined(own, whitener)
        wanted = inside @ scores @ whitener - sizes[: len(centres)] @ self._centres

        def tilted(tilt: Floats) -> Floats:
            raw = base * np.exp(own @ tilt)
            return raw * sizes[self._strata] / np.bincount(self._strata, raw)[self._strata]

        def evaluate(tilt: Floats) -> Evaluation:
            raked = tilted(tilt)
            return wanted - raked @ own, lambda: cross_products(self._within(raked), raked)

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
        places, within = phases.sampled[phases.validated].nonzero()[0], self._within(raked)
        dual = combined(within, np.linalg.inv(cross_products(within, raked)))
        dual *= raked[:, None]
        left = _some(scores, places)
        slopes = dual.T @ left
        left -= combined(self._own, slopes)
        levels = means_by(strata, left, raked)
        leverage = np.einsum("ij,ij->i", dual, within) + raked / np.bincount(strata, raked)[strata]
        left -= _some(levels, strata)
        left *= ((self.factors[self.drawn] - 1) / np.maximum(1 - leverage, 1e-6))[:, None]
        rows = combined(self._scores, self._whitener @ slopes)
        levels -= self._centres @ slopes
        rows += levels if len(levels) == 1 else _some(levels, phases.strata)
        validated = phases.validated.nonzero()
        for column, own, added in zip(rows.T, scores.T, left.T, strict=True):
            column[validated] = own
            column[self.drawn] += added
        return rows

    def _within(self, weights: Floats) -> Floats:
        return self._own - _some(means_by(self._strata, self._own, weights), self._strata)


def _some(values: Floats, rows: Ints) -> Floats:
    """Keep some rows, column by column; the last stands for any beyond it."""
    return values.T.take(rows, 1, mode="clip").T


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
