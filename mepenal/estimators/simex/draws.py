"""Copies of the working columns, each with fresh error added to the mismeasured variables."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mepenal.error_size.size import ErrorSize
from mepenal.estimators.known.problem import ErrorProblem
from mepenal.linalg.arrays import Floats
from mepenal.linalg.matrix import RowVectors, combined
from mepenal.linalg.runtime import compiled

# Draws are worked on in tiles of about this many numbers, which stay in the cache.
_TILE_SIZE = 2**15
# A tile of sparse columns takes longer to set up.
_SPARSE_ROWS = 4096
# A batch of large draws takes about the memory of this many columns.
_BATCH_COLUMNS = 40
# The effect of D is found from about this many remeasured rows, and a change of this share.
_ROWS_FOR_EFFECT, EFFECT_STEP = 20_000, 0.02

#: From some rows and their linear predictors in each copy, to a value for each.
RowFunction = Callable[[slice, Floats], Floats]


@dataclass(frozen=True)
class Draws:
    """A batch of copies. Copy (b, s) adds ``scales[s] * change[b]`` to the mismeasured columns.

    Coefficients have the shape (b, s, p). Where the columns are linear in the noise, one draw
    thus serves both signs and every level, and its products with the data are found once.

    Attributes
    ----------
    change : ndarray
        By draw, mismeasured column and row.
    cross, own, outcome : ndarray
        Its mean products with the working columns, itself and the outcome, after turning it to
        the orthonormal rows of ``problem.span``.
    """

    problem: ErrorProblem
    change: Floats
    scales: Floats
    cross: Floats
    own: Floats
    outcome: Floats

    @classmethod
    def of(cls, problem: ErrorProblem, change: Floats) -> Draws:
        """Summarise some changes, each taken once."""
        (count, width, nobs), turn = change.shape, problem.span[0].T
        weighted = change if problem.design.weights is None else change * problem.weights
        flat = weighted.reshape(count * width, nobs)
        cross = turn @ (flat @ problem.exog).reshape(count, width, len(problem.columns))
        own = turn @ (weighted @ change.swapaxes(1, 2)) @ turn.T
        outcome = (flat @ problem.endog).reshape(count, width) @ turn.T
        return cls(problem, change, np.ones(1), cross / nobs, own / nobs, outcome / nobs)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of draws and of scales."""
        return len(self.change), len(self.scales)

    def first(self, count: int) -> Draws:
        """Keep the first few draws."""
        arrays = "change", "cross", "own", "outcome"
        return replace(self, **{name: getattr(self, name)[:count] for name in arrays})

    def copy(self, draw: int, scale: int) -> RowVectors:
        """Return the columns of one copy."""
        return self.problem.vectors(1.0, self.scales[scale] * self.change[draw])

    def gram(self) -> Floats:
        """Return the columns' mean products, summed over the copies."""
        span, scales = self.problem.span[1], self.scales
        cross = span.T @ self.cross.sum(axis=0) * scales.sum()
        own = span.T @ self.own.sum(axis=0) @ span * (scales @ scales)
        return np.prod(self.shape) * np.eye(len(own)) + cross + cross.T + own

    def taken(self, centre: Floats | float = 0.0) -> tuple[Floats, Floats]:
        """Sum the changes' fits on the exact columns over the copies, and their mean products."""
        span = self.problem.span[1]
        fits = self.scales[:, None, None] * (self.cross - self.cross @ span.T @ span)[:, None]
        fits -= centre
        return fits.sum(axis=(0, 1)), (fits @ fits.swapaxes(2, 3)).sum(axis=(0, 1))

    def gram_times(self, coefs: Floats) -> Floats:
        """Multiply each copy's mean products by its own coefficients, and sum over the copies."""
        span, scales = self.problem.span[1], self.scales[:, None]
        slopes = scales * coefs @ span.T
        moved = scales * (coefs @ self.cross.swapaxes(1, 2) + slopes @ self.own)
        return (coefs + slopes @ self.cross + moved @ span).sum(axis=(0, 1))

    def least_squares(self) -> Floats:
        """Return each copy's fit to a Gaussian outcome, by eliminating the unchanged columns."""
        span, naive = self.problem.span[1], self.problem.naive
        scales = self.scales[:, None, None]
        within = scales * (self.cross @ span.T)[:, None]
        beyond = scales * self.cross[:, None] - within @ span
        system = np.eye(len(span)) + within + within.swapaxes(2, 3) + scales**2 * self.own[:, None]
        system -= beyond @ beyond.swapaxes(2, 3)
        right = span @ naive + scales[:, 0] * self.outcome[:, None] - beyond @ naive
        slopes = np.linalg.solve(system, right[..., None])
        return naive - span @ naive @ span + (slopes * (span - beyond)).sum(axis=2)

    def sums(self, coefs: Floats, function: RowFunction) -> tuple[Floats, Floats]:
        """Sum the columns times a function of the predictor: over the rows, and over the copies.

        The first sum is weighted. The second is a level and changes, for `ErrorProblem.vectors`.
        """
        problem, (count, width, nobs) = self.problem, self.change.shape
        plain, moved = np.zeros((count * len(self.scales), coefs.shape[-1])), 0.0
        by_row = np.empty((1 + width, nobs))
        for rows, change, eta in self._tiles(coefs):
            values = function(rows, eta)
            by_row[0, rows] = values.sum(axis=(0, 1))
            by_row[1:, rows] = np.einsum("bi,bci->ci", self.scales @ values, change)
            if problem.design.weights is not None:
                values *= problem.weights[rows]
            plain += values.reshape(len(plain), -1) @ problem.exog[rows]
            moved += values @ change.swapaxes(1, 2)
        totals = plain.reshape(*self.shape, -1) + self.scales[:, None] * moved @ problem.mixing
        return totals, by_row

    def products(self, coefs: Floats, function: RowFunction) -> Floats:
        """Sum the columns' weighted products times a function of the predictor, for a mean copy."""
        problem, (_, width, nobs) = self.problem, self.change.shape
        level, tilt, own = np.empty(nobs), np.empty((width, nobs)), np.zeros((width, width))
        for rows, change, eta in self._tiles(coefs):
            values = function(rows, eta) * problem.weights[rows]
            level[rows] = values.sum(axis=(0, 1))
            tilt[:, rows] = np.einsum("bi,bci->ci", self.scales @ values, change)
            own += (change * (self.scales**2 @ values)[:, None] @ change.swapaxes(1, 2)).sum(axis=0)
        return problem.moved_products(level, tilt, own) / np.prod(self.shape)

    def _tiles(self, coefs: Floats) -> Iterator[tuple[slice, Floats, Floats]]:
        """Yield some rows at a time, with their changes and each copy's predictor."""
        problem, coefs = self.problem, np.broadcast_to(coefs, (*self.shape, coefs.shape[-1]))
        slopes = self.scales[:, None] * coefs @ problem.mixing.T
        flat = coefs.reshape(-1, coefs.shape[-1]).copy()
        height = max(
            _TILE_SIZE // len(flat), _SPARSE_ROWS if isinstance(problem.exog, RowVectors) else 64
        )
        for start in range(0, problem.design.nobs, height):
            rows = slice(start, start + height)
            change = self.change[:, :, rows]
            eta = combined(problem.exog[rows], flat.T).T.reshape(*self.shape, -1)
            eta += slopes * change if change.shape[1] == 1 else slopes @ change
            yield rows, change, eta


def remeasure(
    problem: ErrorProblem, size: ErrorSize, levels: Floats, pairs: int
) -> Iterator[tuple[int, Draws]]:
    """Yield each batch of antithetic draws at each level but the first, with that level's place.

    All levels share their random numbers, and the same seed gives the same draws. A Laplace
    error is a gamma mixture of normals, so the noise continues that gamma process: the total is
    then of one family throughout, which reaches zero at the level -1 (Koul and Song 2014).
    """
    k, width, nobs = len(size.names), len(problem.mixing), problem.design.nobs
    normal, rng = np.random.default_rng(problem.options.seed).spawn(2)
    batch = max(_TILE_SIZE // nobs, _BATCH_COLUMNS // (width + 3), 1)
    signs, readings = np.array([1.0, -1.0]), np.transpose(size.readings)
    for done in range(0, pairs, batch):
        noise = size.colour(_normal(normal, (min(batch, pairs - done), k, nobs)))
        if size.dist == "normal" and not problem.curved:
            draws = Draws.of(problem, problem.change_by(noise))
            for position, level in enumerate(levels[1:], 1):
                yield position, replace(draws, scales=signs * np.sqrt(level))
            continue
        shape = (len(noise), 1 if size.dist == "multivariate_laplace" else k, nobs)
        elapsed: Floats | float = 0.0
        for position, step in enumerate(np.diff(levels), 1):
            elapsed += step if size.dist == "normal" else _gamma(rng, step, readings, shape)
            move = noise * np.sqrt(elapsed)
            if not problem.curved:
                yield position, replace(Draws.of(problem, problem.change_by(move)), scales=signs)
                continue
            # A spline takes much memory to evaluate, so large draws go one at a time.
            moves = np.array_split(np.vstack([move, -move]), 2 * min(len(move), nobs // 2**12) or 1)
            yield position, Draws.of(problem, np.vstack([problem.change_by(m) for m in moves]))


def pairs_for_effect(problem: ErrorProblem, pairs: int) -> int:
    """Return how many of the pairs of draws are enough to find the effect of D."""
    return min(max(_ROWS_FOR_EFFECT // problem.design.nobs, 1), pairs)


def _normal(rng: np.random.Generator, shape: tuple[int, ...]) -> Floats:
    values = np.empty(shape)
    _fill(rng, values.reshape(-1))
    return values


@compiled
def _fill(rng: np.random.Generator, values: Floats) -> None:
    """Draw the numbers that NumPy would, in a third of the time."""
    for i in range(len(values)):
        values[i] = rng.standard_normal()


def _gamma(rng: np.random.Generator, mean: float, readings: Any, shape: tuple[int, ...]) -> Floats:
    """Draw a step of the gamma process that scales the mean error of some readings."""
    if np.all(mean * readings == 0.5):  # The default step, which is thus drawn ten times as fast.
        return mean * _normal(rng, shape) ** 2
    return rng.gamma(mean * readings, 1 / readings, shape)
