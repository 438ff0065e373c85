"""One unpenalised fit of some columns, in a basis where units and shifts do not matter."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from mepenal.core.arrays import Flags, Floats, Ints
from mepenal.core.basis import Basis
from mepenal.core.estimate import Note
from mepenal.core.families import Family
from mepenal.core.glm import GLMLoss
from mepenal.core.linalg import cholesky, cholesky_solve
from mepenal.core.matrices import Matrix
from mepenal.core.options import Options
from mepenal.core.rows import weights_of
from mepenal.core.smooth import Minimum
from mepenal.core.vectors import RowVectors
from mepenal.exceptions import EstimationError, IdentificationError
from mepenal.models.known.covariance import robust_covariance
from mepenal.models.known.freedom import scaled, share_left, size_left
from mepenal.models.known.loadings import Loadings, linear_variables
from mepenal.models.known.size import ErrorSize
from mepenal.models.regression import Regression

NO_VARIANCE = (
    "Once the error is taken out, the columns have no variance left in some direction. Check the "
    "size of the error, or fit fewer terms."
)
NO_SCATTER = (
    "The measurement error accounts for all the scatter about the line, and leaves none for the "
    "equation's error."
)
# Rows that a runaway step moves by less than this share of the most have settled.
_NOTICEABLE = 1e-3
# Beyond this share, the rows that remain no longer stand for the sample.
_MOST_SEPARATED = 0.2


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

    The intercept, if any, is the first working column, up to its sign. The others are then centred.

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
    def basis(self) -> Basis:
        """The map between the working coefficients and those of the sample's shifted columns."""
        return Basis.orthonormal(self.sample, self.columns)

    @cached_property
    def whiten(self) -> Floats:
        """That map, as the matrix that turns the shifted columns into the working ones."""
        return self.basis.params(np.eye(len(self.columns)))[:, self.columns].T

    @cached_property
    def exog(self) -> Matrix:
        """The working columns as measured, of shape (n, p)."""
        return self.basis.matrix()

    @cached_property
    def weights(self) -> Floats:
        """The sampling weights; ones if there are none."""
        return weights_of(self.design)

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
    def endog(self) -> Floats:
        """The outcome, less the offset if it is Gaussian."""
        return self.design.endog if self.outcome is None else self.design.endog - self.offset

    @cached_property
    def involved(self) -> tuple[Ints, Ints]:
        """The places of the mismeasured columns in `columns`, and in the design's list of them."""
        return np.intersect1d(self.columns, self.design.mismeasured.columns, True, True)[1:]

    @cached_property
    def mixing(self) -> Floats:
        """The part of the working columns that each mismeasured column makes up."""
        return self.whiten[self.involved[0]]

    @cached_property
    def span(self) -> tuple[Floats, Floats]:
        """The factors of `mixing`: a lower triangle, times orthonormal rows."""
        columns, upper = np.linalg.qr(self.mixing.T)
        return upper.T, columns.T

    @cached_property
    def curved(self) -> bool:
        """Whether some column is more than one variable times something exact."""
        return bool((self._linear_variables < 0).any())

    @cached_property
    def variables(self) -> Ints:
        """The positions in `size` of the variables that the columns may involve."""
        return np.arange(len(self.size.names)) if self.curved else np.unique(self._linear_variables)

    @cached_property
    def error(self) -> ErrorSize:
        """The size of the error in those variables."""
        return self.size.subset(self.variables)

    @cached_property
    def measured(self) -> Floats:
        """Their measured values, of shape (k, n)."""
        return self.design.measured.take(self.variables).T

    @cached_property
    def _linear_variables(self) -> Ints:
        return linear_variables(self.design, self.size)[self.involved[1]]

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
        if not self._naive_fit.converged:
            raise NoNaiveFit
        return self._naive_fit.coef

    @cached_property
    def _naive_fit(self) -> Minimum:
        return self.glm(self.exog)

    def separated(self) -> tuple[Flags, Ints] | None:
        """Return a few rows that exact columns alone predict perfectly, and those columns."""
        if self.outcome is not None or (runaway := self._naive_fit.runaway) is None:
            return None
        loss = GLMLoss(self.basis, self.family, self.design.endog, None, self.exog)
        columns, moves = loss.columns_along(runaway), np.abs(self.exog @ runaway)
        rows = moves > _NOTICEABLE * moves.max()
        exact = len(columns) and self.regression.is_exact[columns].all()
        if self.design.intercept and abs(self.params(runaway)[0]) > _NOTICEABLE * moves.max():
            columns = np.append(0, columns)
        return (rows, columns) if exact and rows.mean() <= _MOST_SEPARATED else None

    @cached_property
    def naive_cov(self) -> Floats | None:
        """Their covariance."""
        rows = self.family.loss(self.design.endog, self.exog @ self.naive + self.offset)
        exog = RowVectors.of(self.exog)
        return self.sandwich([exog.times(rows.score)], exog.products(self.weights * rows.curvature))

    @cached_property
    def left(self) -> ErrorSize:
        """The part of `size` that a linear mean leaves to correct, if no term is curved."""
        if self.outcome is None:
            return self.size
        size = size_left(self.regression, self.size, self.columns)
        return scaled(size, share_left(self._part(size), len(self.mixing), self.design.nobs))

    @cached_property
    def attenuation(self) -> Floats:
        """Its part of the working columns' mean products."""
        return self._part(self.left)

    def _part(self, size: ErrorSize) -> Floats:
        return self.loadings.at(size.subset(self.variables)).total(self.weights) / self.design.nobs

    @cached_property
    def calibrated(self) -> Floats:
        """The naive fit with the attenuation undone: corrected least squares, if Gaussian."""
        factor = cholesky(np.eye(len(self.columns)) - self.attenuation)
        if factor is None:
            raise IdentificationError(NO_VARIANCE)
        return cholesky_solve(factor, self.naive)

    def mean_square(self, coef: Floats) -> float:
        """Return the mean squared residual of a Gaussian outcome."""
        root = self.sample.root
        residual = root[:, self.outcome] - root[:, self.columns] @ (self.whiten @ coef)
        return float(residual @ residual)

    def glm(self, exog: Matrix, start: Floats | None = None) -> Minimum:
        """Fit a non-Gaussian outcome to columns like the working ones."""
        design = self.design
        loss = GLMLoss(self.basis, self.family, design.endog, design.offset, exog)
        return loss.minimize(np.arange(exog.shape[1]), loss.origin() if start is None else start)

    def with_options(self, options: Options) -> Problem:
        """Return the same problem under other options, with all that it has computed."""
        problem = copy.copy(self)
        problem.options = options
        return problem

    def vectors(self, level: Floats | float, changes: Floats) -> RowVectors:
        """Return a multiple of each row's working columns, plus changes in the mismeasured ones."""
        return RowVectors.of(self.exog).times(level).plus(changes, self.mixing)

    def moved_products(self, level: Floats, tilt: Floats, own: Floats) -> Floats:
        """Return a weighted sum of products over changed copies of the working columns.

        It takes the sums over the copies of each row's weight, and of that times its change; and
        the sum, over the rows too, of the weight times the change's products.
        """
        half = self.vectors(level / 2, tilt).products(np.ones(1), RowVectors.of(self.exog))
        return half + half.T + self.mixing.T @ own @ self.mixing

    def change_by(self, move: Floats) -> Floats:
        """Return the change (..., c, n) in the mismeasured columns if the variables move.

        `move` has the shape (..., k, 1 or n).
        """
        design, (here, listed) = self.design, self.involved
        if not self.curved:
            change = np.empty((*move.shape[:-2], len(here), design.nobs))
            for j, variable in enumerate(self.variables.searchsorted(self._linear_variables)):
                modifier = design.mismeasured.modifiers.get(self.columns[here[j]], 1.0)
                np.multiply(move[..., variable, :], modifier, out=change[..., j, :])
            return change
        values = np.moveaxis(self.measured + move, -2, 0)
        moved = design.regressors_at(dict(zip(self.error.names, values, strict=True)))
        change = np.ascontiguousarray(moved.swapaxes(-1, -2)[..., listed, :])
        change -= design.exog.take(self.columns[here]).T
        if not np.isfinite(change).all():
            place = np.nonzero(~np.isfinite(change))[-2][0]
            raise EstimationError(
                f"{design.names[self.columns[here[place]]]} is not defined at all the values "
                "that the error can reach. State the error of the transformed variable instead."
            )
        return change

    def coordinates(self, params: Floats) -> Floats:
        """Convert coefficients on the shifted columns, along the last axis, to working ones."""
        root = self.sample.root[:, self.columns]
        return params[..., self.columns] @ root.T @ (root @ self.whiten)

    def params(self, coef: Floats) -> Floats:
        """Convert working coefficients to those of all the user's columns."""
        shifted = self.basis.params(coef)[..., : len(self.design.names)]
        return self.sample.unshift(shifted, self.outcome)

    def sandwich(self, scores: Sequence[RowVectors], jacobian: Floats) -> Floats | None:
        """Return the covariance of the coefficients, which come first among the parameters."""
        p = len(self.columns)
        cov = robust_covariance(self.design, self.options.cov_type, scores, jacobian, p)
        return None if cov is None else cov[:p, :p]
