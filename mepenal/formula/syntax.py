"""Terms, and the operators of a formula, with patsy's meanings.

patsy's own parser recurses once a term, knows no bar, bracket or dot, and cannot be stopped
from expanding a product that would fill the memory.
"""

import re
from collections.abc import Iterable, Sequence

from mepenal.exceptions import FormulaError
from mepenal.inputs import messages as limits

#: An operator, a number or a dot; or a tuple of factors that are added to each other.
type Token = str | tuple[str, ...]

# A run of added names is one match, as there can be thousands. A plus after a minus is idle.
_TOKEN = re.compile(
    r"""
    [~|+] \s*+ (?P<run> [A-Za-z_][A-Za-z_0-9.]*+ (?: [ ]*+\+[ ]*+ [A-Za-z_][A-Za-z_0-9.]*+ )* )
    (?= \s*+ (?:[-+|~)\]]|$) )
    | "(?:[^"\\]|\\.)*+" | '(?:[^'\\]|\\.)*+'
    | [\d.]++[eE][+-]\d+ | [\w.]+ | \*\* | - \s*+ \+ | \S
    """,
    re.VERBOSE,
)
_NUMBER = re.compile(r"\.|(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_OPENING, _CLOSING = frozenset("([{"), frozenset(")]}")
_ENDING = _CLOSING | {"+", "-", "*", "/", ":", "~", "|"}


class Interaction(frozenset[str]):
    """A set of factors, so that ``a:b`` equals ``b:a``, which remembers how it was written."""

    factors: tuple[str, ...]

    def __str__(self) -> str:
        return ":".join(self.factors)


#: A plain column is a string, so that thousands go through sets with no Python run for each.
type Term = str | Interaction


def term_of(factors: Iterable[str]) -> Term:
    """Return the product of some factors. That of none is the intercept."""
    distinct = tuple(dict.fromkeys(factors))
    if len(distinct) == 1:
        return distinct[0]
    term = Interaction(distinct)
    term.factors = distinct
    return term


def factors_of(term: Term) -> tuple[str, ...]:
    """Return a term's factors, in the order written."""
    return (term,) if isinstance(term, str) else term.factors


class Sum:
    """Terms in the order written, as the keys of a dictionary; `intercept` is None if unsaid."""

    def __init__(self, terms: Iterable[Term] = (), intercept: bool | None = None) -> None:
        self.terms = dict.fromkeys(terms)
        self.intercept = intercept

    def add(self, other: Sum) -> Sum:
        """Add the terms that are new, in place."""
        self.terms.update(other.terms)
        _check_count(len(self.terms))
        if other.intercept is not None:
            self.intercept = other.intercept
        return self

    def remove(self, other: Sum) -> None:
        """Take terms away, in place."""
        for term in other.terms:
            self.terms.pop(term, None)
        if other.intercept is not None:
            self.intercept = not other.intercept


def scan(formula: str) -> list[Token]:
    """Cut a formula into operators and operands, leaving calls and quotes whole."""
    if len(formula) > limits.MAX_CHARACTERS:
        raise FormulaError(
            f"The formula is past the limit of {limits.MAX_CHARACTERS:,} characters. "
            "Write '.' for all the other columns."
        )
    tokens: list[Token] = []
    start, depth = None, 0
    for match in _TOKEN.finditer(formula):
        text, run = match[0], match["run"]
        if text in ("'", '"'):
            raise FormulaError(f"The quote {text} in the formula is never closed.")
        if depth == 0 and text[0] in _ENDING:
            if start is not None:
                tokens.append(_operand(formula[start : match.start()]))
                start = None
            tokens.append(text if text == "**" else text[0])
            if run:
                tokens.append(tuple(run.replace("+", " ").split()))
        elif start is None and text in _OPENING:
            tokens.append(text)
        else:
            start = match.start() if start is None else start
            depth += (text in _OPENING) - (text in _CLOSING)
    if depth:
        raise FormulaError(f"A bracket in {formula[start:][:60]!r} is never closed.")
    if start is not None:
        tokens.append(_operand(formula[start:]))
    return tokens


def _operand(text: str) -> Token:
    text = text.rstrip()
    return text if _NUMBER.fullmatch(text) else (text,)


class Parser:
    """Expands the tokens of a right-hand side, in which a dot stands for the terms `dot`.

    Attributes
    ----------
    brackets : list
        The mismeasured terms and the instruments of each ``[x ~ w]`` met so far.
    removed : list of Term
        The terms that followed a minus sign.
    interactions : set of Term
        Every interaction met so far.
    """

    def __init__(self, tokens: Sequence[Token], dot: Iterable[Term]) -> None:
        self._dot = list(dot)
        self.brackets: list[tuple[Sum, Sum]] = []
        self.removed: list[Term] = []
        self.interactions: set[Term] = set()
        self._pending = list(reversed(tokens))
        self._open: list[str] = []
        self._n_operands = 0

    def parts(self) -> list[Sum]:
        """Read the sums between the bars."""
        parts = [self._sum()]
        while self._accept("|"):
            parts.append(self._sum())
        if self._pending:
            raise FormulaError(f"The formula has a stray {self._next()}.")
        return parts

    def _accept(self, *operators: str) -> Token | None:
        """Pass the next token if it is one of these, and return it."""
        if self._pending and self._pending[-1] in operators:
            return self._pending.pop()
        return None

    def _next(self) -> str:
        """Name the next token in a message."""
        if not self._pending:
            return "the end"
        token = self._pending[-1]
        return repr(token if isinstance(token, str) else token[0])

    def _sum(self) -> Sum:
        total = self._signed()
        while sign := self._accept("+", "-"):
            start = self._n_operands
            terms = self._signed()
            if terms.intercept is False and self._n_operands > start + 1:
                terms.intercept = None  # As in patsy, the -1 of a + (b - 1) stays in its brackets.
            if sign == "+":
                total.add(terms)
            else:
                total.remove(terms)
                self.removed += terms.terms
        _check_count(len(total.terms))
        if self._pending[-1:] == ["~"] and "[" not in self._open:
            raise FormulaError(
                "A second '~' belongs in square brackets, and fixed effects in C(). For fixest's "
                "'y ~ z | firm | x ~ w', write 'y ~ z + C(firm) + [x ~ w]' in RIV."
            )
        return total

    def _signed(self) -> Sum:
        sign = self._accept("+", "-")
        terms = self._product()
        if sign == "-":
            if terms.terms:
                raise FormulaError("A minus sign needs terms on its left to take away from.")
            terms.intercept = not terms.intercept
        return terms

    def _product(self) -> Sum:
        left = self._interaction()
        while operator := self._accept("*", "/"):
            right = self._interaction()
            if operator == "*":
                crossed = self._times(left, right)
                left.add(right).add(crossed)
            else:
                whole = term_of(name for term in left.terms for name in factors_of(term))
                left.add(self._times(Sum([whole], left.intercept), right))
            left.intercept = None
        return left

    def _interaction(self) -> Sum:
        left = self._power()
        while self._accept(":"):
            left = self._times(left, self._power())
        return left

    def _power(self) -> Sum:
        base = self._operand()
        while self._accept("**"):
            text = self._pending.pop() if self._pending else ""
            if not (isinstance(text, str) and re.fullmatch("[1-9][0-9]{0,5}", text)):
                raise FormulaError("'**' needs a positive integer. For arithmetic, use I(x**0.5).")
            total, highest = Sum(base.terms, base.intercept or None), base
            for _ in range(1, min(int(text), len(base.terms))):
                highest = self._times(base, highest)
                total.add(highest)
            base = total
        return base

    def _times(self, left: Sum, right: Sum) -> Sum:
        """Return the interactions of each term on the left with each on the right."""
        if left.intercept or right.intercept:
            raise FormulaError("The intercept, 1, cannot be part of an interaction.")
        _check_count(len(left.terms) * len(right.terms) // 4)
        product, seconds = Sum(), list(map(factors_of, right.terms))
        for first in map(factors_of, left.terms):
            for second in seconds:
                term = term_of(first + second)
                if len(factors_of(term)) > limits.MAX_FACTORS_IN_TERM:
                    raise FormulaError(
                        f"The interaction of {':'.join(first)} and {':'.join(second)} is past the "
                        f"limit of {limits.MAX_FACTORS_IN_TERM} factors. Use lower orders."
                    )
                product.terms[term] = None
            _check_count(len(product.terms))
        self.interactions.update(term for term in product.terms if not isinstance(term, str))
        return product

    def _operand(self) -> Sum:
        if not self._pending:
            raise FormulaError("The formula ends where a term should follow.")
        text = self._pending.pop()
        self._n_operands += text != "("
        if isinstance(text, tuple):
            return Sum(text)
        if text == ".":
            return Sum(self._dot)
        if text in ("0", "1"):
            return Sum(intercept=text == "1")
        if _NUMBER.fullmatch(text):
            raise FormulaError(f"The number {text} is not a term. Put arithmetic inside I().")
        if text not in ("(", "["):
            raise FormulaError(f"The formula has {text!r} where a term should be.")
        return self._enclosed(text)

    def _enclosed(self, opening: str) -> Sum:
        if len(self._open) == limits.MAX_NESTING:
            raise FormulaError(f"Brackets are nested past the limit of {limits.MAX_NESTING}.")
        if opening == "[" and opening in self._open:
            raise FormulaError("Square brackets cannot be nested. Write [x1 ~ w1] + [x2 ~ w2].")
        self._open.append(opening)
        inner = self._sum()
        if opening == "[":
            if not self._accept("~"):
                raise FormulaError("Square brackets hold [mismeasured ~ instruments].")
            self.brackets.append((inner, self._sum()))
            inner = Sum(inner.terms)
        if not self._accept(")" if opening == "(" else "]"):
            raise FormulaError(f"A {opening!r} in the formula is not closed before {self._next()}.")
        self._open.pop()
        return inner


def _check_count(count: int) -> None:
    if count > limits.MAX_TERMS:
        raise FormulaError(
            f"The formula expands past the limit of {limits.MAX_TERMS:,} terms. "
            "Use fewer interactions, or the array constructor."
        )
