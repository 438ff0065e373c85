"""The semiparametric score for a binary outcome (Tsiatis and Ma 2004; Ma and Li 2010)."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from mepenal.core.arrays import Floats, Ints
from mepenal.core.crossvalidation import folds_of
from mepenal.core.roots import Evaluation
from mepenal.models.known.covariance import with_error
from mepenal.models.known.problem import Problem, Solution
from mepenal.models.known.roots import follow_root
from mepenal.models.known.size import ErrorSize

#: Log densities that may be posited for the true value given the exact columns, standardised.
POSITED: dict[str, Callable[[Floats], Floats]] = {
    "normal": lambda u: -(u**2) / 2,
    "uniform": np.zeros_like,
}

_FEWEST_POINTS, _MOST_POINTS = 12, 40
# The grid covers this many standard deviations, and more if the data are long-tailed.
_REACH = 3.5
# A ridge on eigenvalues that lie in [0, 1]. Unlike a truncated SVD, it keeps the score smooth.
_RIDGE = 1e-6
_STEP = 1e-6
_TILE_SIZE = 2**15
# Beyond so many different variances, they are rounded to steps of this share.
_MOST_EXACT_VARIANCES, _VARIANCE_STEP = 50, 0.03


class Grid:
    """Points at which the true value is posited to lie, spaced evenly round each row's centre.

    Attributes
    ----------
    points, log_mass : ndarray
        Their distances from the centre, and their posited log probabilities.
    nodes : ndarray
        Distances from the centre at which to integrate over the measured value.
    gaps : ndarray
        Each row's measured value, less its centre.
    alike : list
        The groups of rows whose error has the same law.
    change : ndarray
        By row and point, how the mismeasured columns differ from those measured.
    """

    def __init__(self, problem: Problem, posited: str) -> None:
        weights, error = problem.weights, problem.size.params[0]
        measured = problem.measured[:, 0]
        self.gaps = problem.residual_on_exact(measured)
        spread = weights @ self.gaps**2 / len(weights)
        true = np.sqrt(spread - error)
        low, high = np.quantile(self.gaps, [0.0005, 0.9995]) * true / np.sqrt(spread)
        low, high = min(low, -_REACH * true), max(high, _REACH * true)
        count = int(np.clip((high - low) / np.sqrt(error) + 2, _FEWEST_POINTS, _MOST_POINTS))
        self.points, spacing = np.linspace(low, high, count, retstep=True)
        # A floor keeps the far points in play, where the data may well have mass.
        self.log_mass = np.maximum(POSITED[posited](self.points / true), -8)
        smooth = problem.size.dist == "normal"
        narrowest, widest = np.sqrt(np.quantile(problem.size.variances, [0.05, 0.99]))
        step = max(narrowest / (1.5 if smooth else 4), spacing / 4)
        step = spacing / np.ceil(spacing / step) if step < spacing else step
        margin = np.ceil((5 if smooth else 7) * widest / step) * step
        self.nodes = np.arange(low - margin, high + margin + step / 2, step)
        self.alike = _alike_rows(problem.size, len(weights))
        values = (measured - self.gaps) + self.points[:, None]
        self.change = np.ascontiguousarray(problem.change_at(values[..., None]).swapaxes(0, 1))


def solve_semiparametric(problem: Problem) -> Solution:
    """Find the root of the semiparametric score, and its covariance."""
    size, weights, exog = problem.size, problem.weights, problem.exog
    if not (len(problem.mixing) and size.params[0]):
        return Solution(problem.naive, problem.naive_cov)
    grid = Grid(problem, problem.options.settings["posited"])
    mixing, change = problem.mixing, grid.change

    def predictors(coef: Floats) -> Floats:
        return (exog @ coef + problem.offset)[:, None] + change @ (mixing @ coef)

    def rows(multipliers: Floats) -> Floats:
        moved = np.einsum("il,ilc->ic", multipliers, change)
        return exog * multipliers.sum(axis=1, keepdims=True) + moved @ mixing

    def evaluate(share: float, coef: Floats) -> Evaluation:
        scaled, eta = share * size.params[0], predictors(coef)
        base = _multipliers(problem, grid, scaled, eta)

        def derivative(direction: Floats | float, step: float) -> Floats:
            moved = _multipliers(problem, grid, scaled, eta + step * direction)
            return rows(base - moved) * (weights / step)[:, None]

        def jacobian() -> Floats:
            # The exact columns all move a row's predictors alike, so one difference serves them.
            total = derivative(1.0, _STEP).T @ exog
            span, upper = np.linalg.qr(mixing)
            moves = change @ (span * np.linalg.norm(upper, axis=1))
            slopes = upper / np.linalg.norm(upper, axis=1)[:, None]
            for move, slope in zip(np.moveaxis(moves, -1, 0), slopes, strict=True):
                total += np.outer(derivative(move, _STEP).sum(axis=0), slope)
            return total

        return weights @ rows(base), jacobian

    # Linear calibration, with the derivative of the columns taken across the middle of the grid.
    middle = len(grid.points) // 2
    tilt = (change[:, middle] - change[:, middle - 1]) @ mixing / np.diff(grid.points)[0]
    attenuation = (tilt.T * (weights * size.variances[:, 0])) @ tilt / len(weights)
    attenuation *= min(1, 0.9 / np.linalg.eigvalsh(attenuation)[-1])
    coef = follow_root(evaluate, problem.naive, attenuation, problem.start, "semiparametric score")
    if not problem.options.covariance:
        return Solution(coef)

    def scores(params: Floats) -> Floats:
        return rows(_multipliers(problem, grid, params[0], predictors(coef)))

    stacked = with_error(scores(size.params), size, lambda at: weights @ scores(at))
    return Solution(coef, problem.sandwich(stacked, evaluate(1.0, coef)[1]()))


def _alike_rows(size: ErrorSize, nobs: int) -> list[tuple[float, int, Ints]]:
    """Group the rows by their multiple of the mean variance and their number of readings."""
    multiples = np.ones(nobs) if size.multipliers is None else size.multipliers[:, 0]
    if len(np.unique(multiples)) > _MOST_EXACT_VARIANCES:
        steps = np.round(np.log(np.maximum(multiples, 1e-3)) / _VARIANCE_STEP)
        multiples = np.exp(steps * _VARIANCE_STEP)
    counts = np.broadcast_to(np.ravel(size.readings), nobs)
    labels = np.unique(multiples, return_inverse=True)[1] * (counts.max() + 1) + counts
    return [(multiples[rows[0]], int(counts[rows[0]]), rows) for rows in folds_of(labels)]


def _multipliers(problem: Problem, grid: Grid, variance: float, eta: Floats) -> Floats:
    """Return, by row, the multiple of each point's columns that makes up the score."""
    result, y, dist = np.empty_like(eta), problem.design.endog, problem.size.dist
    height = _TILE_SIZE // len(grid.points) ** 2
    least = ((grid.points[1] - grid.points[0]) / 20) ** 2
    chance, slope = problem.family.mean(eta).clip(1e-12, 1 - 1e-12), problem.family.slope(eta)
    for multiple, count, rows in grid.alike:
        law = dist, max(multiple * variance, least), count
        kernel = np.exp(_log_density(grid.nodes[:, None] - grid.points, *law))
        kernel *= np.exp(grid.log_mass) / kernel.sum(axis=0)
        pairs = kernel[:, :, None] * kernel[:, None]
        for start in range(0, len(rows), height):
            tile = rows[start : start + height]
            seen = _log_density(grid.gaps[tile, None] - grid.points, *law) + grid.log_mass
            seen = np.exp(seen - seen.max(axis=1, keepdims=True))
            result[tile] = _project(kernel, pairs, seen, chance[tile], y[tile, None])
    return result * slope


def _project(kernel: Floats, pairs: Floats, seen: Floats, chance: Floats, y: Floats) -> Floats:
    """Remove from the posited score the part that depends on the distribution of x.

    `kernel` is the joint probability of each node and point, and `pairs` its products between
    points. By row and point, `seen` is proportional to that probability at the measured value,
    and `chance` is P(y = 1). The result is still to be multiplied by the derivative of `chance`.
    """
    outcomes = np.array([1 - chance, chance])
    inverse_marginals = 1 / (outcomes @ kernel.T + 1e-300)
    products = np.tensordot(inverse_marginals, pairs, 1)
    products *= outcomes[..., None]
    products *= outcomes[..., None, :]
    system = products[0] + products[1] + np.diag(_RIDGE * kernel.sum(axis=0))
    likelihood = np.where(y == 1, chance, 1 - chance)
    seen /= (seen * likelihood).sum(axis=1, keepdims=True)
    solved = np.linalg.solve(system, (seen * likelihood)[..., None])[..., 0]
    explained = ((solved * outcomes) @ kernel.T * inverse_marginals) @ kernel
    return (2 * y - 1) * seen - (explained[1] - explained[0])


def _log_density(errors: Floats, dist: str, variance: float, count: int) -> Floats:
    """Return the log density, up to a constant, of the mean error of some readings."""
    if dist == "normal":
        return -(errors**2) / (2 * variance)
    # A mean of k Laplace errors has the density exp(-u) times a Bessel polynomial of degree k - 1.
    u = np.abs(errors) * np.sqrt(2 * count / variance)
    polynomial, following = np.ones_like(u), 1 + u
    for k in range(2, count + 1):
        polynomial, following = (
            following,
            following + u**2 * polynomial / ((2 * k - 1) * (2 * k - 3)),
        )
    return np.log(polynomial) - u
