"""A formula's terms on the rows used: their factors, coding, names and columns."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mepenal.core.terms import Terms
from mepenal.design.coding import Coder, Product, check_size, column_names, width
from mepenal.design.encoder import Encoder
from mepenal.design.factors import Learnt, learn_factor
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


def lay_out(
    formula: Formula, frame: Frame
) -> tuple[Layout, Layout, dict[str, Learnt], tuple[str, ...]]:
    """Return the regressors, the instruments, their factors, and notes on terms left out."""
    terms = formula.regressors + formula.instruments
    plain = frame.numeric_names().difference(formula.expressions)
    built = [term for term in terms if len(term) > 1 or term[0] not in plain]
    learnt = {
        name: learn_factor(formula.factor(name), frame, frame.index)
        for name in dict.fromkeys(name for term in built for name in term)
    }
    factors = {name: each.factor for name, each in learnt.items()}

    # A numeric column's own term decides how its interactions with categories are coded.
    relevant = {*built, *zip(learnt)}
    regressors = [term for term in formula.regressors if term in relevant] if built else []
    instruments = [term for term in formula.instruments if term in relevant] if built else []
    coded = Coder(factors, formula.intercept).code(regressors)
    constant = formula.constant_instrument and not any(
        all(factors[name].levels is not None for name in term) for term in regressors
    )
    coder = Coder(factors, formula.intercept or constant)
    coder.code(t for t in regressors if formula.mismeasured.isdisjoint(formula.columns([t])))
    coded |= coder.code(instruments)
    coded = {term: coded[term] for term in built}
    check_size(list(coded.items()), factors, len(frame.index))

    notes = tuple(
        f"{':'.join(term)} is left out: a factor in it is constant in the rows used."
        for term, products in coded.items()
        if not products
    )
    return (
        _layout(formula, formula.regressors, formula.intercept, coded, learnt),
        _layout(formula, formula.instruments, constant, coded, learnt),
        learnt,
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
