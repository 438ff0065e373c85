"""A formula's terms on the rows used: their factors, coding, names and columns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from itertools import compress, count, groupby
from typing import Any

import numpy as np

from mepenal.core.terms import Terms
from mepenal.design.coding import Coder, Product, check_size, column_names, width
from mepenal.design.encoder import Encoder
from mepenal.design.factors import Learnt
from mepenal.design.formula import Formula
from mepenal.design.frame import Frame
from mepenal.design.parents import find_parents
from mepenal.design.term import Term, factors_of, term_of

INTERCEPT = "Intercept"
_CONSTANT = term_of(())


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
    coded = Coder(factors, formula.intercept).code(regressors)
    constant = formula.constant_instrument and not any(
        all(factors[name].levels is not None for name in factors_of(term)) for term in regressors
    )
    if instruments := list(filter(built, formula.instruments)):
        coder = Coder(factors, formula.intercept or constant)
        coder.code(t for t in regressors if formula.mismeasured.isdisjoint(formula.columns([t])))
        coded |= coder.code(instruments)
    # A numeric column's own term bears on how its interactions are coded, but needs no building.
    for name, factor in factors.items():
        if factor.levels is None and name not in formula.expressions:
            coded.pop(name, None)
    check_size(list(coded.items()), factors, nobs)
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
