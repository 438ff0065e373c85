"""Fixed effects that are swept out of the columns, and never laid out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mepenal.linalg.arrays import Ints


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
    """

    names: Sequence[str]
    codes: Sequence[Ints]
    levels: Sequence[list[Any]]

    def __str__(self) -> str:
        pairs = zip(self.names, self.codes, strict=True)
        return ", ".join(f"{name} ({_count(codes):,} levels)" for name, codes in pairs)

    def take(self, rows: Ints) -> Absorbed:
        """Keep the rows at some positions."""
        return replace(self, codes=[codes[rows] for codes in self.codes])

    def lost_freedom(self, clusterings: Sequence[Ints]) -> tuple[int, int]:
        """Count the effects, and those of the factors that lie within none of some clusterings."""
        counts = [_count(codes) - 1 for codes in self.codes]
        free = [not any(_within(codes, each) for each in clusterings) for codes in self.codes]
        return 1 + sum(counts), 1 + int(np.dot(counts, free))


def _count(codes: Ints) -> int:
    return int(np.count_nonzero(np.bincount(codes)))


def _within(codes: Ints, clusters: Ints) -> bool:
    owner = np.empty(codes.max() + 1, dtype=clusters.dtype)
    owner[codes] = clusters
    return np.array_equal(owner[codes], clusters)
