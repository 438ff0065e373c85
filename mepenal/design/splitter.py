"""Each mismeasured regressor as a variable times an exact modifier."""

from __future__ import annotations

from collections.abc import Mapping, Set

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.core.table import Table
from mepenal.design.coding import Product, column_names, multiply
from mepenal.design.design import Mismeasured
from mepenal.design.factors import Factor, Learnt, learn_factor
from mepenal.design.formula import Formula
from mepenal.design.frame import Frame
from mepenal.design.layout import Layout


class Splitter:
    """Splits a formula's regressors into their mismeasured and their exact factors.

    Attributes
    ----------
    products : list of Product
        After `split`, the mismeasured regressors.
    sources : dict
        After `split`, the product of mismeasured factors that each variable is a column of.
    """

    def __init__(
        self, formula: Formula, frame: Frame, layout: Layout, learnt: Mapping[str, Learnt]
    ) -> None:
        self.formula, self.frame, self.layout = formula, frame, layout
        self.products: list[Product] = []
        self.sources: dict[str, Product] = {}
        self._learnt = dict(learnt)

    def learnt(self, name: str) -> Learnt:
        """Return a factor with its values, even if it is only a numeric column."""
        if name not in self._learnt:
            factor = self.formula.factor(name)
            self._learnt[name] = learn_factor(factor, self.frame, self.frame.index)
        return self._learnt[name]

    def factor(self, name: str) -> Factor:
        """Return a factor, without evaluating a numeric column."""
        return self._learnt[name].factor if name in self._learnt else self.formula.factor(name)

    def split(self, prone: Set[str]) -> Mismeasured:
        """Describe the regressors that hold any of the factors in `prone`."""
        values: dict[str, Floats] = {}
        variables: dict[int, str] = {}
        modifiers: dict[int, Floats] = {}
        for start, product in self.layout.products(prone):
            self.products.append(product)
            if (name := product[0][0]) not in self._learnt:
                variables[start], values[name], self.sources[name] = name, self.frame[name], product
                continue
            measured = tuple(part for part in product if part[0] in prone)
            names = column_names(measured, self._learnt)
            values.update(zip(names, self._multiply(measured).T, strict=True))
            self.sources.update(dict.fromkeys(names, measured))
            variables.update(enumerate([names[j] for j in self._within(product, measured)], start))
            if exact := tuple(part for part in product if part[0] not in prone):
                block = self._multiply(exact)
                modifiers.update(
                    enumerate([block[:, j] for j in self._within(product, exact)], start)
                )
        position = {name: j for j, name in enumerate(values)}
        return Mismeasured(
            list(values),
            Table(len(self.frame.index), values.values()),
            np.array(list(variables), dtype=np.int64),
            np.array([position[name] for name in variables.values()], dtype=np.int64),
            modifiers,
        )

    def _multiply(self, product: Product) -> Floats:
        factors = {name: self._learnt[name].factor for name, _ in product}
        return multiply(product, factors, {name: self._learnt[name].values for name in factors})

    def _within(self, product: Product, part: Product) -> list[int]:
        """For each column of a product, find the column of a part of it that it is built from."""
        positions, step = [0], 1
        for name, full in product:
            size, inside = self._learnt[name].factor.size(full), (name, full) in part
            positions = [before + inside * step * j for j in range(size) for before in positions]
            step *= size if inside else 1
        return positions
