"""The second derivatives of a quadratic loss, held whole only where they are few enough."""

from __future__ import annotations

import numpy as np

from mepenal.core.arrays import Floats, Ints
from mepenal.core.basis import Basis
from mepenal.core.linalg import occupied
from mepenal.core.loss import block_steepness
from mepenal.core.products import thin_product


class Gram:
    """A symmetric matrix over the coordinates of a basis.

    Attributes
    ----------
    matrix : ndarray or None
        All of it, if it is held.
    steepness : ndarray
        The largest eigenvalue of each diagonal block.
    """

    def __init__(self, matrix: Floats | None, steepness: Floats) -> None:
        self.matrix, self.steepness = matrix, steepness

    @staticmethod
    def whole(matrix: Floats, basis: Basis) -> Gram:
        """Hold a matrix."""
        return Gram(np.ascontiguousarray(matrix), block_steepness(matrix, basis.blocks.terms))

    @staticmethod
    def of(basis: Basis) -> Gram:
        """Return the mean products of a basis's columns."""
        if basis.width > len(basis.sample.root):
            return _WideGram(basis)
        matrix = basis.products()
        if basis.covers is not None:
            return Gram.whole(matrix, basis)
        return Gram(matrix, np.ones(len(basis.blocks.weights)))  # Each block is orthonormal.

    def block(self, coordinates: Ints) -> Floats:
        """Return the square part for some coordinates."""
        assert self.matrix is not None
        return self.matrix.take(coordinates, axis=0).take(coordinates, axis=1)

    def times(self, coefs: Floats) -> Floats:
        """Multiply some rows of coordinates, which are mostly zero, by the matrix."""
        return coefs @ self.matrix


class _WideGram(Gram):
    """The products of more columns than rows, taken from the rows as they are needed."""

    def __init__(self, basis: Basis) -> None:
        super().__init__(None, np.ones(len(basis.blocks.weights)))
        self.basis = basis

    def block(self, coordinates: Ints) -> Floats:
        values = self.basis.stand_ins(coordinates)
        return values.T @ values

    def times(self, coefs: Floats) -> Floats:
        used, basis = occupied(coefs), self.basis
        values = basis.stand_ins(used).T
        if len(used) < len(coefs):
            return coefs[:, used] @ basis.standardize(thin_product(values, basis.sample.root))
        return basis.standardize(thin_product(coefs[:, used] @ values, basis.sample.root))
