"""How errors in the variables pass into columns that are linear in them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mepenal.design.design import Design
from mepenal.error_size.size import ErrorSize
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.matrix import Matrix, RowVectors


@dataclass(frozen=True)
class Loadings:
    """Each row's derivative G of some working columns in the mismeasured variables.

    G is a sum of pieces. Piece ``c`` adds ``modifiers[i, c] * matrix[c]`` to the row of G that
    belongs to ``variable[c]``. Arrays by row have a single row where all rows are alike.

    Attributes
    ----------
    size : ErrorSize
        The error of the variables that the columns involve.
    """

    size: ErrorSize
    variable: Ints
    modifiers: Floats
    matrix: Floats

    @classmethod
    def of(cls, design: Design, size: ErrorSize, columns: Ints, whiten: Floats) -> Loadings:
        """Find the derivative of ``design.exog[:, columns] @ whiten``; `columns` are in order."""
        roles = design.mismeasured
        shared, here, listed = np.intersect1d(columns, roles.columns, True, True)
        used, variable = np.unique(roles.linear_variables[listed], return_inverse=True)
        matrix, modifiers = whiten[here], np.ones((1, len(here)))
        if not roles.modifiers.keys().isdisjoint(shared):
            ones = np.ones(design.nobs)
            modifiers = np.array([roles.modifiers.get(column, ones) for column in shared]).T
            # A modifier far from zero would cancel against its main effect, and lose digits.
            for j in np.flatnonzero(np.bincount(variable) > 1):
                own = variable == j
                if own.sum() <= design.nobs:
                    modifiers[:, own], upper = np.linalg.qr(modifiers[:, own])
                    matrix[own] = upper @ matrix[own]
        return cls(size.subset(used), variable, modifiers, matrix)

    def at(self, size: ErrorSize) -> Loadings:
        """Return the loadings with another size of error in the same variables."""
        return replace(self, size=size)

    @cached_property
    def _members(self) -> Floats:
        return np.eye(len(self.size.names))[self.variable]

    def slopes(self, coef: Floats) -> Floats:
        """Return ``G coef``: each row's slope in each variable."""
        return np.dot(self._members.T * (self.matrix @ coef), self.modifiers.T).T

    def back(self, exog: Matrix, level: Floats | float, vectors: Floats) -> RowVectors:
        """Return ``level * exog + G'v``, for each row's vector v over the variables."""
        rows = RowVectors.of(exog).times(level)
        return rows.plus(self.modifiers.T * vectors.T[self.variable], self.matrix)

    def total(self, weights: Floats, entries: Floats | None = None) -> Floats:
        """Return the weighted sum of ``G'DG``, or the same for other `entries` than D's."""
        return self.matrix.T @ self.middle(weights, entries) @ self.matrix

    def middle(self, weights: Floats, entries: Floats | None = None) -> Floats:
        """Return `total` among the pieces."""
        size, variable = self.size, self.variable
        entries = size.entries if entries is None else entries
        if len(self.modifiers) == 1:
            summed = weights.sum() * entries[0] if len(entries) == 1 else weights @ entries
            middle = size.matrix(summed)[np.ix_(variable, variable)]
            middle *= np.outer(self.modifiers[0], self.modifiers[0])
        else:
            middle = np.zeros((len(variable), len(variable)))
            for first, second, entry in zip(size.first, size.second, entries.T, strict=True):
                left, right = variable == first, variable == second
                block = (self.modifiers[:, left].T * (weights * entry)) @ self.modifiers[:, right]
                middle[np.ix_(left, right)], middle[np.ix_(right, left)] = block, block.T
        return middle

    def products(self, modifiers: Floats, left: Floats, right: Floats) -> Floats:
        """Return the derivative of ``left' G'DG right`` in D, by row, entry and column.

        `modifiers` are those of some rows.
        """
        size, k = self.size, len(self.size.names)
        spread = modifiers[:, None, :] * self._members.T
        left, right = spread @ (self.matrix @ left), spread @ (self.matrix @ right)
        products = left[:, size.first] * right[:, size.second]
        products[:, k:] += left[:, size.second[k:]] * right[:, size.first[k:]]
        return products

    def effect(self, weights: Floats, left: Floats, right: Floats) -> Floats:
        """Return the derivative of the weighted sum of ``left' G'DG right`` in D's mean entries."""
        size, k = self.size, len(self.size.names)
        if len(self.modifiers) == 1:
            pattern = weights.sum() if size.multipliers is None else weights @ size.multipliers
            return np.reshape(pattern, (-1, 1)) * self.products(self.modifiers, left, right)[0]
        middle = self.middle(weights, size.at(np.ones(len(size.params))).entries)
        pairs = middle[:, :, None] * (self.matrix @ left)[:, None] * (self.matrix @ right)
        pairs = np.einsum("cj,cds,dl->jls", self._members, pairs, self._members, optimize=True)
        effect = pairs[size.first, size.second]
        effect[k:] += pairs[size.second[k:], size.first[k:]]
        return effect


def rows_alike(design: Design, size: ErrorSize) -> bool:
    """Whether the error adds the same variance to every row's linear predictor."""
    return size.multipliers is None and not design.mismeasured.modifiers
