"""The operators of a formula, with patsy's meanings.

patsy's own parser recurses once a term, knows no bar, bracket or dot, and cannot be stopped
from expanding a product that would fill the memory.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from mepenal.design import limits
from mepenal.exceptions import FormulaError

#: The names of the factors that are multiplied.
Term: TypeAlias = tuple[str, ...]

# A run of added names is one match, as there can be thousands.
_TOKEN = re.compile(
    r"""
    (?P<run> (?: \+ \s*+ \w++ \s*+ (?=\+) )++ )
    | "(?:[^"\\]|\\.)*+" | '(?:[^'\\]|\\.)*+'
    | [\d.]++[eE][+-]\d+ | [\w.]+ | \*\* | \S
    """,
    re.VERBOSE,
)
_OPENING, _CLOSING = frozenset("([{"), frozenset(")]}")
_ENDING = _CLOSING | {"+", "-", "*", "/", ":", "**", "~", "|"}
#: Every other token is an operand: a number, a dot or a factor's code.
SYMBOLS = _ENDING | _OPENING


@dataclass
class Sum:
    """Terms in the order written, by their sets of factors; `intercept` is None if unsaid."""

    terms: dict[frozenset[str], Term] = field(default_factory=dict)
    intercept: bool | None = None

    @classmethod
    def of(cls, names: Iterable[str]) -> Sum:
        """Make each factor a term."""
        return cls({frozenset(term): term for term in zip(names)})

    def add(self, other: Sum) -> Sum:
        """Add the terms that are new, in place."""
        for key, term in other.terms.items():
            self.terms.setdefault(key, term)
        _check_count(len(self.terms))
        if other.intercept is not None:
            self.intercept = other.intercept
        return self

    def remove(self, other: Sum) -> None:
        """Take terms away, in place."""
        for key in other.terms:
            self.terms.pop(key, None)
        if other.intercept is not None:
            self.intercept = not other.intercept

    def times(self, other: Sum) -> Sum:
        """Return the interactions of each term with each of the other's."""
        if self.intercept or other.intercept:
            raise FormulaError("The intercept, 1, cannot be part of an interaction.")
        _check_count(len(self.terms) * len(other.terms) // 4)
        product = Sum()
        for left_key, left in self.terms.items():
            for right_key, right in other.terms.items():
                if (key := left_key | right_key) in product.terms:
                    continue
                if len(key) > limits.MAX_FACTORS_IN_TERM:
                    raise FormulaError(
                        f"The interaction of {':'.join(left)} and {':'.join(right)} is past the "
                        f"limit of {limits.MAX_FACTORS_IN_TERM} factors. Use lower orders."
                    )
                product.terms[key] = tuple(dict.fromkeys(left + right))
            _check_count(len(product.terms))
        return product


def scan(formula: str) -> list[str]:
    """Cut a formula into operators and operands, leaving calls and quotes whole."""
    if len(formula) > limits.MAX_CHARACTERS:
        raise FormulaError(
            f"The formula is past the limit of {limits.MAX_CHARACTERS:,} characters. "
            "Write '.' for all the other columns."
        )
    tokens = []
    start, depth = None, 0
    for match in _TOKEN.finditer(formula):
        text = match[0]
        if text in ("'", '"'):
            raise FormulaError(f"The quote {text} in the formula is never closed.")
        if depth == 0 and (text in _ENDING or match.lastgroup):
            if start is not None:
                tokens.append(formula[start : match.start()].rstrip())
                start = None
            tokens += text.replace("+", " + ").split()
        elif start is None and text in _OPENING:
            tokens.append(text)
        else:
            start = match.start() if start is None else start
            depth += (text in _OPENING) - (text in _CLOSING)
    if depth:
        raise FormulaError(f"A bracket in {formula[start:][:60]!r} is never closed.")
    if start is not None:
        tokens.append(formula[start:].rstrip())
    return tokens


class Parser:
    """Expands the tokens of a right-hand side.

    Attributes
    ----------
    dot : Sum
        What a dot stands for.
    brackets : list
        The mismeasured terms and the instruments of each ``[x ~ w]`` met so far.
    """

    def __init__(self, tokens: Sequence[str], factors: dict[str, str], dot: Sum) -> None:
        self.dot = dot
        self.brackets: list[tuple[Sum, Sum]] = []
        self._pending = list(reversed(tokens))
        self._factors = factors
        self._open: list[str] = []

    def part(self) -> Sum:
        """Read up to the next bar or the end."""
        terms = self._sum()
        if self._pending and self._pending[-1] != "|":
            raise FormulaError(f"The formula has a stray {self._pending[-1]!r}.")
        return terms

    def accept(self, *operators: str) -> str | None:
        """Pass the next token if it is one of these, and return it."""
        if self._pending and self._pending[-1] in operators:
            return self._pending.pop()
        return None

    def _sum(self) -> Sum:
        total = Sum()
        sign: str | None = "+"
        while sign:
            if sign == "+":
                total.add(Sum.of(self._lone_factors()))
            unary = self.accept("+", "-")
            terms = self._product()
            if unary == "-":
                if terms.terms:
                    raise FormulaError("A minus sign needs terms on its left to take away from.")
                terms.intercept = not terms.intercept
            if sign == "+":
                total.add(terms)
            else:
                total.remove(terms)
            sign = self.accept("+", "-")
        return total

    def _lone_factors(self) -> list[str]:
        """Pass the factors that are each followed by a plus."""
        pending, names = self._pending, []
        while len(pending) > 1 and pending[-2] == "+" and pending[-1] in self._factors:
            names.append(self._factors[pending[-1]])
            del pending[-2:]
        return names

    def _product(self) -> Sum:
        left = self._interaction()
        while operator := self.accept("*", "/"):
            right = self._interaction()
            if operator == "*":
                crossed = left.times(right)
                left.add(right).add(crossed)
            else:
                whole = tuple(dict.fromkeys(name for term in left.terms.values() for name in term))
                left.add(Sum({frozenset(whole): whole}, left.intercept).times(right))
            left.intercept = None
        return left

    def _interaction(self) -> Sum:
        left = self._power()
        while self.accept(":"):
            left = left.times(self._power())
        return left

    def _power(self) -> Sum:
        base = self._operand()
        while self.accept("**"):
            text = self._pending.pop() if self._pending else ""
            if not re.fullmatch("[1-9][0-9]{0,5}", text):
                raise FormulaError("'**' needs a positive integer. For arithmetic, use I(x**0.5).")
            total, highest = Sum().add(base), base
            for _ in range(1, min(int(text), len(base.terms))):
                highest = base.times(highest)
                total.add(highest)
            base = total
        return base

    def _operand(self) -> Sum:
        if not self._pending:
            raise FormulaError("The formula ends where a term should follow.")
        text = self._pending.pop()
        if text in self._factors:
            term = (self._factors[text],)
            return Sum({frozenset(term): term})
        if text == ".":
            return Sum(dict(self.dot.terms))
        if text in ("0", "1"):
            return Sum(intercept=text == "1")
        if text not in SYMBOLS:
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
            if not self.accept("~"):
                raise FormulaError("Square brackets hold [mismeasured ~ instruments].")
            self.brackets.append((inner, self._sum()))
            inner = Sum(dict(inner.terms))
        if not self.accept(")" if opening == "(" else "]"):
            found = repr(self._pending[-1]) if self._pending else "the end"
            raise FormulaError(f"A {opening!r} in the formula is not closed before {found}.")
        self._open.pop()
        return inner


def _check_count(count: int) -> None:
    if count > limits.MAX_TERMS:
        raise FormulaError(
            f"The formula expands past the limit of {limits.MAX_TERMS:,} terms. "
            "Use fewer interactions, or the array constructor."
        )
