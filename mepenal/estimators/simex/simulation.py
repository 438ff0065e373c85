"""SIMEX's refits at every level of added error, and the covariance of what they extrapolate to."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from mepenal.error_size.freedom import share_left
from mepenal.error_size.size import ErrorSize
from mepenal.estimators.known.problem import ErrorProblem
from mepenal.estimators.simex.draws import EFFECT_STEP, Draws, pairs_for_effect, remeasure
from mepenal.estimators.simex.extrapolation import Polynomial, Rational, Refitted, fit_weights
from mepenal.estimators.simex.refits import Refits
from mepenal.linalg.arrays import Floats
from mepenal.linalg.matrix import RowVectors, combined
from mepenal.variance.covariance import NoCovariance
from mepenal.variance.equations import Equations


class Simulation:
    """The refits at every level.

    Attributes
    ----------
    curve : Refitted
        Their means.
    """

    def __init__(self, problem: ErrorProblem, zeta: Floats, pairs: int, jackknife: bool) -> None:
        self.problem, self.pairs, self.jackknife = problem, pairs, jackknife
        origin = np.zeros(len(problem.columns))
        if problem.design.intercept and not problem.family.linear:
            origin[0] = problem.naive[0]
        self.levels, coefs = [Refits(problem, origin, jackknife) for _ in zeta], problem.naive
        for position, draws in self._draws(zeta):
            coefs = self.levels[position].add(draws, coefs if position > 1 else problem.naive)
        self._fits = [np.concatenate(level.fits) for level in self.levels]
        self._counts = counts = np.array([len(coefs) for coefs in self._fits])
        # The noise that the exact columns take up attenuates nothing.
        self._centres = [level.taken / n for level, n in zip(self.levels, counts, strict=True)]
        grams = [
            self._less(level.gram, level.taken_squares - level.taken @ centre.T) / count
            for level, centre, count in zip(self.levels, self._centres, counts, strict=True)
        ]
        added, self._share = np.array(grams) - grams[0], 1.0
        if not problem.curved:
            attenuation = -np.tensordot(fit_weights(zeta, -np.ones(1), 2)[0], added, 1)
            self._share = share_left(attenuation, len(problem.mixing), problem.design.nobs)
        self.curve = Refitted(
            zeta,
            np.array([coefs.mean(axis=0) for coefs in self._fits]),
            grams[0] + self._share * added,
            np.array([level.products for level in self.levels]) / counts[:, None],
            origin,
        )

    def equations(self, fit: Polynomial | Rational) -> Equations:
        """Return each row's influence on an extrapolated estimate, or the jackknife's variance."""
        problem, identity = self.problem, np.eye(len(fit.coef))
        cov: Any = 0.0
        if problem.error.influence is not None or not self.jackknife:
            maps = [self._maps(fit, position) for position in range(len(self.levels))]
            first, *rest = self._influence(fit, maps)
            linearised = partial(self._linearised, fit, maps)
            whole = [problem.error.stack(first, linearised, EFFECT_STEP), *rest]
            if not self.jackknife:
                return Equations.of_rows(whole, identity)
            # The jackknife takes D as given, so D's share of the sandwich is added to it.
            cov += problem.sandwich(Equations.of_rows(whole, identity))
            cov -= problem.sandwich(Equations.of_rows([first, *rest], identity))
        # The mean of antithetic pairs is nearly exact, so it costs no degree of freedom.
        covs = [
            level.covs / len(coefs) - np.cov(coefs.T, bias=True)
            for level, coefs in zip(self.levels, self._fits, strict=True)
        ]
        cov += fit.covariance(np.array(covs))
        if not (cov.diagonal() > 0).all():
            raise NoCovariance("the jackknife's estimate of a variance is negative")
        return Equations(identity, None, lambda: cov)

    def _less(self, gram: Floats, taken: Floats) -> Floats:
        span = self.problem.span[1]
        return gram - span.T @ taken @ span

    def _draws(self, zeta: Floats) -> Iterator[tuple[int, Draws]]:
        problem = self.problem
        yield 0, Draws.of(problem, np.zeros((1, len(problem.mixing), problem.design.nobs)))
        yield from remeasure(problem, problem.error, zeta, self.pairs)

    def _maps(self, fit: Polynomial | Rational, position: int) -> tuple[Floats, Floats]:
        """Return the estimate's derivatives in a level's summed scores, and in its products."""
        by_coefs, by_products = fit.derivatives(position)
        level, count = self.levels[position], self._counts[position]
        inverse = np.linalg.inv(level.curvature)
        return inverse @ (by_coefs + level.gram / count @ by_products), by_products

    def _influence(self, fit: Polynomial | Rational, maps: list[Any]) -> list[RowVectors]:
        """Return the parts of what each row adds to the estimate (Carroll et al. 1996)."""
        problem, curve, nobs = self.problem, self.curve, self.problem.design.nobs
        final = np.outer(fit.weights, fit.coef - curve.origin)
        fitted, final = self._gram_rows(np.array([curve.coefs - curve.origin, final]))
        terms = [(final.sum(axis=0), -fit.inverse / nobs)]
        for position, (by_scores, by_products) in enumerate(maps):
            scores = self.levels[position].scores / self._counts[position]
            if not problem.family.linear:
                terms += [(scores, by_scores), (fitted[position], by_products / nobs)]
            elif by_products.any():  # They are those with the outcome, and need no fit.
                terms.append((scores, by_scores))
            else:
                terms.append((scores - fitted[position], by_scores))
        parts = [problem.vectors(rows[0], rows[1:]) @ by for rows, by in terms if by.any()]
        centre = sum(part.total(problem.weights) for part in parts) / nobs
        return [parts[0].plus(-np.ones((1, 1)), np.atleast_2d(centre)), *parts[1:]]

    def _gram_rows(self, vectors: Floats) -> Floats:
        """Multiply each row's mean products at each level by vectors (some, level, p).

        The result's last two axes are in the form of `Draws.sums`.
        """
        problem, levels = self.problem, self.curve.levels
        sums = np.zeros((*vectors.shape[:2], *self.levels[0].scores.shape))
        if problem.curved:
            for position, draws in self._draws(levels):
                for total, vector in zip(sums[:, position], vectors[:, position], strict=True):
                    total += draws.sums(vector, lambda rows, eta: eta)[1] / self._counts[position]
            return sums
        predictors = combined(problem.exog, vectors.reshape(-1, vectors.shape[2]).T)
        sums[:, :, 0] = predictors.T.reshape(*vectors.shape[:2], -1)
        for place in np.ndindex(vectors.shape[:2]):
            slopes = problem.loadings.slopes(levels[place[1]] * vectors[place])
            sums[place][1:] = problem.change_by(problem.error.times(slopes).T)
        return sums

    def _linearised(self, fit: Polynomial | Rational, maps: list[Any], size: ErrorSize) -> Floats:
        """Return the estimate at another size of error, up to a constant, from a few draws."""
        problem, curve, total = self.problem, self.curve, np.zeros(len(fit.coef))
        pairs = pairs_for_effect(problem, self.pairs)
        for position, draws in remeasure(problem, size, curve.levels, pairs):
            (by_scores, by_products), coef = maps[position], curve.coefs[position]
            scores, gram = draws.sums(coef, self.levels[position].score)[0], draws.gram()
            total += scores.sum(axis=(0, 1)) @ by_scores
            total += (coef - curve.origin) @ gram @ by_products
            left = self._share * self._less(gram, draws.taken(self._centres[position])[1])
            total -= fit.weights[position] * (fit.coef - curve.origin) @ left @ fit.inverse
        return total / (2 * pairs)
