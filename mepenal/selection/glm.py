"""The loss of a generalised linear model."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from mepenal.least_squares.moments import SampleMoments
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.dense import cholesky, occupied
from mepenal.linalg.matrix import FEW_COLUMNS, Matrix, combined, stored_cells
from mepenal.outcomes.families import RowLoss
from mepenal.outcomes.outcome import Outcome
from mepenal.selection.basis import Basis
from mepenal.selection.loss import VarianceRatios
from mepenal.selection.smooth import EXACT, Minimum, SmoothLoss
from mepenal.solvers.newton import Point

_ROWS_PER_COLUMN = 5
# Measured: a Hessian takes as long as one evaluation for each so many numbers in a row.
_CELLS_PER_EVALUATION = 20


class GLMLoss(SmoothLoss):
    """Half the mean deviance, with the weights and clusters of the basis's sample.

    Parameters
    ----------
    basis : Basis
        The regressors.
    outcome : Outcome
        What they predict.
    matrix : ndarray or RowVectors, optional
        The standardised rows, if not ``basis.matrix()``.
    """

    def __init__(self, basis: Basis, outcome: Outcome, matrix: Matrix | None = None) -> None:
        self.basis, self.outcome = basis, outcome.weighted(basis.sample.sampling.weights)
        self.family = self.outcome.family
        self.matrix = basis.matrix() if matrix is None else matrix
        self.weights = self.sampling.weights
        self.least_effect = 1.0 if self.family.binary or self.family.survival else 0.0
        self.least_loss = self.mean(self.outcome.least_loss())
        self._gathered = (b"", np.empty((len(outcome.endog), 0)))

    @classmethod
    def of_columns(cls, sample: SampleMoments, columns: Ints, outcome: Outcome) -> GLMLoss:
        """Return the loss in orthonormal coordinates for some columns."""
        loss = cls(Basis.orthonormal(sample, columns), outcome)
        loss.products = np.eye(len(columns))
        return loss

    @cached_property
    def products(self) -> Floats:
        """The mean products of the coordinates."""
        return self.basis.products()

    def mean(self, values: Floats) -> Floats:
        """Average over the rows, with their weights."""
        return (values.sum(axis=0) if self.weights is None else self.weights @ values) / self.nobs

    def weigh(self, values: Floats) -> Floats:
        """Multiply each row's value by its weight."""
        return values if self.weights is None else self.weights * values

    def values(self, coordinates: Ints) -> Matrix:
        """Return the rows of some coordinates, given in order."""
        if len(coordinates) == self.basis.width:
            return self.matrix
        if coordinates.tobytes() != self._gathered[0]:
            self._gathered = (coordinates.tobytes(), self.matrix[:, coordinates])
        return self._gathered[1]

    def predictor(self, coef: Floats) -> Floats:
        """Return each row's linear predictor, the offset included."""
        used = coef.nonzero()[0]
        return self.outcome.predictor(self.values(used) @ coef[used])

    def at(self, coordinates: Ints, coef: Floats) -> GLMPoint:
        return GLMPoint(self, self.values(coordinates), coef)

    def origin(self) -> Floats:
        return self._origin.copy()

    def minimize(
        self,
        coordinates: Ints,
        start: Floats,
        tolerance: float = EXACT,
        hessian: Floats | None = None,
    ) -> Minimum:
        found = super().minimize(coordinates, start, tolerance, hessian)
        if self.family.survival and not found.converged and found.runaway is None:
            # The loss is convex, but hazards that run off can underflow before it is flat.
            return found._replace(runaway=found.coef)
        return found

    def first_hessian(self, coordinates: Ints, point: Point) -> Floats:
        assert isinstance(point, GLMPoint)
        if len(coordinates) < self.basis.width or point.coef[1:].any():
            return point.hessian()
        return self.mean(point.rows.curvature) * self.products

    def eigenvalues(self, coef: Floats) -> Floats:
        curvature = self.mean(self.outcome.loss(self.predictor(coef)).curvature)
        return np.full(len(self.basis.blocks.weights), curvature)

    @cached_property
    def null_value(self) -> float:
        if not (self.family.binary or self.family.survival):
            return -np.inf
        return self.at(np.arange(1), self._origin[:1]).value

    def separating(self, coordinates: Ints, coef: Floats) -> Ints:
        fixed = coef.copy()
        fixed[coordinates] = 0.0
        loss = GLMLoss(self.basis, replace(self.outcome, offset=self.predictor(fixed)), self.matrix)
        runaway = loss.minimize(coordinates, self._origin[coordinates]).runaway
        if runaway is None:
            return coordinates[:0]
        direction = np.zeros(len(coef))
        direction[coordinates] = runaway
        return self.columns_along(direction)

    def columns_along(self, direction: Floats) -> Ints:
        """Return the sample's columns, the intercept aside, that a direction moves noticeably."""
        sample = self.basis.sample
        moves = np.abs(self.basis.params(direction)) * sample.spread
        moves[: int(sample.intercept)] = 0.0
        return (moves > 1e-3 * moves.max()).nonzero()[0]

    @cached_property
    def concentrated(self) -> bool:
        return self.family.counts and self.rests_on_few(self.full_rows)

    def rests_on_few(self, rows: RowLoss) -> bool:
        """Whether the counts that carry a fit's curvature are few for its columns."""
        if not self.family.counts:
            return False
        effective = self.nobs * self.mean(rows.curvature) ** 2 / self.mean(rows.curvature**2)
        return bool(effective < _ROWS_PER_COLUMN * self.basis.width)

    @cached_property
    def design_effect(self) -> float | None:
        effect = super().design_effect
        if effect is None or not self.concentrated:
            return effect
        return max(effect, self._least_dispersion(self.full_rows))

    def _least_dispersion(self, rows: RowLoss) -> float:
        """Return a floor for counts, as those that carry a fit have residuals of all but zero."""
        if not self.family.counts:
            return 0.0
        return min(float(self.mean(rows.score**2 / np.maximum(rows.curvature, 1e-100))), 1.0)

    @cached_property
    def full_rows(self) -> RowLoss:
        """The rows' losses at the fit with all the columns."""
        return self.outcome.loss(self.predictor(self.full_fit.coefs[0]))

    @cached_property
    def full_hessian(self) -> Floats:
        """The mean second derivatives there, to a few digits."""
        columns = self.outcome.swept(self.full_rows, self.matrix)
        return self.outcome.hessian(self.full_rows, columns, self.weights, rough=True) / self.nobs

    @cached_property
    def full_factor(self) -> Floats | None:
        return cholesky(self.full_hessian)

    def first_stage_share(self, values: Matrix, rows: RowLoss, coef: Floats) -> Matrix | None:
        """Return what a first stage adds to the rows' scores along some directions, if any.

        `values` holds the rows of those directions, and `rows` is the loss at `coef`.
        """
        return None

    def score_covariance(self, coef: Floats) -> Floats:
        columns = self.outcome.swept(self.full_rows, self.matrix)
        return self.outcome.score_products(self.full_rows, columns, self.weights) / self.nobs

    def variance_ratios(self, used: Ints, directions: Floats, coefs: Floats) -> VarianceRatios:
        matrix, ratios, coef = self.values(used), [], np.zeros(self.basis.width)
        starts = np.append(0, occupied(np.diff(coefs.T)) + 1)
        for start, part in zip(starts, np.split(directions, starts[1:]), strict=True):
            coef[used] = coefs[start]
            rows, few = self.at(used, coefs[start]).rows, len(part) <= FEW_COLUMNS
            values = combined(matrix, part.T) if few else matrix @ part.T
            values = self.outcome.swept(rows, values)
            scores = self.outcome.scores(rows, values)
            share = self.first_stage_share(values, rows, coef)
            own = self.sampling.by_row().meat(scores, diagonal=True)
            scores = scores if share is None else scores + share
            total = self.sampling.meat(scores, diagonal=True)
            curvature = self.weigh(rows.curvature)
            average = (self.weigh(rows.score) ** 2).sum() / curvature.sum()
            average = max(average, self._least_dispersion(rows))
            curvatures = self.outcome.curvatures(rows, values, self.weights) + 1e-300
            ratios.append([np.full(len(part), average), own / curvatures, total / curvatures])
        return VarianceRatios(*np.concatenate(ratios, axis=1))

    @cached_property
    def _origin(self) -> Floats:
        origin = np.zeros(self.basis.width)
        if self.basis.sample.intercept:
            origin[0] = self.outcome.null_predictor(self.weights) / self.matrix[:1, :1].item()
        return origin


class GLMPoint(Point):
    """The loss at one linear predictor, with its rows."""

    def __init__(self, loss: GLMLoss, values: Matrix, coef: Floats) -> None:
        self.loss, self.values, self.coef = loss, values, coef
        self.eta = loss.outcome.predictor(values @ coef)
        self.rows = loss.outcome.loss(self.eta)
        self.value = float(loss.mean(self.rows.value) - loss.least_loss)
        self.magnitude = abs(float(loss.least_loss))
        self.hessian_cost = stored_cells(values) / len(self.eta) / _CELLS_PER_EVALUATION
        self._weighted_score = loss.weigh(self.rows.score)
        self.score = self._weighted_score @ values / loss.nobs

    @cached_property
    def swept(self) -> Matrix:
        """The columns, less any absorbed effects."""
        return self.loss.outcome.swept(self.rows, self.values)

    def hessian(self) -> Floats:
        loss = self.loss
        return loss.outcome.hessian(self.rows, self.swept, loss.weights, rough=True) / loss.nobs

    def full_score(self) -> Floats:
        return self._weighted_score @ self.loss.matrix / self.loss.nobs

    def reach(self, step: Floats) -> float:
        return np.abs(self.loss.weigh(self.values @ step)).max()
