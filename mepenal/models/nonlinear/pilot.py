"""The loss that terms are selected on, with the latent error's share held at a first estimate."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.core.averaged import Averaged, average
from mepenal.core.basis import Basis
from mepenal.core.crossvalidation import Fold
from mepenal.core.estimate import Note
from mepenal.core.families import RowLoss
from mepenal.core.glm import GLMLoss
from mepenal.core.lognormal import GammaLognormal, PoissonLognormal
from mepenal.core.loss import Fits
from mepenal.core.matrices import Matrix, combined, cross_products
from mepenal.core.options import Options
from mepenal.core.rows import weights_of
from mepenal.core.selection import Selection, has_many_columns, select
from mepenal.core.vectors import RowVectors
from mepenal.exceptions import ConvergenceWarning
from mepenal.models.first_stage import opening_stage
from mepenal.models.generalized import glm_folds
from mepenal.models.nonlinear.alternation import Held, Method, Solution
from mepenal.models.nonlinear.iterated import Iterated
from mepenal.models.nonlinear.recipe import Recipe
from mepenal.models.nonlinear.stages import Stage
from mepenal.models.regression import Regression
from mepenal.penalties import SCAD

UNSOLVED = Note(
    "The estimating equations were not solved, so these estimates mean nothing. The usual causes "
    "are weak instruments, too few events for the terms, and a few extreme outcomes.",
    ConvergenceWarning,
)
#: The s2 to start from. Zero would let a few large counts decide everything.
FIRST_GUESS = 1.0
# Selection hardly depends on s2, so a pilot that serves nothing else is found roughly.
_ROUGH = 0.1
_ROWS_PER_DISPERSION = 100


class StagedLoss(GLMLoss):
    """A loss on fitted columns, whose score carries the first stage's noise."""

    def __init__(self, basis: Basis, matrix: Matrix, stage: Stage, held: Held) -> None:
        offset = held.offset if np.ndim(held.offset) else None
        super().__init__(basis, held.family, stage.design.endog, offset, matrix)
        self.stage, self.slopes = stage, held.slopes

    def first_stage_share(self, values: Matrix, rows: RowLoss, coef: Floats) -> Matrix:
        factors = self._share_factors(values, self.predictor(coef))
        if isinstance(values, RowVectors):
            return reduce(add, (RowVectors.of(errors) @ loadings for errors, loadings in factors))
        return reduce(add, (combined(errors, loadings) for errors, loadings in factors))

    def score_covariance(self, coef: Floats) -> Floats:
        # The share has a low rank, so it is never formed.
        eta = self.predictor(coef)
        score = self.family.loss(self.endog, eta).score
        squares = weights_of(self.basis.sample.rows) ** 2
        factors = list(self._share_factors(self.matrix, eta))
        half = cross_products(self.matrix, squares * score**2 / 2)
        for errors, loadings in factors:
            own = cross_products(errors, squares * score, self.matrix)
            own += sum(cross_products(errors, squares / 2, other) @ by for other, by in factors)
            half += loadings.T @ own
        return (half + half.T) / self.nobs

    def _share_factors(self, values: Matrix, eta: Floats) -> Iterator[tuple[Matrix, Floats]]:
        """Yield pairs whose products add up to the first stage's share of the scores."""
        residuals, slopes = self.stage.residuals, self.slopes
        weights = self.weigh(self.family.information(eta)) / -self.nobs
        for targets, span in self.stage.spans:
            if len(slopes) == 1:
                parts = [(residuals[:, targets] @ slopes[0, targets], weights)]
            else:
                parts = [(residuals[:, j], weights * slopes[:, j]) for j in targets]
            for error, factor in parts:
                yield span * error[:, None], cross_products(span, factor, values)


class Pilot(NamedTuple):
    """A first estimate, and the loss that holds its latent error."""

    loss: StagedLoss
    method: Method
    solution: Solution
    #: The weights of the thesis's objective.
    weight: Floats | None = None


def choose(regression: Regression, stage: Stage, recipe: Recipe) -> tuple[Selection, Pilot]:
    """Follow the path at a pilot's s2, and choose a model."""
    pilot = fit_pilot(regression, stage, recipe)
    selection = select(pilot.loss, regression.options, lambda: _folds(regression, recipe))
    if recipe.weighting != "iterated" and len(selection.separating):
        # That objective flattens out wherever the means vanish, which is no separation.
        selection.separating = selection.separating[:0]
        selection.notes.append(UNSOLVED)
    return selection, pilot


def fit_pilot(regression: Regression, stage: Stage, recipe: Recipe) -> Pilot:
    """Fit all the columns or, where that is unsound, those of a first selection."""
    basis, columns = regression.basis(stage.of_regressors), regression.regressors
    matrix, everything = basis.matrix(), np.arange(basis.width)
    problem = stage.problem(recipe.family, basis, matrix, columns)
    tolerance = _ROUGH if regression.options.refit else 1e-6

    def loss_of(family: Averaged) -> StagedLoss:
        slopes = np.zeros((1, len(stage.scale)))
        return StagedLoss(basis, matrix, stage, Held(family, problem.offset, slopes))

    values: list[float] = []

    def minimize(family: Averaged, coef: Floats) -> tuple[Floats, bool]:
        minimum = loss_of(family).minimize(everything, coef, tolerance**2)
        values.append(minimum.value)
        return minimum.coef, minimum.converged

    guess = loss_of(average(recipe.family, FIRST_GUESS))
    method: Method = Iterated(problem)
    solution = method.start(guess.origin(), FIRST_GUESS)
    if not len(stage.scale):  # Every mismeasured column was left out.
        return Pilot(loss_of(average(recipe.family, 0.0)), method, solution)
    if not has_many_columns(basis):
        solution = method.alternate(solution, minimize, tolerance)
    complete = solution.converged
    if not complete:
        small = _first_selection(regression, stage, guess)
        method = Iterated(stage.problem(recipe.family, small, small.matrix(), columns))
        solution = method.solve(method.start(np.zeros(small.width), FIRST_GUESS), prior=True)
    if recipe.likelihood or recipe.shape is not None:
        s2, method = method.mean_s2(solution), recipe.method(method.problem)
        solution = method.solve(method.start(solution.coef, s2), not complete, tolerance / 100)
    weight = None
    if recipe.weighting == "iterated":
        held = method.hold(solution)
        if regression.options.refit and type(method) is Iterated:
            held = held._replace(family=_for_ranking(method.family(solution.state), regression))
    else:
        objective = recipe.objective(method, solution, stage)
        held, weight = objective.hold(), objective.weight
    loss = StagedLoss(basis, matrix, stage, held)
    if complete and type(method) is Iterated and type(held.family) is type(guess.family):
        deviance = np.array([2 * loss.nobs * values[-1]])
        loss.full_fit = Fits(solution.coef[None], deviance, np.array([True]))
    elif complete:
        loss.full_fit = loss.refit(np.ones((1, basis.width), dtype=bool), solution.coef[None])
    return Pilot(loss, method, solution, weight)


def _for_ranking(family: Averaged, regression: Regression) -> Averaged:
    """Return the family that ranks the candidates: the exact likelihood, if the rows are few.

    Under the log link a fit to the means rests on the largest outcomes until the rows far
    outnumber ``exp(s2) - 1``, and until then it keeps false terms and misses true ones. The
    likelihood given the instruments assumes nothing more of the measurement error.
    """
    few = regression.sample.nobs < _ROWS_PER_DISPERSION * np.expm1(min(np.mean(family.s2), 3.0))
    if family.link != "log" or not few or not regression.design.intercept:
        return family
    if family.name == "gamma":
        # On the log scale any shape gives the same slopes, and the design effect sets the scale.
        return GammaLognormal(family.family, family.s2, shape=2.0)
    return PoissonLognormal(family.family, family.s2)


def _first_selection(regression: Regression, stage: Stage, loss: StagedLoss) -> Basis:
    """Return coordinates for the mismeasured columns and the others that SCAD selects."""
    if loss.basis.covers is not None:  # Ridge's coordinates mix the columns.
        basis = replace(regression, options=Options(SCAD())).basis(stage.of_regressors)
        held = Held(loss.family, stage.design.offset, loss.slopes)
        loss = StagedLoss(basis, basis.matrix(), stage, held)
    chosen = select(loss, Options(SCAD())).columns
    mismeasured = regression.regressors[~regression.is_exact[regression.regressors]]
    return stage.orthonormal(regression.independent(np.union1d(chosen, mismeasured)))


def _folds(regression: Regression, recipe: Recipe) -> Iterator[Fold]:
    def folds(mode: str, **changes: Any) -> Iterator[Fold]:
        def train(part: Regression) -> GLMLoss:
            return fit_pilot(part, Stage(part, opening_stage(part, mode)[0], mode), recipe).loss

        options = replace(regression.options, **changes)
        return glm_folds(replace(regression, options=options), recipe.family, train)

    options, mode = regression.options, recipe.mode
    assert options.penalty is not None
    if mode == "instruments" or not options.penalty.selects or (mode == "auto" and options.refit):
        return folds(mode)
    # Needless terms would be rewarded for undoing the noise of a first stage that holds them all.
    return map(_scored_by, folds(mode), folds("auto", refit=True))


def _scored_by(fold: Fold, other: Fold) -> Fold:
    return fold._replace(
        support_error=lambda supports: other.error(other.loss.refit(supports).coefs)
    )
