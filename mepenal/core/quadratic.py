"""A quadratic loss, whose Gram matrix is computed only as far as the path needs it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from mepenal.core import kernel
from mepenal.core.arrays import Flags, Floats, Ints
from mepenal.core.basis import Basis
from mepenal.core.linalg import cholesky, cholesky_solve
from mepenal.core.loss import Fits, Loss, Shrinkage, block_steepness
from mepenal.core.sweep import sweep_fits

# Rows are fetched in batches, as one costs nearly as much as this many.
_BATCH = 24
# Beyond this many columns, one factorisation is quicker than sweeping them in.
_MOST_SWEPT = 48


class Gram:
    """A symmetric matrix, held whole or as the rows that were asked for.

    Row j is ``rows[slots[j]]``, and a negative slot marks one not yet computed.

    Attributes
    ----------
    steepness : ndarray
        The largest eigenvalue of each diagonal block.
    """

    def __init__(
        self, steepness: Floats, rows: Floats, compute: Callable[[Ints], Floats] | None = None
    ) -> None:
        self.steepness, self.rows, self._compute = steepness, rows, compute
        self._count = len(rows)
        self.slots = np.arange(len(rows)) if compute is None else np.full(rows.shape[1], -1)

    @classmethod
    def whole(cls, matrix: Floats, basis: Basis) -> Gram:
        """Hold a matrix over the coordinates of a basis."""
        return cls(block_steepness(matrix, basis.blocks.terms), np.ascontiguousarray(matrix))

    @classmethod
    def of(cls, basis: Basis) -> Gram:
        """Return the mean products of a basis's columns; by rows if they outnumber the data's."""
        sample, ones = basis.sample, np.ones(len(basis.blocks.weights))
        if basis.width <= len(sample.root):
            values = basis.standardize(sample.root)
            matrix = values.T @ values
            return cls(ones if basis.covers is None else matrix.diagonal().copy(), matrix)

        def compute(coordinates: Ints) -> Floats:
            values = sample.values(basis.combinations(basis.units(coordinates)))
            return basis.standardize(values.T @ sample.root)

        return cls(ones, np.empty((0, basis.width)), compute)

    def fetch(self, coordinates: Ints, promise: Floats | None = None) -> None:
        """Compute some rows, and with them those of the coordinates with the most `promise`."""
        if self._compute is None:
            return
        wanted = coordinates[self.slots[coordinates] < 0]
        if not len(wanted):
            return
        if promise is not None:
            promise = np.where(self.slots < 0, promise, -1.0)
            count = min(max(_BATCH, self._count // 2), int((promise >= 0).sum()))
            wanted = np.union1d(wanted, np.argpartition(promise, -count)[-count:])
        total = self._count + len(wanted)
        if total > len(self.rows):
            rows = np.empty((min(max(2 * total, 256), len(self.slots)), len(self.slots)))
            rows[: self._count] = self.rows[: self._count]
            self.rows = rows
        self.rows[self._count : total] = self._compute(wanted)
        self.slots[wanted] = np.arange(self._count, total)
        self._count = total

    def take(self, coordinates: Ints) -> Floats:
        """Return some rows."""
        self.fetch(coordinates)
        return self.rows.take(self.slots[coordinates], axis=0)

    def block(self, coordinates: Ints) -> Floats:
        """Return the square part for some coordinates."""
        return self.take(coordinates).take(coordinates, axis=1)


class Quadratic(Loss):
    """The loss ``(b'Gb - 2 linear'b + total) / 2`` over the coordinates of a basis."""

    def __init__(self, basis: Basis, gram: Gram, linear: Floats, total: float) -> None:
        self.basis, self.gram, self.linear, self.total = basis, gram, linear, total

    def trace(
        self,
        shrinkage: Shrinkage,
        alphas: Floats,
        tolerances: Floats,
        start: Floats,
        most_columns: int,
    ) -> Fits:
        blocks, gram = self.basis.blocks, self.gram
        coefs, converged = np.zeros((len(alphas), len(start))), np.zeros(len(alphas), dtype=bool)
        coef, score, gains = start.copy(), self.score(start), np.empty(len(alphas))
        working = (blocks.norms(coef) > 0) | (shrinkage.weights == 0)
        position, status = 0, kernel.PAUSED
        while status in (kernel.PAUSED, kernel.NEEDS_ROWS):
            if status == kernel.NEEDS_ROWS:
                gram.fetch(blocks.spread_over(working).nonzero()[0], np.abs(score))
            position, status = kernel.follow(
                gram.rows,
                gram.slots,
                self.linear,
                blocks.terms.bounds,
                shrinkage.weights,
                gram.steepness,
                shrinkage.code,
                shrinkage.shape,
                alphas,
                tolerances,
                most_columns,
                position,
                working,
                score,
                coefs,
                gains,
                converged,
                coef,
            )
        deviances = self.deviances(self.total - gains[:position])
        return Fits(coefs[:position], deviances, converged[:position])

    def refit(self, supports: Flags, starts: Floats | None = None) -> Fits:
        used = supports.any(axis=0).nonzero()[0]
        size, coefs = len(used), np.zeros(supports.shape)
        products = np.empty((size + 1, size + 1))
        products[:size, :size] = self.gram.block(used)
        products[size, :size] = self.linear[used]
        products[size, size] = self.total
        factor = cholesky(products[:size, :size]) if len(coefs) == 1 < size - _MOST_SWEPT else None
        if factor is not None:
            coefs[0, used] = cholesky_solve(factor, self.linear[used])
            squares = self.total - coefs @ self.linear
        else:
            swept, residuals = sweep_fits(products, supports[:, used])
            coefs[:, used], squares = swept[:, 0], residuals[:, 0, 0]
        return Fits(coefs, self.deviances(squares), np.ones(len(coefs), dtype=bool))

    def deviances(self, squares: Floats) -> Floats:
        """Convert twice the mean loss to a deviance."""
        return self.nobs * squares

    def score(self, coef: Floats) -> Floats:
        used = coef.nonzero()[0]
        return self.linear - coef[used] @ self.gram.take(used)

    def curvature(self, coordinates: Ints, coef: Floats) -> Floats:
        return self.gram.block(coordinates)

    def steepness(self, coef: Floats) -> Floats:
        return self.gram.steepness
