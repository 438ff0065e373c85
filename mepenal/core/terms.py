"""How the columns of a matrix form terms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from mepenal.core.arrays import Flags, Ints
from mepenal.core.linalg import occupied


@dataclass(frozen=True)
class Terms:
    """Runs of adjacent columns that enter or leave a model together.

    Attributes
    ----------
    names : sequence of str
        One name a term.
    bounds : ndarray
        Term ``t`` holds the columns from ``bounds[t]`` up to ``bounds[t + 1]``.
    parents : mapping
        For an interaction or a power, all the lower-order terms within it, the intercept aside.
    """

    names: Sequence[str]
    bounds: Ints
    parents: Mapping[int, tuple[int, ...]] = field(default_factory=dict)

    @classmethod
    def single(cls, names: Sequence[str]) -> Terms:
        """Make each column a term of its own."""
        return cls(names, np.arange(len(names) + 1))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @cached_property
    def sizes(self) -> Ints:
        """The number of columns in each term."""
        return self.bounds[1:] - self.bounds[:-1]

    @cached_property
    def of_column(self) -> Ints:
        """The term of each column."""
        return np.arange(len(self)).repeat(self.sizes)

    def columns(self, term: int) -> Ints:
        """Return the columns of one term."""
        return np.arange(self.bounds[term], self.bounds[term + 1])

    def with_parents(self, chosen: Flags) -> Flags:
        """Add to a mask over terms (the last axis) the parents of each term in it."""
        closed = chosen.copy()
        for term in self.parents.keys() & occupied(np.atleast_2d(chosen)).tolist():
            closed[..., list(self.parents[term])] |= chosen[..., term, None]
        return closed
