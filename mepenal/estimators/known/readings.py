"""The mismeasured variables, and their regression on what is known exactly."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from mepenal.error_size.freedom import leverage
from mepenal.error_size.occasions import CRITICAL_VALUE
from mepenal.error_size.size import ErrorSize
from mepenal.estimators.known.problem import NO_VARIANCE, ErrorProblem
from mepenal.exceptions import IdentificationError
from mepenal.fitting.problem import exact_offset
from mepenal.linalg.arrays import Floats
from mepenal.linalg.matrix import RowVectors

# With 60 rows of skewed readings, a square shrinks a Poisson slope by a tenth.
_ROWS_FOR_SQUARE = 300


class Readings:
    """The variables, standardised, and their regression on the exact columns.

    Attributes
    ----------
    values, centre, scale : ndarray
        The readings are ``centre + scale * values``; `values` has the shape (k, n).
    exact : RowVectors
        A basis of the exact columns, centred and orthogonal with mean square 1.
    fitted, residual : ndarray
        The two parts of `values`.
    inflation : float
        What makes the residuals' mean square unbiased.
    """

    def __init__(self, problem: ErrorProblem, exact: RowVectors | None = None) -> None:
        self.problem, self.size = problem, problem.error
        self.weights, self.nobs = problem.weights, problem.design.nobs
        self.centre = problem.measured @ self.weights / self.nobs
        self.values = problem.measured - self.centre[:, None]
        self.scale = np.sqrt(self.values**2 @ self.weights / self.nobs)
        self.values /= self.scale[:, None]
        self.exact = exact_basis(problem) if exact is None else exact
        self.fitted = projection(self.exact, self.values, self.weights)
        self.residual = self.values - self.fitted
        lost = self.exact.width + 1.0
        if problem.design.weights is not None:  # Heavy rows have more leverage, and count for more.
            lost += (self.weights - 1) @ self.leverage()
        self.inflation = self.nobs / max(self.nobs - lost, 1)
        left = self.residual**2 @ self.weights / self.nobs * self.scale**2 * self.inflation
        if not self.size.berkson and (left < self.size.params[: len(left)]).any():
            raise IdentificationError(NO_VARIANCE)

    @cached_property
    def uneven(self) -> bool:
        """Whether the residuals' variance plainly depends on the exact columns (Koenker 1981)."""
        from scipy.special import chdtrc

        squares = self.residual**2 - (self.residual**2 @ self.weights / self.nobs)[:, None]
        explained = np.sum(self.exact.total(squares * self.weights) ** 2, axis=1)
        statistics = explained / ((squares * self.weights) ** 2).sum(axis=1)
        return bool((chdtrc(self.exact.width, statistics) < chdtrc(1, CRITICAL_VALUE)).any())

    @cached_property
    def non_normal(self) -> bool:
        """Whether the residuals are plainly skewed, or heavier in the tails than normal ones."""
        shares = self.weights / self.nobs
        units = self.residual / np.sqrt(self.residual**2 @ shares)[:, None]
        skewness, excess = units**3 @ shares, (units**4 @ shares - 3).clip(0)
        return bool(np.max([skewness**2 / 6, excess**2 / 24]) > CRITICAL_VALUE * shares @ shares)

    def further_predictors(self, columns: Mapping[str, Floats], rows: int) -> dict[str, Floats]:
        """Return what the regression in so many `rows` needs besides the readings, from `columns`.

        The slope on a reading is steeper where the true values vary more, and in the long tail of
        skewed ones. A straight line would pass that off as an interaction, a curve or an effect.
        """
        problem, roles = self.problem, self.problem.design.mismeasured
        names = (problem.design.names[c] for c in np.intersect1d(problem.columns, roles.columns))
        found = {name: columns[name] for name in names if name not in self.size.names}
        steep = not (problem.family.linear or problem.family.binary)
        doubted = (steep or problem.curved) and self.non_normal
        for j, name in enumerate(self.size.names if doubted else ()):
            gap = columns[name] - self.centre[j]
            # A square alone bends too much in the tails, which few rows cannot hold in place.
            bends = [(f"{name} bent", np.hypot(gap, self.scale[j])), (f"{name} squared", gap**2)]
            wanted = 1 if problem.curved or rows < _ROWS_FOR_SQUARE else 2
            room = len(np.unique(problem.measured[j])) - 2 - len(found)
            found.update(bends[: max(min(wanted, room), 0)])
        return found

    @cached_property
    def columns(self) -> dict[str, Floats]:
        """The mismeasured columns and the readings, by name."""
        design = self.problem.design
        own = design.mismeasured.columns
        found = zip((design.names[column] for column in own), design.exog.take(own).T, strict=True)
        return dict(found) | dict(zip(self.size.names, self.problem.measured, strict=True))

    def leverage(self) -> Floats:
        """Return each row's leverage on the exact columns."""
        regression, design = self.problem.whole, self.problem.design
        own = leverage(regression, regression.exact(self.problem.columns))(design)
        return own + design.intercept * self.weights / self.nobs

    def standard(self, size: ErrorSize) -> ErrorSize:
        """Return the size of an error in standard deviations of the readings."""
        return size.at(size.params / self.scale[size.first] / self.scale[size.second])


def projection(basis: RowVectors, values: Floats, weights: Floats) -> Floats:
    """Return the fit to each row of `values`, on columns that `orthonormal` would leave alone."""
    return (basis @ (basis.total(values * weights).T / len(weights))).take().T


def orthonormal(columns: RowVectors, weights: Floats) -> RowVectors:
    """Return a basis of mean square 1 for well-scaled columns; dependent ones add nothing."""
    values, vectors = np.linalg.eigh(columns.products(weights) / len(weights))
    kept = values > 1e-11 * values.max(initial=0)
    return columns @ (vectors[:, kept] / np.sqrt(values[kept]))


def exact_basis(problem: ErrorProblem) -> RowVectors:
    """Return a centred orthonormal basis of what is known exactly."""
    design, here, weights = problem.design, problem.involved[0], problem.weights
    exact = np.delete(np.arange(len(problem.columns)), here)[int(design.intercept) :]
    basis = RowVectors.of(problem.exog) @ np.linalg.qr(np.linalg.inv(problem.whiten)[:, exact])[0]
    # The modifier of an interaction is known too, even if it has no term of its own.
    modifiers = design.mismeasured.modifiers
    more = [modifiers[column] for column in problem.columns[here] if column in modifiers]
    if (offset := exact_offset(design, problem.family)) is not None:
        more.append(offset)
    if design.intercept and not more:
        return basis
    if more:
        basis = basis.beside(np.array([(v - v.mean()) / (v.std() or 1) for v in more]))
    return centred_basis(basis, weights)


def centred_basis(columns: RowVectors, weights: Floats) -> RowVectors:
    """Return the `orthonormal` basis of some columns less their means."""
    centre = columns.total(weights) / len(weights)
    return orthonormal(columns.plus(-np.ones((1, 1)), centre[None]), weights)
