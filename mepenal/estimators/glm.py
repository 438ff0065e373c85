"""Least squares and maximum likelihood, for columns that are taken as exact."""

from dataclasses import replace
from functools import partial

import numpy as np

from mepenal.estimators.ties import shrinkage, tie_doubts
from mepenal.exceptions import ConvergenceWarning, CovarianceWarning, Note
from mepenal.fitting.estimate import Details
from mepenal.fitting.estimator import Estimator, Solution
from mepenal.fitting.problem import Problem
from mepenal.least_squares.first_stage import FirstStage
from mepenal.least_squares.moments import SampleMoments
from mepenal.least_squares.rows import Rows
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.dense import orthonormalize
from mepenal.linalg.table import Table
from mepenal.outcomes.cox import CoxOutcome
from mepenal.sampling.design import weights_of
from mepenal.selection.basis import Basis, root_columns
from mepenal.selection.blocks import Blocks
from mepenal.selection.glm import GLMLoss
from mepenal.selection.linear import LeastSquares, linear_equations
from mepenal.selection.loss import Loss
from mepenal.selection.select import Selection
from mepenal.selection.smooth import Point
from mepenal.selection.validation import Fold, deviance_fold, partial_likelihood_fold, squares_fold
from mepenal.variance.equations import Equations
from mepenal.variance.leverage import Regressors

_FEW_COUNTS = Note(
    "A few large counts carry this fit, so its robust standard errors are too small. The "
    "default ones allow for that.",
    CovarianceWarning,
)


class OrdinaryLeastSquares(Estimator):
    """Least squares, from the cross-products alone."""

    def loss(self) -> Loss:
        return LeastSquares(self.problem.basis(), self.problem.response)

    def solve(self, columns: Ints, selection: Selection | None) -> Solution:
        return self.fitted(columns, None)

    def penalised(self, selection: Selection) -> Solution:
        return self.fitted(selection.columns, None, selection.params)

    def fold(self, held_out: Ints) -> Fold:
        train, test = self.problem.without(held_out)
        return squares_fold(LeastSquares(train.basis(), train.response), test)

    def fitted(
        self, columns: Ints, stage: FirstStage | None, params: Floats | None = None
    ) -> Solution:
        """Regress on some columns, or on their first-stage fits, unless `params` are given."""
        problem, response, span = self.problem, self.problem.response, None
        sample = problem.sample if stage is None else stage.sample
        if params is None:
            span, upper = orthonormalize(root_columns(sample, columns, stage))
            params = np.zeros(sample.width)
            params[columns] = upper @ (sample.root[:, response] @ span)

        def equations() -> Equations:
            if span is None:
                basis = Basis.orthonormal(sample, columns, stage)
            else:
                basis = Basis.dense(sample, Blocks.single(columns), stage, columns, upper)
            return problem.in_basis(linear_equations(basis, response, params), basis)

        return self.solution(columns, params, equations=equations)


class MaximumLikelihood(Estimator):
    """A generalised linear model, by Newton's method."""

    def loss(self) -> Loss:
        return GLMLoss(self.problem.basis(), self.problem.outcome)

    def solve(self, columns: Ints, selection: Selection | None) -> Solution:
        loss, sampling = self._loss_on(columns), self.problem.sampling
        start = loss.origin() if selection is None else loss.basis.coordinates(selection.params)
        minimum = loss.minimize(np.arange(len(columns)), start)
        point = loss.at(np.arange(len(columns)), minimum.coef)
        solution = self.solution(columns, loss.basis.params(minimum.coef))
        solution.converged, solution.equations = minimum.converged, partial(self._equations, point)
        adjusted = sampling.adjusts and self.problem.options.covariance and minimum.converged
        if adjusted and isinstance(loss.outcome, CoxOutcome):
            share = shrinkage(loss.outcome, point.values @ minimum.coef)
            solution.details.notes += tie_doubts(share)
            if share:
                solution.bias = lambda equations: share * equations.jacobian @ minimum.coef
        if minimum.runaway is not None:
            solution.separating = loss.columns_along(minimum.runaway)
        elif not minimum.converged:
            solution.details.notes = [Note("Newton's method did not converge.", ConvergenceWarning)]
        elif not (sampling.model_based or sampling.leverage_power) and loss.rests_on_few(
            point.rows
        ):
            solution.reviews = [lambda _: Details(notes=[_FEW_COUNTS])]
        return solution

    def penalised(self, selection: Selection) -> Solution:
        def equations() -> Equations:
            loss = self._loss_on(selection.columns)
            coef = loss.basis.coordinates(selection.params)
            return self._equations(loss.at(np.arange(len(coef)), coef))

        return self.solution(selection.columns, selection.params, equations=equations)

    def fold(self, held_out: Ints) -> Fold:
        train, test = self.problem.without(held_out)
        loss = GLMLoss(train.basis(), train.outcome)
        if isinstance(whole := self.problem.outcome, CoxOutcome):
            return partial_likelihood_fold(loss, whole, held_out)
        return deviance_fold(loss, held_out, test)

    def _loss_on(self, columns: Ints) -> GLMLoss:
        return GLMLoss(Basis.orthonormal(self.problem.sample, columns), self.problem.outcome)

    def _equations(self, point: Point) -> Equations:
        problem, outcome = self.problem, self.problem.outcome
        if problem.sampling.model_based:
            weights = weights_of(problem.sampling)
            information, dispersion = outcome.information(point.eta, point.swept, weights)
            equations = Equations(information, None, lambda: dispersion * information)
        else:
            hessian = outcome.hessian(point.rows, point.swept, problem.sampling.weights)
            equations = Equations.of_rows([outcome.scores(point.rows, point.swept)], hessian)
        row_weights = partial(outcome.family.information, point.eta)
        equations = problem.in_basis(equations, point.loss.basis, row_weights)
        if problem.design.absorbed is None:
            return equations
        # The sample's own columns were swept without the rows' weights in this fit.
        sweep = problem.design.absorbed.sweep(weights_of(problem.sampling) * row_weights() + 1e-100)
        table = Table(len(point.eta), [point.swept])
        sample = SampleMoments.of(Rows(table, problem.sampling, sweep), intercept=False)
        return replace(equations, regressors=Regressors(sample, np.eye(sample.width), row_weights))


def uncorrected_estimator(problem: Problem) -> Estimator:
    """Return the estimator that takes every column at face value."""
    return (OrdinaryLeastSquares if problem.outcome.family.linear else MaximumLikelihood)(problem)
