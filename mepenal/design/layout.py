"""A formula's terms on the rows used: their factors, coding, names and columns."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mepenal.core.terms import Terms
from mepenal.design.coding import Coder, Product, check_size, column_names, width
from mepenal.design.encoder import Encoder
from mepenal.design.factors import Learnt
from mepenal.design.formula import Formula
from mepenal.design.frame import Frame
from mepenal.design.parents import find_parents
from mepenal.design.syntax import Term

INTERCEPT = "Intercept"


@dataclass(frozen=True)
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

    def products(self, factors: Collection[str]) -> Iterator[tuple[int, Product]]:
        """Yield the products that hold any of some factors, each with its first column."""
        for term, start in zip(self.written, self.terms.bounds.tolist(), strict=False):
            if term not in self.coded:
                if term and term[0] in factors:
                    yield start, ((term[0], False),)
                continue
            for product in self.coded[term]:
                if any(name in factors for name, _ in product):
                    yield start, product
                start += width(product, self.encoder.factors)


def factor_names(formula: Formula, frame: Frame) -> list[str]:
    """Return the factors of the terms that are more than a numeric column."""
    plain = frame.numeric_names().difference(formula.expressions)
    terms = formula.regressors + formula.instruments
    built = (term for term in terms if len(term) > 1 or term[0] not in plain)
    return list(dict.fromkeys(name for term in built for name in term))


def lay_out(
    formula: Formula, learnt: Mapping[str, Learnt], nobs: int
) -> tuple[Layout, Layout, tuple[str, ...]]:
    """Return the regressors, the instruments, and notes on terms left out."""
    factors = {name: each.factor for name, each in learnt.items()}
    regressors = [term for term in formula.regressors if term[0] in learnt]
    instruments = [term for term in formula.instruments if term[0] in learnt]
    coded = Coder(factors, formula.intercept).code(regressors)
    constant = formula.constant_instrument and not any(
        all(factors[name].levels is not None for name in term) for term in regressors
    )
    coder = Coder(factors, formula.intercept or constant)
    coder.code(t for t in regressors if formula.mismeasured.isdisjoint(formula.columns([t])))
    coded |= coder.code(instruments)
    # A numeric column's own term bears on how its interactions are coded, but needs no building.
    for name, factor in factors.items():
        if factor.levels is None and name not in formula.expressions:
            coded.pop((name,), None)
    check_size(list(coded.items()), factors, nobs)

    notes = tuple(
        f"{':'.join(term)} is left out: a factor in it is constant in the rows used."
        for term, products in coded.items()
        if not products
    )
    return (
        _layout(formula, formula.regressors, formula.intercept, coded, learnt),
        _layout(formula, formula.instruments, constant, coded, learnt),
        notes,
    )


def _layout(
    formula: Formula,
    terms: Iterable[Term],
    intercept: bool,
    coded: Mapping[Term, list[Product]],
    learnt: Mapping[str, Learnt],
) -> Layout:
    written: list[Term] = [()] * intercept
    names, term_names, bounds = (
        [INTERCEPT] * intercept,
        [INTERCEPT] * intercept,
        [0] + [1] * intercept,
    )
    pieces: list[str | Product] = []
    factors = {}
    for term in terms:
        products: Sequence[Product] | None = coded.get(term)
        if products is None:
            names += term
            pieces += term
        elif not products:
            continue
        else:
            pieces += products
            for product in products:
                names += column_names(product, learnt)
                factors.update({name: learnt[name].factor for name, _ in product})
        written.append(term)
        term_names.append(":".join(term))
        bounds.append(len(names))
    parents = find_parents(written, formula.expressions) if factors else {}
    grouped = Terms(term_names, np.array(bounds), parents)
    return Layout(written, coded, names, grouped, Encoder(intercept, pieces, factors))
