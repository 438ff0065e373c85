"""One unpenalised fit of some columns, in a basis where units and shifts do not matter."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from mepenal.core.arrays import Floats, Ints
from mepenal.core.basis import Basis
from mepenal.core.estimate import Note
from mepenal.core.families import Family
from mepenal.core.glm import GLMLoss
from mepenal.core.linalg import cholesky, cholesky_solve, orthonormalize
from mepenal.core.options import Options
from mepenal.core.products import weighted_products
from mepenal.design.design import Design
from mepenal.exceptions import EstimationError, IdentificationError
from mepenal.models.known.covariance import robust_covariance
from mepenal.models.known.loadings import Loadings
from mepenal.models.known.size import ErrorSize
from mepenal.models.regression import Regression

NO_VARIANCE = (
    "Once the error is taken out, the columns have no variance left in some direction. Check the "
    "size of the error, or fit fewer terms."
)


class NoNaiveFit(EstimationError):
    """Even the uncorrected model has no finite estimate."""


@dataclass
class Solution:
    """What an estimator finds for a `Problem`.

    Attributes
    ----------
    coef : ndarray
        The coefficients of the working columns.
    cov : ndarray or None
        Their covariance, if the problem's options ask for it.
    dispersion : float
        The variance of the equation's error in the Gaussian family, which gives a penalty level
        its usual meaning.
    facts, notes, extras
        As in `Estimate`.
    """

    coef: Floats
    cov: Floats | None = None
    dispersion: float = 1.0
    facts: dict[str, str] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    extras: dict[str, Any] = field(default_factory=dict)


@dataclass
class Problem:
    """The columns to fit, as working columns that are orthogonal with mean square 1.

    The intercept, if any, is the first working column, and the others are then centred.

    Attributes
    ----------
    regression, family, size
        Those of the whole fit. Its design still holds the columns that are left out.
    columns : ndarray
        The positions of the columns to fit, in order.
    start : ndarray or None
        Working coefficients near the solution, when a larger model has been fitted.
    """

    regression: Regression
    family: Family
    size: ErrorSize
    columns: Ints
    start: Floats | None = None

    def __post_init__(self) -> None:
        self.design, self.sample = self.regression.design, self.regression.sample
        self.options = self.regression.options

    @cached_property
    def whiten(self) -> Floats:
        """The upper triangular matrix that turns the shifted columns into the working ones."""
        upper = orthonormalize(self.sample.root[:, self.columns])[1]
        return upper * np.sign(upper.diagonal())

    @cached_property
    def exog(self) -> Floats:
        """The working columns as measured, of shape (n, p)."""
        shifted = self.design.exog.take(self.columns, self.sample.shift[self.columns])
        return (self.whiten.T @ shifted.T).T

    @cached_property
    def weights(self) -> Floats:
        """The sampling weights; ones if there are none."""
        return np.ones(self.design.nobs) if self.design.weights is None else self.design.weights

    @property
    def outcome(self) -> int | None:
        """The outcome's column in the sample, in the Gaussian family."""
        return self.regression.outcome if self.family.name == "gaussian" else None

    @cached_property
    def offset(self) -> Any:
        """The offset, or zero. It holds the mean of a Gaussian outcome too, given an intercept."""
        level = 0.0 if self.outcome is None else self.sample.shift[self.outcome]
        return level if self.design.offset is None else self.design.offset + level

    @cached_property
    def measured(self) -> Floats:
        """The measured values of the variables in `size`, of shape (n, k)."""
        return self.design.measured.take()

    @cached_property
    def involved(self) -> tuple[Ints, Ints]:
        """The places of the mismeasured columns in `columns`, and in the design's list of them."""
        return np.intersect1d(self.columns, self.design.mismeasured.columns, True, True)[1:]

    @cached_property
    def mixing(self) -> Floats:
        """The part of the working columns that each mismeasured column makes up."""
        return self.whiten[self.involved[0]]

    @cached_property
    def loadings(self) -> Loadings:
        """The working columns' derivative in the variables, if no term is curved."""
        return Loadings.of(self.design, self.size, self.columns, self.whiten)

    @cached_property
    def naive(self) -> Floats:
        """The coefficients that ignore the error."""
        if self.outcome is not None:
            root = self.sample.root
            return root[:, self.outcome] @ root[:, self.columns] @ self.whiten
        coef, converged = self.glm(self.exog)
        if not converged:
            raise NoNaiveFit
        return coef

    @cached_property
    def naive_cov(self) -> Floats | None:
        """Their covariance."""
        rows = self.family.loss(self.design.endog, self.exog @ self.naive + self.offset)
        curvature = weighted_products(self.exog, self.weights * rows.curvature)
        return self.sandwich(self.exog * rows.score[:, None], curvature)

    @cached_property
    def attenuation(self) -> Floats:
        """The error's part of the working columns' mean products, if no term is curved."""
        return self.loadings.total(self.weights) / self.design.nobs

    @cached_property
    def calibrated(self) -> Floats:
        """The naive fit with the attenuation undone: corrected least squares, if Gaussian."""
        factor = cholesky(np.eye(len(self.columns)) - self.attenuation)
        if factor is None:
            raise IdentificationError(NO_VARIANCE)
        return cholesky_solve(factor, self.naive)

    def glm(self, exog: Floats, start: Floats | None = None) -> tuple[Floats, bool]:
        """Fit a non-Gaussian outcome to columns like the working ones; say if that converged."""
        design = self.design
        loss = GLMLoss(self._basis, self.family, design.endog, design.offset, exog)
        minimum = loss.minimize(np.arange(exog.shape[1]), loss.origin() if start is None else start)
        return minimum.coef, minimum.converged

    @cached_property
    def _basis(self) -> Basis:
        return Basis.orthonormal(self.sample, self.columns)

    def with_options(self, options: Options) -> Problem:
        """Return the same problem under other options, with all that it has computed."""
        problem = copy.copy(self)
        problem.options = options
        return problem

    def change_at(self, values: Floats) -> Floats:
        """Return the change in the mismeasured columns at other values (..., n, k)."""
        here, listed = self.involved
        named = {name: values[..., j] for j, name in enumerate(self.size.names)}
        change = self.design.regressors_at(named)
        if len(listed) < change.shape[-1]:
            change = change[..., listed]
        change -= self.design.exog.take(self.columns[here])
        if self.design.mismeasured.nonlinear and not np.isfinite(change).all():
            place = np.nonzero(~np.isfinite(change))[-1][0]
            raise EstimationError(
                f"{self.design.names[self.columns[here[place]]]} is not defined at all the values "
                "that the error can reach. State the error of the transformed variable instead."
            )
        return change

    def residual_on_exact(self, values: Floats) -> Floats:
        """Return what the exact columns and a constant leave of a variable."""
        exact = np.delete(self.columns, self.involved[0])
        columns = self.design.exog.take(exact, self.sample.shift[exact])
        columns = columns @ orthonormalize(self.sample.root[:, exact])[1]
        values = values - self.weights @ values / len(values)
        values = values - columns @ ((self.weights * values) @ columns) / len(values)
        return values - self.weights @ values / len(values)

    def shifted(self, coef: Floats) -> Floats:
        """Convert working coefficients, along the last axis, to those of the sample's columns."""
        params = np.zeros((*coef.shape[:-1], self.sample.width))
        params[..., self.columns] = coef @ self.whiten.T
        return params

    def coordinates(self, params: Floats) -> Floats:
        """Undo `shifted`."""
        root = self.sample.root[:, self.columns]
        return params[..., self.columns] @ root.T @ (root @ self.whiten)

    def params(self, coef: Floats) -> Floats:
        """Convert working coefficients to those of all the user's columns."""
        return self.sample.unshift(self.shifted(coef)[..., : len(self.design.names)], self.outcome)

    def sandwich(self, scores: Floats, jacobian: Floats) -> Floats | None:
        """Return the covariance of the coefficients, which come first among the parameters."""
        p = len(self.columns)
        cov = robust_covariance(self.design, self.options.cov_type, scores, jacobian, p)
        return None if cov is None else cov[:p, :p]


def linear_variables(design: Design, size: ErrorSize) -> Ints:
    """Return the variable in each mismeasured column, or -1 if the column is not linear in one."""
    roles = design.mismeasured
    if roles.nonlinear is None:
        return roles.variable
    position = {"".join(name.split()): j for j, name in enumerate(size.names)}
    found = [position.get("".join(name.split()), -1) for name in roles.names]
    return np.array(found, dtype=int)[roles.variable]


def curved_terms(design: Design, size: ErrorSize) -> list[str]:
    """Name the terms that are more than one variable times something exact."""
    columns = design.mismeasured.columns[linear_variables(design, size) < 0]
    return [design.terms.names[term] for term in np.unique(design.terms.of_column[columns])]
