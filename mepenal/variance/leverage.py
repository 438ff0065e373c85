"""The hat matrix of a fit's columns, one row or cluster at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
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
    cross_products,
    laid_out,
    read,
    row_squares,
)
from mepenal.sampling.design import Sampling, weights_of
from mepenal.sampling.meat import Meat
from mepenal.variance.covariance import NO_RESIDUAL, NoCovariance

#: Where no unit's leverage is higher, the jackknife is within about 1% of the plain sandwich.
NEGLIGIBLE = 0.005
# A unit with less leverage is taken to have none, so at most 10,000 for each column are held.
_SLIGHT = 1e-4
# Clusters are rotated in batches of about this many numbers.
_BATCH_CELLS = 2**18
# A Cholesky factor whose pivots differ by more than this has lost digits that 1 - h needs.
_ILL_CONDITIONED = 100.0


class Units(NamedTuple):
    """Rows or clusters, each rotated so that its block of the hat matrix is diagonal.

    Attributes
    ----------
    rows : ndarray
        The rotated rows of the orthonormal columns. Their squared lengths are the diagonal.
    starts : ndarray
        Each unit's first row.
    codes : ndarray or None
        Each unit's cluster; None if the units are single rows.
    """

    rows: Floats
    starts: Ints
    codes: Any = None

    def sums(self, values: Floats, axis: int = 0) -> Floats:
        """Add up values within each unit."""
        return values if self.codes is None else np.add.reduceat(values, self.starts, axis)

    def spread(self, values: Floats) -> Floats:
        """Repeat each unit's value for its rows."""
        return values.repeat(np.diff(self.starts, append=len(self.rows)), axis=0)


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
    """

    sample: SampleMoments
    combinations: Floats
    information: Callable[[], Floats] | None = None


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

    def is_negligible(self) -> bool:
        """Whether no row or cluster has enough leverage to matter."""
        units = self.sampling.n_clusters or self.sampling.nobs
        if self._combinations.shape[1] > NEGLIGIBLE * units:  # The leverages add up to the former.
            return False
        return self._is_bounded() or self._largest <= NEGLIGIBLE

    def _is_bounded(self) -> bool:
        """Try a bound that reads each number once, where leverages take a matrix product."""
        sample, used = self.sample, occupied(self._combinations.T)
        if self.sampling.n_clusters or self.rows.is_sparse or not sample.well_conditioned:
            return False
        scales = sample.spread[used] ** -2.0
        root = sample.root[:, used] * np.sqrt(scales)
        limit = NEGLIGIBLE * sample.nobs * np.linalg.eigvalsh(root.T @ root)[0]
        if self._information is not None:
            limit *= self._information.min() / self._information.max()
        if limit < len(used):
            return False

        def exceeding(tile: Tile) -> int:
            squares = np.square(tile.values, out=tile.values) @ scales
            return int((squares if tile.weights is None else squares * tile.weights).max() > limit)

        return not self.rows.reduce(exceeding, used, sample.shift[used])

    def reweighted(self, power: float) -> Sampling:
        """Return the design whose rows' weights are divided by a power of 1 - leverage."""
        reader = self._reader()

        def factors(rows: Rows) -> Floats:
            spare = 1 - reader(rows)[1]
            return np.where(spare > NO_RESIDUAL, np.maximum(spare, NO_RESIDUAL) ** -power, 0.0)

        return self.rows.reweighted(factors)

    def units(self) -> Iterator[Units]:
        """Yield, in batches, the units that have any leverage to speak of."""
        reader = self._reader()
        if not self.sampling.n_clusters:

            def influential(rows: Rows) -> list[Matrix]:
                values, leverages = reader(rows)
                return [values if leverages.min() > _SLIGHT else values[leverages > _SLIGHT]]

            for values in self.rows.over_partitions(influential):
                height = max(_BATCH_CELLS // values.shape[1], values.shape[1])
                for start in range(0, len(values), height):
                    batch = laid_out(values[start : start + height])
                    yield Units(batch, np.arange(len(batch)))
            return
        codes, leverages = self._by_cluster
        wanted = codes[leverages[:, 0] > _SLIGHT]

        def clusters(rows: Rows) -> _Clusters:
            return _Clusters(reader(rows)[0], rows.sampling.clusters, wanted)

        yield from self.rows.over_partitions(clusters).rotated()

    @cached_property
    def _by_cluster(self) -> tuple[Ints, Floats]:
        reader = self._reader()

        def sums(rows: Rows) -> Meat:
            return Meat(reader(rows)[1][:, None], None, rows.sampling.clusters)

        return self.rows.over_partitions(sums).by_cluster()

    @property
    def _largest(self) -> float:
        if self.sampling.n_clusters:
            return self._by_cluster[1].max()
        reader = self._reader()
        return max(self.rows.over_partitions(lambda rows: [reader(rows)[1].max()]))

    def _reader(self) -> Callable[[Rows], tuple[Matrix, Floats]]:
        """Return what finds a partition's orthonormal rows and their leverages."""
        if isinstance(self.rows, Rows):
            return lambda rows: self._in_memory
        sample = self.sample
        combinations = self._combinations @ self.whitener
        return partial(_orthonormal, sample.shift, combinations, sample.stays_sparse(combinations))

    @cached_property
    def _in_memory(self) -> tuple[Matrix, Floats]:
        if self._information is not None:
            return (values := self._weighted[1]), row_squares(values)
        combinations = self._combinations / np.sqrt(self.sample.nobs)
        sparse = self.sample.stays_sparse(combinations)
        return _orthonormal(self.sample.shift, combinations, sparse, self.rows)

    @cached_property
    def _weighted(self) -> tuple[Floats, Matrix]:
        roots = np.sqrt(self._information * weights_of(self.sampling))
        values, whitener = self.sample.row_matrix(self._combinations) * roots[:, None], None
        for _ in range(2):  # The second pass restores the digits that the first lost.
            products = cross_products(values, np.ones(len(roots)))
            factor = cholesky(products + np.diag(1e-15 * products.diagonal()))
            if factor is None:
                raise NoCovariance("the fit is singular")
            inverse = invert_upper(factor)
            values, whitener = values @ inverse, inverse if whitener is None else whitener @ inverse
            if factor.diagonal().max() < _ILL_CONDITIONED * factor.diagonal().min():
                break
        assert whitener is not None
        return whitener, values


def _orthonormal(
    shift: Floats, combinations: Floats, sparse: bool, rows: Rows
) -> tuple[Matrix, Floats]:
    used = occupied(combinations.T)
    values = read(rows.table, used, shift[used])
    values = values @ combinations[used] if sparse else combined(values, combinations[used])
    if rows.weights is not None:
        values = values * np.sqrt(rows.weights)[:, None]
    return values, row_squares(values)


class _Clusters:
    """The rows of some clusters. Those of two partitions add up to no more than is needed."""

    def __init__(self, values: Matrix, groups: Any, wanted: Ints) -> None:
        self.values, self.groups, self.wanted = values, groups, wanted

    def __add__(self, other: _Clusters) -> _Clusters:
        batches = [*self.rotated(), *other.rotated()]
        rows = [np.empty((0, self.values.shape[1])), *(units.rows for units in batches)]
        codes = [self.wanted[:0], *(units.spread(units.codes) for units in batches)]
        return _Clusters(np.concatenate(rows), np.concatenate(codes), self.wanted)

    def rotated(self) -> Iterator[Units]:
        """Yield the clusters in batches."""
        batch, cells = [], 0
        for codes, blocks in self._blocks():
            rows = _principal_rows(blocks)
            kept = np.einsum("gik,gik->gi", rows, rows) > _SLIGHT**3
            batch.append((rows[kept], codes.repeat(kept.sum(axis=1))))
            if (cells := cells + rows.size) > _BATCH_CELLS:
                yield _joined(batch)
                batch, cells = [], 0
        if batch:
            yield _joined(batch)

    def _blocks(self) -> Iterator[tuple[Ints, Floats]]:
        """Yield clusters of one size, with rows that have the same cross-products as theirs."""
        order = np.argsort(self.groups, kind="stable")
        codes, starts, sizes = np.unique(self.groups[order], return_index=True, return_counts=True)
        sizes[~np.isin(codes, self.wanted)] = 0
        values, width = self.values, self.values.shape[1]
        for size in np.unique(sizes[sizes > 0]).tolist():
            alike = (sizes == size).nonzero()[0]
            if isinstance(values, RowVectors) and size > FEW_COLUMNS:
                for g in alike:
                    yield codes[[g]], values.compressed(order[starts[g] :][:size])[None]
                continue
            for some in np.array_split(
                alike, min(len(alike) * size * width // _BATCH_CELLS + 1, len(alike))
            ):
                rows = order[starts[some, None] + np.arange(size)].ravel()
                yield codes[some], laid_out(values[rows]).reshape(len(some), size, width)


def _principal_rows(blocks: Floats) -> Floats:
    """Return, for each matrix of a stack, orthogonal rows with the same cross-products."""
    turned = blocks.swapaxes(1, 2)
    if blocks.shape[1] <= blocks.shape[2]:
        return np.linalg.eigh(blocks @ turned)[1].swapaxes(1, 2) @ blocks
    values, vectors = np.linalg.eigh(turned @ blocks)
    return vectors.swapaxes(1, 2) * np.sqrt(values.clip(0))[:, :, None]


def _joined(batch: list[tuple[Floats, Ints]]) -> Units:
    rows, codes = (np.concatenate(parts) for parts in zip(*batch, strict=True))
    starts = np.flatnonzero(np.diff(codes, prepend=-1))
    return Units(rows, starts, codes[starts])
