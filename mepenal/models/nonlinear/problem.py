"""The rows of one unpenalised fit, in a basis where units and shifts do not matter."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.core.differences import STEP
from mepenal.core.families import Family
from mepenal.core.matrices import Matrix, laid_out


class Point(NamedTuple):
    """All that a row's equations depend on.

    Attributes
    ----------
    eta : ndarray
        The linear predictor at the fitted first stage.
    slopes : ndarray
        Its slope in each mismeasured variable, of shape (1 or n, p).
    residuals : ndarray
        The first stage's residuals.
    nuisance : ndarray
        The parameters besides the coefficients.
    """

    eta: Floats
    slopes: Floats
    residuals: Floats
    nuisance: Floats


class Linearized(NamedTuple):
    """Estimating equations at a point.

    Attributes
    ----------
    scores : ndarray or RowVectors
        Each row's equations.
    jacobian : ndarray
        The derivative of their weighted sum in the coefficients, then the nuisances.
    by_fitted : callable
        Gives, for a variable, each row's derivative in that variable's fitted value.
    """

    scores: Matrix
    jacobian: Floats
    by_fitted: Callable[[int], Matrix]


@dataclass(frozen=True)
class Problem:
    """An outcome, the columns to fit, and the first stage behind them.

    Each mismeasured variable is in units of its first-stage residual's standard deviation.

    Attributes
    ----------
    family : Family
        The outcome's distribution given the true covariates.
    y, weights : ndarray
        The outcome and the sampling weights.
    offset : ndarray or float
        Added to the linear predictor.
    exog : ndarray or RowVectors
        The columns at the fitted first stage, standardised. The prior needs them orthonormal.
    multipliers : ndarray or RowVectors
        What multiplies the residual in the equations: `exog`, or its projection.
    residuals : ndarray
        The first stage's residuals, one column a variable.
    modifiers : ndarray
        A basis of shape (1 or n, q) for what the mismeasured variables are multiplied by.
    loadings : ndarray
        Of shape (q, p, k): the slopes are ``modifiers @ (loadings @ coef)``.
    intercept : bool
        Whether the first column holds the intercept.
    """

    family: Family
    y: Floats
    weights: Floats
    offset: Any
    exog: Matrix
    multipliers: Matrix
    residuals: Floats
    modifiers: Floats
    loadings: Floats
    intercept: bool

    @cached_property
    def correlation(self) -> Floats:
        """The covariance of the residuals, nudged so that it has an inverse."""
        products = self.residuals.T * self.weights @ self.residuals / self.weights.sum()
        return products + 1e-10 * np.eye(len(products))

    def laid_out(self) -> Problem:
        """Return the problem with its columns as arrays, which numerical derivatives need."""
        exog = laid_out(self.exog)
        multipliers = exog if self.multipliers is self.exog else laid_out(self.multipliers)
        return replace(self, exog=exog, multipliers=multipliers)

    def predictor(self, coef: Floats) -> Floats:
        """Return the linear predictor."""
        return self.exog @ coef + self.offset

    def slopes(self, coef: Floats) -> Floats:
        """Return the slope in each mismeasured variable, of shape (1 or n, p)."""
        return self.modifiers @ (self.loadings @ coef)

    def point(self, coef: Floats, nuisance: Floats) -> Point:
        """Return the rows' values at some parameters."""
        return Point(self.predictor(coef), self.slopes(coef), self.residuals, nuisance)

    def pool(self, values: Floats) -> Floats:
        """Weight the rows, and add up those that share their slopes."""
        if len(self.modifiers) == 1:
            return (self.weights @ values)[None]
        return (values.T * self.weights).T

    def in_coef(self, by_slope: Floats) -> Floats:
        """Turn pooled derivatives in the slopes, of shape (1 or n, m, p), into one (m, k)."""
        return np.einsum("qmp,qpk->mk", np.tensordot(self.modifiers.T, by_slope, 1), self.loadings)

    def linearize(
        self, equations: Callable[[Point], Floats], coef: Floats, nuisance: Floats
    ) -> Linearized:
        """Differentiate equations numerically, in as many passes as a row has inputs."""
        at = self.point(coef, nuisance)
        by_eta, by_slopes, by_nuisance = row_derivatives(equations, at)
        pooled = np.stack([self.pool(part) for part in by_slopes], axis=2)
        jacobian = np.column_stack(
            [
                by_eta.T * self.weights @ self.exog + self.in_coef(pooled),
                *(self.weights @ part for part in by_nuisance),
            ]
        )

        def by_fitted(j: int) -> Floats:
            unit = np.eye(at.slopes.shape[1])[j]
            return by_eta * at.slopes[:, [j]] - difference(equations, at, "residuals", unit)

        return Linearized(equations(at), jacobian, by_fitted)


def row_derivatives(
    function: Callable[[Point], Floats], at: Point
) -> tuple[Floats, list[Floats], list[Floats]]:
    """Return each row's derivatives in its predictor, in its slopes and in the nuisances."""
    return (
        difference(function, at, "eta"),
        [difference(function, at, "slopes", unit) for unit in np.eye(at.slopes.shape[1])],
        [difference(function, at, "nuisance", unit) for unit in np.eye(len(at.nuisance))],
    )


def difference(
    function: Callable[[Point], Floats], at: Point, name: str, unit: Any = 1.0
) -> Floats:
    """Return each row's derivative as one field of the point moves along `unit`."""
    up, down = (at._replace(**{name: getattr(at, name) + h * unit}) for h in (STEP, -STEP))
    return (function(up) - function(down)) / (2 * STEP)
