"""A family's own score, modified for Laplace error."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.core.families import RowLoss
from mepenal.core.products import weighted_products
from mepenal.core.roots import Evaluation
from mepenal.models.known.covariance import with_error
from mepenal.models.known.laplace.stencil import stencil, step_sizes
from mepenal.models.known.problem import Problem, Solution
from mepenal.models.known.roots import follow_root
from mepenal.models.known.size import ErrorSize


class ModifiedScore:
    """The gradient of the modified log-likelihood.

    Only the mismeasured columns differ between the stencil's points, so the sums over those
    points are made before any product with the other columns.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.steps = problem, step_sizes(problem.design, problem.size)

    def solve(self) -> Solution:
        """Follow the root from the naive fit."""
        problem, size, p = self.problem, self.problem.size, len(self.problem.columns)
        curved = problem.design.mismeasured.nonlinear
        attenuation = np.zeros((p, p)) if curved else problem.attenuation
        # The solver's tolerances suit coefficients near 1.
        unit = 1.0 if problem.outcome is None else problem.sample.spread[problem.outcome] or 1.0

        def evaluate(share: float, coef: Floats) -> Evaluation:
            at = size.at(share * size.params)
            total = problem.weights @ self._rows(unit * coef, at)
            return total, lambda: unit * self._curvature(unit * coef, at)

        start = None if problem.start is None else problem.start / unit
        coef = unit * follow_root(
            evaluate, problem.naive / unit, attenuation, start, "modified score"
        )
        cov, dispersion = None, 1.0
        if problem.options.covariance:
            scores = with_error(
                self._rows(coef, size),
                size,
                lambda at: problem.weights @ self._rows(coef, size.at(at)),
            )
            cov = problem.sandwich(scores, self._curvature(coef, size))
        if problem.outcome is not None:
            residual = problem.design.endog - problem.offset - problem.exog @ coef
            dispersion = problem.weights @ residual**2 / len(residual)
        return Solution(coef, cov, dispersion)

    def _points(self, coef: Floats, size: ErrorSize) -> Iterator[tuple[Floats, Floats, RowLoss]]:
        """Yield each point's weight, its change in the mismeasured columns, and the loss there."""
        problem, y, offset = self.problem, self.problem.design.endog, self.problem.offset
        if problem.outcome is not None:
            y, offset = y - offset, 0.0
        eta, slopes = problem.exog @ coef + offset, problem.mixing @ coef
        for place, weight in stencil(size, self.steps).items():
            change = self._change(place)
            yield weight, change, problem.family.loss(y, eta + np.dot(change, slopes))

    def _change(self, place: tuple[int, ...]) -> Floats:
        problem, roles = self.problem, self.problem.design.mismeasured
        move = np.multiply(place, self.steps)
        if roles.nonlinear:
            return problem.change_at(problem.measured + move)
        here, listed = problem.involved
        change = np.tile(move[roles.variable[listed], None], problem.design.nobs)
        for row, column in zip(change, problem.columns[here], strict=True):
            row *= roles.modifiers.get(column, 1.0)
        return change.T

    def _rows(self, coef: Floats, size: ErrorSize) -> Floats:
        level = pull = np.zeros(1)
        for weight, change, loss in self._points(coef, size):
            score = weight * loss.score
            level, pull = level + score, pull + score * change.T
        return (level * self.problem.exog.T + self.problem.mixing.T @ pull).T

    def _curvature(self, coef: Floats, size: ErrorSize) -> Floats:
        problem = self.problem
        level = pull = own = np.zeros(1)
        for weight, change, loss in self._points(coef, size):
            curvature = problem.weights * weight * loss.curvature
            weighted = curvature * change.T
            level, pull, own = level + curvature, pull + weighted, own + weighted @ change
        cross = problem.mixing.T @ (pull @ problem.exog)
        inner = problem.mixing.T @ own @ problem.mixing
        return weighted_products(problem.exog, level) + cross + cross.T + inner
