"""Least-squares fits of mismeasured columns on instruments and exact columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mepenal.least_squares.moments import SampleMoments, row_products
from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.dense import orthonormalize, squared_norms
from mepenal.linalg.matrix import FEW_COLUMNS, Matrix, RowVectors

# The products of so many instruments and errors are squared together, in one pass over the rows.
_FEW_PRODUCTS = 64


@dataclass(frozen=True)
class Projection:
    """The span of one set of predictors, and the mismeasured columns that are fitted on it.

    Attributes
    ----------
    targets : ndarray
        Positions among the first stage's columns.
    predictors : ndarray
        Columns of the sample: the exact ones, then the instruments.
    basis : ndarray
        Orthonormal Cholesky rows for them, in that order.
    upper : ndarray
        The combinations of the predictors that give `basis`.
    loadings : ndarray
        The targets' coordinates in the part of `basis` that the instruments add.
    """

    targets: Ints
    predictors: Ints
    basis: Floats
    upper: Floats
    loadings: Floats

    def combinations(self, coordinates: Floats, width: int) -> Floats:
        """Return, over a sample's columns, the combinations with these coordinates in `basis`."""
        combinations = np.zeros((width, coordinates.shape[1]))
        combinations[self.predictors] = self.upper @ coordinates
        return combinations

    def project(self, values: Floats, width: int) -> Floats:
        """Return the combinations that best fit some Cholesky rows."""
        return self.combinations(self.basis.T @ values, width)


@dataclass(frozen=True)
class FirstStage:
    """Each mismeasured column's fit on its predictors.

    Attributes
    ----------
    sample : SampleMoments
        Its first columns are the design's regressors.
    names : sequence of str
        The names of the sample's columns.
    columns : ndarray
        The mismeasured columns.
    exact : ndarray
        The exact regressors among the predictors, the intercept included.
    instruments : ndarray
        The excluded instruments among them.
    projections : tuple of Projection
        One, unless each bracket keeps its own instruments.
    fitted : ndarray
        For each mismeasured column, the combination of the sample's columns that fits it.
    """

    sample: SampleMoments
    names: Sequence[str]
    columns: Ints
    exact: Ints
    instruments: Ints
    projections: tuple[Projection, ...]
    fitted: Floats

    @classmethod
    def fit(
        cls,
        sample: SampleMoments,
        names: Sequence[str],
        columns: Ints,
        exact: Ints,
        instruments: Ints,
        own: Flags | None = None,
    ) -> FirstStage:
        """Regress `columns` on the others; `own` marks each one's instruments if they differ."""
        parts = [(np.arange(len(columns)), instruments)]
        if own is not None:
            parts = [
                ((own == row).all(axis=1).nonzero()[0], instruments[row])
                for row in np.unique(own, axis=0)
            ]
        fitted = np.empty((sample.width, len(columns)))
        projections = []
        for targets, excluded in parts:
            predictors = np.concatenate([exact, excluded])
            basis, upper = orthonormalize(sample.root[:, predictors])
            coordinates = basis.T @ sample.root[:, columns[targets]]
            projection = Projection(targets, predictors, basis, upper, coordinates[len(exact) :])
            fitted[:, targets] = projection.combinations(coordinates, sample.width)
            projections.append(projection)
        return cls(sample, names, columns, exact, instruments, tuple(projections), fitted)

    @cached_property
    def residuals(self) -> Floats:
        """The combinations that give each measured column less its fit."""
        return self.sample.unit(self.columns) - self.fitted

    @cached_property
    def values(self) -> Floats:
        """The Cholesky rows of the fitted columns."""
        return self.sample.values(self.fitted)

    @cached_property
    def spread(self) -> Floats:
        """The spread of each fitted column."""
        return np.sqrt(squared_norms(self.values))

    @property
    def params(self) -> Floats:
        """The coefficients in the user's units: a row for each column of the sample."""
        params = self.sample.unshift(self.fitted.T).T.copy()
        params[0] += self.sample.shift[self.columns]
        return params

    def instrument_meats(self, index: int, contrasts: Floats) -> Iterator[Floats]:
        """Yield the meat of a projection's instruments times each contrast of its errors."""
        if (joint := self._joint_meats[index]) is not None:
            return iter(np.einsum("sitj,sc,tc->cij", joint, contrasts, contrasts))
        directions = instrument_directions(self, index)
        errors = self.residuals[:, self.projections[index].targets] @ contrasts
        return (self.sample.meat([directions, error[:, None]]) for error in errors.T)

    @cached_property
    def _joint_meats(self) -> list[Floats | None]:
        """By error, direction, error and direction; None for a projection that has too many."""
        meats: list[Floats | None] = [None] * len(self.projections)
        for index, each in enumerate(self.projections):
            if each.loadings.size <= _FEW_PRODUCTS:
                parts = instrument_directions(self, index), self.residuals[:, each.targets]
                meats[index] = self.sample.meat(parts, row_products).reshape(
                    2 * each.loadings.T.shape
                )
        return meats

    def narrowed(self, sample: SampleMoments, columns: Ints) -> FirstStage:
        """Return the same fits over a sample that holds only some of the columns, in order."""
        place, names = columns.searchsorted, [self.names[column] for column in columns]
        projections = tuple(replace(p, predictors=place(p.predictors)) for p in self.projections)
        roles = (place(self.columns), place(self.exact), place(self.instruments))
        return FirstStage(sample, names, *roles, projections, self.fitted[columns])

    def fitted_rows(self, position: int) -> Floats:
        """Return one column's fit on each row, in the user's units."""
        shifted = self.sample.row_values(self.fitted[:, [position]])[:, 0]
        return shifted + self.sample.shift[self.columns[position]]

    def spans(self, columns: Ints) -> bool:
        """Whether some regressors, once fitted, are combinations of one set of predictors."""
        inside = {*self.columns.tolist(), *self.projections[0].predictors.tolist()}
        return len(self.projections) == 1 and inside.issuperset(columns.tolist())

    def passed_on(self, projection: Projection, params: Floats) -> Floats:
        """Return the error that one projection's residuals give each column of coefficients."""
        return self.residuals[:, projection.targets] @ params[self.columns[projection.targets]]

    def substitute(self, combinations: Floats) -> Floats:
        """Put the fits in place of the measured columns, in combinations of the regressors."""
        return combinations - self.residuals.dot(combinations.take(self.columns, axis=0))


def instrument_directions(stage: FirstStage, index: int = 0) -> Floats:
    """Return combinations that span the instruments, orthonormal and free of the exact columns."""
    projection = stage.projections[index]
    coordinates = np.eye(len(projection.predictors))[:, len(stage.exact) :]
    return projection.combinations(coordinates, stage.sample.width)


@dataclass(frozen=True)
class SharedRows:
    """A sample's rows, of which both stages take many combinations.

    Turning sums over the rows is much quicker than turning the rows, if it loses no digits.
    """

    sample: SampleMoments

    def combined(self, combinations: Floats) -> Matrix:
        """Return some combinations of the sample's first columns, row by row."""
        sample = self.sample
        combinations = np.pad(combinations, [(0, sample.width - len(combinations)), (0, 0)])
        many = combinations.shape[1] > max(FEW_COLUMNS, sample.width / 2)
        if many and sample.well_conditioned and not sample.rows.is_sparse:
            return self._shifted @ combinations
        return sample.row_matrix(combinations)

    @cached_property
    def _shifted(self) -> RowVectors:
        return RowVectors.of(self.sample.rows.table.take(None, self.sample.shift))
