"""A formula in any of its spellings, as an outcome, regressors and instruments."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Set
from dataclasses import dataclass, field
from typing import Any

from mepenal.design.expression import Expression, column_of
from mepenal.design.factors import Factor
from mepenal.design.syntax import Sum
from mepenal.design.term import Term, factors_of


@dataclass
class Formula:
    """What a formula says, before any value is read.

    Attributes
    ----------
    outcome : str
        Its factor.
    expressions : dict
        The code of each factor that is not simply the column of its name.
    derived : set of Term
        Those factors, and the interactions. Every other term is the name of a column.
    regressors, instruments : list of Term
        In the order written, without the intercept. The instruments are the excluded ones.
    used : collection of str
        All the columns that the formula reads.
    intercept : bool
        Whether the regressors include it.
    constant_instrument : bool
        Whether the constant is an instrument although it is no regressor.
    mismeasured : set of str
        The mismeasured columns, in a formula with instruments.
    brackets : list
        The mismeasured terms and the instruments of each pair of square brackets.
    transforms : dict
        The variable inside each name of replicates or true values that is code.
    """

    outcome: str
    expressions: dict[str, Expression]
    derived: set[Term]
    regressors: list[Term] = field(default_factory=list)
    instruments: list[Term] = field(default_factory=list)
    used: Collection[str] = ()
    intercept: bool = True
    constant_instrument: bool = False
    mismeasured: set[str] = field(default_factory=set)
    brackets: list[tuple[Sum, Sum]] = field(default_factory=list)
    transforms: dict[str, str] = field(default_factory=dict)

    def columns(self, terms: Iterable[Term]) -> Set[str]:
        """Return the columns that some terms read, in a fixed order."""
        found: dict[Any, None] = dict.fromkeys(terms)
        code = self.expressions
        derived = list(filter(self.derived.__contains__, found)) if self.derived else ()
        for term in derived:
            del found[term]
        for term in derived:
            for name in factors_of(term):
                found.update(dict.fromkeys(code[name].columns if name in code else (name,)))
        return found.keys()

    def factor(self, name: str) -> Factor:
        """Return a factor that has learnt nothing yet."""
        if (expression := self.expressions.get(name)) is None:
            return Factor(name, [name])
        code = expression.code if column_of(expression.tree) is None else None
        return Factor(name, list(expression.columns), code)
