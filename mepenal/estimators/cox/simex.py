"""SIMEX's refits of a Cox model, and each row's influence on what they extrapolate to."""

from collections.abc import Iterator

import numpy as np

from mepenal.error_size.size import ErrorSize
from mepenal.estimators.cox.baseline import outcome_of
from mepenal.estimators.known.problem import ErrorProblem
from mepenal.estimators.simex.draws import EFFECT_STEP, pairs_for_effect, remeasure
from mepenal.estimators.simex.extrapolation import Polynomial, Rational, Refitted
from mepenal.exceptions import EstimationError
from mepenal.linalg.arrays import Floats
from mepenal.linalg.matrix import RowVectors, cross_products, laid_out
from mepenal.selection.glm import GLMLoss
from mepenal.variance.equations import Equations

# A refit's last step is at most a tenth of a standard error, and leaves a small share of that.
_TOLERANCE = 1e-2


class _Level:
    """The refits at one level of added error.

    For the influences, the copies share their risk sets' means. That spares a pass over all the
    columns for each, and differs only as one row's noise does from a risk set's.
    """

    def __init__(self, problem: ErrorProblem, start: Floats) -> None:
        self.problem, self.outcome, self.coef = problem, outcome_of(problem), start
        self.count, width = 0, len(problem.mixing)
        self._guide: Floats | None = None
        # Summed over the copies: hazards and expected events, alone and times the changes.
        self._risk, self._expected = np.zeros((2, 1 + width, problem.design.nobs))
        self._changes, self._own = np.zeros_like(self._risk[1:]), np.zeros((width, width))

    def add(self, change: Floats) -> None:
        """Refit one copy, from the mean of those before."""
        problem, every = self.problem, np.arange(len(self.coef))
        loss = GLMLoss(problem.basis, self.outcome, problem.vectors(1.0, change))
        if self._guide is None:
            self._guide = loss.at(every, self.coef).hessian()
        found = loss.minimize(every, self.coef, _TOLERANCE, self._guide)
        if not found.converged:
            raise EstimationError(
                "With error added, a refit has no finite estimate. Fit fewer terms."
            )
        eta = loss.matrix @ found.coef + problem.offset
        self.count += 1
        self.coef = self.coef + (found.coef - self.coef) / self.count
        rows, factors = self.outcome.loss(eta), np.vstack([np.ones_like(eta), change])
        self._risk += rows.relative * (rows.hazard.sum() * factors)
        self._expected += rows.curvature * factors
        self._changes += change
        self._own += change * (problem.weights * rows.curvature) @ change.T

    def influence(self, by: Floats) -> tuple[Floats, Floats]:
        """Return each row's mean score, and what turns scores into moves of the estimate.

        `by` is the estimate's derivative in this level's coefficients.
        """
        problem, sets, expected = self.problem, self.outcome.sets, self._expected / self.count
        total = sets.risk(self._risk[0], sets.weights)
        weighted = problem.vectors(self._risk[0], self._risk[1:]).take()
        means = sets.risk(weighted, sets.weights) / total[:, None]
        scores = self._risk[0, :, None] * sets.cum((sets.mass / total)[:, None] * means)
        changes = sets.events * self._changes / self.count - expected[1:]
        scores += problem.vectors(sets.events - expected[0], changes).take() - sets.own(means)
        expected = expected * sets.weights
        hessian = problem.moved_products(expected[0], expected[1:], self._own / self.count)
        return scores, np.linalg.solve(hessian - cross_products(means, sets.mass), by)


class CoxSimulation:
    """The refits at every level.

    Attributes
    ----------
    curve : Refitted
        Their means. Its Gram matrices are all the identity: the columns' products account for the
        attenuation of a linear model, but among rare events they mislead.
    """

    def __init__(self, problem: ErrorProblem, zeta: Floats, pairs: int, jackknife: bool) -> None:
        if jackknife:
            raise ValueError(
                "SIMEX has only its sandwich for a Cox model. Leave out cov_method= and "
                "cov_type='nonrobust'."
            )
        self.problem, self.zeta, self.pairs = problem, zeta, pairs
        self.levels = [_Level(problem, problem.naive) for _ in zeta]
        self.levels[0].add(np.zeros((len(problem.mixing), problem.design.nobs)))
        for position, change in self._changes(problem.error, pairs):
            self.levels[position].add(change)
        coefs = np.array([level.coef for level in self.levels])
        grams = np.tile(np.eye(coefs.shape[1]), (len(zeta), 1, 1))
        self.curve = Refitted(zeta, coefs, grams, coefs, np.zeros(coefs.shape[1]))

    def equations(self, fit: Polynomial | Rational) -> Equations:
        """Return each row's influence on an extrapolated estimate."""
        problem, outcome, maps = self.problem, outcome_of(self.problem), []
        influence = np.zeros_like(laid_out(problem.exog))
        for position, level in enumerate(self.levels):
            scores, by_scores = level.influence(np.add(*fit.derivatives(position)))
            influence += scores @ by_scores
            maps.append(by_scores)
        pairs = pairs_for_effect(problem, self.pairs)

        def linearised(size: ErrorSize) -> Floats:
            total = np.zeros(len(fit.coef))
            for position, change in self._changes(size, pairs):
                columns = problem.vectors(1.0, change)
                rows = outcome.loss(columns @ self.levels[position].coef + problem.offset)
                total += columns.total(problem.weights * rows.score) @ maps[position]
            return total / (2 * pairs)

        whole = problem.error.stack(RowVectors.of(influence), linearised, EFFECT_STEP)
        return Equations.of_rows([whole], np.eye(len(fit.coef)))

    def _changes(self, size: ErrorSize, pairs: int) -> Iterator[tuple[int, Floats]]:
        for position, draws in remeasure(self.problem, size, self.zeta, pairs):
            for change in draws.change:
                for scale in draws.scales:
                    yield position, scale * change
