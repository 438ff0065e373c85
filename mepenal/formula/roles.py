"""Which terms of a formula are regressors, mismeasured or instruments: its bars and brackets."""

import ast
from collections.abc import Collection, Iterable, Set
from dataclasses import dataclass, field
from itertools import chain, filterfalse
from typing import Any

from mepenal.exceptions import FormulaError
from mepenal.formula.expression import Expression, column_of
from mepenal.formula.factors import Factor
from mepenal.formula.syntax import Sum, Term, factors_of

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
    parts : list of Sum
        What stands between the bars.
    brackets : list
        The mismeasured terms and the instruments of each pair of square brackets.
    removed : list of Term
        The terms that follow a minus sign.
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
    transforms : dict
        The variable inside each name of replicates or true values that is code.
    strata : list of str
        The calls of ``strata``, which are no regressors.
    """

    outcome: str
    expressions: dict[str, Expression]
    derived: set[Term]
    parts: list[Sum]
    brackets: list[tuple[Sum, Sum]]
    removed: list[Term]
    regressors: list[Term] = field(default_factory=list)
    instruments: list[Term] = field(default_factory=list)
    used: Collection[str] = ()
    intercept: bool = True
    constant_instrument: bool = False
    mismeasured: set[str] = field(default_factory=set)
    transforms: dict[str, str] = field(default_factory=dict)
    strata: list[str] = field(default_factory=list)

    @property
    def survival(self) -> bool:
        """Whether the outcome is a call of ``Surv``."""
        return self.calls("Surv", self.outcome)

    def calls(self, function: str, name: str) -> bool:
        """Whether a factor is a call of some function."""
        return name in self.expressions and name.startswith(f"{function}(")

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


def assign_roles(formula: Formula, instruments: bool) -> Formula:
    """Fill in a formula from its brackets and the parts between its bars, and return it."""
    parts = formula.parts
    _take_strata(formula)
    formula.intercept = parts[0].intercept is not False
    if not instruments:
        if len(parts) > 1 or formula.brackets:
            raise FormulaError(
                "This model takes no instruments, so its formula has no '|' or '[ ~ ]'. "
                "Use RIV for instruments, 'y ~ x + C(firm)' for fixest's 'y ~ x | firm', and "
                "I(a | b) for a logical or."
            )
        formula.regressors = list(parts[0].terms)
    elif len(parts) == 2 and not formula.brackets:
        _read_two_parts(formula, *parts)
    elif len(parts) == 3 and not formula.brackets:
        exact, mismeasured, excluded = parts
        # ivreg appends the exact part to each of the others, so it has the last word.
        said = [p.intercept if exact.intercept is None else exact.intercept for p in parts[1:]]
        _read_intercept(formula, *said)
        _read_roles(formula, exact.add(mismeasured), [(mismeasured, excluded)])
    elif len(parts) == 1 and formula.brackets:
        listed = any(excluded.intercept for _, excluded in formula.brackets)
        formula.constant_instrument = listed and not formula.intercept
        _read_roles(formula, parts[0], formula.brackets)
    else:
        raise FormulaError(
            f"The formula must name the instruments, in one of three ways: {_SPELLINGS}, "
            "where x is mismeasured and w is its instrument."
        )
    if formula.survival:  # The baseline hazard spans the constant, so factors take contrasts.
        formula.intercept, formula.constant_instrument = True, False
    _find_used(formula)
    return formula


def _take_strata(formula: Formula) -> None:
    """Move the calls of ``strata`` out of the terms, wherever they stand."""
    if not (calls := {name for name in formula.expressions if formula.calls("strata", name)}):
        return
    if not formula.survival:
        raise FormulaError(
            f"{min(calls)} gives groups their own baseline hazards, so it needs Surv() left of "
            "'~' and family='cox'."
        )
    for part in chain(formula.parts, *formula.brackets):
        for term in [term for term in part.terms if not calls.isdisjoint(factors_of(term))]:
            if not isinstance(term, str):
                raise FormulaError(
                    f"strata() cannot be part of the interaction {term}. For a slope in each "
                    "stratum, write x:C(site) + strata(site)."
                )
            del part.terms[term]
            formula.strata += [term] * (term not in formula.strata)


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
    if formula.survival:
        _check_known_at_entry(formula)
    others = formula.columns([formula.outcome, *formula.strata])
    formula.used = [*filterfalse(used.__contains__, others), *used]


def _check_known_at_entry(formula: Formula) -> None:
    """Refuse terms in the exit time or the event, which would predict the past from the future."""
    call: Any = formula.expressions[formula.outcome].tree
    terms = formula.regressors + formula.instruments + formula.strata
    for argument in getattr(call, "args", [])[-2:]:
        own = set(filter(None, map(column_of, ast.walk(argument))))
        if own and own <= formula.columns(terms):
            raise FormulaError(
                f"{_first_user(formula, terms, min(own))} uses {min(own)}, which is not known "
                "until follow-up ends. For an effect that changes with time, split each row, "
                "write Surv(start, stop, event), and use start in the term."
            )


def _read_intercept(formula: Formula, regressor: bool | None, instrument: bool | None) -> None:
    """Settle the constant's roles, from what is said of it on each side; None is nothing."""
    formula.intercept = regressor is not False
    if formula.intercept and instrument is False:
        raise FormulaError(
            "The intercept is removed from the instruments only. Do so on both sides."
        )
    formula.constant_instrument = not formula.intercept and instrument is not False


def _read_two_parts(formula: Formula, left: Sum, right: Sum) -> None:
    _read_intercept(formula, left.intercept, right.intercept)
    formula.regressors = list(left.terms)
    formula.instruments = list(filterfalse(left.terms.__contains__, right.terms))
    exact = formula.columns(right.terms)
    only_left = list(filterfalse(right.terms.__contains__, left.terms))
    formula.mismeasured = set(filterfalse(exact.__contains__, formula.columns(only_left)))
    if not only_left:
        raise FormulaError(
            "Every term left of the bar is also right of it, so none is mismeasured. "
            "Take the mismeasured variable out of the right side, or use PenalizedGLM."
        )
    for term in filterfalse(formula.mismeasured.__contains__, only_left):
        if formula.mismeasured.isdisjoint(columns := formula.columns([term])):
            name = min(columns)
            raise FormulaError(
                f"{term} is left of the bar only, which makes it mismeasured, but {name} is taken "
                f"as exact in {_first_user(formula, right.terms, name)} on the right. If {name} is "
                f"mismeasured, use it on the left only; if not, put {term} on both sides."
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
    if shared := formula.mismeasured & formula.columns(formula.instruments):
        name = min(shared)
        raise FormulaError(
            f"The instrument {_first_user(formula, formula.instruments, name)} is built from the "
            f"mismeasured variable {name}, and so shares its error. Remove that instrument; or, "
            f"if {name} is exact, list it with the exact covariates."
        )
    formula.instruments = list(filterfalse(regressors.terms.__contains__, instruments.terms))


def _first_user(formula: Formula, terms: Iterable[Term], column: str) -> Term:
    return next(term for term in terms if column in formula.columns([term]))
