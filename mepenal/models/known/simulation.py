"""SIMEX's refits at every level of added error, and the covariance of what they extrapolate to."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.models.known.covariance import error_effect
from mepenal.models.known.extrapolation import Curve, Polynomial, Rational
from mepenal.models.known.problem import Problem
from mepenal.models.known.remeasure import Draws, Refitter, remeasure, spread_out
from mepenal.models.known.size import ErrorSize

# The effect of D is found from about this many remeasured rows, and a change of this share.
_ROWS_FOR_EFFECT, _EFFECT_STEP = 20_000, 0.05


class _Level:
    """Sums over the refits at one level; `scores` and `predictors` are in `Draws.by_row`'s form."""

    def __init__(self, problem: Problem, guess: Floats, origin: float, jackknife: bool) -> None:
        self.problem, self.origin, self.jackknife = problem, origin, jackknife
        self.refitter = Refitter(problem, guess)
        self.fits: list[Floats] = []
        zero: Any = 0.0
        self.gram = self.products = self.curvature = self.covs = zero
        self.scores = self.predictors = zero

    def add(self, draws: Draws) -> None:
        problem = self.problem
        coefs, step, eta, scores = self.refitter.fit(draws)
        gram = draws.products(problem.design.weights)
        self.fits.append(coefs)
        self.gram += gram
        predictors = draws.by_row(eta - self.origin if self.origin else eta)
        self.products += _total(problem, predictors) + gram @ step
        if problem.options.covariance:
            gaussian = problem.outcome is not None
            self.curvature += gram if gaussian else draws.products(self.refitter.curvatures(eta))
            self.scores += draws.by_row(scores)
            self.predictors += predictors
            if self.jackknife:
                self.covs += _own_covariances(draws, scores, self.refitter.curvatures(eta))


class Simulation:
    """The refits at every level.

    Attributes
    ----------
    curve : Curve
        Their means.
    """

    def __init__(
        self, problem: Problem, size: ErrorSize, zeta: Floats, pairs: int, jackknife: bool = False
    ) -> None:
        self.problem, self.pairs, self.jackknife = problem, pairs, jackknife
        origin = np.zeros(len(problem.columns))
        if problem.design.intercept and problem.outcome is None:
            origin[0] = problem.naive[0]
        self.levels: list[_Level] = []
        for position, draws in remeasure(problem, size, zeta, pairs):
            if position == len(self.levels):
                guess = self.levels[-1].refitter.start if position else problem.naive
                self.levels.append(_Level(problem, guess, origin[0], jackknife))
            self.levels[position].add(draws)
        self._fits = [np.concatenate(level.fits) for level in self.levels]
        self._counts = [len(coefs) for coefs in self._fits]
        rows = np.array(self._counts) * problem.design.nobs
        self.curve = Curve(
            zeta,
            np.array([coefs.mean(axis=0) for coefs in self._fits]),
            np.array([level.gram for level in self.levels]) / rows[:, None, None],
            np.array([level.products for level in self.levels]) / rows[:, None],
            origin,
        )

    def covariance(self, fit: Polynomial | Rational) -> Floats | None:
        """Return the covariance of an extrapolated estimate, or None if it is not positive."""
        problem, influence = self.problem, self.problem.size.influence
        identity = np.eye(len(fit.coef))
        cov: Any = 0.0
        if influence is not None or not self.jackknife:
            rows = self._influence(fit)
            if self.jackknife:  # It takes D as given, so only D's share of the sandwich is added.
                cov -= problem.sandwich(rows, identity)
            if influence is not None:
                rows += influence @ self._error_effect(fit).T
            cov += problem.sandwich(rows, identity)
        if self.jackknife:
            # The mean of antithetic pairs is nearly exact, so it costs no degree of freedom.
            covs = [
                level.covs / len(coefs) - np.cov(coefs.T, bias=True)
                for level, coefs in zip(self.levels, self._fits, strict=True)
            ]
            cov += fit.covariance(np.array(covs))
        return cov if (cov.diagonal() > 0).all() else None

    def _influence(self, fit: Polynomial | Rational) -> Floats:
        """Return what each row adds to the estimate (Carroll et al. 1996)."""
        problem, curve = self.problem, self.curve
        grams = self._gram_rows(fit.coef - curve.origin)
        rows: Any = 0.0
        for position, (level, gram) in enumerate(zip(self.levels, grams, strict=True)):
            scale = 1 / (self._counts[position] * problem.design.nobs)
            coefs = spread_out(problem, level.scores) @ np.linalg.inv(level.curvature)
            products = coefs @ curve.grams[position] + spread_out(problem, scale * level.predictors)
            rows += fit.effect(position, coefs, products, gram)
        return rows - problem.weights @ rows / len(rows)

    def _gram_rows(self, vector: Floats) -> Iterable[Floats]:
        """Return, for each level, each row's share of the Gram matrix times a vector."""
        problem, nobs, levels = self.problem, self.problem.design.nobs, self.curve.levels
        if problem.design.mismeasured.nonlinear is None:
            loadings, own = problem.loadings, problem.exog * (problem.exog @ vector)[:, None] / nobs
            added = loadings.back(loadings.size.times(loadings.slopes(vector))) / nobs
            return (own + level * added for level in levels)
        sums: list[Any] = [0.0] * len(levels)
        for position, draws in remeasure(problem, problem.size, levels, self.pairs):
            sums[position] += draws.by_row(draws.predictors(vector))
        return (
            spread_out(problem, s / (c * nobs)) for s, c in zip(sums, self._counts, strict=True)
        )

    def _error_effect(self, fit: Polynomial | Rational) -> Floats:
        """Return the derivative of the estimate in the entries of D, from a few draws."""
        problem = self.problem
        quick = problem.with_options(replace(problem.options, covariance=False))
        pairs = min(max(_ROWS_FOR_EFFECT // problem.design.nobs, 1), self.pairs)

        def linearised(params: Floats) -> Floats:
            curve = Simulation(quick, problem.size.at(params), self.curve.levels, pairs).curve
            parts = zip(
                curve.coefs, curve.products, curve.grams @ (fit.coef - curve.origin), strict=True
            )
            return np.sum(
                [fit.effect(position, *part) for position, part in enumerate(parts)], axis=0
            )

        return error_effect(problem.size, linearised, _EFFECT_STEP)


def _total(problem: Problem, compact: Floats) -> Floats:
    """Return the weighted sum of `spread_out`."""
    weights = problem.weights
    return (compact[0] * weights) @ problem.exog + compact[1:] @ weights @ problem.mixing


def _own_covariances(draws: Draws, scores: Floats, curvatures: Floats) -> Floats:
    """Add up the covariance that each refit would report by itself."""
    problem, covs = draws.problem, []
    for draw, score in enumerate(scores):
        one = draws.one(draw)
        curvature = one.products(curvatures[draw, None])
        if problem.options.cov_type != "nonrobust":
            covs.append(problem.sandwich(spread_out(problem, one.by_row(score[None])), curvature))
            continue
        spare = len(score) - len(curvature)
        dispersion = score**2 @ problem.weights / spare if problem.family.has_dispersion else 1.0
        covs.append(dispersion * np.linalg.inv(curvature))
    return np.sum(np.array(covs), axis=0)
