"""The least-squares loss and its scores, with or without a first stage."""

from functools import partial
from typing import Any

import numpy as np

from mepenal.least_squares.first_stage import Projection
from mepenal.least_squares.moments import sum_of_products
from mepenal.least_squares.rows import Rows
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.dense import squared_norms
from mepenal.linalg.products import Scaled
from mepenal.sampling.design import Sampling
from mepenal.sampling.meat import Meat
from mepenal.selection.basis import Basis
from mepenal.selection.loss import VarianceRatios
from mepenal.selection.quadratic import Gram, Quadratic
from mepenal.variance.equations import Equations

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
        root, target = basis.sample.root, basis.sample.root[:, outcome]
        if 2 * basis.width < basis.sample.width:
            linear = target @ basis.root_rows(np.arange(basis.width))
        else:
            linear = basis.standardize(target @ root)
        gram = Gram.of(basis) if gram is None else gram
        super().__init__(basis, gram, linear, float(target @ target))
        self.outcome = outcome

    def deviances(self, squares: Floats) -> Floats:
        return self.nobs * np.maximum(squares, _PERFECT_FIT * self.total + 1e-300)

    def score_covariance(self) -> Floats:
        params = self.basis.params(self.full_fit.coefs[0])  # A design effect needs few digits.
        meat = _meat(self.basis, self.outcome, params[:, None], np.float32, self.sampling.by_row())
        return meat.squares / self.nobs

    def variance_ratios(self, used: Ints, directions: Floats, coefs: Floats) -> VarianceRatios:
        basis, outcome = self.basis, self.outcome
        if self.gram.matrix is None:
            basis, columns = basis.narrowed(used, outcome)
            outcome = int(columns.searchsorted(outcome))
        else:
            directions, coefs = directions @ basis.units(used), coefs @ basis.units(used)
        sample, params = basis.sample, basis.params(coefs).T
        equations = _score_factors(basis, outcome, directions, params)
        direction, residual = equations[0], residual_combinations(basis, outcome, params)

        curvatures = squared_norms(sample.values(direction))
        if self.sampling.n_clusters:
            average = np.broadcast_to(squared_norms(sample.values(residual)), len(directions))
            total = sample.meat(equations, diagonal=True) / self.nobs / curvatures
            return VarianceRatios(average, total, total)

        def scores(residuals: Floats, *values: Floats) -> Floats:
            own = [np.broadcast_to(residuals, values[0].shape), values[0] * residuals]
            return np.concatenate([*own, sum_of_products(*values)], axis=1)

        variances = sample.meat([residual, *equations], scores, diagonal=True) / self.nobs
        average, own, total = variances.reshape(3, -1)
        return VarianceRatios(average, own / curvatures, total / curvatures)


def residual_combinations(basis: Basis, outcome: int, params: Floats) -> Floats:
    """Return the outcome less its prediction, for each column of coefficients."""
    residuals = -params if basis.stage is None else -basis.stage.substitute(params)
    residuals[outcome] += 1.0
    return residuals


def _score_factors(basis: Basis, outcome: int, directions: Floats, params: Floats) -> list[Floats]:
    """Return the rows' scores along some directions, as alternate multipliers and residuals.

    The first pair is the loss's own score. Each further pair is a first stage's share (Xue 2020,
    Theorem 2): minus the multiplier projected on that stage's predictors, times the error that
    the stage passes on to the outcome.
    """
    sample, multipliers = basis.sample, basis.combinations(directions)
    residual, shares = _residuals(basis, outcome, params)
    equations = [multipliers, residual]
    for projection, error in shares:
        equations += [projection.project(sample.values(multipliers), sample.width), -error]
    return equations


def linear_equations(basis: Basis, outcome: int, params: Floats) -> Equations:
    """Return the normal equations of an orthonormal basis, with any first stage's share."""
    sample, params = basis.sample, params[:, None]

    def expected() -> Floats:
        factors = _score_factors(basis, outcome, np.eye(basis.width), params)
        values = [sample.values(part) for part in factors]
        pairs = list(zip(values[::2], values[1::2], strict=True))
        squares = np.sum([(a.T @ b) * (e.T @ f) for a, e in pairs for b, f in pairs], axis=0)
        return squares * sample.nobs**2 / sample.spare(basis.width)

    meat = partial(_meat, basis, outcome, params, np.float64)
    return Equations(sample.nobs * np.eye(basis.width), meat, expected)


def _meat(basis: Basis, outcome: int, params: Floats, dtype: Any, sampling: Sampling) -> Meat:
    """Gather the scores of every coordinate; `dtype` is the least precision that they need."""
    sample = basis.sample
    large = sample.nobs * sample.width**2 > _LITTLE_WORK and 2 * basis.width > sample.width
    if large and sample.well_conditioned and not (sample.rows.is_sparse or sampling.n_clusters):
        rows = sample.rows.under(sampling)
        return Meat.of_squares(_squares_by_column(basis, rows, outcome, params, dtype))
    return sample.gather(sampling, _score_factors(basis, outcome, np.eye(basis.width), params))


def _residuals(
    basis: Basis, outcome: int, params: Floats
) -> tuple[Floats, list[tuple[Projection, Floats]]]:
    """Return the loss's residual, and each first stage with the error that it passes on."""
    stage = basis.stage
    if stage is not None and not stage.spans(basis.columns(np.ones(basis.width, dtype=bool))):
        shares = [(each, stage.passed_on(each, params)) for each in stage.projections]
        return residual_combinations(basis, outcome, params), shares
    # Multipliers that are their own projection leave just the structural residual.
    residuals = -params
    residuals[outcome] += 1.0
    return residuals, []


def _squares_by_column(
    basis: Basis, rows: Rows, outcome: int, params: Floats, dtype: Any
) -> Floats:
    """Square the columns' own scores, and map only the sum to coordinates: a third of the work."""
    sample, (residual, shares) = basis.sample, _residuals(basis, outcome, params)
    scales = 1 / (sample.spread * sample.spread[outcome])  # Single precision has a short range.
    parts, projected = [Scaled(np.arange(sample.width), scales, residual[:, 0])], []
    for projection, error in shares:
        parts.append(Scaled(projection.predictors, scales[projection.predictors], error[:, 0]))
        projected.append(projection.upper @ basis.standardize(projection.basis.T @ sample.root))
    units = 1 / np.concatenate([part.scales for part in parts])

    def to_coordinates(values: Floats) -> Floats:
        values = values * units
        result = basis.standardize(values[:, : sample.width])
        if projected:
            result -= values[:, sample.width :] @ np.concatenate(projected)
        return result

    return to_coordinates(to_coordinates(rows.products(sample.shift, parts, dtype).T).T)
