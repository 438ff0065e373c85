"""All the cross-products of a data set, held as a small matrix of Cholesky rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy.linalg import blas

from mepenal.exceptions import DataError
from mepenal.least_squares.factoring import GRAM_SHARE, factor_from_rows, trusted_factor
from mepenal.least_squares.rows import Rows, Tile
from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.dense import independent, occupied, orthonormalize, squared_norms
from mepenal.linalg.matrix import FEW_COLUMNS, Matrix, RowVectors, combined, read
from mepenal.linalg.table import Table
from mepenal.sampling.design import Sampling, weights_of
from mepenal.sampling.meat import Meat

# A column with less than this share of its spread, or of its size, is taken as collinear.
_COLLINEAR_SHARE = 1e-7
_ROUNDING_SHARE = 1e-14
# Products are taken among the columns, and only then combined, if no combination's terms exceed
# it by more than this factor. Their rounding error grows with its square.
_MOST_CANCELLATION = 1e4
# So small a table is kept shifted, as cutting it into tiles would cost more than the sums.
_FEW_CELLS = 2**14


@dataclass(frozen=True)
class SampleMoments:
    """Rows, centred if there is an intercept, with a square root of their cross-products.

    Least squares on the columns of `root` gives what it would give on the rows. A *combination*
    is a vector, or a matrix of them, of coefficients on the centred columns: ``root @
    combination`` stands for that variable, and `meat` reads its values row by row.

    Attributes
    ----------
    rows : Rows
        The data. With an intercept, the first column holds ones.
    nobs : int
        The number of rows that count.
    intercept : bool
        Whether there is one.
    shift : ndarray
        What is subtracted from each column: its mean, or zero without an intercept.
    root : ndarray
        ``root.T @ root`` is the weighted mean of the products of the shifted columns. It is
        triangular when rows outnumber columns.
    gram : ndarray or None
        That mean itself, where it keeps enough digits.
    """

    rows: Rows
    nobs: int
    intercept: bool
    shift: Floats
    root: Floats
    gram: Floats | None = None

    @classmethod
    def of(cls, rows: Rows, intercept: bool, nobs: int | None = None) -> SampleMoments:
        """Summarise rows, in one pass if they are well conditioned; `nobs` have a weight."""
        shift, nobs = _rough_centre(rows, intercept), nobs or rows.nobs
        with np.errstate(over="ignore", invalid="ignore"):
            gram = None if rows.width >= nobs else rows.products(shift) / nobs
            sample = _centred(rows, nobs, intercept, shift, gram)
            if not np.isfinite(sample.spread).all():
                raise DataError("Some values are too large to square; rescale them below 1e150.")
        return sample

    @property
    def width(self) -> int:
        """The number of columns."""
        return len(self.shift)

    @property
    def room(self) -> int:
        """The number of rows, less the degrees of freedom of any absorbed effects."""
        return self.nobs - (self.sampling.absorbed or 0)

    def spare(self, n_params: int) -> int:
        """Return the residual degrees of freedom of a fit, and at least one."""
        return max(self.room - n_params, 1)

    @cached_property
    def spread(self) -> Floats:
        """Each column's standard deviation, or root mean square if there is no intercept."""
        return np.sqrt(squared_norms(self.root))

    @cached_property
    def well_conditioned(self) -> bool:
        """Whether no column is close to a combination of the others."""
        square = self.width < self.room and self.width == len(self.root)
        floor = GRAM_SHARE * self.spread + _ROUNDING_SHARE * np.abs(self.shift)
        return square and bool((np.abs(self.root.diagonal()) > floor).all())

    def unit(self, columns: Ints) -> Floats:
        """Return the combinations that pick out some columns."""
        combinations = np.zeros((self.width, len(columns)))
        combinations[columns, np.arange(len(columns))] = 1.0
        return combinations

    def values(self, combinations: Floats) -> Floats:
        """Return the Cholesky rows of some combinations, reading only the columns they use."""
        if self.width <= len(self.root):
            return self.root @ combinations
        used = occupied(combinations.reshape(self.width, -1).T)
        return self.root[:, used] @ combinations[used]

    def independent(self, columns: Ints, products: Flags | None = None) -> Flags:
        """Mark the columns that are neither constant nor combinations of earlier ones.

        Among as many columns as rows, only constants are left out. `products` marks
        interactions and powers, which can lie very near their factors and still mean something.
        """
        if self.well_conditioned:
            return np.ones(len(columns), dtype=bool)
        spread = self.spread[columns]
        floors = _ROUNDING_SHARE * (np.abs(self.shift[columns]) + spread)
        varies = spread > floors
        if varies.sum() >= self.room:
            return varies
        share = (
            _COLLINEAR_SHARE if products is None else np.where(products, 1e-12, _COLLINEAR_SHARE)
        )
        return independent(self.root[:, columns] * varies, floors + share * spread)

    def row_values(self, combinations: Floats) -> Floats:
        """Return some combinations row by row, for rows that are in memory."""
        used = occupied(combinations.T)
        convert = partial(combined, combinations=combinations[used])
        if self.rows.is_sparse:
            return convert(read(self.rows.table, used, self.shift[used]))
        return self.converted(convert, used, combinations.shape[1])

    def swept_leverage(self, columns: Ints) -> Floats:
        """Return each row's leverage on absorbed effects and some columns, less an intercept's."""
        assert self.rows.sweep is not None
        squares = np.zeros(self.rows.nobs)
        if len(columns):
            whiten = orthonormalize(self.root[:, columns])[1]
            squares = self.converted(
                lambda tile: squared_norms(whiten.T @ tile.T)[:, None], columns, 1
            )[:, 0]
        return self.rows.sweep.leverage + (squares - 1) * weights_of(self.rows) / self.nobs

    def converted(self, convert: Callable[[Floats], Floats], columns: Ints, width: int) -> Floats:
        """Turn some shifted columns into `width` others, a tile of rows at a time."""
        values = np.empty((width, self.rows.nobs)).T
        for rows, tile in self.rows.table.tiles(columns, self.shift[columns]):
            values[rows] = convert(tile)
        return values

    def row_matrix(self, combinations: Floats) -> Matrix:
        """Return `row_values`, but leave many combinations of sparse columns in that form."""
        if self.stays_sparse(combinations):
            used = occupied(combinations.T)
            return read(self.rows.table, used, self.shift[used]) @ combinations[used]
        return self.row_values(combinations)

    @property
    def sampling(self) -> Sampling:
        """The rows' sampling design."""
        return self.rows.sampling

    def meat(
        self,
        combinations: Sequence[Floats],
        scores: Callable[..., Floats] | None = None,
        diagonal: bool = False,
    ) -> Floats:
        """Return the variance of the weighted sum of some scores, with no small-sample factor.

        `scores` receives the values of each matrix of `combinations` on a tile of rows. The default
        is `sum_of_products`.
        """
        return self.sampling.total(self.gather(self.sampling, combinations, scores, diagonal))

    def gather(
        self,
        sampling: Sampling,
        combinations: Sequence[Floats],
        scores: Callable[..., Floats] | None = None,
        diagonal: bool = False,
    ) -> Meat:
        """Gather the scores of `meat` in one pass, under any sampling design."""
        rows = self.rows.under(sampling)
        if self.nobs * self.width <= _FEW_CELLS and isinstance(rows, Rows):
            values = [(part.T @ self._shifted).T for part in combinations]
            found = (scores or sum_of_products)(*values)
            return Meat(found, rows.weights, sampling.clusters, diagonal)
        stacked = np.concatenate(combinations, axis=1)
        used = occupied(stacked.T)
        stacked, parts, start = stacked[used], [], 0
        for part in combinations:
            parts.append(slice(start, start + part.shape[1]))
            start += part.shape[1]
        whole = scores is None and combinations[-1].shape[1] == 1
        whole = whole and all(map(self.stays_sparse, combinations[::2]))

        def tile_meat(tile: Tile) -> Meat:
            if whole and isinstance(tile.values, RowVectors):
                values = [tile.values @ stacked[:, part] for part in parts]
                values[1::2] = [residual.take() for residual in values[1::2]]
            else:
                together = combined(tile.values, stacked)
                values = [together[:, part] for part in parts]
            return Meat((scores or sum_of_products)(*values), tile.weights, tile.groups, diagonal)

        return rows.reduce(tile_meat, used, self.shift[used], whole)

    @cached_property
    def _shifted(self) -> Floats:
        return self.rows.table.take(None, self.shift).T

    def stays_sparse(self, combinations: Floats) -> bool:
        """Whether some combinations of sparse columns are best kept as `RowVectors`."""
        if combinations.shape[1] <= FEW_COLUMNS or not self.rows.is_sparse:
            return False
        terms = np.abs(combinations * self.spread[:, None]).max(axis=0)
        return (terms**2 <= _MOST_CANCELLATION**2 * squared_norms(self.values(combinations))).all()

    def unshift(self, params: Floats, outcome: int | None = None) -> Floats:
        """Convert coefficients on the first columns, along the last axis, to the user's origin.

        `outcome` is the column that they predict, if it was shifted too.
        """
        if not self.intercept:
            return params
        params = params.copy()
        params[..., 0] -= params @ self.shift[: params.shape[-1]]
        params[..., 0] += 0.0 if outcome is None else self.shift[outcome]
        return params

    def narrowed(self, columns: Ints) -> SampleMoments:
        """Copy some columns of rows that are in memory."""
        rows = replace(self.rows, table=self.rows.table.columns(columns))
        return SampleMoments(
            rows, self.nobs, self.intercept, self.shift[columns], self.root[:, columns]
        )

    def extended(self, columns: Floats) -> SampleMoments:
        """Append columns to rows that are in memory, and sweep them as the others were."""
        added, sweep = Table(self.rows.nobs, [columns]), self.rows.sweep
        added = added if sweep is None else sweep.table(added)
        table = Table(self.rows.nobs, [*self.rows.table.blocks, *added.blocks])
        return SampleMoments.of(replace(self.rows, table=table), self.intercept, self.nobs)

    def without(self, held_out: Ints) -> tuple[SampleMoments, Rows]:
        """Return the sample of the other rows, by subtraction where that is safe, and these."""
        test, nobs = self.rows.take(held_out), self.nobs - len(held_out)
        weights = weights_of(self.rows).copy()
        weights[held_out] = 0.0
        total, gram = weights.sum(), None
        if self.gram is not None and nobs > self.width:
            gram = test.products(self.shift)
            gram *= -1 / total
            gram += self.gram * (self.nobs / total)
        train = self.rows.under(replace(self.sampling, weights=weights * (nobs / total)))
        sample = _centred(train, nobs, self.intercept, self.shift, gram, self.spread**2)
        # Of a column that varies only in the held-out rows, rounding error is all that is left.
        constant = sample.spread < 100 * _ROUNDING_SHARE * self.spread
        sample.root[:, constant] = sample.spread[constant] = 0.0
        return sample, test


def _rough_centre(rows: Rows, intercept: bool) -> Floats:
    """Return values near the means, so that products of the shifted columns keep their digits."""
    if not intercept:
        return np.zeros(rows.width)
    head = rows.head(16)
    shift = head.sum(axis=0) / len(head)
    shift[0] = 0.0
    return shift


def sum_of_products(*values: Matrix) -> Matrix:
    """Multiply the first array by the second, the third by the fourth and so on, and add."""
    total = values[0] * values[1]
    for multiplier, residual in zip(values[2::2], values[3::2], strict=True):
        total += multiplier * residual
    return total


def row_products(directions: Floats, errors: Floats) -> Floats:
    """Multiply every direction by the first error, then by the second, and so on."""
    return (errors.T[:, None] * directions.T).reshape(-1, len(errors)).T


def _centred(
    rows: Rows,
    nobs: int,
    intercept: bool,
    shift: Floats,
    gram: Floats | None,
    scale: Floats | None = None,
) -> SampleMoments:
    """Move the shift to the means. The root comes from the rows unless `gram` is sound.

    `scale` holds the squares against which its rounding error counts, if not its own.
    """
    if gram is not None:
        # Sparse columns are shifted only after their products are taken.
        scale = (gram.diagonal() if scale is None else scale) + 1e-4 * shift**2
        if (root := trusted_factor(gram, scale)) is not None:
            if intercept:  # The factor's first step has centred the rest.
                means = root[0].copy()
                means[0] = root[0, 1:] = gram[0, 1:] = gram[1:, 0] = 0.0
                gram = blas.dger(-1.0, means, means, a=gram.T, overwrite_a=True).T
                shift = shift + means / root[0, 0]
            return SampleMoments(rows, nobs, intercept, shift, np.asfortranarray(root), gram)
    root = factor_from_rows(rows, shift, nobs, gram, scale)
    if not intercept:
        return SampleMoments(rows, nobs, intercept, shift, root)
    ones = root[:, :1].copy()
    centre = shift + ones[:, 0] @ root / squared_norms(ones)
    centre[0] = 0.0
    root = blas.dgemm(-1.0, ones, (centre - shift)[None], 1.0, root, overwrite_c=True)
    return SampleMoments(rows, nobs, intercept, centre, root)
