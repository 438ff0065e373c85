"""An outcome's values with their distribution: all that an estimator may ask about it."""

from dataclasses import dataclass, replace

import numpy as np

from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.matrix import Matrix, RowVectors, cross_products
from mepenal.outcomes.families import Family, RowLoss


@dataclass(frozen=True)
class Outcome:
    """A family bound to the rows' outcomes.

    An outcome whose rows are not independent given the linear predictor overrides all that
    takes columns.

    Attributes
    ----------
    family : Family
        The distribution and its link.
    endog : ndarray
        The values.
    offset : ndarray or None
        Added to the linear predictor.
    """

    family: Family
    endog: Floats
    offset: Floats | None = None

    @property
    def classes(self) -> Floats | None:
        """Marks the rows that folds should share evenly, if there are such."""
        return self.endog if self.family.binary else None

    @property
    def n_events(self) -> int | None:
        """The number of events, where that is the sample size and the rows are not."""
        return None

    def weighted(self, weights: Floats | None) -> Outcome:
        """Return the outcome under other weights, should a row's loss depend on them."""
        return self

    def capacity(self, nobs: int) -> float:
        """Return how many columns an unpenalised fit can have and still give honest intervals."""
        if self.family.binary:
            return min(self.endog.sum(), nobs - self.endog.sum()) / 5
        return nobs / (2 if self.family.linear else 10)

    def take(self, rows: Ints) -> Outcome:
        """Keep the rows at some positions."""
        offset = None if self.offset is None else self.offset[rows]
        return replace(self, family=self.family.rows(rows), endog=self.endog[rows], offset=offset)

    def predictor(self, values: Floats) -> Floats:
        """Add the offset to the columns' part of the linear predictor."""
        return values if self.offset is None else values + self.offset

    def null_predictor(self, weights: Floats | None) -> float:
        """Return a constant that, with the offset, nearly fits the mean."""
        mean = np.maximum(np.average(self.endog, weights=weights), 1e-10) * (1 - 1e-10)
        offset = 0.0 if self.offset is None else np.average(self.offset, weights=weights)
        return self.family.predictor(mean) - offset

    def loss(self, eta: Floats) -> RowLoss:
        """Return each row's loss and its derivatives; `eta` includes the offset."""
        return self.family.loss(self.endog, eta)

    def least_loss(self) -> Floats:
        """Return each row's loss at a perfect fit."""
        return self.family.least_loss(self.endog)

    def swept(self, rows: RowLoss, exog: Matrix) -> Matrix:
        """Return what absorbed effects leave of some columns. The methods below take the result."""
        return exog

    def hessian(
        self, rows: RowLoss, exog: Matrix, weights: Floats | None, *, rough: bool = False
    ) -> Floats:
        """Return the second derivatives of the summed loss in the coefficients of some columns."""
        curvature = rows.curvature if weights is None else weights * rows.curvature
        return cross_products(exog, curvature, rough=rough)

    def curvatures(self, rows: RowLoss, exog: Matrix, weights: Floats | None) -> Floats:
        """Return the diagonal of `hessian`."""
        curvature = np.maximum(rows.curvature if weights is None else weights * rows.curvature, 0)
        if isinstance(exog, RowVectors):
            return exog.products(curvature).diagonal()
        return np.einsum("i,ij,ij->j", curvature, exog, exog)

    def score_products(self, rows: RowLoss, exog: Matrix, weights: Floats | None) -> Floats:
        """Return the summed products of the weighted `scores`, to a few digits."""
        score = rows.score if weights is None else weights * rows.score
        return cross_products(exog, score**2, rough=True)

    def scores(self, rows: RowLoss, exog: Matrix) -> Matrix:
        """Return each row's unweighted score for those coefficients."""
        return exog * rows.score[:, None]

    def information(self, eta: Floats, exog: Matrix, weights: Floats) -> tuple[Floats, float]:
        """Return the expected Hessian, and Pearson's estimate of the dispersion if there is one."""
        information, dispersion = self.family.information(eta), 1.0
        if self.family.has_dispersion:
            pearson = weights @ (self.loss(eta).score ** 2 / information)
            dispersion = pearson / max(len(eta) - exog.shape[1], 1)
        return cross_products(exog, weights * information), dispersion

    def separated_by(self, values: Floats) -> Flags:
        """Mark the columns whose values among events and among the other rows do not overlap."""
        ones, zeros = values[self.endog > 0], values[self.endog <= 0]
        if not len(zeros):
            return np.zeros(values.shape[1], dtype=bool)
        apart = (ones.min(axis=0) >= zeros.max(axis=0)) | (ones.max(axis=0) <= zeros.min(axis=0))
        return apart | (ones.min(axis=0) == ones.max(axis=0))
