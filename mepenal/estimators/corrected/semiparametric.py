"""The semiparametric score for a binary outcome (Tsiatis and Ma 2004; Ma and Li 2010)."""

from collections.abc import Callable
from functools import partial

import numpy as np

from mepenal.error_size.size import ErrorSize
from mepenal.estimators.known.problem import Correction, ErrorProblem
from mepenal.estimators.known.readings import Readings
from mepenal.estimators.known.roots import Scores, solve_score, with_differences
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.matrix import RowVectors
from mepenal.linalg.runtime import compiled
from mepenal.linalg.stacks import factorize, solve
from mepenal.sampling.design import rows_by_label
from mepenal.tweedie.noise import Noise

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
_TILE_ROWS = 264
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
        By point, column and row, how the mismeasured columns differ from those measured.
    """

    def __init__(self, problem: ErrorProblem, posited: str) -> None:
        weights, error, readings = problem.weights, problem.size.params[0], Readings(problem)
        self.gaps = readings.residual[0] * readings.scale[0]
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
        self.change = problem.change_by(self.points[:, None, None] - self.gaps)


def solve_semiparametric(problem: ErrorProblem, posited: str) -> Correction:
    """Find the root of the semiparametric score, and its covariance."""
    size, weights, mixing = problem.size, problem.weights, problem.mixing
    if not (len(mixing) and size.params[0]):
        return problem.uncorrected()
    grid = Grid(problem, posited)

    def rows(variance: float, eta: Floats, coef: Floats) -> RowVectors:
        return _scores(problem, grid, variance, eta + problem.offset, mixing @ coef)

    def score(size: ErrorSize, coef: Floats) -> Scores:
        return with_differences(problem, partial(rows, size.params[0]), coef)

    # Linear calibration, with the derivative of the columns taken across the middle of the grid.
    middle = len(grid.points) // 2
    tilt = (grid.change[middle] - grid.change[middle - 1]) / np.diff(grid.points)[0]
    attenuation = problem.vectors(0.0, tilt).products(weights * size.variances[:, 0]) / len(weights)
    attenuation *= min(1, 0.9 / np.linalg.eigvalsh(attenuation)[-1])
    path = problem.naive, attenuation, problem.start
    return solve_score(score, "semiparametric score", problem, path)


def _alike_rows(size: ErrorSize, nobs: int) -> list[tuple[float, int, Ints]]:
    """Group the rows by their multiple of the mean variance and their number of readings."""
    multiples = np.ones(nobs) if size.multipliers is None else size.multipliers[:, 0]
    if len(np.unique(multiples)) > _MOST_EXACT_VARIANCES:
        steps = np.round(np.log(np.maximum(multiples, 1e-3)) / _VARIANCE_STEP)
        multiples = np.exp(steps * _VARIANCE_STEP)
    counts = np.broadcast_to(np.ravel(size.readings), nobs)
    labels = np.unique(multiples, return_inverse=True)[1] * (counts.max() + 1) + counts
    return [(multiples[rows[0]], int(counts[rows[0]]), rows) for rows in rows_by_label(labels)]


def _scores(
    problem: ErrorProblem, grid: Grid, variance: float, eta: Floats, slopes: Floats
) -> RowVectors:
    """Return each row's score, given its predictor and the mismeasured columns' slopes."""
    result, family, points = np.empty((1 + len(slopes), len(eta))), problem.family, grid.points
    least, lower = ((points[1] - points[0]) / 20) ** 2, np.tril_indices(len(points))
    for multiple, count, rows in grid.alike:
        law = Noise(max(multiple * variance, least), problem.size.dist, count)
        kernel = np.exp(law.log_kernel(points[:, None] - grid.nodes))
        kernel *= (np.exp(grid.log_mass) / kernel.sum(axis=1))[:, None]
        pairs = kernel[lower[0]] * kernel[lower[1]]
        for start in range(0, len(rows), _TILE_ROWS):
            tile = rows[start : start + _TILE_ROWS]
            change = grid.change.take(tile, axis=2)
            predictors = eta[tile] + np.einsum("c,lci->li", slopes, change)
            seen = law.log_kernel(points[:, None] - grid.gaps[tile]) + grid.log_mass[:, None]
            seen, chance = np.exp(seen - seen.max(axis=0)), family.mean(predictors)
            multiples = _project(kernel, pairs, seen, chance, problem.endog[tile])
            multiples *= family.slope(predictors)
            result[0, tile] = multiples.sum(axis=0)
            result[1:, tile] = np.einsum("li,lci->ci", multiples, change)
    return problem.vectors(result[0], result[1:])


def _project(kernel: Floats, pairs: Floats, seen: Floats, chance: Floats, y: Floats) -> Floats:
    """Remove from the posited score the part that depends on the distribution of x.

    `kernel` is the joint probability of each point and node, and `pairs` its products between
    points. By point and row, `seen` is proportional to that probability at the measured value,
    and `chance` is P(y = 1). The result is still to be multiplied by the derivative of `chance`.
    """
    outcomes = np.maximum([1 - chance, chance], 1e-12)
    inverse_marginals = 1 / (kernel.T @ outcomes + 1e-300)
    system = np.empty((len(kernel), *chance.shape))
    _assemble(pairs @ inverse_marginals, outcomes, _RIDGE * kernel.sum(axis=1), system)
    posterior = seen * np.where(y == 1, outcomes[1], outcomes[0])
    total = posterior.sum(axis=0)
    factorize(system)
    solve(system, posterior)
    explained = kernel.T @ (posterior * outcomes) * inverse_marginals
    return ((2 * y - 1) * seen - kernel @ (explained[1] - explained[0])) / total


@compiled
def _assemble(products: Floats, outcomes: Floats, ridge: Floats, system: Floats) -> None:
    """Fill the lower triangle of each row's system, by summing over the two outcomes."""
    pair = 0
    for j in range(len(system)):
        for k in range(j + 1):
            extra = ridge[j] if j == k else 0.0
            for i in range(system.shape[2]):
                failure = products[0, pair, i] * outcomes[0, j, i] * outcomes[0, k, i]
                success = products[1, pair, i] * outcomes[1, j, i] * outcomes[1, k, i]
                system[j, k, i] = failure + success + extra
            pair += 1
