"""The hat matrix of a fit's columns, one row or cluster at a time."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mepenal.least_squares.moments import SampleMoments
from mepenal.least_squares.rows import Rows, Tile
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.dense import cholesky, invert_upper, occupied
from mepenal.linalg.matrix import (
    FEW_COLUMNS,
    Matrix,
    RowVectors,
    combined,
    concatenated,
    cross_products,
    laid_out,
    read,
    row_squares,
    rows_of,
    stored_cells,
)
from mepenal.sampling.design import Sampling, weights_of
from mepenal.sampling.meat import Meat
from mepenal.variance.covariance import NO_RESIDUAL, NoCovariance

#: Where no unit's leverage is higher, the jackknife is within about 1% of the plain sandwich.
NEGLIGIBLE = 0.005
#: Where no unit has more leverage in some direction, the jackknife adds under 4% to its variance.
MILD = 0.02
# A unit with less leverage is taken to have none, so at most 10,000 for each column are held.
_SLIGHT = 1e-4
_NO_LENGTH = _SLIGHT**3
# Rotation fills a cluster's sparse rows in, so it pays only with this many columns for each.
_WIDE = 40
# Clusters are rotated in batches of about this many numbers.
_BATCH_CELLS = 2**18
# A tile of this many stays in the second-level cache.
_TILE_CELLS = 2**16
# A Cholesky factor whose pivots differ by more than this has lost digits that 1 - h needs.
_ILL_CONDITIONED = 100.0
# The effects' share is approximate, so it never makes a row one that the jackknife finds heavy.
_MOST_WITH_EFFECTS = 0.89
# Few rows have a squared length of so many times the mean.
_LONG_ROW = 4


class Units(NamedTuple):
    """Rows or clusters, each rotated so that its block of the hat matrix is diagonal.

    Attributes
    ----------
    rows : ndarray or RowVectors
        The rotated rows of the orthonormal columns.
    leverages : ndarray
        Their squared lengths, which are that diagonal.
    starts : ndarray
        Each unit's first row.
    codes : ndarray or None
        Each unit's cluster; None if the units are single rows.
    """

    rows: Matrix
    leverages: Floats
    starts: Ints
    codes: Any = None

    def sums(self, values: Floats, axis: int = 0) -> Floats:
        """Add up values within each unit."""
        return values if self.codes is None else np.add.reduceat(values, self.starts, axis)

    def spread(self, values: Floats) -> Floats:
        """Repeat each unit's value for its rows."""
        return values.repeat(np.diff(self.starts, append=len(self.rows)), axis=0)

    def above(self, least: float) -> Units:
        """Keep those of some single rows that have more leverage than so much."""
        kept = self.leverages > least
        rows = self.rows if kept.all() else self.rows[kept]
        return Units(rows, self.leverages[kept], np.arange(kept.sum()))

    def tiles(self, directions: Floats | None = None) -> Iterator[tuple[slice, Floats, Ints]]:
        """Yield runs of whole units, with their rows along any directions, and their bounds."""
        matrix = self.rows
        if directions is not None and isinstance(matrix, RowVectors):
            matrix, directions = matrix @ directions, None
        ends = np.append(self.starts, len(self.rows))
        height = max(_TILE_CELLS // matrix.shape[1], FEW_COLUMNS)
        cuts = np.unique(ends.searchsorted(np.append(np.arange(0, ends[-1], height), ends[-1])))
        for first, last in pairwise(cuts.tolist()):
            rows = rows_of(matrix, slice(ends[first], ends[last]))
            rows = rows if directions is None else rows @ directions
            yield slice(first, last), np.ascontiguousarray(rows), ends[first : last + 1]


@dataclass(frozen=True)
class Regressors:
    """The columns of the outcome's equations: first-stage fits, where there are instruments.

    Attributes
    ----------
    sample : SampleMoments
        The data.
    combinations : ndarray
        Of the sample's columns. They are orthogonal with mean square 1, given the sampling weights.
    information : callable or None
        Returns each row's weight in the fit besides its sampling weight, for rows in memory.
    baseline : bool
        Whether a baseline hazard was fitted too, which takes a unit's freedom but has no column.
    """

    sample: SampleMoments
    combinations: Floats
    information: Callable[[], Floats] | None = None
    baseline: bool = False


class Leverage:
    """The hat matrix of some regressors, under a sampling design.

    Attributes
    ----------
    whitener : ndarray
        Upper triangular. The weighted regressors times it are orthonormal.
    """

    def __init__(self, regressors: Regressors, sampling: Sampling) -> None:
        self.sample, self.sampling = regressors.sample, sampling
        self.rows, self._combinations = self.sample.rows.under(sampling), regressors.combinations
        self._information = regressors.information and np.maximum(regressors.information(), 0.0)

    @cached_property
    def whitener(self) -> Floats:
        """See the class."""
        if self._information is None:
            return np.eye(self._combinations.shape[1]) / np.sqrt(self.sample.nobs)
        return self._weighted[0]

    def is_negligible(self, most: float = NEGLIGIBLE) -> bool:
        """Whether no row or cluster has more leverage than so much."""
        units = self.sampling.n_clusters or self.sampling.nobs
        if self._combinations.shape[1] > most * units:  # The leverages add up to the former.
            return False
        sample = self.sample
        few = 4 * self._combinations.shape[1] < sample.width  # A bound would then cost more.
        if few or self.sampling.n_clusters or self.rows.is_sparse or not sample.well_conditioned:
            return self._largest <= most
        return not self._any_row_exceeds(most)

    def _any_row_exceeds(self, most: float) -> bool:
        """Bound each leverage by the row's length, and take a matrix product only if that fails."""
        if (whitener := self._rough_whitener) is None:
            return self._largest > most
        sample, used = self.sample, occupied(self._combinations.T)
        combinations, scales = self._combinations[used] @ whitener, 1 / sample.spread[used]
        # Directions of so little spread that they would spoil the bound are read exactly.
        unitless = combinations / scales[:, None]
        squares, vectors = np.linalg.eigh(unitless @ unitless.T)
        thin = squares > most / (_LONG_ROW * len(used))
        directions = vectors[:, thin] * np.sqrt(squares[thin]) * scales[:, None]
        rest = squares[~thin].max(initial=0.0) * scales**2

        def exceeding(tile: Tile) -> int:
            values = tile.values
            if tile.weights is not None:
                values *= np.sqrt(tile.weights)[:, None]
            bounds = (values * values) @ rest + row_squares(combined(values, directions))
            return int((row_squares(values[bounds > most] @ combinations) > most).sum())

        return self._informed.reduce(exceeding, used, sample.shift[used]) > 0

    @cached_property
    def _informed(self) -> Rows:
        """The rows, with their information among their weights."""
        if self._information is None:
            return self.rows
        weights = self._information * weights_of(self.rows)
        return self.rows.under(replace(self.sampling, weights=weights))

    @cached_property
    def _rough_whitener(self) -> Floats | None:
        """`whitener` by a well conditioned sample's cross-products, unless weights spoil them."""
        if self._information is None:
            return self.whitener
        products = self._informed.products(self.sample.shift)
        factor = cholesky(self._combinations.T @ products @ self._combinations)
        return invert_upper(factor) if factor is not None and _keeps_digits(factor) else None

    def reweighted(self, power: float) -> Sampling:
        """Return the design whose rows' weights are divided by a power of 1 - leverage."""
        reader = self._reader()

        def factors(rows: Rows) -> Floats:
            spare = 1 - self._with_effects(reader(rows)[1])
            return np.where(spare > NO_RESIDUAL, np.maximum(spare, NO_RESIDUAL) ** -power, 0.0)

        return self.rows.reweighted(factors)

    def units(self, slight: float = 0.0) -> Iterator[Units]:
        """Yield, in batches, the units with any leverage; a cluster's must exceed `slight`."""
        reader = self._reader()
        if not self.sampling.n_clusters:

            def influential(rows: Rows) -> list[Units]:
                values, own = reader(rows)
                return [Units(values, self._with_effects(own), np.arange(rows.nobs)).above(_SLIGHT)]

            yield from self.rows.over_partitions(influential)
            return
        codes, leverages = self.by_cluster
        wanted = codes[leverages[:, 0] > max(slight, _SLIGHT)]

        def clusters(rows: Rows) -> _Clusters:
            return _Clusters(reader(rows)[0], rows.sampling.clusters, wanted)

        yield from self.rows.over_partitions(clusters).rotated(slight)

    @cached_property
    def by_cluster(self) -> tuple[Ints, Floats]:
        """The clusters, and a column with the sum of each one's leverages."""
        reader = self._reader()

        def sums(rows: Rows) -> Meat:
            return Meat(reader(rows)[1][:, None], None, rows.sampling.clusters)

        return self.rows.over_partitions(sums).by_cluster()

    @property
    def _largest(self) -> float:
        if self.sampling.n_clusters:
            return self.by_cluster[1].max()
        reader = self._reader()
        return max(self.rows.over_partitions(lambda rows: [reader(rows)[1].max()]))

    def _with_effects(self, leverages: Floats) -> Floats:
        """Add to the rows' leverages those on any absorbed effects."""
        if self.sample.sampling.absorbed is None or (sweep := self.sample.rows.sweep) is None:
            return leverages
        return np.maximum(np.minimum(leverages + sweep.leverage, _MOST_WITH_EFFECTS), leverages)

    def _reader(self) -> Callable[[Rows], tuple[Matrix, Floats]]:
        """Return what finds a partition's orthonormal rows and their leverages."""
        if isinstance(self.rows, Rows):
            return lambda rows: self._in_memory
        sample = self.sample
        combinations = self._combinations @ self.whitener
        return partial(
            _with_leverages, sample.shift, combinations, sample.stays_sparse(combinations)
        )

    @cached_property
    def _in_memory(self) -> tuple[Matrix, Floats]:
        if self._information is None:
            combinations = self._combinations / np.sqrt(self.sample.nobs)
            sparse = self.sample.stays_sparse(combinations)
            return _with_leverages(self.sample.shift, combinations, sparse, self.rows)
        return (values := self._weighted[1]), row_squares(values)

    @cached_property
    def _weighted(self) -> tuple[Floats, Matrix]:
        sample = self.sample
        plain = sample.well_conditioned and not self.rows.is_sparse
        most = 2 * self._combinations.shape[1] > sample.width
        if plain and most and (whitener := self._rough_whitener) is not None:
            combinations = self._combinations @ whitener
            return whitener, _orthonormal(sample.shift, combinations, False, self._informed)
        roots = np.sqrt(weights_of(self._informed))
        values, whitener = sample.row_matrix(self._combinations) * roots[:, None], None
        for _ in range(2):  # The second pass restores the digits that the first lost.
            products = cross_products(values, np.ones(len(roots)))
            factor = cholesky(products + np.diag(1e-15 * products.diagonal()))
            if factor is None:
                raise NoCovariance("the fit is singular")
            inverse = invert_upper(factor)
            values, whitener = values @ inverse, inverse if whitener is None else whitener @ inverse
            if _keeps_digits(factor):
                break
        assert whitener is not None
        return whitener, values


def _keeps_digits(factor: Floats) -> bool:
    return factor.diagonal().max() < _ILL_CONDITIONED * factor.diagonal().min()


def _with_leverages(*arguments: Any) -> tuple[Matrix, Floats]:
    return (values := _orthonormal(*arguments)), row_squares(values)


def _orthonormal(shift: Floats, combinations: Floats, sparse: bool, rows: Rows) -> Matrix:
    used = occupied(combinations.T)
    if rows.is_sparse:
        values = read(rows.table, used, shift[used]) @ combinations[used]
        values = values if sparse else laid_out(values)
    else:
        values, combinations = np.empty((rows.nobs, combinations.shape[1])), combinations[used]
        for run, tile in rows.table.tiles(used, shift[used]):
            np.matmul(tile, combinations, out=values[run])
    if rows.weights is not None:
        values *= np.sqrt(rows.weights)[:, None]
    return values


class _Clusters:
    """The rows of some clusters. Those of two partitions add up to no more than is needed."""

    def __init__(self, values: Matrix, groups: Any, wanted: Ints) -> None:
        self.values, self.groups, self.wanted = values, groups, wanted

    def __add__(self, other: _Clusters) -> _Clusters:
        batches = [*self.rotated(), *other.rotated()]
        rows = [np.empty((0, self.values.shape[1])), *(laid_out(u.rows) for u in batches)]
        codes = [self.wanted[:0], *(units.spread(units.codes) for units in batches)]
        return _Clusters(np.concatenate(rows), np.concatenate(codes), self.wanted)

    def rotated(self, slight: float = 0.0) -> Iterator[Units]:
        """Yield the clusters in batches."""
        batches, cells = defaultdict(list), Counter[type]()  # Sparse rows are kept apart.
        for codes, values in self._blocks():
            rows, leverages, owners = _principal_rows(values, len(codes), slight)
            if not len(owners):
                continue
            batches[kind := type(rows)].append((rows, leverages, codes[owners]))
            cells[kind] += stored_cells(rows)
            # Each batch costs some products of square matrices, which its rows must repay.
            if cells[kind] > max(_BATCH_CELLS, rows.shape[1] ** 2):
                yield _joined(batches.pop(kind))
                cells[kind] = 0
        yield from map(_joined, batches.values())

    def _blocks(self) -> Iterator[tuple[Ints, Matrix]]:
        """Yield clusters of one size, with rows that have the same cross-products as theirs."""
        order = np.argsort(self.groups, kind="stable")
        codes, starts, sizes = np.unique(self.groups[order], return_index=True, return_counts=True)
        sizes[~np.isin(codes, self.wanted)] = 0
        values, width = self.values, self.values.shape[1]
        for size in np.unique(sizes[sizes > 0]).tolist():
            alike = (sizes == size).nonzero()[0]
            if isinstance(values, RowVectors) and size > FEW_COLUMNS:
                for g in alike:
                    yield codes[[g]], values.compressed(order[starts[g] :][:size])
                continue
            for some in np.array_split(
                alike, min(len(alike) * size * width // _BATCH_CELLS + 1, len(alike))
            ):
                yield codes[some], values[order[starts[some, None] + np.arange(size)].ravel()]


def _principal_rows(values: Matrix, count: int, slight: float) -> tuple[Matrix, Floats, Ints]:
    """Turn each of some equal runs of rows into orthogonal ones with the same cross-products.

    Return those that are not zero, their squared lengths, and the run of each.
    """
    blocks = laid_out(values).reshape(count, -1, values.shape[1])
    turned, size = blocks.swapaxes(1, 2), blocks.shape[1]
    tall = size > values.shape[1]
    products = turned @ blocks if tall else blocks @ turned
    # This norm bounds the eigenvalues, which cost far more to find.
    owners = (np.einsum("gij,gij->g", products, products) > slight**2).nonzero()[0]
    squares, vectors = np.zeros(products.shape[:2]), products
    squares[owners], vectors[owners] = np.linalg.eigh(products[owners])
    kept, vectors = (squares > _NO_LENGTH).nonzero(), vectors.swapaxes(1, 2)
    if tall:
        rows = vectors[kept] * np.sqrt(squares[kept])[:, None]
    elif isinstance(values, RowVectors) and values.shape[1] > _WIDE * size:
        from scipy.sparse import csr_array

        members = (size * kept[0][:, None] + np.arange(size)).ravel()
        entries = vectors[kept].ravel(), members, size * np.arange(len(kept[0]) + 1)
        rows = values.summed_by(csr_array(entries, (len(kept[0]), len(values))).T.tocsr())
    else:
        rows = (vectors @ blocks)[kept]
    return rows, squares[kept], kept[0]


def _joined(batch: list[tuple[Matrix, Floats, Ints]]) -> Units:
    rows, leverages, owners = zip(*batch, strict=True)
    codes = np.concatenate(owners)
    starts = np.flatnonzero(np.diff(codes, prepend=-1))
    return Units(concatenated(rows), np.concatenate(leverages), starts, codes[starts])
