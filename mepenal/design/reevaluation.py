"""Nonlinear regressors, evaluated again at other values of the mismeasured variables."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from mepenal.core.arrays import Floats, Ints
from mepenal.core.table import Table
from mepenal.design.coding import Product, multiply
from mepenal.design.factors import Factor


@dataclass(frozen=True)
class Recipe:
    """The mismeasured regressors as products of factors.

    Attributes
    ----------
    keys : mapping
        From each stated variable's name to what the factors' code calls it.
    values : Table
        The variables' measured values.
    given : tuple of str
        The variables that are code, such as ``np.log(x)``, and not columns.
    products : sequence of Product
        The regressors, in order.
    factors : mapping
        Their factors.
    exact : mapping
        The evaluated factors that do not depend on a mismeasured variable.
    data : mapping
        The exact columns that the other factors read.
    """

    keys: Mapping[str, str]
    values: Table
    given: tuple[str, ...]
    products: Sequence[Product]
    factors: Mapping[str, Factor]
    exact: Mapping[str, Floats]
    data: Mapping[str, Any]

    def take(self, rows: Ints) -> Recipe:
        """Keep the rows at some positions."""
        exact = {name: values[rows] for name, values in self.exact.items()}
        data = {name: values[rows] for name, values in self.data.items()}
        return replace(self, values=self.values.rows(rows), exact=exact, data=data)

    def evaluate(self, variables: Mapping[str, Floats], shape: tuple[int, ...]) -> Floats:
        """Return the regressors, for variables that broadcast to a shape that ends in the rows."""
        repeats = math.prod(shape[:-1])
        stacked = self if repeats == 1 else self.take(np.tile(np.arange(shape[-1]), repeats))
        data = {
            key: np.broadcast_to(variables[name], shape).ravel() for name, key in self.keys.items()
        }
        data.update(stacked.data)
        index = pd.RangeIndex(repeats * shape[-1])
        values = dict(stacked.exact)
        for name, factor in self.factors.items():
            if name in values:
                continue
            value = factor.run(data, index, self.given)
            if factor.levels is None:
                values[name] = np.asarray(value, dtype=float).reshape(len(index), factor.width)
            else:
                values[name] = factor.as_codes(value, index)
        blocks = [multiply(product, self.factors, values) for product in self.products]
        return np.concatenate(blocks, axis=1).reshape(*shape, -1)
