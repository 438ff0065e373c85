"""What a criterion needs of a generalised linear model: its design effect, and any separation."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.dense import cholesky, occupied
from mepenal.linalg.matrix import FEW_COLUMNS, Matrix, combined
from mepenal.outcomes.families import RowLoss
from mepenal.selection.loss import VarianceRatios
from mepenal.selection.smooth import SmoothLoss

_ROWS_PER_COLUMN = 5


class GLMLoss(SmoothLoss):
    """An outcome's loss, with the variance of its score under the sampling design."""

    def eigenvalues(self, coef: Floats) -> Floats:
        curvature = self.mean(self.outcome.loss(self.predictor(coef)).curvature)
        return np.full(len(self.basis.blocks.weights), curvature)

    def separating(self, coordinates: Ints, coef: Floats) -> Ints:
        fixed = coef.copy()
        fixed[coordinates] = 0.0
        loss = GLMLoss(self.basis, replace(self.outcome, offset=self.predictor(fixed)), self.matrix)
        runaway = loss.minimize(coordinates, self.origin()[coordinates]).runaway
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
    def full_factor(self) -> Floats | None:
        rows, outcome = self.full_rows, self.outcome
        hessian = outcome.hessian(rows, outcome.swept(rows, self.matrix), self.weights, rough=True)
        return cholesky(hessian / self.nobs)

    def first_stage_share(self, values: Matrix, rows: RowLoss, coef: Floats) -> Matrix | None:
        """Return what a first stage adds to the rows' scores along some directions, if any.

        `values` holds the rows of those directions, and `rows` is the loss at `coef`.
        """
        return None

    def score_covariance(self) -> Floats:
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
