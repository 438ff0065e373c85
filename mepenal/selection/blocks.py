"""How columns form terms, and the blocks that a penalty acts on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.dense import occupied
from mepenal.selection.options import Options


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

    def holding(self, columns: Any, parents: bool = True) -> set[int]:
        """Return the terms that hold some columns, and perhaps the terms within those."""
        found = set(self.of_column[columns].tolist())
        return found.union(*(self.parents.get(term, ()) for term in found if parents))

    def with_parents(self, chosen: Flags) -> Flags:
        """Add to a mask over terms (the last axis) the parents of each term in it."""
        closed = chosen.copy()
        for term in self.parents.keys() & occupied(np.atleast_2d(chosen)).tolist():
            closed[..., list(self.parents[term])] |= chosen[..., term, None]
        return closed


@dataclass(frozen=True)
class Blocks:
    """Candidate columns, ordered so that each block is a run of *coordinates*.

    Attributes
    ----------
    columns : ndarray
        The sample's column at each coordinate.
    terms : Terms
        The runs, and the blocks that each brings with it.
    weights : ndarray
        Each block's multiplier of the penalty level; zero leaves it free.
    products : list of tuple of ndarray
        For each interaction or power, its coordinates and those of its parents.
    """

    columns: Ints
    terms: Terms
    weights: Floats
    products: list[tuple[Ints, Ints]]

    @classmethod
    def of(cls, terms: Terms, columns: Ints, intercept: bool, options: Options) -> Blocks:
        """Arrange some columns, given in order, as the options ask."""
        hierarchy = options.penalty is None or options.penalty.hierarchy
        parents = terms.parents if hierarchy else {}
        weights = np.ones(len(terms))
        for term, weight in options.term_weights.items():
            weights[term] = weight
        weights[: int(intercept)] = 0.0
        for term in options.keep:
            weights[term] = 0.0
        if not (parents or options.term_groups) and len(terms) == terms.bounds[-1]:
            return cls.single(columns, weights[columns])
        leader = np.arange(len(terms))
        for group in options.term_groups:
            leader[list(group)], weights[list(group)] = min(group), weights[list(group)].min()
        if options.term_groups:
            columns = columns[np.argsort(leader[terms.of_column[columns]], kind="stable")]
        owner = terms.of_column[columns]
        labels = leader[owner]
        edges = np.ones(len(columns) + 1, dtype=bool)
        edges[1:-1] = labels[1:] != labels[:-1]
        bounds = edges.nonzero()[0]
        weights = weights[labels[bounds[:-1]]] * np.sqrt(bounds[1:] - bounds[:-1])
        blocks, products = Terms((), bounds), []
        if parents:
            products = _products(parents, owner)
            blocks = Terms((), bounds, _block_parents(products, blocks.of_column))
            weights[blocks.with_parents(weights == 0)] = 0.0
        return cls(columns, blocks, weights, products)

    @classmethod
    def single(cls, columns: Ints, weights: Floats | None = None) -> Blocks:
        """Make each column a block; by default they are all free."""
        weights = np.zeros(len(columns)) if weights is None else weights
        return cls(columns, Terms((), np.arange(len(columns) + 1)), weights, [])

    @cached_property
    def free(self) -> Flags:
        """Marks the coordinates that are never penalised."""
        return self.spread_over(self.weights == 0)

    @property
    def all_single(self) -> bool:
        """Whether every block is one column."""
        return len(self.weights) == len(self.columns)

    def spread_over(self, values: Floats) -> Floats:
        """Repeat each block's value (on the last axis) for each of its coordinates."""
        return values if self.all_single else values[..., self.terms.of_column]

    def norms(self, values: Floats) -> Floats:
        """Return the norm of each block of coordinates, along the last axis."""
        if self.all_single:
            return np.abs(values)
        return np.sqrt(np.add.reduceat(values**2, self.terms.bounds[:-1], axis=-1))

    def supports(self, coefs: Floats) -> Flags:
        """Mark the coordinates of the non-zero blocks, their parents and the free blocks."""
        chosen = np.logical_or(coefs if self.all_single else self.norms(coefs), self.weights == 0)
        return self.spread_over(self.terms.with_parents(chosen) if self.products else chosen)


def _products(parents: Mapping[int, tuple[int, ...]], owner: Ints) -> list[tuple[Ints, Ints]]:
    coordinates: dict[int, list[int]] = {}
    for coordinate, term in enumerate(owner.tolist()):
        coordinates.setdefault(term, []).append(coordinate)
    pairs = (
        (coordinates.get(term, []), [c for parent in lower for c in coordinates.get(parent, [])])
        for term, lower in parents.items()
    )
    return [(np.array(own), np.array(lower)) for own, lower in pairs if own and lower]


def _block_parents(products: list[tuple[Ints, Ints]], block: Ints) -> dict[int, tuple[int, ...]]:
    direct: dict[int, set[int]] = {}
    for own, lower in products:
        direct.setdefault(int(block[own[0]]), set()).update(block[lower].tolist())
    # A user's group can tie a parent to another interaction, whose parents then follow.
    for reached in direct.values():
        while more := set().union(*(direct.get(b, ()) for b in reached)) - reached:
            reached |= more
    return {b: tuple(sorted(reached - {b})) for b, reached in direct.items()}
