"""SIMEX's refits at one level of added error."""

from typing import Any

import numpy as np

from mepenal.estimators.known.problem import ErrorProblem
from mepenal.estimators.simex.draws import Draws
from mepenal.exceptions import EstimationError
from mepenal.linalg.arrays import Floats
from mepenal.linalg.matrix import RowVectors
from mepenal.variance.equations import Equations

# What may remain of a refit's error, in standard errors, as judged by its last step.
_TOLERANCE, _ROUNDING = 5e-3, 1e-24
# A step is taken to leave at least this share of its length.
_LEAST_RATE = 0.02
_SHARED_STEPS = 10
# The curvature is averaged over draws with about this many rows in all.
_ROWS_FOR_STEPS, _ROWS_FOR_COVARIANCE = 2**12, 2**16
_ALL = slice(None)


class Refits:
    """Fits batches of draws, with one curvature for all while that works, and sums the results.

    Attributes
    ----------
    fits : list of ndarray
        Each batch's coefficients, one copy a row.
    gram, products : ndarray
        The columns' mean products with themselves, and with the predictor less `origin`.
    taken, taken_squares : ndarray
        The sums of `Draws.taken`.
    scores : ndarray
        Each row's scores, in the form of `Draws.sums`. Gaussian ones lack the predictor's part.
    covs : ndarray
        With `jackknife`, the covariance that each refit would report.
    curvature : ndarray
        Not a sum: that of a copy's loss, from the first batch.
    """

    curvature: Floats
    #: The mean change in the coefficients from the level below.
    _drift: Floats
    #: The share of a step that is left for the next, once that is known; and what may be left.
    _rate: float
    _enough: float

    def __init__(self, problem: ErrorProblem, origin: Floats, jackknife: bool) -> None:
        self.problem, self.family = problem, problem.family
        self.origin, self.jackknife = origin, jackknife
        self.fits: list[Floats] = []
        self.gram, self.covs = np.zeros((2, len(origin), len(origin)))
        self.products = np.zeros(len(origin))
        self.taken = np.zeros(problem.mixing.shape)
        self.taken_squares = np.zeros((len(problem.mixing), len(problem.mixing)))
        self.scores = np.zeros((1 + len(problem.mixing), problem.design.nobs))
        self._offset = np.broadcast_to(problem.offset, problem.design.nobs)
        self._shifted = problem.design.offset is not None and not problem.family.linear

    def add(self, draws: Draws, below: Floats) -> Floats:
        """Fit a batch, given its coefficients at the level below, and return the new ones."""
        problem, y = self.problem, self.problem.endog
        if not problem.family.linear:
            coefs = self._iterate(draws, np.broadcast_to(below, (*draws.shape, len(self.origin))))
        else:
            coefs = draws.least_squares()
            self.scores[0] += y * np.prod(draws.shape)
            if draws.scales.sum():
                self.scores[1:] += y * draws.change.sum(axis=0) * draws.scales.sum()
        self.fits.append(coefs.reshape(-1, len(self.origin)))
        self.gram += draws.gram()
        total, squares = draws.taken()
        self.taken += total
        self.taken_squares += squares
        self.products += draws.gram_times(coefs - self.origin)
        if problem.family.linear:
            self.curvature = self.gram * (len(y) / sum(map(len, self.fits)))
        if self.jackknife and (problem.options.covariance or problem.options.penalty):
            for place in np.ndindex(draws.shape):
                self.covs += self._own_covariance(draws.copy(*place), coefs[place])
        return coefs

    def score(self, rows: slice, eta: Floats) -> Floats:
        """Return minus the derivative of some rows' loss in their linear predictor."""
        y, eta = self.problem.endog[rows], eta + self._offset[rows] if self._shifted else eta
        if not self.family.canonical:
            return self.family.loss(y, eta).score
        return y - self.family.mean(eta)

    def _bend(self, rows: slice, eta: Floats) -> Floats:
        eta = eta + self._offset[rows] if self._shifted else eta
        return self.family.loss(self.problem.endog[rows], eta).curvature

    def _iterate(self, draws: Draws, below: Floats) -> Floats:
        if not self.fits:
            self._prepare(draws, below[0, 0])
        coefs, longest = below + self._drift, None
        with np.errstate(over="ignore", invalid="ignore"):
            for _ in range(_SHARED_STEPS):
                totals, scores = draws.sums(coefs, self.score)
                steps = totals @ self._inverse
                coefs += steps
                lengths = np.sqrt((steps * totals).sum(axis=2))
                if longest:
                    self._rate = max(self._rate or _LEAST_RATE, min(1, lengths.max() / longest))
                unsettled = ~(lengths * (self._rate or 1) <= self._enough)
                if not unsettled.any():
                    break
                longest = lengths.max()
        if unsettled.any():
            for place in zip(*unsettled.nonzero(), strict=True):
                coefs[place] = self._fit_one(draws.copy(*place), below[place] + self._drift)
            scores = draws.sums(coefs, self.score)[1]
        if not self.fits:
            self._take_curvature(draws, coefs, _ROWS_FOR_COVARIANCE)
        self._drift = (coefs - below).mean(axis=(0, 1))
        self.scores += scores
        return coefs

    def _prepare(self, draws: Draws, start: Floats) -> None:
        """Fit the first copy by itself, and take the curvature and the tolerance from there."""
        columns, weights = draws.copy(0, 0), self.problem.weights
        coef = self._fit_one(columns, start)
        self._drift, self._rate = coef - start, 0.0
        self._take_curvature(draws, coef[None], _ROWS_FOR_STEPS)
        eta = columns @ coef
        squares, bend = weights @ self.score(_ALL, eta) ** 2, weights @ self._bend(_ALL, eta)
        self._enough = np.sqrt(_TOLERANCE**2 * squares / bend + _ROUNDING * bend)

    def _take_curvature(self, draws: Draws, coefs: Floats, rows: int) -> None:
        count = max(rows // self.problem.design.nobs, 1)
        self.curvature = draws.first(count).products(coefs[:count], self._bend)
        self._inverse = np.linalg.inv(self.curvature)

    def _fit_one(self, columns: RowVectors, start: Floats) -> Floats:
        minimum = self.problem.glm(columns if columns.is_sparse else columns.take(), start)
        if not minimum.converged:
            raise EstimationError(
                "A refit with added error has no finite estimate, as some columns then predict "
                "the outcome perfectly. Fit fewer terms."
            )
        return minimum.coef

    def _own_covariance(self, columns: RowVectors, coef: Floats) -> Any:
        problem, eta = self.problem, columns @ coef
        score = self.score(_ALL, eta)
        curvature = columns.products(problem.weights * self._bend(_ALL, eta))
        if not problem.whole.sampling.model_based:
            return problem.sandwich(Equations.of_rows([columns.times(score)], curvature))
        spare = len(score) - len(curvature)
        dispersion = score**2 @ problem.weights / spare if self.family.has_dispersion else 1.0
        return dispersion * np.linalg.inv(curvature)
