"""Clusters that are more than independent units: those within strata, and those that cross.

A row's code is that of its *cell*, the finest unit within which scores are summed.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.codes import renumbered
from mepenal.sampling.meat import cluster_sums

Square = Callable[[Floats], Floats]


@dataclass(frozen=True)
class Strata:
    """A survey's strata. The cells are its primary sampling units (PSUs).

    Attributes
    ----------
    of_cell : ndarray
        The stratum of each PSU that holds a row used.
    sizes : ndarray
        The PSUs sampled in each stratum, whether or not their rows are used.
    factors : ndarray
        The multiplier of each stratum's squares.
    """

    label: ClassVar[str] = "survey linearisation"
    of_cell: Ints
    sizes: Ints
    factors: Floats

    @property
    def df(self) -> int:
        """The PSUs less the strata, among those that hold a row used."""
        return max(len(self.of_cell) - len(np.unique(self.of_cell)), 1)

    @cached_property
    def rank(self) -> int:
        """The contrasts that make up a variance. Unlike `df`, it counts those with empty PSUs."""
        held = np.bincount(self.of_cell, minlength=len(self.sizes))
        return max(int(np.minimum(held, self.sizes - 1).sum()), 1)

    @property
    def margins(self) -> list[Ints]:
        """Each cell's cluster, for each way of clustering."""
        return [np.arange(len(self.of_cell))]

    def __str__(self) -> str:
        return f"{len(self.of_cell):,} PSUs in {len(np.unique(self.of_cell)):,} strata"

    def total(self, cells: Ints, sums: Floats, square: Square) -> Floats:
        """Return the variance of the total, from the spread of the PSUs' sums within strata."""
        own = self.of_cell[cells]
        strata, totals = cluster_sums(sums, own)
        sizes, place = self.sizes[strata], strata.searchsorted(own)
        means = totals * ((sizes > 1) / sizes)[:, None]
        absent = self.factors[strata] * (sizes - np.bincount(place))
        deviations = (sums - means[place]) * np.sqrt(self.factors[own])[:, None]
        return square(deviations) + square(means * np.sqrt(absent)[:, None])

    def noise(self, cells: Ints, sizes: Floats) -> tuple[float, float]:
        """Return two parts of 1 / df for `total`, if the PSUs' variances have some sizes.

        The first is that of their squares, and the second that of the products which centring adds.
        """
        own, shares = self.of_cell[cells], sizes.ravel() / sizes.sum()
        others = np.bincount(own, shares)[own] - shares
        return shares @ shares, shares @ (others / np.maximum(self.sizes[own] - 1, 1) ** 2)

    def could_mirror(self, n_params: int) -> bool:
        """Whether a model may fit each stratum, so that centring cancels the scores of a pair."""
        return n_params >= len(np.unique(self.of_cell)) and 2 in self.sizes[self.of_cell]

    def draw(self, rng: np.random.Generator) -> Floats:
        """Return each cell's weight in a bootstrap of all but one PSU a stratum (Rao and Wu)."""
        counts, starts = np.maximum(self.sizes - 1, 1), self.sizes.cumsum() - self.sizes
        drawn = starts.repeat(counts) + rng.integers(self.sizes.repeat(counts))
        order = np.argsort(self.of_cell, kind="stable")
        strata, weights = self.of_cell[order], np.empty(len(order))
        places = starts[strata] + np.arange(len(order)) - strata.searchsorted(strata)
        weights[order] = np.bincount(drawn, minlength=self.sizes.sum())[places]
        return weights * (self.sizes / counts)[self.of_cell]

    def take(self, cells: Ints) -> Strata:
        """Keep some cells. The others still count, with scores of zero."""
        return replace(self, of_cell=self.of_cell[cells])

    def redrawn(self, rank: int) -> Strata:
        """Return what estimates the survey's own variance from the PSUs that `draw` left.

        A stratum may have only one of them, so they are pooled. The weights double their squares.
        """
        count = len(self.of_cell)
        factor = count / max(count - 1, 1) / 2
        return Strata(np.zeros(count, dtype=int), np.array([count]), np.array([factor]))


@dataclass(frozen=True)
class TwoWay:
    """Two ways of clustering (Cameron, Gelbach and Miller 2011).

    Attributes
    ----------
    margins : list of ndarray
        Each cell's cluster, from 0 up with no gaps, for each of the two.
    excess : float
        The mean square of a cluster's weight in a resample.
    drawn_rank : int or None
        The `rank` of the sample from which a resample was drawn.
    """

    label: ClassVar[str] = "two-way cluster-robust"
    margins: list[Ints]
    excess: float = 1.0
    drawn_rank: int | None = None

    @property
    def rank(self) -> int:
        """One less than the smaller number of clusters."""
        return self.drawn_rank or max(min(int(codes.max()) for codes in self.margins), 1)

    def __str__(self) -> str:
        return " by ".join(f"{codes.max() + 1:,}" for codes in self.margins)

    def total(self, cells: Ints, sums: Floats, square: Square) -> Floats:
        """Return the two one-way variances less that of the cells, which both count."""
        first, second = (square(cluster_sums(sums, codes[cells])[1]) for codes in self.margins)
        return (first + second - (2 - 1 / self.excess) * square(sums)) / self.excess

    def draw(self, rng: np.random.Generator) -> Floats:
        """Return each cell's weight when both kinds of cluster are resampled (Owen 2007)."""
        weights = np.ones(len(self.margins[0]))
        for codes in self.margins:
            count = codes.max() + 1
            weights *= np.bincount(rng.integers(count, size=count), minlength=count)[codes]
        return weights

    def take(self, cells: Ints) -> TwoWay:
        """Keep some cells."""
        return replace(self, margins=[renumbered(codes[cells])[1] for codes in self.margins])

    def redrawn(self, rank: int) -> TwoWay:
        """Return what estimates the sample's own variance from the cells that `draw` left.

        The weights double the products of cells that share a cluster, and a cell's square twice.
        """
        return TwoWay(self.margins, 2.0, rank)


def at_least(variance: Floats, floor: Floats) -> Floats:
    """Raise a variance to a floor in the directions where it is lower, whatever the units."""
    if variance.ndim == 1:
        return np.maximum(variance, floor)
    scale = np.sqrt(floor.diagonal()) + 1e-300
    values, vectors = np.linalg.eigh(floor / scale / scale[:, None])
    kept: Flags = values > 1e-13 * values.max(initial=0)
    root = vectors[:, kept] * np.sqrt(values[kept])
    whitener = root / values[kept] / scale[:, None]
    ratios, turn = np.linalg.eigh(whitener.T @ variance @ whitener)
    lift = (root * scale[:, None]) @ turn * np.sqrt(np.maximum(1 - ratios, 0))
    return variance + lift @ lift.T
