"""Each row's scores or gradient, in a form that is never laid out whole."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mepenal.core.arrays import Floats, Ints
from mepenal.core.products import thin_product, weighted_products


@dataclass(frozen=True)
class RowVectors:
    """A vector for each row: ``level[i] * exog[i] @ frame + amounts[:, i] @ directions``.

    An error touches only a few columns, so a correction adds only a few directions to a multiple
    of the row itself. No `frame` stands for the identity.
    """

    exog: Floats
    level: Floats
    amounts: Floats
    directions: Floats
    frame: Floats | None = None

    @classmethod
    def of(cls, matrix: Floats) -> RowVectors:
        """Wrap the rows of a matrix."""
        nobs, width = matrix.shape
        return cls(matrix, np.broadcast_to(1.0, nobs), np.empty((0, nobs)), np.empty((0, width)))

    @property
    def width(self) -> int:
        """The length of each vector."""
        return self.directions.shape[1]

    def times(self, values: Floats | float) -> RowVectors:
        """Multiply each row's vector by a number."""
        return replace(self, level=self.level * values, amounts=self.amounts * values)

    def plus(self, amounts: Floats, directions: Floats) -> RowVectors:
        """Add multiples, of shape (m, 1 or n), of further directions."""
        amounts = np.broadcast_to(amounts, (len(amounts), len(self.exog)))
        directions = np.concatenate([self.directions, directions])
        return replace(self, amounts=np.concatenate([self.amounts, amounts]), directions=directions)

    def beside(self, values: Floats) -> RowVectors:
        """Lengthen the vectors by some values, of shape (m, 1 or n)."""
        places = np.eye(self.width + len(values))
        return (self @ places[: self.width]).plus(values, places[self.width :])

    def __matmul__(self, matrix: Floats) -> RowVectors:
        frame = matrix if self.frame is None else self.frame @ matrix
        return replace(self, directions=self.directions @ matrix, frame=frame)

    def take(self, rows: Ints | slice = slice(None)) -> Floats:
        """Lay out the vectors of some rows, one a row."""
        return self.add_up([self], rows)

    @staticmethod
    def add_up(parts: Sequence[RowVectors], rows: Ints | slice) -> Floats:
        """Lay out the sum of several parts in some rows."""
        directions = np.concatenate([part.directions for part in parts])
        values = np.dot(directions.T, np.concatenate([part.amounts[:, rows] for part in parts]))
        for part in parts:
            own = part.exog[rows].T
            values += (own if part.frame is None else part.frame.T @ own) * part.level[rows]
        return values.T

    def total(self, weights: Floats) -> Floats:
        """Return the weighted sum over the rows; for several rows of weights, one for each."""
        own = self._framed(self._summed(weights * self.level))
        return own + (weights @ self.amounts.T) @ self.directions

    def products(self, weights: Floats, other: RowVectors | None = None) -> Floats:
        """Return the weighted sum of each row's vector times its own, or `other`'s, transposed."""
        other, level = other or self, weights * self.level
        both, plain = level * other.level, np.zeros((self.exog.shape[1],) * 2)
        for sign in 1, -1:
            if (part := np.maximum(sign * both, 0)).any():
                plain += sign * weighted_products(self.exog, part)
        plain = other._framed(plain)
        plain += self._summed(level * other.amounts).T @ other.directions
        return self._framed(plain.T).T + self.directions.T @ other.total(weights * self.amounts)

    def _summed(self, weights: Floats) -> Floats:
        return thin_product(weights, self.exog) if weights.ndim > 1 else weights @ self.exog

    def _framed(self, values: Floats) -> Floats:
        return values if self.frame is None else values @ self.frame
