"""Terms as products of coded factors, free of redundant columns by patsy's rule."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import TypeAlias

import numpy as np

from mepenal.core.arrays import Floats, Sparse
from mepenal.core.table import MOST_BYTES, require_room
from mepenal.design import limits
from mepenal.design.factors import Factor, Learnt
from mepenal.design.term import Term, factors_of
from mepenal.exceptions import DataError

#: Factors to multiply, each with whether it is coded in full. The first varies fastest.
Product: TypeAlias = tuple[tuple[str, bool], ...]

# Indicators are held sparse once that leaves out this many zeros: in each row, and in all.
_SPARED_COLUMNS, _SPARED_CELLS = 48, 2**18
# A fit holds about this many square matrices of all the columns at once.
_SQUARES = 20


class Coder:
    """Chooses the coding of terms, remembering what those before them already span."""

    def __init__(self, factors: Mapping[str, Factor], intercept: bool) -> None:
        self._factors = factors
        # For each set of numeric factors, the sets of categorical ones that it has met.
        self._spanned: dict[frozenset[str], set[frozenset[str]]] = defaultdict(set)
        if intercept:
            self._spanned[frozenset()].add(frozenset())

    def code(self, terms: Iterable[Term]) -> dict[Term, list[Product]]:
        """Return the products that make up each term. Lower orders are coded first."""
        ordered = sorted(terms, key=lambda term: len(factors_of(term)))
        return {term: self._products(factors_of(term)) for term in ordered}

    def _products(self, term: tuple[str, ...]) -> list[Product]:
        categorical = [name for name in term if self._factors[name].levels is not None]
        numeric = frozenset(term).difference(categorical)
        spanned = self._spanned[numeric]
        pieces = [
            dict.fromkeys(subset, False)
            for size in range(len(categorical) + 1)
            for subset in combinations(categorical, size)
            if frozenset(subset) not in spanned
        ]
        spanned.update(map(frozenset, pieces))
        while _merge_one(pieces):
            pass
        products = [
            tuple(
                (name, piece.get(name, False)) for name in term if name in numeric or name in piece
            )
            for piece in pieces
        ]
        return [product for product in products if width(product, self._factors)]


def _merge_one(pieces: list[dict[str, bool]]) -> bool:
    """Absorb a piece into a later one with one more factor, which is then coded in full."""
    for i, short in enumerate(pieces):
        for long in pieces[i + 1 :]:
            if len(long) == len(short) + 1 and short.items() <= long.items():
                (added,) = long.keys() - short.keys()
                long[added] = True
                del pieces[i]
                return True
    return False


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
    sizes = {each: (width(each, factors), _entries_a_row(each, factors)) for each in products}
    spared = {each: total - held for each, (total, held) in sizes.items() if total > 3 * held}
    zeros = sum(spared.values())
    return set(spared) if zeros >= _SPARED_COLUMNS and zeros * nobs >= _SPARED_CELLS else set()


def _entries_a_row(product: Product, factors: Mapping[str, Factor]) -> int:
    return width(tuple(each for each in product if not factors[each[0]].has_indicators), factors)


def check_size(
    coded: Sequence[tuple[Term, list[Product]]], factors: Mapping[str, Factor], nobs: int
) -> None:
    """Refuse terms that would expand past the limits, before anything is allocated."""
    widths = [sum(width(product, factors) for product in products) for _, products in coded]
    sparse = sparse_products((each for _, products in coded for each in products), factors, nobs)
    indicators = sum(width(each, factors) for each in sparse)
    held = sum(widths) - indicators + sum(_entries_a_row(each, factors) for each in sparse)
    cells = min(nobs * held + _SQUARES * indicators**2, nobs * sum(widths))
    widest, size = max(widths, default=0), 8 * cells
    if widest > limits.MAX_TERM_COLUMNS:
        limit = f"{limits.MAX_TERM_COLUMNS:,} columns a term"
    elif size > MOST_BYTES:
        limit = f"{MOST_BYTES / 2**30:g} GiB"
    else:
        return
    raise DataError(
        f"The term {coded[widths.index(widest)][0]} would expand to {widest:,} columns, "
        f"and all the terms to {size / 2**30:,.1f} GiB; the limit is {limit}. Merge levels, "
        "drop interactions, or pass cluster labels as groups= rather than as a factor."
    )
