"""The instrument score of a Cox model (Song and Wang 2014)."""

from dataclasses import replace
from functools import partial

import numpy as np

from mepenal.estimators.cox.baseline import Inflation, outcome_of
from mepenal.estimators.known.estimator import CorrectedEstimator, Corrector
from mepenal.estimators.known.problem import Correction, ErrorProblem
from mepenal.estimators.known.roots import FEW_HALVINGS, follow_root, stable_root
from mepenal.estimators.weak.review import Working, review
from mepenal.estimators.weak.strength import Strength
from mepenal.exceptions import EstimationError, IdentificationError
from mepenal.fitting.estimate import Details
from mepenal.fitting.estimator import Estimator, Solution
from mepenal.fitting.problem import Problem
from mepenal.least_squares.first_stage import FirstStage
from mepenal.least_squares.moments import SampleMoments
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.matrix import combined, laid_out
from mepenal.linalg.table import Table
from mepenal.sampling.design import weights_of
from mepenal.selection.select import Selection
from mepenal.solvers.roots import Evaluation
from mepenal.variance.equations import Equations


def instrumented_cox(problem: Problem) -> Estimator:
    """Return the estimator, which selects round its fit with all the terms."""
    roles = problem.design.mismeasured
    problem.sampling.require_robust("The instrument score is not that of a likelihood")
    if roles.modifiers or roles.nonlinear:
        raise ValueError(
            "With instruments, a Cox model needs each mismeasured term's error to have one law in "
            "all the rows, which rules out its interactions, its powers and categories. Fit "
            "subgroups one by one, or use Calibration or SIMEX."
        )
    method = Corrector(solve_instrument_score)
    estimator = method.estimator(problem)
    if isinstance(estimator, CorrectedEstimator):  # Else not even the naive fit is finite.
        estimator = _Reviewed(method, estimator.full)
    estimator.details.facts["Method"] = "instrument score"
    return estimator


class _Reviewed(CorrectedEstimator):
    """Allows for weak instruments, by the linear fit that matches the score at its root."""

    def solve(self, columns: Ints, selection: Selection | None) -> Solution:
        solution = super().solve(columns, selection)
        if (stage := solution.details.first_stage) is not None:
            working = partial(self._working, solution.params.copy())
            strength = Strength(stage, len(stage.instruments))
            solution.reviews.append(partial(review, self.problem, strength, working))
        return solution

    def _working(self, params: Floats) -> Working:
        outcome, exog = self.problem.outcome, self.problem.design.exog
        eta = outcome.predictor(exog.dot(params[: exog.width]))
        rows = outcome.loss(eta)
        return Working(eta, rows.score, rows.curvature)


def solve_instrument_score(problem: ErrorProblem) -> Correction:
    """Compare each event's first-stage fits with those of its risk set, weighted by the readings.

    The error multiplies all the hazards by one factor, which cancels. Any first stage is valid, so
    its own noise does not matter.
    """
    if not len(problem.mixing):
        return problem.uncorrected()
    outcome, exog, weights = outcome_of(problem), laid_out(problem.exog), problem.weights
    stage = _first_stage(problem.whole, problem.columns)
    residuals = stage.sample.row_values(stage.residuals)
    fitted = exog - combined(residuals, problem.mixing)

    def evaluate(share: float, coef: Floats) -> Evaluation:
        columns = exog if share == 1 else fitted + share * (exog - fitted)
        loss = outcome.loss(columns @ coef + problem.offset)
        return weights * loss.score @ fitted, partial(outcome.hessian, loss, fitted, None, columns)

    def root_at(share: float, coef: Floats, _: float) -> Floats | None:
        return stable_root(partial(evaluate, share), coef, halvings=FEW_HALVINGS)

    # The root is followed from two stages, as the readings replace the fits in the hazards.
    two_stages = problem.glm(fitted, problem.start)
    coef, reached = follow_root(root_at, two_stages.coef)
    if reached < 1 or not two_stages.converged:
        raise EstimationError(
            "The instrument score has no solution on these data. That is common when the "
            "instruments are weak, or the error is large for the number of events. If a "
            "second reading gives the error's size, use Calibration."
        )
    loss = outcome.loss(problem.predictor(coef))

    def equations() -> Equations:
        jacobian = outcome.hessian(loss, fitted, None, exog)
        return Equations.of_rows([outcome.scores(loss, fitted)], jacobian)

    # Under normal error the naive score is -N D b, which gives the factor exp(b'Db / 2).
    events, predictor = outcome.sets.events, (exog @ coef)[:, None]
    scale, naive = -0.5 / (weights @ events), weights * loss.score @ exog
    level = scale * naive @ coef
    gradient = scale * (naive - outcome.hessian(loss, predictor, None, exog)[0])
    influence = scale * (outcome.scores(loss, predictor)[:, 0] + 2 * level * events)
    inflation = Inflation.of(problem, coef, np.array([level]), gradient, influence)
    notes = inflation.doubts("If a second reading gives the error's size, try Calibration.")
    return Correction(
        coef, equations, details=Details(notes=notes, first_stage=stage, risk=inflation)
    )


def _first_stage(problem: Problem, columns: Ints) -> FirstStage:
    """Regress within the strata, as no risk set compares rows across them."""
    design, sample = problem.design, problem.sample
    assert design.follow_up is not None
    if design.follow_up.strata is not None:
        values = design.follow_up.centred(sample.rows.table.take(), weights_of(design))
        sample = SampleMoments.of(replace(sample.rows, table=Table(design.nobs, [values])), False)
    mismeasured, instruments = columns[~problem.is_exact[columns]], problem.instruments
    own = design.mismeasured.brackets
    if own is not None:
        own = own[design.mismeasured.variable[np.isin(design.mismeasured.columns, mismeasured)]]
        own = own[:, instruments - len(design.names)]
    if len(instruments) < len(mismeasured) or (own is not None and not own.any(axis=1).all()):
        raise IdentificationError(
            f"The instruments do not determine {problem.listing(mismeasured)}: too few of them "
            "vary, given the exact terms and the strata."
        )
    exact = problem.exact(columns)
    return FirstStage.fit(sample, problem.names, mismeasured, exact, instruments, own)
