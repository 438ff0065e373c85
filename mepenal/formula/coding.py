"""From terms to named columns, with none redundant by patsy's rule."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import combinations, compress, count, groupby
from typing import Any

import numpy as np

from mepenal.exceptions import DataError
from mepenal.formula.encoder import Encoder
from mepenal.formula.factors import Factor, Learnt
from mepenal.formula.hierarchy import find_parents
from mepenal.formula.products import Product, column_names, entries_per_row, sparse_products, width
from mepenal.formula.roles import Formula
from mepenal.formula.syntax import Term, factors_of, term_of
from mepenal.inputs import messages as limits
from mepenal.inputs.frame import Frame
from mepenal.linalg.table import MOST_BYTES
from mepenal.selection.blocks import Terms

INTERCEPT = "Intercept"
_CONSTANT = term_of(())
# A fit holds about this many square matrices of all the columns at once.
_SQUARES = 20
_MANY_LEVELS = 1000


@dataclass
class Layout:
    """The regressors or the instruments of a formula.

    Attributes
    ----------
    written : list of Term
        The terms that have columns. The intercept is the empty term.
    coded : mapping
        The products of each term that is more than a numeric column.
    names : list of str
        The columns.
    terms : Terms
        The same terms, for the estimators.
    encoder : Encoder
        Builds the columns.
    """

    written: list[Term]
    coded: Mapping[Term, list[Product]]
    names: list[str]
    terms: Terms
    encoder: Encoder

    def products(self, factors: Set[str]) -> Iterator[tuple[int, Product]]:
        """Yield the products that hold any of some factors, each with its first column."""
        wanted = {*factors, *(t for t in self.coded if not factors.isdisjoint(factors_of(t)))}
        for t in compress(count(), map(wanted.__contains__, self.written)):
            term, start = self.written[t], int(self.terms.bounds[t])
            if term not in self.coded:
                yield start, ((str(term), False),)
            for product in self.coded.get(term, ()):
                if any(name in factors for name, _ in product):
                    yield start, product
                start += width(product, self.encoder.factors)


def factor_names(formula: Formula, frame: Frame) -> list[str]:
    """Return the factors of the terms that are more than a numeric column."""
    if not (special := formula.derived | frame.categorical):
        return []
    built = filter(special.__contains__, formula.regressors + formula.instruments)
    return list(dict.fromkeys(name for term in built for name in factors_of(term)))


def lay_out(
    formula: Formula, learnt: Mapping[str, Learnt], nobs: int
) -> tuple[Layout, Layout, tuple[str, ...]]:
    """Return the regressors, the instruments, and notes on terms left out."""
    coded, constant = _code(formula, learnt, nobs) if learnt else ({}, formula.constant_instrument)
    notes = tuple(
        f"{term} is left out: a factor in it is constant in the rows used."
        for term, products in coded.items()
        if not products
    )
    notes += tuple(
        f"{name} has {count:,} levels. If its coefficients are not wanted, absorb= is much faster."
        for name, each in learnt.items()
        if name in coded and (count := len(each.factor.levels or ())) > _MANY_LEVELS
    )
    return (
        _layout(formula, formula.regressors, formula.intercept, coded, learnt),
        _layout(formula, formula.instruments, constant, coded, learnt),
        notes,
    )


def _code(
    formula: Formula, learnt: Mapping[str, Learnt], nobs: int
) -> tuple[dict[Term, list[Product]], bool]:
    """Return the products of the terms that need them, and if the constant is an instrument."""
    factors = {name: each.factor for name, each in learnt.items()}
    built = formula.derived.union(learnt).__contains__
    regressors = list(filter(built, formula.regressors))
    coded = _Coder(factors, formula.intercept).code(regressors)

    def is_exact(term: Term) -> bool:
        return formula.mismeasured.isdisjoint(formula.columns([term]))

    categorical = [t for t in coded if all(factors[f].levels is not None for f in factors_of(t))]
    constant = formula.constant_instrument
    if categorical and not formula.intercept:
        # The first of them spans the constant, and so stands in for it unless it is mismeasured.
        constant = not is_exact(categorical[0]) and (constant or any(map(is_exact, categorical)))
    if instruments := list(filter(built, formula.instruments)):
        coder = _Coder(factors, formula.intercept or constant)
        coder.code(filter(is_exact, regressors))
        coded |= coder.code(instruments)
    # A numeric column's own term bears on how its interactions are coded, but needs no building.
    for name, factor in factors.items():
        if factor.levels is None and name not in formula.expressions:
            coded.pop(name, None)
    _check_size(list(coded.items()), factors, nobs)
    return coded, constant


def _layout(
    formula: Formula,
    terms: list[Term],
    intercept: bool,
    coded: Mapping[Term, list[Product]],
    learnt: Mapping[str, Learnt],
) -> Layout:
    written, names = [_CONSTANT] * intercept, [INTERCEPT] * intercept
    pieces: list[str | Product] = []
    factors, widths = {}, {}
    runs: Iterable[tuple[bool, Any]] = groupby(terms, coded.__contains__)
    for is_coded, run in runs:
        if not is_coded:
            columns = list(run)
            written += columns
            names += columns
            pieces += columns
        for term in filter(coded.get, run):
            start = len(names)
            for product in coded[term]:
                names += column_names(product, learnt)
                factors.update({name: learnt[name].factor for name, _ in product})
            widths[len(written)] = len(names) - start
            written.append(term)
            pieces += coded[term]
    grouped = Terms.single(names)
    if widths:
        sizes = np.ones(len(written), dtype=np.int64)
        sizes[list(widths)] = list(widths.values())
        labels = [*names[:intercept], *map(str, written[intercept:])]
        parents = find_parents(written, formula.expressions)
        grouped = Terms(labels, np.append(0, sizes.cumsum()), parents)
    return Layout(written, coded, names, grouped, Encoder(intercept, pieces, factors))


class _Coder:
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


def _check_size(
    coded: Sequence[tuple[Term, list[Product]]], factors: Mapping[str, Factor], nobs: int
) -> None:
    """Refuse terms that would expand past the limits, before anything is allocated."""
    widths = [sum(width(product, factors) for product in products) for _, products in coded]
    sparse = sparse_products((each for _, products in coded for each in products), factors, nobs)
    indicators = sum(width(each, factors) for each in sparse)
    held = sum(widths) - indicators + sum(entries_per_row(each, factors) for each in sparse)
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
        "drop interactions, or pass cluster labels as groups= rather than as a factor. For fixed "
        "effects, use absorb=."
    )
