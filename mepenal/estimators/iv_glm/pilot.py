"""The loss that terms are selected on, with the latent error's share held at a first estimate."""

from dataclasses import replace
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from mepenal.estimators.iv_glm.alternation import Held, Iterate, Method
from mepenal.estimators.iv_glm.choices import Choices
from mepenal.estimators.iv_glm.iterated import Iterated
from mepenal.estimators.iv_glm.problem import StageRows
from mepenal.fitting.problem import Problem
from mepenal.linalg.arrays import Floats
from mepenal.linalg.matrix import Matrix, RowVectors, cross_products
from mepenal.outcomes.averaged import Averaged, average
from mepenal.outcomes.families import RowLoss
from mepenal.outcomes.lognormal import GammaLognormal, PoissonLognormal
from mepenal.outcomes.outcome import Outcome
from mepenal.penalties import SCAD
from mepenal.sampling.design import weights_of
from mepenal.selection.basis import Basis
from mepenal.selection.glm import GLMLoss
from mepenal.selection.loss import Minima
from mepenal.selection.options import Options
from mepenal.selection.select import has_many_columns, select
from mepenal.selection.smooth import Minimum

#: The s2 to start from. Zero would let a few large counts decide everything.
FIRST_GUESS = 1.0
# Selection hardly depends on s2, so a pilot that serves nothing else is found roughly.
_ROUGH = 0.1
_ROWS_PER_DISPERSION = 100


class StagedLoss(GLMLoss):
    """A loss on fitted columns, whose score carries the first stage's noise."""

    def __init__(self, basis: Basis, matrix: Matrix, stage: StageRows, held: Held) -> None:
        offset = held.offset if np.ndim(held.offset) else None
        super().__init__(basis, Outcome(held.family, stage.design.endog, offset), matrix)
        self.stage, self.slopes = stage, held.slopes

    def first_stage_share(self, values: Matrix, rows: RowLoss, coef: Floats) -> Matrix:
        information = self.family.information(self.predictor(coef))
        pairs = self.stage.shares(values, -information, self.slopes)
        total = reduce(add, (errors @ loadings for errors, loadings in pairs))
        return total if isinstance(values, RowVectors) else total.take()

    def score_covariance(self) -> Floats:
        # The share has a low rank, so it is never formed.
        eta, score = self.predictor(self.full_fit.coefs[0]), self.full_rows.score
        squares = weights_of(self.basis.sample.rows) ** 2
        factors = list(self.stage.shares(self.matrix, -self.family.information(eta), self.slopes))
        half = cross_products(self.matrix, squares * score**2 / 2, rough=True)
        for errors, loadings in factors:
            own = cross_products(errors, squares * score, self.matrix)
            own += sum(cross_products(errors, squares / 2, other) @ by for other, by in factors)
            half += loadings.T @ own
        return (half + half.T) / self.nobs


class Pilot(NamedTuple):
    """A first estimate, and the loss that holds its latent error."""

    loss: StagedLoss
    method: Method
    solution: Iterate
    #: The weights of the thesis's objective.
    weight: Floats | None = None
    #: The coefficients of the fit with all the columns, if there is one.
    params: Floats | None = None


def fit_pilot(problem: Problem, stage: StageRows, choices: Choices) -> Pilot:
    """Fit all the columns or, where that is unsound, those of a first selection."""
    basis, columns = problem.basis(stage.of_regressors), problem.regressors
    matrix, everything = basis.matrix(), np.arange(basis.width)
    latent = stage.latent(basis, matrix, columns)
    tolerance = _ROUGH if problem.options.refit else 1e-6

    def loss_of(family: Averaged) -> StagedLoss:
        slopes = np.zeros((1, len(stage.scale)))
        return StagedLoss(basis, matrix, stage, Held(family, latent.offset, slopes))

    minima: list[Minimum] = []

    def minimize(family: Averaged, coef: Floats, tolerance: float) -> tuple[Floats, bool]:
        hessian = minima[-1].hessian if minima else None
        minima.append(loss_of(family).minimize(everything, coef, tolerance**2, hessian))
        return minima[-1].coef, minima[-1].converged

    guess = loss_of(average(choices.family, FIRST_GUESS))
    method: Method = Iterated(latent)
    solution = method.start(guess.origin(), FIRST_GUESS)
    if not len(stage.scale):  # Every mismeasured column was left out.
        return Pilot(loss_of(average(choices.family, 0.0)), method, solution)
    if not has_many_columns(basis):
        solution = method.alternate(solution, minimize, tolerance)
    complete = solution.converged
    params = basis.params(solution.coef) if complete else None
    if not complete:
        small = _first_selection(problem, stage, guess)
        method = Iterated(stage.latent(small, small.matrix(), columns))
        solution = method.solve(method.start(np.zeros(small.width), FIRST_GUESS), prior=True)
    if choices.name != "moments" or choices.shape is not None:
        s2, method = method.mean_s2(solution), choices.method(method.problem)
        solution = method.solve(method.start(solution.coef, s2), not complete, tolerance / 100)
    weight = None
    if choices.weighting == "iterated":
        held = method.hold(solution)
        if problem.options.refit and type(method) is Iterated:
            held = held._replace(family=_for_ranking(method.family(solution.state), problem))
    else:
        objective = choices.objective(method, solution, stage)
        held, weight = objective.hold(), objective.weight
    loss = StagedLoss(basis, matrix, stage, held)
    if complete and type(method) is Iterated and type(held.family) is type(guess.family):
        deviance = np.array([2 * loss.nobs * minima[-1].value])
        loss.full_fit = Minima(solution.coef[None], deviance, np.array([True]))
    elif complete:
        loss.full_fit = loss.refit(np.ones((1, basis.width), dtype=bool), solution.coef[None])
    return Pilot(loss, method, solution, weight, params)


def _for_ranking(family: Averaged, problem: Problem) -> Averaged:
    """Return the family that ranks the candidates: the exact likelihood, if the rows are few.

    Under the log link a fit to the means rests on the largest outcomes until the rows far
    outnumber ``exp(s2) - 1``, and until then it keeps false terms and misses true ones. The
    likelihood given the instruments assumes nothing more of the measurement error.
    """
    few = problem.sample.nobs < _ROWS_PER_DISPERSION * np.expm1(min(np.mean(family.s2), 3.0))
    if family.binary or not few or not problem.design.intercept:
        return family
    if not family.counts:
        # On the log scale any shape gives the same slopes, and the design effect sets the scale.
        return GammaLognormal(family.family, family.s2, shape=2.0)
    return PoissonLognormal(family.family, family.s2)


def _first_selection(problem: Problem, stage: StageRows, loss: StagedLoss) -> Basis:
    """Return coordinates for the mismeasured columns and the others that SCAD selects."""
    if loss.basis.covers is not None:  # Ridge's coordinates mix the columns.
        basis = replace(problem, options=Options(SCAD())).basis(stage.of_regressors)
        held = Held(loss.family, stage.design.offset, loss.slopes)
        loss = StagedLoss(basis, basis.matrix(), stage, held)
    chosen = select(loss, Options(SCAD())).columns
    mismeasured = problem.regressors[~problem.is_exact[problem.regressors]]
    return stage.orthonormal(problem.independent(np.union1d(chosen, mismeasured)))
