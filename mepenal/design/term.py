"""A term of a formula: the name of one factor, or an interaction of several.

A formula can have thousands of terms, nearly all of them plain columns. As strings, those go
through sets and dictionaries with no Python run for each.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias


class Interaction(frozenset[str]):
    """A set of factors, so that ``a:b`` equals ``b:a``, which remembers how it was written."""

    factors: tuple[str, ...]

    def __str__(self) -> str:
        return ":".join(self.factors)


Term: TypeAlias = str | Interaction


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
