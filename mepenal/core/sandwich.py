"""The covariance of the solution of estimating equations."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from mepenal.core.arrays import Floats, Ints
from mepenal.core.linalg import invert, squared_norms
from mepenal.core.matrices import Matrix, laid_out
from mepenal.core.products import thin_product
from mepenal.core.vectors import FEW_COLUMNS, RowVectors

COV_TYPES = ("HC0", "HC1", "nonrobust", "cluster")
_TILE_ROWS = 2048
# Sparse parts are squared side by side, unless the products of all their columns exceed this.
_MOST_CELLS = 2**27


class Meat:
    """The sum of squares of weighted scores, by row or by cluster.

    Pieces for disjoint rows add up with ``+``, so the rows need never be held at once.

    Parameters
    ----------
    scores : ndarray or RowVectors
        The unweighted equations, one row an observation.
    weights : ndarray, optional
        Sampling weights.
    groups : ndarray, optional
        Cluster codes.
    diagonal : bool
        Whether only the variances are wanted.
    """

    def __init__(
        self,
        scores: Matrix,
        weights: Floats | None = None,
        groups: Ints | None = None,
        diagonal: bool = False,
    ) -> None:
        if weights is not None:
            scores = scores * weights[:, None]
        self.nobs = len(scores)
        self.diagonal = diagonal
        self.clusters: list[tuple[Ints, Matrix]] = []
        self.squares: Any = 0.0
        if groups is None:
            self.squares = self._square(scores)
        else:
            self.clusters.append(cluster_sums(scores, groups))

    @classmethod
    def of_sum(
        cls, parts: Sequence[RowVectors], weights: Floats | None, groups: Ints | None
    ) -> Meat:
        """Square the sum of several parts of the scores, without laying it out whole."""
        (nobs, width), sparse = parts[0].shape, [part for part in parts if part.is_sparse]
        cells = sum(part.exog.shape[1] for part in sparse) ** 2
        few = len(sparse) <= 2 or cells <= min(nobs * width, _MOST_CELLS)
        if sparse and few and width > FEW_COLUMNS:
            return cls(reduce(add, parts), weights, groups)

        def tile(start: int) -> Meat:
            rows = slice(start, start + _TILE_ROWS)
            own_weights, own_groups = (v if v is None else v[rows] for v in (weights, groups))
            return cls(RowVectors.add_up(parts, rows), own_weights, own_groups)

        return reduce(add, map(tile, range(0, nobs, _TILE_ROWS)))

    @classmethod
    def expected(cls, squares: Floats, nobs: int) -> Meat:
        """Wrap the sum of squares that a model for the variance implies."""
        meat = cls(np.empty((nobs, 0)))
        meat.squares = squares
        return meat

    def __add__(self, other: Meat) -> Meat:
        self.nobs += other.nobs
        self.squares = self.squares + other.squares
        self.clusters += other.clusters
        # Merging once the new pieces outweigh the first keeps time and memory linear.
        if self.clusters and sum(len(c) for c, _ in self.clusters) > 3 * len(self.clusters[0][0]):
            self._merge()
        return self

    def total(self) -> Floats:
        """Return the sum of squares and products, with no small-sample factor."""
        return self._square(self._merge()) if self.clusters else self.squares

    def factor(self, cov_type: str, n_params: int) -> float:
        """Return the small-sample factor of a covariance type."""
        spare = max(self.nobs - n_params, 1)
        if self.clusters:
            n_groups = len(self._merge())
            return n_groups / max(n_groups - 1, 1) * (self.nobs - 1) / spare
        return self.nobs / spare if cov_type == "HC1" else 1.0

    def _merge(self) -> Matrix:
        if len(self.clusters) > 1:
            codes, sums = zip(*self.clusters, strict=True)
            stacked = np.concatenate([laid_out(part) for part in sums])
            self.clusters = [cluster_sums(stacked, np.concatenate(codes))]
        return self.clusters[0][1]

    def _square(self, scores: Matrix) -> Floats:
        if isinstance(scores, RowVectors):
            squares = scores.products(np.ones(len(scores)))
            return squares.diagonal() if self.diagonal else squares
        return squared_norms(scores) if self.diagonal else thin_product(scores.T, scores)


def cluster_sums(values: Matrix, groups: Ints) -> tuple[Ints, Matrix]:
    """Return the clusters that occur, and the sum of the rows in each."""
    from scipy.sparse import csr_array

    codes, position = np.unique(groups, return_inverse=True)
    count = len(groups)
    members = csr_array((np.ones(count), position, np.arange(count + 1)), (count, len(codes)))
    if isinstance(values, RowVectors):
        return codes, values.summed_by(members)
    return codes, members.T @ values


def sandwich(
    jacobian: Floats, meat: Meat, cov_type: str = "HC0", n_params: int | None = None
) -> Floats | None:
    """Return ``inv(J) meat inv(J)'``, or None if the Jacobian is singular.

    Parameters
    ----------
    jacobian : ndarray
        The derivative of the weighted sum of the equations (rows) in the parameters (columns).
    meat : Meat
        Built with clusters if, and only if, `cov_type` is ``"cluster"``.
    cov_type : str
        Sets the small-sample factor.
    n_params : int, optional
        The k of that factor, if not all the parameters count.
    """
    if (bread := invert(jacobian)) is None:
        return None
    factor = meat.factor(cov_type, len(jacobian) if n_params is None else n_params)
    cov = factor * (bread @ meat.total() @ bread.T)
    return (cov + cov.T) / 2 if np.isfinite(cov).all() else None
