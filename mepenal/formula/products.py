"""The columns of a product of coded factors, dense or sparse."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from mepenal.formula.factors import Factor, Learnt
from mepenal.linalg.arrays import Floats, Ints, Sparse
from mepenal.linalg.table import Table, require_room

#: Factors to multiply, each with whether it is coded in full. The first varies fastest.
type Product = tuple[tuple[str, bool], ...]

# Indicators are held sparse once that leaves out this many zeros: in each row, and in all.
_LEAST_ZEROS_PER_ROW, _LEAST_ZEROS = 48, 2**18


def width(product: Product, factors: Mapping[str, Factor]) -> int:
    """Return the number of a product's columns."""
    return math.prod(factors[name].size(full) for name, full in product)


def column_names(product: Product, learnt: Mapping[str, Learnt]) -> list[str]:
    """Return patsy's names for a product's columns."""
    names = [""]
    for name, full in product:
        suffixes = learnt[name].suffixes[full]
        names = [f"{before}:{name}{suffix}" for suffix in suffixes for before in names]
    return [name[1:] for name in names]


def multiply(
    product: Product, factors: Mapping[str, Factor], values: Mapping[str, Floats]
) -> Floats:
    """Return a product's columns, from the evaluated factors."""
    require_room(len(values[product[0][0]]), width(product, factors))
    block, *others = (factors[name].expand(values[name], full) for name, full in product)
    with np.errstate(over="ignore", invalid="ignore"):
        for other in others:
            crossed = np.multiply(other.T[:, None, :], block.T[None, :, :], order="C")
            block = crossed.reshape(other.shape[1] * block.shape[1], len(block)).T
    return block


def multiply_sparsely(
    product: Product, factors: Mapping[str, Factor], values: Mapping[str, Floats]
) -> tuple[Sparse, Floats]:
    """Return the same columns as a sparse array, and each row's entries in it."""
    from scipy.sparse import csr_array

    nobs, count = len(values[product[0][0]]), 1
    places, entries = np.zeros((nobs, 1), dtype=np.int64), np.ones((nobs, 1))
    with np.errstate(over="ignore", invalid="ignore"):
        for name, full in product:
            own_places, own = factors[name].entries(values[name], full)
            places = (places[:, None] + count * own_places[:, :, None]).reshape(nobs, -1)
            entries = (entries[:, None] * own[:, :, None]).reshape(nobs, -1)
            count *= factors[name].size(full)
    starts = np.arange(nobs + 1) * entries.shape[1]
    return csr_array((entries.ravel(), places.ravel(), starts), (nobs, count)), entries


def sparse_products(
    products: Iterable[Product], factors: Mapping[str, Factor], nobs: float = math.inf
) -> set[Product]:
    """Return the products that are mostly zeros, if those are enough to be worth leaving out."""
    sizes = {each: (width(each, factors), entries_per_row(each, factors)) for each in products}
    omitted = {each: total - held for each, (total, held) in sizes.items() if total > 3 * held}
    zeros = sum(omitted.values())
    return set(omitted) if zeros >= _LEAST_ZEROS_PER_ROW and zeros * nobs >= _LEAST_ZEROS else set()


def entries_per_row(product: Product, factors: Mapping[str, Factor]) -> int:
    """Return how many of a product's columns can be other than zero in one row."""
    return width(tuple(each for each in product if not factors[each[0]].has_indicators), factors)


@dataclass(frozen=True)
class NonlinearTerms:
    """The mismeasured regressors, in a form to evaluate at other values of their variables.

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

    def take(self, rows: Ints) -> NonlinearTerms:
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
