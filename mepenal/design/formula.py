"""A formula in any of its spellings, as an outcome, regressors and instruments."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from mepenal.design.expression import Expression, column_of, fingerprint
from mepenal.design.factors import Factor
from mepenal.design.syntax import SYMBOLS, Parser, Sum, Term, scan
from mepenal.exceptions import FormulaError

_NUMBER = re.compile(r"\.|(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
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
    regressors, instruments : list of Term
        In the order written, without the intercept. The instruments are the excluded ones.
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
    regressors: list[Term] = field(default_factory=list)
    instruments: list[Term] = field(default_factory=list)
    intercept: bool = True
    constant_instrument: bool = False
    mismeasured: set[str] = field(default_factory=set)
    brackets: list[tuple[Sum, Sum]] = field(default_factory=list)

    @property
    def used(self) -> list[str]:
        """All the columns that the formula reads, perhaps with repeats."""
        return self.columns([(self.outcome,), *self.regressors, *self.instruments])

    def columns(self, terms: Iterable[Term]) -> list[str]:
        """Return the columns that some terms read, in order, perhaps with repeats."""
        names = [name for term in terms for name in term]
        if not (code := self.expressions):
            return names
        return [c for name in names for c in (code[name].columns if name in code else (name,))]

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
    outcome, right = _split_outcome(tokens)
    factors, expressions = _read_factors([outcome, *right], available)
    if outcome not in factors:
        raise FormulaError(f"The outcome must be a column, not {outcome!r}.")
    formula = Formula(factors[outcome], expressions)

    dot = Sum()
    if "." in right:
        named = {*reserved, *formula.columns(zip(factors.values()))}
        dot = Sum.of([name for name in available if name not in named])
    parser = Parser(right, factors, dot)
    parts = [parser.part()]
    while parser.accept("|"):
        if len(parts) == 1 and _updates_regressors(right):
            parser.dot = parts[0]
        parts.append(parser.part())
    formula.brackets = parser.brackets
    formula.intercept = parts[0].intercept is not False

    if not instruments:
        if len(parts) > 1 or parser.brackets:
            raise FormulaError(
                "This model takes no instruments, so its formula has no '|' or '[ ~ ]'. "
                "Use RIV for instruments, and I(a | b) for a logical or."
            )
        formula.regressors = list(parts[0].terms.values())
    elif len(parts) == 2 and not parser.brackets:
        _read_two_parts(formula, *parts)
    elif len(parts) == 3 and not parser.brackets:
        formula.intercept &= parts[1].intercept is not False
        _read_roles(formula, Sum().add(parts[0]).add(parts[1]), [(parts[1], parts[2])])
    elif len(parts) == 1 and parser.brackets:
        _read_roles(formula, parts[0], parser.brackets)
    else:
        raise FormulaError(
            f"The formula must name the instruments, in one of three ways: {_SPELLINGS}, "
            "where x is mismeasured and w is its instrument."
        )
    _check_outcome(formula)
    return formula


def _split_outcome(tokens: list[str]) -> tuple[str, list[str]]:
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
    return left[depth], tokens[split + 1 :]


def _read_factors(
    tokens: Sequence[str], available: Collection[str]
) -> tuple[dict[str, str], dict[str, Expression]]:
    """Name the factor of each operand. Of several spellings of one, the first is its name."""
    factors: dict[str, str] = {}
    expressions: dict[str, Expression] = {}
    first: dict[str, str] = {}
    for text in dict.fromkeys(tokens):
        if text in SYMBOLS or (not text.isidentifier() and _NUMBER.fullmatch(text)):
            continue
        if text in available:
            factors[text] = first.setdefault(text, text)
            continue
        from patsy import EvalFactor

        expression = Expression(text, available)
        key = column_of(expression.tree) or fingerprint(expression.tree)
        if key not in first:
            first[key] = EvalFactor(text).name()
            expressions[first[key]] = expression
        factors[text] = first[key]
    return factors, expressions


def _updates_regressors(tokens: list[str]) -> bool:
    """Whether the dot is that of ivreg's ``y ~ x + z | . - x + w``: all the regressors."""
    bar = tokens.index("|")
    left, right = tokens[:bar], tokens[bar + 1 :]
    if "|" in right or "." in left:
        return False
    removed = {after for before, after in pairwise(right) if before == "-"}
    return bool(removed.intersection(left) - SYMBOLS - {"1"})


def _read_two_parts(formula: Formula, left: Sum, right: Sum) -> None:
    if formula.intercept and right.intercept is False:
        raise FormulaError("The intercept is removed right of the bar only. Do so on both sides.")
    formula.constant_instrument = not formula.intercept and right.intercept is not False
    formula.regressors = list(left.terms.values())
    formula.instruments = [term for key, term in right.terms.items() if key not in left.terms]
    formula.mismeasured = set(formula.columns(formula.regressors))
    formula.mismeasured.difference_update(formula.columns(right.terms.values()))

    # A column whose only use right of the bar is inside an instrument could have either role.
    settled = [
        term for key, term in right.terms.items() if key in left.terms or _is_plain(formula, term)
    ]
    exact = set(formula.columns(settled))
    for key, term in left.terms.items():
        if key not in right.terms and formula.mismeasured.isdisjoint(
            used := formula.columns([term])
        ):
            _check_instruments(formula, set(used) - exact, "put it on both sides of the bar")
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
    formula.regressors = list(regressors.terms.values())
    formula.instruments = list(instruments.terms.values())
    others = [term for key, term in regressors.terms.items() if key not in listed.terms]
    exact = set(formula.columns(others + formula.instruments))
    for term in listed.terms.values():
        used = set(formula.columns([term]))
        formula.mismeasured |= used if len(used) == 1 else used - exact
    for term in listed.terms.values():
        if formula.mismeasured.isdisjoint(formula.columns([term])):
            raise FormulaError(
                f"{':'.join(term)} is listed as mismeasured, but all its columns are also used as "
                "exact covariates or instruments. List the mismeasured variable itself too."
            )
    _check_instruments(formula, formula.mismeasured, "list it with the exact covariates")
    formula.instruments = [t for key, t in instruments.terms.items() if key not in regressors.terms]


def _is_plain(formula: Formula, term: Term) -> bool:
    return len(term) == 1 and formula.factor(term[0]).code is None


def _check_instruments(formula: Formula, mismeasured: set[str], remedy: str) -> None:
    if not mismeasured:
        return
    for term in formula.instruments:
        if shared := mismeasured.intersection(formula.columns([term])):
            raise FormulaError(
                f"The instrument {':'.join(term)} is built from the mismeasured variable "
                f"{min(shared)}, and so shares its error. Remove that instrument; or, if "
                f"{min(shared)} is exact, {remedy}."
            )


def _check_outcome(formula: Formula) -> None:
    """Refuse the outcome on the right. A part may be there, as in ``I(after - base) ~ base``."""
    outcome = set(formula.columns([(formula.outcome,)]))
    terms = formula.regressors + formula.instruments
    if not terms and not formula.intercept:
        raise FormulaError("The formula has no terms and no intercept.")
    if outcome.issubset(formula.columns(terms)):
        culprit = next(term for term in terms if not outcome.isdisjoint(formula.columns([term])))
        raise FormulaError(
            f"The outcome {formula.outcome} is also used right of '~', in {':'.join(culprit)}. "
            "Remove it there."
        )
