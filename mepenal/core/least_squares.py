"""The Gaussian loss, with or without a first stage, and the equations that it gives."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.core.basis import Basis
from mepenal.core.linalg import squared_norms
from mepenal.core.loss import VarianceRatios
from mepenal.core.quadratic import Gram, Quadratic
from mepenal.core.rows import Tile
from mepenal.core.sandwich import Meat

# Cross-products resolve a residual sum of squares only to this share of the total.
_PERFECT_FIT = 1e-13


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
        residuals = [residual_combinations(basis, self.outcome, params)]
        projections = () if stage is None else stage.projections
        if stage is not None:
            residuals += [
                stage.residuals[:, p.targets] @ params[stage.columns[p.targets]]
                for p in projections
            ]
        multipliers = np.concatenate(residuals, axis=1)

        # Each column times each residual is squared first, and mapped to coordinates after.
        def products(tile: Tile) -> Floats:
            values = tile.values
            errors = values @ multipliers
            if tile.weights is not None:
                errors *= tile.weights[:, None]
            parts = [
                values[:, p.predictors] * errors[:, [i + 1]] for i, p in enumerate(projections)
            ]
            values *= errors[:, :1]
            values = np.concatenate([values, *parts], axis=1)
            return values.T @ values

        squares = sample.rows.reduce(products, None, sample.shift) / self.nobs
        columns = basis.standardize(sample.root)
        maps = [p.upper @ (p.basis.T @ columns) for p in projections]

        def to_coordinates(values: Floats) -> Floats:
            result = basis.standardize(values[:, : sample.width])
            return result - values[:, sample.width :] @ np.concatenate(maps) if maps else result

        return to_coordinates(to_coordinates(squares).T)

    def variance_ratios(self, directions: Floats, coefs: Floats) -> VarianceRatios:
        basis, sample = self.basis, self.basis.sample
        equations = linear_equations(basis, self.outcome, directions, basis.params(coefs).T)
        direction = equations[0]
        residual = residual_combinations(basis, self.outcome, basis.params(coefs).T)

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
        outside = multipliers.any(axis=1)
        outside[stage.projections[0].predictors] = False
        if len(stage.projections) == 1 and not outside.any():
            # The multipliers are their own projection, which leaves the structural residual.
            equations[1] -= stage.residuals @ params[stage.columns]
            return equations
        values = sample.values(multipliers)
        for projection in stage.projections:
            slopes = params[stage.columns[projection.targets]]
            passed_on = stage.residuals[:, projection.targets] @ slopes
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
    squares = sum((a.T @ b) * (e.T @ f) for a, e in pairs for b, f in pairs)
    spare = max(sample.nobs - basis.width, 1)
    return Meat.expected(squares * sample.nobs**2 / spare, sample.nobs)
