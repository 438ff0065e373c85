"""One unpenalised fit of some columns, in a basis where units and shifts do not matter."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from mepenal.error_size.freedom import scaled, share_left, size_left
from mepenal.error_size.loadings import Loadings
from mepenal.error_size.size import ErrorSize
from mepenal.exceptions import EstimationError, IdentificationError
from mepenal.fitting.estimate import Details
from mepenal.fitting.problem import Problem
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.dense import cholesky, cholesky_solve
from mepenal.linalg.matrix import Matrix, RowVectors
from mepenal.sampling.design import weights_of
from mepenal.selection.basis import Basis
from mepenal.selection.glm import GLMLoss
from mepenal.selection.linear import linear_equations
from mepenal.selection.smooth import Minimum
from mepenal.variance.equations import Equations
from mepenal.variance.sandwich import covariance

NO_VARIANCE = (
    "Once the error is taken out, the columns have no variance left in some direction. Check the "
    "size of the error, or fit fewer terms."
)
NO_SCATTER = (
    "The measurement error accounts for all the scatter about the line, and leaves none for the "
    "equation's error."
)


@dataclass
class Correction:
    """What an estimator finds for an `ErrorProblem`.

    Attributes
    ----------
    coef : ndarray
        The coefficients of the working columns.
    equations : callable
        Returns the equations that they solve.
    dispersion : float
        The variance of the equation's error in the Gaussian family, which gives a penalty level
        its usual meaning.
    details : Details
        What else there is to report.
    information : ndarray or None
        Each row's weight in the leverages, if not the family's information.
    fitted : callable or None
        Returns the regression of the columns that were fitted on the working ones. Leverages need
        it where the two differ, as for a reading in other units than the true value.
    differential : bool
        Whether the error may depend on the outcome, which voids the naive fit's tests.
    bias : callable or None
        Returns changes in `coef`, as columns, for the default errors to allow for.
    grouped : bool
        Whether a Cox model's tied times are fitted as intervals, which biases nothing.
    """

    coef: Floats
    equations: Callable[[], Equations]
    dispersion: float = 1.0
    details: Details = field(default_factory=Details)
    information: Floats | None = None
    fitted: Callable[[], Floats] | None = None
    differential: bool = False
    bias: Callable[[], Floats] | None = None
    grouped: bool = False

    @cached_property
    def solved(self) -> Equations:
        """The equations."""
        return self.equations()

    @cached_property
    def from_fitted(self) -> Floats:
        """The map to `coef` from the working coefficients that give the same fitted values."""
        return np.eye(len(self.coef)) if self.fitted is None else np.linalg.inv(self.fitted())

    def allowing(self, changes: Callable[[], Floats]) -> Correction:
        """Return the correction with further doubts, each a column of changes in `coef`."""
        return replace(self, equations=lambda: with_outside(self.solved, changes()))

    def scaled(self, unit: float) -> Correction:
        """Return the correction for coefficients that were found in units of this size."""

        def equations() -> Equations:
            return replace(self.solved, jacobian=self.solved.jacobian / unit)

        return replace(self, coef=unit * self.coef, equations=equations)


@dataclass
class ErrorProblem:
    """The columns to fit, as working columns that are orthogonal with mean square 1.

    The intercept, if any, is the first working column, up to its sign. The others are then centred.

    Attributes
    ----------
    whole, size
        Those of the whole fit. Its design still holds the columns that are left out.
    columns : ndarray
        The positions of the columns to fit, in order.
    start : ndarray or None
        Working coefficients near the solution, when a larger model has been fitted.
    """

    whole: Problem
    size: ErrorSize
    columns: Ints
    start: Floats | None = None

    def __post_init__(self) -> None:
        self.design, self.sample = self.whole.design, self.whole.sample
        self.options, self.family = self.whole.options, self.whole.outcome.family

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

    @cached_property
    def offset(self) -> Any:
        """The offset, or zero. It holds the mean of a Gaussian outcome too, given an intercept."""
        level = self.sample.shift[self.whole.response] if self.family.linear else 0.0
        return level if self.design.offset is None else self.design.offset + level

    @cached_property
    def endog(self) -> Floats:
        """The outcome, less the offset if it is Gaussian."""
        return self.design.endog - self.offset if self.family.linear else self.design.endog

    def predictor(self, coef: Floats) -> Floats:
        """Return the linear predictor at the readings."""
        return self.exog @ coef + self.offset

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
        return self.design.mismeasured.linear_variables[self.involved[1]]

    @cached_property
    def loadings(self) -> Loadings:
        """The working columns' derivative in the variables, if no term is curved."""
        return Loadings.of(self.design, self.size, self.columns, self.whiten)

    @cached_property
    def naive(self) -> Floats:
        """The coefficients that ignore the error."""
        if self.family.linear:
            root = self.sample.root
            return root[:, self.whole.response] @ root[:, self.columns] @ self.whiten
        if not self._naive_fit.converged:
            raise EstimationError(
                "Part of the rows has no finite fit, even without the correction."
            )
        return self._naive_fit.coef

    @property
    def has_naive_fit(self) -> bool:
        """Whether they are finite."""
        return self.family.linear or self._naive_fit.converged

    @cached_property
    def _naive_fit(self) -> Minimum:
        return self.glm(self.exog)

    @property
    def guess(self) -> Floats:
        """The `start`, or else the naive coefficients."""
        return self.naive if self.start is None else self.start

    @property
    def dispersion(self) -> float:
        """The mean squared residual of a Gaussian naive fit; 1 in other families."""
        return self.mean_square(self.naive) if self.family.linear else 1.0

    def uncorrected(self) -> Correction:
        """Return the naive fit, for columns that the error does not touch."""
        return Correction(self.naive, self.naive_equations, self.dispersion)

    def naive_equations(self) -> Equations:
        """Return the equations that the naive coefficients solve."""
        if self.family.linear:
            return linear_equations(self.basis, self.whole.response, self.basis.params(self.naive))
        outcome = self.whole.outcome
        rows = outcome.loss(self.predictor(self.naive))
        hessian = outcome.hessian(rows, self.exog, self.weights)
        return Equations.of_rows([outcome.scores(rows, self.exog)], hessian)

    @cached_property
    def left(self) -> ErrorSize:
        """The part of `size` that a linear mean leaves to correct, if no term is curved."""
        if not self.family.linear:
            return self.size
        size = size_left(self.whole, self.size, self.columns)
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
        residual = root[:, self.whole.response] - root[:, self.columns] @ (self.whiten @ coef)
        return float(residual @ residual)

    def glm(self, exog: Matrix, start: Floats | None = None) -> Minimum:
        """Fit a non-Gaussian outcome to columns like the working ones."""
        loss = GLMLoss(self.basis, self.whole.outcome, exog)
        return loss.minimize(np.arange(exog.shape[1]), loss.origin() if start is None else start)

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
        moved = design.mismeasured.columns_at(dict(zip(self.error.names, values, strict=True)))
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
        return self.whole.unshift(self.basis.params(coef))

    def in_basis(self, correction: Correction) -> Equations:
        """Return a correction's equations, with the columns that their leverages come from."""

        def information() -> Floats:
            if correction.information is not None:
                return correction.information
            return self.family.information(self.predictor(self.naive))

        by_row = None if self.family.linear and correction.information is None else information
        equations = self.whole.in_basis(correction.solved, self.basis, by_row)
        back = correction.from_fitted
        assert equations.axes is not None
        return replace(equations, jacobian=equations.jacobian @ back, axes=equations.axes @ back)

    def sandwich(self, equations: Equations) -> Floats:
        """Return the robust covariance of the solution of some equations, fit to be inverted."""
        return covariance(equations, self.whole.sampling.robust(), definite=True).matrix


def with_outside(equations: Equations, changes: Floats) -> Equations:
    """Add independent sources of error, each a column of changes in the parameters."""
    own = [] if equations.outside is None else [equations.outside]
    return replace(equations, outside=np.concatenate([*own, (equations.jacobian @ changes).T]))
