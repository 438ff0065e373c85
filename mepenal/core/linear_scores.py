"""The rows' scores in a linear model, with the first stage's share, and their sum of squares."""

from __future__ import annotations

from typing import Any

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.core.basis import Basis
from mepenal.core.first_stage import Projection
from mepenal.core.products import Scaled
from mepenal.core.sandwich import Meat

_LITTLE_WORK = 2e6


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
    sample, multipliers = basis.sample, basis.combinations(directions)
    residual, shares = _residuals(basis, outcome, params)
    equations = [multipliers, residual]
    for projection, error in shares:
        equations += [projection.project(sample.values(multipliers), sample.width), -error]
    return equations


def linear_meat(
    basis: Basis, outcome: int, params: Floats, cov_type: str, dtype: Any = np.float64
) -> Meat:
    """Square the scores of every coordinate at one vector of coefficients.

    `dtype` is the least precision that the products need.
    """
    sample, params, clustered = basis.sample, params[:, None], cov_type == "cluster"
    large = sample.nobs * sample.width**2 > _LITTLE_WORK and 2 * basis.width > sample.width
    plain = sample.well_conditioned and not sample.rows.is_sparse
    if large and plain and not clustered and cov_type != "nonrobust":
        return Meat.expected(_squares_by_column(basis, outcome, params, dtype), sample.nobs)
    equations = linear_equations(basis, outcome, np.eye(basis.width), params)
    if cov_type != "nonrobust":
        return sample.meat(equations, clustered=clustered)
    values = [sample.values(part) for part in equations]
    pairs = list(zip(values[::2], values[1::2], strict=True))
    squares = np.sum([(a.T @ b) * (e.T @ f) for a, e in pairs for b, f in pairs], axis=0)
    spare = max(sample.nobs - basis.width, 1)
    return Meat.expected(squares * sample.nobs**2 / spare, sample.nobs)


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


def _squares_by_column(basis: Basis, outcome: int, params: Floats, dtype: Any) -> Floats:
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

    return to_coordinates(to_coordinates(sample.rows.products(sample.shift, parts, dtype).T).T)
