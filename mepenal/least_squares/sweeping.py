"""Weighted least squares on the indicators of some factors, which are never laid out."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial, reduce
from itertools import combinations
from operator import add
from typing import Any

import numpy as np

from mepenal.exceptions import EstimationError
from mepenal.linalg.arrays import Floats, Ints, Sparse
from mepenal.linalg.codes import add_effects
from mepenal.linalg.table import Table, require_room

# The normal equations are solved to this share of a column's length.
_PRECISION = 1e-12
# What keeps less than this share of its spread, or of its size, is explained by the effects.
_EXPLAINED, _ROUNDING = 1e-7, 1e-13
# Random directions put the total leverage within sqrt(levels / 16), far inside sampling error.
_PROBES = 32
# Among so few other levels, the Schur complement costs no more than a few passes over the rows.
_FEW_LEVELS = 64
# So few numbers are quicker to use whole than a sparse product is to call.
_FEW_CELLS = 2**15
# Without rounding, conjugate gradients would need at most one.
_STEPS_PER_LEVEL = 100


class Sweep:
    """The projection on the effects of some factors.

    The largest factor is removed by its means. That leaves normal equations for the other levels
    alone, the Schur complement, which conjugate gradients solve.

    Parameters
    ----------
    codes : sequence of ndarray
        Each factor's level in each row. The first factor should have the most levels.
    weights : ndarray or None
        Positive weights.
    """

    def __init__(self, codes: Sequence[Ints], weights: Floats | None) -> None:
        self.codes, self.weights = codes, weights
        self._totals = [np.bincount(each, weights) for each in codes]
        self._starts = np.cumsum([0, *map(len, self._totals[1:])])
        self._inverse = 1 / np.where(self._totals[0] > 0, self._totals[0], np.inf)

    def fit(self, values: Floats, out: Floats | None = None) -> tuple[list[Floats], Floats]:
        """Return each factor's effects on a column, and the residuals, which may go in `out`."""
        means, left = self.centred(values, out)
        if len(self.codes) == 1:
            return [means], left
        weighted = self._weighted(left)
        others = self.solve(self.sums(weighted), _PRECISION * float(weighted @ left) ** 0.5)
        moved = self._cells @ others * self._inverse
        add_effects(left, moved, self.codes[0])
        return [means - moved, *np.split(others, self._starts[1:-1])], self.spread(-others, left)

    def table(self, table: Table) -> Table:
        """Return the residuals of some columns; those that the effects explain are exactly zero."""
        if table.sparse is not None:
            require_room(table.nobs, table.width)
        swept = table.take()
        for out in swept.T:
            out -= (mean := out.mean())
            floor = _EXPLAINED * np.linalg.norm(out) + _ROUNDING * abs(mean) * len(out) ** 0.5
            self.fit(out, out)
            if np.linalg.norm(out) <= floor < np.inf:
                out[:] = 0.0
        return Table(table.nobs, [swept])

    def sums(self, values: Floats) -> Floats:
        """Add up values in each level of the factors after the first."""
        factors = zip(self.codes[1:], self._totals[1:], strict=True)
        return np.concatenate([np.bincount(each, values, len(totals)) for each, totals in factors])

    def spread(self, effects: Floats, onto: Floats | None = None) -> Floats:
        """Return each row's total of the effects of those levels, added in place to any `onto`."""
        total = np.zeros(len(self.codes[0])) if onto is None else onto
        for start, each in zip(self._starts, self.codes[1:], strict=False):
            add_effects(total, effects[start:], each)
        return total

    def solve(self, sums: Floats, tolerance: float, share: float = 0.0) -> Floats:
        """Solve the Schur complement's equations, to a tolerance or a `share` of their size."""
        residual = self._scales * sums
        solution, direction, squares = np.zeros(len(sums)), residual.copy(), residual @ residual
        enough = max(tolerance**2, share**2 * squares)
        for _ in range(_STEPS_PER_LEVEL * len(sums)):
            if not squares > enough:
                return self._scales * solution
            pushed = self._product(direction)
            length = squares / (direction @ pushed)
            solution += length * direction
            residual -= length * pushed
            before, squares = squares, residual @ residual
            direction = residual + squares / before * direction
        raise EstimationError(
            "The absorbed effects could not be found, as their levels are linked by too little "
            "weight. Absorb fewer factors, or trim the most extreme weights."
        )

    @cached_property
    def leverage(self) -> Floats:
        """Each row's leverage; the part of many levels outside the first factor is estimated."""
        total = self._inverse[self.codes[0]]
        for effects in self._directions():
            total += self.centred(self.spread(effects))[1] ** 2
        return self._weighted(total)

    def _directions(self) -> Iterator[Floats]:
        """Yield effects whose squares add up to the Schur complement's inverse, on average."""
        size, nobs = self._starts[-1], len(self.codes[0])
        if size > _FEW_LEVELS:
            rng, root = np.random.default_rng(0), np.sqrt(self._weighted(np.ones(nobs)))
            for _ in range(_PROBES):
                left = self.centred(rng.choice([-1.0, 1.0], nobs) / root)[1]
                yield self.solve(self.sums(self._weighted(left)), 1e-6) / np.sqrt(_PROBES)
        elif size:
            roots, vectors = np.linalg.eigh([self._product(unit) for unit in np.eye(size)])
            kept = roots > 1e-9
            yield from (vectors[:, kept] / np.sqrt(roots[kept])).T * self._scales

    def _weighted(self, values: Floats) -> Floats:
        return values if self.weights is None else self.weights * values

    def centred(self, values: Floats, out: Floats | None = None) -> tuple[Floats, Floats]:
        """Return a column's means in the levels of the first factor, and what they leave."""
        left = np.positive(values, out, dtype=float)
        means = np.bincount(self.codes[0], self._weighted(left), len(self._inverse)) * self._inverse
        add_effects(left, -means, self.codes[0])
        return means, left

    def _crossed(self, first: int, second: int, start: int = 0) -> Any:
        """Return the weight that each level of one factor shares with each of a later one."""
        from scipy.sparse import coo_array

        places = self.codes[first] + start, self.codes[second] + self._starts[second - 1]
        shape = self._starts[-1] if first else len(self._inverse), self._starts[-1]
        return coo_array((self._weighted(np.ones(len(places[0]))), places), shape=shape)

    @cached_property
    def _cells(self) -> Any:
        """Those weights for the first factor; dense for a panel, which fills most of them."""
        cells, levels = len(self._inverse) * self._starts[-1], self._starts[-1]
        dense = cells <= max(4 * len(self.codes[0]), _FEW_CELLS) and levels <= _FEW_LEVELS
        parts = (self._crossed(0, j) for j in range(1, len(self.codes)))
        return reduce(add, (part.toarray() if dense else part.tocsr() for part in parts))

    @cached_property
    def _product(self) -> Callable[[Floats], Floats]:
        """Multiplies by the Schur complement, scaled to a unit diagonal."""
        cells, inverse, among, scales = self._cells, self._inverse, self._among, self._scales
        transposed = cells.T
        if isinstance(cells, np.ndarray):
            return ((among.toarray() - transposed * inverse @ cells) * scales * scales[:, None]).dot
        return partial(_through, cells, inverse, transposed, among, scales)

    @cached_property
    def _among(self) -> Sparse:
        from scipy.sparse import dia_array

        totals = np.concatenate(self._totals[1:], dtype=float)
        among = dia_array((totals, 0), shape=(len(totals),) * 2)
        for j, k in combinations(range(1, len(self.codes)), 2):
            pairs = self._crossed(j, k, self._starts[j - 1])
            among = among + pairs + pairs.T
        return among

    @cached_property
    def _scales(self) -> Floats:
        """What gives the equations a unit diagonal; zero for levels that the first factor spans."""
        totals = self._among.diagonal()
        diagonal = totals - (self._cells**2).T @ self._inverse
        return np.where(diagonal > 1e-11 * totals, diagonal, np.inf) ** -0.5


def _through(
    cells: Sparse, inverse: Floats, transposed: Sparse, among: Sparse, scales: Floats, given: Floats
) -> Floats:
    effects = scales * given
    return scales * (among @ effects - transposed @ (cells @ effects * inverse))
