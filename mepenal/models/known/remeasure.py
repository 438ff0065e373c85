"""Many refits of one model, each with fresh error added to the mismeasured variables."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.core.products import weighted_products
from mepenal.exceptions import EstimationError
from mepenal.models.known.problem import Problem
from mepenal.models.known.size import ErrorSize

# Draws are fitted together in batches of about this many numbers, which stay in the cache.
_BATCH_SIZE = 2**15
# The last step of a fit, in standard errors.
_TOLERANCE, _ROUNDING = 3e-3, 1e-24
_SHARED_STEPS = 10


class Draws(NamedTuple):
    """Several remeasured copies of the working columns, held as changes to the mismeasured ones.

    Attributes
    ----------
    change : ndarray
        By mismeasured column, draw and row.
    """

    problem: Problem
    change: Floats

    def predictors(self, coefs: Floats) -> Floats:
        """Return each draw's columns times its row of `coefs`, or times one vector."""
        coefs = np.tile(coefs, (self.change.shape[1], 1)) if coefs.ndim == 1 else coefs
        eta = coefs @ self.problem.exog.T
        for change, slopes in zip(self.change, self.problem.mixing @ coefs.T, strict=True):
            eta += change * slopes[:, None]
        return eta

    def totals(self, values: Floats) -> Floats:
        """Sum the columns times a value for each draw and row, over the rows."""
        moved = np.einsum("cbi,bi->bc", self.change, values)
        return values @ self.problem.exog + moved @ self.problem.mixing

    def by_row(self, values: Floats) -> Floats:
        """Sum the same over the draws, in the compact form that `spread_out` reads."""
        return np.vstack([values.sum(axis=0), np.einsum("cbi,bi->ci", self.change, values)])

    def products(self, weights: Floats | None) -> Floats:
        """Sum the columns' products over the draws; `weights` are the design's, or by draw too."""
        problem, (count, draws, nobs) = self.problem, self.change.shape
        weighted = self.change if weights is None else self.change * weights
        own = weighted.reshape(count, draws * nobs) @ self.change.reshape(count, draws * nobs).T
        cross = problem.mixing.T @ (weighted.sum(axis=1) @ problem.exog)
        total = cross + cross.T + problem.mixing.T @ own @ problem.mixing
        if weights is None or weights.ndim == 1:  # The working columns are orthonormal.
            return total + draws * nobs * np.eye(len(total))
        return total + weighted_products(problem.exog, weights.sum(axis=0))

    def least_squares(self) -> Floats:
        """Return each draw's fit to a Gaussian outcome."""
        problem, change = self.problem, self.change.swapaxes(0, 1)
        nobs, mixing, weights = problem.design.nobs, problem.mixing, problem.design.weights
        weighted = change if weights is None else change * weights
        flat, shape = weighted.reshape(-1, nobs), (len(change), *mixing.shape)
        cross = mixing.T @ (flat @ problem.exog).reshape(shape)
        own = mixing.T @ (weighted @ change.swapaxes(1, 2)) @ mixing
        grams = nobs * np.eye(shape[2]) + cross + cross.swapaxes(1, 2) + own
        moved = (flat @ (problem.design.endog - problem.offset)).reshape(shape[:2]) @ mixing
        return np.linalg.solve(grams, (nobs * problem.naive + moved)[..., None])[..., 0]

    def one(self, draw: int) -> Draws:
        """Keep a single draw."""
        return Draws(self.problem, self.change[:, draw : draw + 1])


def spread_out(problem: Problem, compact: Floats) -> Floats:
    """Turn the result of `Draws.by_row` into a value for each row and working column."""
    return (problem.exog.T * compact[0] + problem.mixing.T @ compact[1:]).T


def remeasure(
    problem: Problem, size: ErrorSize, levels: Floats, pairs: int
) -> Iterator[tuple[int, Draws]]:
    """Yield batches of antithetic draws at each level, after the data themselves at level zero.

    All levels share their random numbers, and the same seed gives the same draws. A Laplace
    error is a gamma mixture of normals, so the noise continues that gamma process: the total is
    then of one family throughout, which reaches zero at the level -1 (Koul and Song 2014).
    """
    nobs, k = problem.measured.shape
    yield 0, Draws(problem, np.zeros((len(problem.mixing), 1, nobs)))
    normal, gamma = np.random.default_rng(problem.options.seed).spawn(2)
    batch = max(_BATCH_SIZE // (2 * nobs), 1)
    linear = problem.design.mismeasured.nonlinear is None
    for done in range(0, pairs, batch):
        count = min(batch, pairs - done)
        noise = size.colour(normal.standard_normal((count, k, nobs)).swapaxes(1, 2))
        shape = (count, nobs, 1 if size.dist == "multivariate_laplace" else k)
        elapsed: Floats | float = 0.0
        unit = None
        for level, increment in enumerate(np.diff(levels), 1):
            if size.dist == "normal":
                elapsed = levels[level]
            else:
                elapsed = elapsed + gamma.gamma(increment * size.readings, 1 / size.readings, shape)
            if not (linear and size.dist == "normal"):
                yield level, Draws(problem, _change(problem, noise * np.sqrt(elapsed)))
                continue
            unit = _change(problem, noise) if unit is None else unit
            yield level, Draws(problem, unit * np.sqrt(elapsed))


def _change(problem: Problem, noise: Floats) -> Floats:
    values = np.concatenate([problem.measured + noise, problem.measured - noise])
    return np.ascontiguousarray(np.moveaxis(problem.change_at(values), -1, 0))


class Refitter:
    """Fits batches of draws at one level, with one curvature for all while that works."""

    def __init__(self, problem: Problem, start: Floats) -> None:
        self.problem, self.family, self.start = problem, problem.family, start
        self._inverse: Floats | None = None
        self._weighted = problem.design.weights is not None

    def scores(self, eta: Floats) -> Floats:
        """Return minus the derivative of each row's loss in its linear predictor."""
        y, offset = self.problem.design.endog, self.problem.design.offset
        eta = eta if offset is None else eta + offset
        if self.family.link == "probit" or self.family.name == "gamma":
            return self.family.loss(y, eta).score
        return y - self.family.mean(eta)

    def curvatures(self, eta: Floats) -> Floats:
        """Return the second derivative, with the row's weight."""
        eta = eta + self.problem.offset
        if self.family.link == "probit" or self.family.name == "gamma":
            return self.problem.weights * self.family.loss(self.problem.design.endog, eta).curvature
        return self.problem.weights * self.family.slope(eta)

    def fit(self, draws: Draws) -> tuple[Floats, Floats, Floats, Floats]:
        """Return each draw's coefficients, their mean last step, and what came before that step.

        That is each row's predictor, less the offset, and its score.
        """
        if self.problem.outcome is not None:
            coefs = draws.least_squares()
            eta = draws.predictors(coefs)
            return (
                coefs,
                np.zeros_like(self.start),
                eta,
                self.problem.design.endog - self.problem.offset - eta,
            )
        inverse = self._prepare(draws) if self._inverse is None else self._inverse
        coefs = np.tile(self.start, (draws.change.shape[1], 1))
        with np.errstate(over="ignore", invalid="ignore"):
            for _ in range(_SHARED_STEPS):
                eta = draws.predictors(coefs)
                scores = self.scores(eta)
                totals = draws.totals(scores * self.problem.weights if self._weighted else scores)
                steps = totals @ inverse
                coefs += steps
                unsettled = ~((steps * totals).sum(axis=1) <= self._enough)
                if not unsettled.any():
                    break
        if unsettled.any():
            for draw in unsettled.nonzero()[0]:
                coefs[draw] = self._fit_one(draws.one(draw), self.start)
            eta, steps = draws.predictors(coefs), np.zeros_like(steps)
            scores = self.scores(eta)
        self.start = coefs.mean(axis=0)
        return coefs, steps.mean(axis=0), eta, scores

    def _prepare(self, draws: Draws) -> Floats:
        """Fit the first draw by itself, and take the curvature and the tolerance from there."""
        self.start = self._fit_one(draws.one(0), self.start)
        eta = draws.predictors(self.start)
        curvatures = self.curvatures(eta)
        dispersion = (self.scores(eta) ** 2 @ self.problem.weights).sum() / curvatures.sum()
        self._enough = _TOLERANCE**2 * dispersion + _ROUNDING * curvatures[0].sum()
        self._inverse = np.linalg.inv(draws.products(curvatures) / len(eta))
        return self._inverse

    def _fit_one(self, draw: Draws, coef: Floats) -> Floats:
        problem = self.problem
        coef, converged = problem.glm(problem.exog + draw.change[:, 0].T @ problem.mixing, coef)
        if not converged:
            raise EstimationError(
                "A refit with added error has no finite estimate, as some columns then predict "
                "the outcome perfectly. Fit fewer terms."
            )
        return coef
