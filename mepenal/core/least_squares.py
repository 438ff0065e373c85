"""The Gaussian loss, with or without a first stage, and the equations that it gives."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mepenal.core.arrays import Floats, Ints
from mepenal.core.basis import Basis
from mepenal.core.gram import Gram
from mepenal.core.linalg import squared_norms
from mepenal.core.loss import VarianceRatios
from mepenal.core.products import Scaled
from mepenal.core.quadratic import Quadratic
from mepenal.core.sandwich import Meat

# Cross-products resolve a residual sum of squares only to this share of the total.
_PERFECT_FIT = 1e-13
_LITTLE_WORK = 2e6


class LeastSquares(Quadratic):
    """Half the mean squared residual of one column of the sample.

    Parameters
    ----------
    basis : Basis
        The regressors.
    outcome : int
        The column to predict.
    gram : Gram, optional
        The basis's, if another outcome has it already.
    """

    profiled = True

    def __init__(self, basis: Basis, outcome: int, gram: Gram | None = None) -> None:
        root = basis.sample.root
        products = root[:, outcome] @ root
        gram = Gram.of(basis) if gram is None else gram
        super().__init__(basis, gram, basis.standardize(products), products[outcome])
        self.outcome = outcome
        self.n_groups = basis.sample.rows.n_groups

    def deviances(self, squares: Floats) -> Floats:
        return self.nobs * np.maximum(squares, _PERFECT_FIT * self.total + 1e-300)

    def score_covariance(self, coef: Floats) -> Floats:
        basis, sample, stage = self.basis, self.basis.sample, self.basis.stage
        params = basis.params(coef)[:, None]
        if not sample.well_conditioned or sample.nobs * sample.width**2 < _LITTLE_WORK:
            equations = linear_equations(basis, self.outcome, np.eye(basis.width), params)
            return sample.meat(equations, sum_of_products, clustered=False).total() / self.nobs
        # Here the columns' own scores are squared, and only the sum is mapped to coordinates.
        # A design effect needs few digits, so single precision serves, on values near one.
        residual = residual_combinations(basis, self.outcome, params)[:, 0]
        scales = 1 / (sample.spread * sample.spread[self.outcome])
        parts, projected = [Scaled(np.arange(sample.width), scales, residual)], []
        for projection in () if stage is None else stage.projections:
            assert stage is not None
            used, passed_on = projection.predictors, stage.passed_on(projection, params)
            parts.append(Scaled(used, scales[used], passed_on[:, 0]))
            projected.append(projection.upper @ basis.standardize(projection.basis.T @ sample.root))
        units = 1 / np.concatenate([part.scales for part in parts])
        squares = sample.rows.products(sample.shift, parts, np.float32)

        def to_coordinates(values: Floats) -> Floats:
            values = values * units
            result = basis.standardize(values[:, : sample.width])
            if projected:
                result -= values[:, sample.width :] @ np.concatenate(projected)
            return result

        return to_coordinates(to_coordinates(squares).T) / self.nobs

    def variance_ratios(self, used: Ints, directions: Floats, coefs: Floats) -> VarianceRatios:
        basis, outcome = self.basis, self.outcome
        if self.gram.matrix is None:
            basis, columns = basis.narrowed(used, outcome)
            outcome = int(columns.searchsorted(outcome))
        else:
            directions, coefs = directions @ basis.units(used), coefs @ basis.units(used)
        sample, params = basis.sample, basis.params(coefs).T
        equations = linear_equations(basis, outcome, directions, params)
        direction, residual = equations[0], residual_combinations(basis, outcome, params)

        def scores(residuals: Floats, *values: Floats) -> Floats:
            own = [residuals, values[0] * residuals]
            return np.concatenate([*own, sum_of_products(*values)], axis=1)

        if sample.rows.clustered:
            meat = sample.meat(equations, sum_of_products, diagonal=True)
        else:
            meat = sample.meat([residual, *equations], scores, diagonal=True)
        variances = meat.total() / self.nobs
        curvatures = squared_norms(sample.values(direction))
        if sample.rows.clustered:
            average = squared_norms(sample.values(residual))
            return VarianceRatios(average, variances / curvatures, variances / curvatures)
        average, own, total = variances.reshape(3, -1)
        return VarianceRatios(average, own / curvatures, total / curvatures)


def residual_combinations(basis: Basis, outcome: int, params: Floats) -> Floats:
    """Return the outcome less its prediction, for each column of coefficients."""
    residuals = -params if basis.stage is None else -basis.stage.substitute(params)
    residuals[outcome] += 1.0
    return residuals


def linear_equations(
    basis: Basis, outcome: int, directions: Floats, params: Floats
) -> list[Floats]:
    """Return the rows' scores along some directions, as alternate multipliers and residuals.

    The first pair is the loss's own score. Each further pair is a first stage's share (Xue 2020,
    Theorem 2): minus the multiplier projected on that stage's predictors, times the error that
    the stage passes on to the outcome.
    """
    sample, stage = basis.sample, basis.stage
    multipliers = basis.combinations(directions)
    equations = [multipliers, residual_combinations(basis, outcome, params)]
    if stage is not None:
        outside = multipliers.copy()
        outside[stage.projections[0].predictors] = 0.0
        if len(stage.projections) == 1 and not outside.any():
            # The multipliers are their own projection, which leaves the structural residual.
            equations[1] -= stage.residuals @ params[stage.columns]
            return equations
        values = sample.values(multipliers)
        for projection in stage.projections:
            passed_on = stage.passed_on(projection, params)
            equations += [projection.project(values, sample.width), -passed_on]
    return equations


def sum_of_products(*values: Floats) -> Floats:
    """Multiply the first array by the second, the third by the fourth and so on, and add."""
    total = values[0] * values[1]
    for multiplier, residual in zip(values[2::2], values[3::2], strict=True):
        total += multiplier * residual
    return total


def linear_meat(basis: Basis, equations: Sequence[Floats], robust: bool) -> Meat:
    """Square the scores of `linear_equations`, row by row or as if the errors were alike."""
    sample = basis.sample
    if robust:
        return sample.meat(equations, sum_of_products)
    values = [sample.values(part) for part in equations]
    pairs = list(zip(values[::2], values[1::2], strict=True))
    squares = np.sum([(a.T @ b) * (e.T @ f) for a, e in pairs for b, f in pairs], axis=0)
    spare = max(sample.nobs - basis.width, 1)
    return Meat.expected(squares * sample.nobs**2 / spare, sample.nobs)
