"""A formula in any of its spellings, as an outcome, regressors and instruments."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence, Set
from dataclasses import dataclass, field
from itertools import chain, filterfalse, pairwise
from typing import Any

from mepenal.design.expression import Expression, column_of, fingerprint
from mepenal.design.factors import Factor
from mepenal.design.parents import powers
from mepenal.design.syntax import Parser, Sum, Token, scan
from mepenal.design.term import Term, factors_of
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


def parse_formula(
    text: str, available: Collection[str], instruments: bool, reserved: Iterable[str] = ()
) -> Formula:
    """Read a formula against the data's columns. A dot leaves out the `reserved` ones."""
    if not isinstance(text, str):
        raise TypeError(f"The formula must be a string, not {type(text).__name__}.")
    tokens = scan(" ".join(text.splitlines()))
    tokens, expressions = _name_factors(_outcome_first(tokens), available)
    outcome, right = tokens[0][0], tokens[1:]
    if "." not in right:
        return _expand(outcome, right, expressions, instruments, ())[0]

    def expand(named: set[str]) -> tuple[Formula, list[Term]]:
        dot = filterfalse(named.union(reserved).__contains__, available)
        return _expand(outcome, right, expressions, instruments, dot)

    named = set(Formula(outcome, expressions, set(expressions)).columns(_factors(tokens)))
    formula, removed = expand(named)
    if main_effects := named & _missing_main_effects(formula, removed):
        formula = expand(named - main_effects)[0]
    return formula


def _expand(
    outcome: str,
    right: list[Token],
    expressions: dict[str, Expression],
    instruments: bool,
    dot: Iterable[str],
) -> tuple[Formula, list[Term]]:
    """Return the formula with a meaning for its dot, and the terms that it takes away."""
    parser = Parser(right, Sum(dot))
    parts = [parser.part()]
    while parser.accept("|"):
        if len(parts) == 1 and "." in right and _updates_regressors(right):
            parser.dot = parts[0]
        parts.append(parser.part())
    formula = Formula(outcome, expressions, parser.interactions.union(expressions))
    formula.brackets = parser.brackets
    formula.intercept = parts[0].intercept is not False

    if not instruments:
        if len(parts) > 1 or parser.brackets:
            raise FormulaError(
                "This model takes no instruments, so its formula has no '|' or '[ ~ ]'. "
                "Use RIV for instruments, and I(a | b) for a logical or."
            )
        formula.regressors = list(parts[0].terms)
    elif len(parts) == 2 and not parser.brackets:
        _read_two_parts(formula, *parts)
    elif len(parts) == 3 and not parser.brackets:
        formula.intercept &= parts[1].intercept is not False
        _read_roles(formula, parts[0].add(parts[1]), [(parts[1], parts[2])])
    elif len(parts) == 1 and parser.brackets:
        _read_roles(formula, parts[0], parser.brackets)
    else:
        raise FormulaError(
            f"The formula must name the instruments, in one of three ways: {_SPELLINGS}, "
            "where x is mismeasured and w is its instrument."
        )
    used = formula.columns(formula.regressors + formula.instruments)
    own = formula.columns([outcome])
    if not (used or formula.intercept):
        raise FormulaError("The formula has no terms and no intercept.")
    # A part of the outcome may be on the right, as in I(after - base) ~ base.
    if own <= used:
        term = _first_user(formula, formula.regressors + formula.instruments, min(own))
        raise FormulaError(
            f"The outcome {outcome} is also used right of '~', in {term}. Remove it there."
        )
    formula.used = [*filterfalse(used.__contains__, own), *used]
    return formula, parser.removed


def _outcome_first(tokens: list[Token]) -> list[Token]:
    """Return the outcome, and then the tokens right of the tilde."""
    if "~" not in tokens:
        raise FormulaError("A formula has an outcome, a '~' and terms, as in 'y ~ x + z'.")
    split = tokens.index("~")
    left = tokens[:split]
    depth = len(left) // 2
    if left != ["("] * depth + left[depth : depth + 1] + [")"] * depth or not left:
        raise FormulaError(
            "The formula needs one outcome left of '~'. Put arithmetic inside I(), and quote "
            'a name that holds symbols, as in Q("mg/dl").'
        )
    if isinstance(left[depth], str):
        raise FormulaError(f"The outcome must be a column, not {left[depth]!r}.")
    return [left[depth], *tokens[split + 1 :]]


def _factors(tokens: Iterable[Token]) -> Iterable[str]:
    return chain.from_iterable([token for token in tokens if isinstance(token, tuple)])


def _name_factors(
    tokens: list[Token], available: Collection[str]
) -> tuple[list[Token], dict[str, Expression]]:
    """Spell each factor as patsy does. Of several spellings of one, the first is its name."""
    if all(map(available.__contains__, _factors(tokens))):
        return tokens, {}
    from patsy import EvalFactor

    names: dict[str, str] = {}
    expressions: dict[str, Expression] = {}
    first: dict[str, str] = {}
    for text in dict.fromkeys(_factors(tokens)):
        key = text
        if text not in available:
            expression = Expression(text, available)
            key = column_of(expression.tree) or fingerprint(expression.tree)
            if key not in first:
                first[key] = EvalFactor(text).name()
                expressions[first[key]] = expression
        names[text] = first.setdefault(key, text)
    renamed = [t if isinstance(t, str) else tuple(map(names.__getitem__, t)) for t in tokens]
    return renamed, expressions


def _missing_main_effects(formula: Formula, removed: Sequence[Term]) -> set[str]:
    """Return the exact columns that the regressors name only in interactions and powers.

    The dot keeps them, as in R: whoever writes ``. + age:sex`` means to add a term.
    """
    code, written = formula.expressions, [*formula.regressors, *removed]
    degrees = {term: powers(factors_of(term), code) for term in formula.derived}
    higher = {term for term, degree in degrees.items() if degree.total() > 1}
    within = {name for term in higher.intersection(written) for name in degrees[term]}
    alone = set(written).union(formula.instruments) - higher
    alone.update(name for name in code if name.startswith("C("))
    return within.difference(formula.columns([formula.outcome, *alone]), formula.mismeasured)


def _updates_regressors(tokens: list[Token]) -> bool:
    """Whether the dot is that of ivreg's ``y ~ x + z | . - x + w``: all the regressors."""
    bar = tokens.index("|")
    left, right = tokens[:bar], tokens[bar + 1 :]
    if "|" in right or "." in left:
        return False
    removed = _factors(after for before, after in pairwise(right) if before == "-")
    return not set(removed).isdisjoint(_factors(left))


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
