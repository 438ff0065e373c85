"""Which terms of a formula are regressors, mismeasured or instruments: its bars and brackets."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence, Set
from dataclasses import dataclass, field
from itertools import chain, filterfalse
from typing import Any

from mepenal.design.expression import Expression, column_of
from mepenal.design.factors import Factor
from mepenal.design.syntax import Sum, Term, factors_of
from mepenal.exceptions import FormulaError

_SPELLINGS = "'y ~ x + age | w + age', 'y ~ age | x | w' or 'y ~ age + [x ~ w]'"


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


def assign_roles(formula: Formula, parts: Sequence[Sum], instruments: bool) -> None:
    """Fill in a formula from its brackets and the parts between its bars."""
    formula.intercept = parts[0].intercept is not False
    if not instruments:
        if len(parts) > 1 or formula.brackets:
            raise FormulaError(
                "This model takes no instruments, so its formula has no '|' or '[ ~ ]'. "
                "Use RIV for instruments, and I(a | b) for a logical or."
            )
        formula.regressors = list(parts[0].terms)
    elif len(parts) == 2 and not formula.brackets:
        _read_two_parts(formula, *parts)
    elif len(parts) == 3 and not formula.brackets:
        formula.intercept &= parts[1].intercept is not False
        _read_roles(formula, parts[0].add(parts[1]), [(parts[1], parts[2])])
    elif len(parts) == 1 and formula.brackets:
        _read_roles(formula, parts[0], formula.brackets)
    else:
        raise FormulaError(
            f"The formula must name the instruments, in one of three ways: {_SPELLINGS}, "
            "where x is mismeasured and w is its instrument."
        )
    _find_used(formula)


def _find_used(formula: Formula) -> None:
    used = formula.columns(formula.regressors + formula.instruments)
    own = formula.columns([formula.outcome])
    if not (used or formula.intercept):
        raise FormulaError("The formula has no terms and no intercept.")
    # A part of the outcome may be on the right, as in I(after - base) ~ base.
    if own <= used:
        term = _first_user(formula, formula.regressors + formula.instruments, min(own))
        raise FormulaError(
            f"The outcome {formula.outcome} is also used right of '~', in {term}. Remove it there."
        )
    formula.used = [*filterfalse(used.__contains__, own), *used]


def _read_two_parts(formula: Formula, left: Sum, right: Sum) -> None:
    if formula.intercept and right.intercept is False:
        raise FormulaError("The intercept is removed right of the bar only. Do so on both sides.")
    formula.constant_instrument = not formula.intercept and right.intercept is not False
    formula.regressors = list(left.terms)
    formula.instruments = list(filterfalse(left.terms.__contains__, right.terms))
    exact = formula.columns(right.terms)
    only_left = list(filterfalse(right.terms.__contains__, left.terms))
    formula.mismeasured = set(filterfalse(exact.__contains__, formula.columns(only_left)))

    # A column whose only use right of the bar is inside an instrument could have either role.
    reads = [formula.columns([term]) for term in only_left]
    if doubtful := [used for used in reads if formula.mismeasured.isdisjoint(used)]:
        exact = formula.columns(t for t in right.terms if t in left.terms or _is_plain(formula, t))
        _check_instruments(
            formula, set().union(*doubtful) - exact, "put it on both sides of the bar"
        )
    if not formula.mismeasured:
        raise FormulaError(
            "Every column left of the bar is also used right of it, so none is mismeasured. "
            "Take the mismeasured variable out of the right side, or use PenalizedGLM."
        )


def _read_roles(formula: Formula, regressors: Sum, pairs: list[tuple[Sum, Sum]]) -> None:
    """Read a spelling that lists the mismeasured terms, paired with their instruments."""
    listed, instruments = Sum(), Sum()
    for terms, own_instruments in pairs:
        if not terms.terms:
            raise FormulaError(f"The formula names no mismeasured term. Write {_SPELLINGS}.")
        listed.add(terms)
        instruments.add(own_instruments)
    formula.regressors, formula.instruments = list(regressors.terms), list(instruments.terms)
    reads = {term: formula.columns([term]) for term in formula.derived & listed.terms.keys()}
    joint = {term: used for term, used in reads.items() if len(used) > 1}
    formula.mismeasured = set(formula.columns(listed.terms.keys() - joint))
    if joint:
        exact = formula.columns(chain(regressors.terms.keys() - listed.terms, instruments.terms))
        formula.mismeasured.update(*(used - exact for used in joint.values()))
        for term in filter(joint.__contains__, listed.terms):
            if formula.mismeasured.isdisjoint(joint[term]):
                raise FormulaError(
                    f"{term} is listed as mismeasured, but all its columns are also used as exact "
                    "covariates or instruments. List the mismeasured variable itself too."
                )
    _check_instruments(formula, formula.mismeasured, "list it with the exact covariates")
    formula.instruments = list(filterfalse(regressors.terms.__contains__, instruments.terms))


def _is_plain(formula: Formula, term: Term) -> bool:
    return isinstance(term, str) and formula.factor(term).code is None


def _check_instruments(formula: Formula, mismeasured: set[str], remedy: str) -> None:
    if shared := mismeasured & formula.columns(formula.instruments):
        name = min(shared)
        raise FormulaError(
            f"The instrument {_first_user(formula, formula.instruments, name)} is built from the "
            f"mismeasured variable {name}, and so shares its error. Remove that instrument; or, "
            f"if {name} is exact, {remedy}."
        )


def _first_user(formula: Formula, terms: Iterable[Term], column: str) -> Term:
    return next(term for term in terms if column in formula.columns([term]))
