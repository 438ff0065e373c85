"""Standardised coordinates, in which a penalty ignores units, origins and reference levels."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mepenal.least_squares.first_stage import FirstStage
from mepenal.least_squares.moments import SampleMoments
from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.dense import occupied, orthonormalize
from mepenal.linalg.matrix import Matrix
from mepenal.selection.blocks import Blocks

_MANY_PATCHES = 8


class _Patch(NamedTuple):
    """Coordinates that mix several columns: their values are ``sources @ matrix``."""

    coordinates: slice
    sources: Ints
    matrix: Floats


@dataclass(frozen=True)
class Basis:
    """A linear map between coordinates and the coefficients on a sample's columns.

    A single column has unit spread. A block is orthonormal, and an interaction is orthogonal to
    its parents. With a first stage, all this holds for the fitted columns. Coefficients and
    coordinates lie along the last axis. `n_events` is set for a survival outcome.
    """

    sample: SampleMoments
    blocks: Blocks
    stage: FirstStage | None
    scale: Floats
    patches: list[_Patch]
    covers: Ints | None = None
    n_events: int | None = None

    @classmethod
    def of(cls, sample: SampleMoments, blocks: Blocks, stage: FirstStage | None = None) -> Basis:
        """Standardise some blocks of columns."""
        spread = sample.spread
        if stage is not None:
            spread = spread.copy()
            spread[stage.columns] = stage.spread
        scale = 1 / spread[blocks.columns]
        basis = cls(sample, blocks, stage, scale, [])
        if blocks.all_single and not blocks.products:
            return basis
        products: dict[int, list[tuple[Ints, Ints]]] = {
            block: [] for block in (blocks.terms.sizes > 1).nonzero()[0].tolist()
        }
        for pair in blocks.products:
            products.setdefault(int(blocks.terms.of_column[pair[0][0]]), []).append(pair)
        patches = [basis._patch(block, pairs) for block, pairs in sorted(products.items())]
        for patch in patches:
            scale[patch.coordinates] = 0.0
        return replace(basis, patches=patches)

    @classmethod
    def orthonormal(
        cls, sample: SampleMoments, columns: Ints, stage: FirstStage | None = None
    ) -> Basis:
        """Return orthonormal coordinates for some columns, none of them penalised."""
        _, upper = orthonormalize(root_columns(sample, columns, stage))
        return cls.dense(sample, Blocks.single(columns), stage, columns, upper)

    @classmethod
    def dense(
        cls,
        sample: SampleMoments,
        blocks: Blocks,
        stage: FirstStage | None,
        sources: Ints,
        matrix: Floats,
    ) -> Basis:
        """Return the coordinates whose values are those of some columns, times a matrix."""
        patch = _Patch(slice(None), sources, matrix)
        return cls(sample, blocks, stage, np.zeros(matrix.shape[1]), [patch])

    @property
    def width(self) -> int:
        """The number of coordinates."""
        return len(self.scale)

    @property
    def size(self) -> int:
        """The sample size that a criterion counts: the events of a Cox model, else the rows."""
        return self.n_events or self.sample.nobs

    def columns(self, support: Flags) -> Ints:
        """Return the sample's columns that some coordinates, with their parents, make up."""
        return self.blocks.columns[support] if self.covers is None else self.covers

    def rotated(self) -> Basis:
        """Replace the penalised coordinates by their principal components.

        Ridge is the same in these, and they are no more than the rows.
        """
        blocks = self.blocks
        free, shrunk = blocks.free.nonzero()[0], (~blocks.free).nonzero()[0]
        scale = blocks.spread_over(blocks.weights)[shrunk] ** -0.5
        values = self.standardize(self.sample.root)[:, shrunk] * scale
        _, singular, right = np.linalg.svd(values, full_matrices=False)
        right = right[singular > 1e-7 * singular[0]] * scale
        coefs = np.zeros((len(free) + len(right), self.width))
        coefs[np.arange(len(free)), free], coefs[len(free) :, shrunk] = 1.0, right
        weights = np.repeat([0.0, 1.0], [len(free), len(right)])
        components = Blocks.single(blocks.columns[: len(coefs)], weights)
        matrix = self.params(coefs)[:, blocks.columns].T
        rotated = Basis.dense(self.sample, components, self.stage, blocks.columns, matrix)
        return replace(rotated, covers=blocks.columns)

    def narrowed(self, coordinates: Ints, outcome: int) -> tuple[Basis, Ints]:
        """Return some coordinates over just the sample's columns that they and an outcome need."""
        stage, width, own = self.stage, len(coordinates), self.blocks.columns[coordinates]
        scale = self.scale[coordinates]
        mixed = (scale == 0).nonzero()[0]
        params = self.params(self.units(coordinates[mixed]))
        roles = [] if stage is None else [stage.columns, stage.exact, stage.instruments]
        columns = np.unique(np.concatenate([own, occupied(params), [outcome], *roles]))
        sample, matrix = self.sample.narrowed(columns), np.zeros((len(columns), width))
        own = columns.searchsorted(own)
        matrix[own, np.arange(width)], matrix[:, mixed] = scale, params[:, columns].T
        stage = None if stage is None else stage.narrowed(sample, columns)
        return Basis.dense(
            sample, Blocks.single(own), stage, np.arange(len(columns)), matrix
        ), columns

    def params(self, coefs: Floats) -> Floats:
        """Convert coordinates to coefficients on the sample's shifted columns."""
        params = np.zeros((self.sample.width, *coefs.shape[:-1]))
        params[self.blocks.columns] = (coefs * self.scale).T
        for coordinates, sources, matrix in self._patches_in(coefs):
            params[sources] += matrix @ coefs.T[coordinates]
        return params.T

    def coordinates(self, params: Floats) -> Floats:
        """Invert `params`, where there are as many coordinates as columns."""
        columns = self.blocks.columns
        return np.linalg.solve(self.params(np.eye(self.width))[:, columns].T, params[columns])

    def combinations(self, coefs: Floats) -> Floats:
        """Return, as columns, the combinations that give the predictor at each row of `coefs`."""
        params = self.params(coefs).T
        return params if self.stage is None else self.stage.substitute(params)

    def units(self, coordinates: Ints) -> Floats:
        """Return a row of zeros with a single one for each of some coordinates."""
        units = np.zeros((len(coordinates), self.width))
        units[np.arange(len(coordinates)), coordinates] = 1.0
        return units

    def root_rows(self, coordinates: Ints) -> Floats:
        """Return the Cholesky rows of some coordinates."""
        values = root_columns(self.sample, self.blocks.columns[coordinates], self.stage)
        scale = self.scale[coordinates]
        values *= scale
        if len(mixed := (scale == 0).nonzero()[0]):
            values[:, mixed] = self.sample.values(self.combinations(self.units(coordinates[mixed])))
        return values

    def standardize(self, values: Floats) -> Floats:
        """Convert rows of the sample's shifted columns, or products with them, to coordinates."""
        if self.stage is not None:
            fitted = values @ self.stage.fitted
            values = values.copy(order="K")
            values[..., self.stage.columns] = fitted
        result = values[..., self.blocks.columns]
        result *= self.scale
        for coordinates, sources, matrix in self.patches:
            result[..., coordinates] = values[..., sources] @ matrix
        return result

    def products(self) -> Floats:
        """Return the mean products of the coordinates."""
        if self.sample.gram is None:
            values = self.standardize(self.sample.root)
            return values.T @ values
        return np.ascontiguousarray(self.standardize(self.standardize(self.sample.gram.T).T).T)

    def matrix(self) -> Matrix:
        """Return the standardised values of the sample's rows."""
        sample, rows = self.sample, self.sample.rows
        if 2 * self.width < sample.width or (rows.is_sparse and self.width < rows.nobs):
            return sample.row_matrix(self.combinations(np.eye(self.width)))
        if not self.patches:
            values = rows.table.take(self.blocks.columns, sample.shift[self.blocks.columns])
            if self.stage is not None:
                here, there = (self.blocks.columns[:, None] == self.stage.columns).nonzero()
                values[:, here] = sample.row_values(self.stage.fitted[:, there])
            values *= self.scale
            return values
        if self.stage is None and not self.scale.any():  # One product then does it all.
            return sample.row_values(self.combinations(np.eye(self.width)))
        return sample.converted(self.standardize, np.arange(sample.width), self.width)

    def _patches_in(self, coefs: Floats) -> list[_Patch]:
        """Leave out patches whose coordinates are all zero, if there are enough to repay that."""
        if len(self.patches) < _MANY_PATCHES:
            return self.patches
        used = np.logical_or.reduceat(np.atleast_2d(coefs).any(axis=0), self._patch_starts)
        return [self.patches[position] for position in used.nonzero()[0]]

    @cached_property
    def _patch_starts(self) -> Ints:
        return np.array([patch.coordinates.start for patch in self.patches])

    def _patch(self, block: int, products: list[tuple[Ints, Ints]]) -> _Patch:
        own = self.blocks.terms.columns(block)
        involved = np.unique(np.concatenate([own, *(lower for _, lower in products)]))
        sources = self.blocks.columns[involved]
        values = root_columns(self.sample, sources, self.stage)
        matrix = (involved[:, None] == own).astype(float)
        for product, lower in products:
            both = involved.searchsorted(np.concatenate([lower, product]))
            upper = orthonormalize(values[:, both])[1]
            matrix[both[:, None], product - own[0]] = upper[:, len(lower) :]
        if [len(product) for product, _ in products] != [len(own)]:  # Else it is orthonormal now.
            matrix = matrix @ orthonormalize(values @ matrix)[1]
        return _Patch(slice(own[0], own[-1] + 1), sources, matrix)


def root_columns(sample: SampleMoments, columns: Ints, stage: FirstStage | None) -> Floats:
    """Return the Cholesky rows of some columns, with the fits in place of mismeasured ones."""
    values = sample.root[:, columns]
    if stage is not None:
        here, there = (columns[:, None] == stage.columns).nonzero()
        values[:, here] = stage.values[:, there]
    return values
