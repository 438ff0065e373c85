"""The semiparametric score for a binary outcome (Tsiatis and Ma 2004; Ma and Li 2010)."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.models.known.problem import Problem, Solution, with_error
from mepenal.models.known.roots import Evaluation, follow_root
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
_TILE_SIZE = 2**16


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
        scaled, eta = size.at(share * size.params), predictors(coef)
        base = _multipliers(problem, grid, scaled, eta)

        def derivative(direction: Floats | float, step: float) -> Floats:
            moved = _multipliers(problem, grid, scaled, eta + step * direction)
            return rows(moved - base) * (weights / step)[:, None]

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
        return rows(_multipliers(problem, grid, size.at(params), predictors(coef)))

    stacked = with_error(scores(size.params), size, lambda at: weights @ scores(at))
    return Solution(coef, problem.sandwich(stacked, evaluate(1.0, coef)[1]()))


def _multipliers(problem: Problem, grid: Grid, size: ErrorSize, eta: Floats) -> Floats:
    """Return, by row, the multiple of each point's columns that makes up the score."""
    result = np.empty_like(eta)
    height = max(_TILE_SIZE // (len(grid.nodes) * len(grid.points)), 1)
    # Rows with the same error share a kernel.
    variances, counts = np.broadcast_arrays(size.variances[:, 0], np.ravel(size.readings))
    spacing = grid.points[1] - grid.points[0]
    variances = np.maximum(variances, (spacing / 20) ** 2)
    probability, slope = problem.family.mean(eta), problem.family.slope(eta)
    probability = probability.clip(1e-12, 1 - 1e-12)
    distances = grid.nodes[:, None] - grid.points
    y = problem.design.endog
    for start in range(0, len(eta), height):
        tile = slice(start, start + height)
        own = tile if len(variances) > 1 else slice(1)
        if len(variances) > 1 or not start:
            law = size, variances[own, None], counts[own, None]
            kernel = np.exp(_log_density(distances.reshape(1, -1), *law))
            kernel = kernel.reshape(-1, *distances.shape)
            kernel *= np.exp(grid.log_mass) / kernel.sum(axis=1, keepdims=True)
        seen = _log_density(grid.gaps[tile, None] - grid.points, *law) + grid.log_mass
        result[tile] = _project(
            kernel,
            np.exp(seen - seen.max(axis=1, keepdims=True)),
            probability[tile],
            slope[tile],
            y[tile],
        )
    return result


def _project(kernel: Floats, seen: Floats, chance: Floats, slope: Floats, y: Floats) -> Floats:
    """Remove from the posited score the part that depends on the distribution of x.

    `kernel` is the joint probability of each node and point, and `seen` is proportional to the
    same at the measured value. `chance` and `slope` are P(y = 1) at each point, and its derivative.
    """
    mass = kernel[0].sum(axis=0)
    system = np.zeros((*chance.shape, len(mass)))
    products = []
    for outcome in (1 - chance, chance):
        marginal = (kernel @ outcome[:, :, None]) + 1e-300
        product = kernel.swapaxes(1, 2) @ (kernel / marginal)
        product *= outcome[:, :, None]
        products.append(product)
        system += product * outcome[:, None, :]
    system += np.diag(_RIDGE * mass)
    likelihood = np.where(y[:, None] == 1, chance, 1 - chance)
    seen /= (seen * likelihood).sum(axis=1, keepdims=True)
    solved = np.linalg.solve(system, (seen * likelihood)[:, :, None])
    explained = (solved.swapaxes(1, 2) @ (products[1] - products[0]))[:, 0]
    return ((2 * y - 1)[:, None] * seen - explained) * slope


def _log_density(errors: Floats, size: ErrorSize, variances: Floats, counts: Floats) -> Floats:
    """Return the log density of each row's error, up to a constant."""
    if size.dist == "normal":
        return -(errors**2) / (2 * variances)
    # A mean of k Laplace errors has the density exp(-u) times a Bessel polynomial of degree k - 1.
    u = np.abs(errors) * np.sqrt(2 * counts / variances)
    before, now, polynomial = np.ones_like(u), 1 + u, np.ones_like(u)
    for k in range(2, int(counts.max()) + 1):
        polynomial = np.where(counts == k, now, polynomial)
        before, now = now, now + u**2 * before / ((2 * k - 1) * (2 * k - 3))
    return np.log(polynomial) - u
