"""What a first stage is: a law for each row's true values, and that law's own uncertainty."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from mepenal.core.arrays import Floats, Ints
from mepenal.models.known.problem import Problem
from mepenal.models.known.size import ErrorSize


class Part(NamedTuple):
    """One normal component, or one point, of the law of the true values given the readings.

    Attributes
    ----------
    share : float or ndarray
        Its probability, by row.
    move : ndarray
        Its mean less the readings, of shape (n, k), in standard deviations of the readings.
    cov : ndarray or None
        Its covariance in the same units, of shape (1 or n, k, k); None for a point.
    """

    share: Any
    move: Floats
    cov: Floats | None = None


class Readings:
    """The variables that a problem uses, standardised, and their regression on its exact columns.

    Attributes
    ----------
    variables : ndarray
        Their positions among all the mismeasured variables.
    values, centre, scale : ndarray
        The readings are ``centre + scale * values``.
    exact : ndarray
        A basis of the exact columns, centred and orthogonal with mean square 1.
    fitted, residual : ndarray
        The two parts of `values`.
    """

    def __init__(self, problem: Problem, variables: Ints) -> None:
        self.problem, self.variables = problem, variables
        self.weights, self.nobs = problem.weights, problem.design.nobs
        self.size = problem.size.subset(variables)
        measured = np.asfortranarray(problem.measured[:, variables])
        self.centre = self.weights @ measured / self.nobs
        measured -= self.centre
        self.scale = np.sqrt(self.weights @ measured**2 / self.nobs)
        self.values = measured / self.scale
        self.exact = _exact_basis(problem)
        slopes = (self.values.T * self.weights) @ self.exact / self.nobs
        self.fitted = (slopes @ self.exact.T).T
        self.residual = self.values - self.fitted
        #: What makes the residuals' mean square unbiased.
        self.inflation = self.nobs / max(self.nobs - self.exact.shape[1] - 1, 1)

    def error_cov(self, size: ErrorSize) -> Floats:
        """Return the error's covariance in standard units, of shape (1 or n, k, k)."""
        return size.by_row / np.outer(self.scale, self.scale)


class Stage:
    """An estimate of the law of the true values, given the readings and the exact columns.

    That law is located by a regression, and shaped by a few further parameters.

    Attributes
    ----------
    label : str
        As the summary prints it.
    params, influence : ndarray
        The further parameters. Their error is the weighted sum of the rows of `influence`.
    basis, residual : ndarray
        The regression's orthogonal regressors, with mean square 1, and its residuals.
    constant : bool
        Whether the regression has a constant besides.
    """

    label: str
    constant = False

    def __init__(self, readings: Readings) -> None:
        self.readings = readings
        self.params, self.influence = np.empty(0), np.empty((readings.nobs, 0))
        self.basis, self.residual = readings.exact, readings.residual

    def parts(self, params: Floats, size: ErrorSize, nudge: Floats) -> list[Part]:
        """Return the law, with `nudge` added to each row's fitted values in the regression."""
        raise NotImplementedError

    def estimate_cov(self, residual: Floats, inflation: float, rows: Any = 1.0) -> None:
        """Take as the parameters the covariance of residuals, which are zero outside `rows`."""
        weights = self.readings.weights
        first, second = np.triu_indices(residual.shape[1])
        products = inflation * residual[:, first] * residual[:, second]
        total = np.sum(weights * rows)
        self.params = weights @ products / total
        self.influence = (products - np.multiply.outer(rows, self.params)) / total


def symmetric(entries: Floats, k: int) -> Floats:
    """Lay out the entries of an upper triangle as a symmetric matrix."""
    matrix = np.empty((k, k))
    upper = np.triu_indices(k)
    matrix[upper] = matrix[upper[::-1]] = entries
    return matrix


def times(matrices: Floats, vectors: Floats) -> Floats:
    """Multiply (1 or n) matrices by (1 or n) vectors."""
    if len(matrices) == 1:
        return (matrices[0] @ vectors.T).T
    return np.einsum("...ij,...j->...i", matrices, vectors)


def orthonormal(columns: Floats, weights: Floats) -> Floats:
    """Return a basis of mean square 1 for well-scaled columns; dependent ones add nothing."""
    values, vectors = np.linalg.eigh((columns.T * weights) @ columns / len(columns))
    kept = values > 1e-11 * values.max(initial=0)
    return columns @ (vectors[:, kept] / np.sqrt(values[kept]))


def _exact_basis(problem: Problem) -> Floats:
    design, here = problem.design, problem.involved[0]
    exact = np.delete(np.arange(len(problem.columns)), here)[int(design.intercept) :]
    directions = np.linalg.qr(np.linalg.inv(problem.whiten)[:, exact])[0]
    basis = (directions.T @ problem.exog.T).T
    # The modifier of an interaction is known too, even if it has no term of its own.
    modifiers = design.mismeasured.modifiers
    more = [modifiers[column] for column in problem.columns[here] if column in modifiers]
    if design.intercept and not more:
        return basis
    basis = np.column_stack([basis, *((v - v.mean()) / (v.std() or 1) for v in more)])
    return orthonormal(basis - problem.weights @ basis / design.nobs, problem.weights)
