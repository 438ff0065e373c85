"""Fixed effects that are swept out of the columns, and never laid out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mepenal.least_squares.sweeping import Sweep
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.codes import renumbered


@dataclass(frozen=True)
class Absorbed:
    """Factors with an effect for each level.

    Attributes
    ----------
    names : sequence of str
        The factors.
    codes : sequence of ndarray
        For each, the rows' places among its levels. Some levels may not occur.
    levels : sequence of list
        For each, the labels.
    effects : sequence of ndarray or None
        For each, once they are fitted, the levels' effects; NaN for those that do not occur.
    slack : sequence of ndarray or None
        A change in those effects that moves no fitted row. A row that it moves has no estimate.
    """

    names: Sequence[str]
    codes: Sequence[Ints]
    levels: Sequence[list[Any]]
    effects: Sequence[Floats] | None = None
    slack: Sequence[Floats] | None = None

    def __str__(self) -> str:
        pairs = zip(self.names, self._counts, strict=True)
        return ", ".join(f"{name} ({count:,} levels)" for name, count in pairs)

    @cached_property
    def order(self) -> list[int]:
        """The factors, from the one with most levels down."""
        return sorted(range(len(self.names)), key=lambda j: -self._counts[j])

    @property
    def units(self) -> Ints:
        """The rows' levels of the largest factor, numbered with no gaps."""
        return renumbered(self.codes[self.order[0]])[1]

    def sweep(self, weights: Floats | None) -> Sweep:
        """Return the projection on the effects, with the factors in their `order`."""
        return Sweep([self.codes[j] for j in self.order], weights)

    def take(self, rows: Ints) -> Absorbed:
        """Keep the rows at some positions. Each copy of a whole level becomes a new level."""
        times, codes = (
            np.bincount(rows, minlength=len(self.codes[0])),
            [c[rows] for c in self.codes],
        )
        if times.max() > 1:
            copy = np.empty_like(rows)
            copy[rows.argsort(kind="stable")] = np.arange(len(rows))
            copy -= (times.cumsum() - times)[rows]
            for j, whole in enumerate(self.codes):
                if _within(whole, times):
                    codes[j] = renumbered(codes[j] * times.max() + copy)[1]
        return replace(self, codes=codes)

    def lost_freedom(self, clusterings: Sequence[Ints]) -> tuple[int, int]:
        """Count the effects, and those of the factors that lie within none of some clusterings."""
        free = [j for j in self.order if not any(_within(self.codes[j], c) for c in clusterings)]
        total = self._rank(self.order)
        return total, total if free == self.order else max(self._rank(free), 1)

    @cached_property
    def _counts(self) -> list[int]:
        return [int(np.count_nonzero(np.bincount(codes))) for codes in self.codes]

    def _rank(self, factors: list[int]) -> int:
        """Count independent effects: exactly for two factors, and from above for more."""
        shared = (
            max((self._components(j, k) for j in factors[:place]), default=0)
            for place, k in enumerate(factors)
        )
        return sum(self._counts[j] for j in factors) - sum(shared)

    def _components(self, j: int, k: int) -> int:
        """Count the sets of two factors' levels that no row links."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        first, second = self.codes[j], self.codes[k]
        size = int(second.max()) + 1
        links = np.divmod(renumbered(size * _some(first, second).astype(int) + second)[0], size)
        graph = coo_array((np.ones(len(links[0]), dtype=bool), links), shape=(size, size))
        return int(connected_components(graph, directed=False)[0] - size + self._counts[k])


def _some(codes: Ints, values: Ints) -> Ints:
    """Give each row the value of one row of its level."""
    chosen = np.empty(codes.max() + 1, dtype=values.dtype)
    chosen[codes] = values
    return chosen.take(codes)


def _within(codes: Ints, clusters: Ints) -> bool:
    return np.array_equal(_some(codes, clusters), clusters)
