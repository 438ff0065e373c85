"""Simulation and extrapolation."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.core.estimate import Note
from mepenal.core.options import Options
from mepenal.design.design import Design
from mepenal.exceptions import UnstableEstimateWarning
from mepenal.models.known.base import KnownErrorModel, check_choice, refuse_berkson
from mepenal.models.known.extrapolation import Curve, Polynomial, Rational
from mepenal.models.known.problem import Problem, Solution, error_effect
from mepenal.models.known.remeasure import Draws, Refitter, remeasure, spread_out
from mepenal.models.known.size import ErrorSize

_DEGREES = {"linear": 1, "quadratic": 2}
_MOST_DRAWS, _MOST_LEVELS = 100_000, 100
_PLOTTED = 61
# The effect of D is found from about this many remeasured rows, and a change of this share.
_ROWS_FOR_EFFECT, _EFFECT_STEP = 20_000, 0.05


class SIMEX(KnownErrorModel):
    """Correction by simulation and extrapolation (Cook and Stefanski 1994).

    The model is refitted with more and more error added, and the trend is followed back to no
    error. It serves every family and any terms, and is exact for a linear model.

    Parameters
    ----------
    endog, exog, errors, family, intercept, weights, groups, offset, exposure, missing
        As in `CorrectedGLM`.
    extrapolant : {"rational", "quadratic", "linear"}, default "rational"
        The quadratic one is the default of R's simex, and leaves half the bias at a reliability
        of 0.5.
    zeta : sequence of float, default (0.5, 1, 1.5, 2)
        The multiples of the error's covariance to add.
    draws : int, default 100
        The number of refits at each, in antithetic pairs.
    cov_method : {"asymptotic", "jackknife"}, optional
        The default is the asymptotic covariance (Carroll et al. 1996), unless `cov_type` is
        ``"nonrobust"``. The jackknife (Stefanski and Cook 1995) extrapolates the refits' own
        covariances, and needs many more draws.

    See Also
    --------
    CorrectedGLM : Consistent, and quicker, where it applies.

    Notes
    -----
    `fit` also accepts `extrapolant`, `zeta`, `draws` and `cov_method`; its `rng` seeds the
    draws. ``results.plot_simex()`` shows the curve.

    Examples
    --------
    >>> from mepenal import SIMEX, datasets, errors
    >>> known = errors.Reliability({"bmi": 0.8})
    >>> model = SIMEX.from_formula("sbp ~ bmi + age", datasets.load_diabetes(), known)
    >>> print(f"{model.fit(penalty=None).params['bmi']:.2f}")
    0.00
    """

    settings: ClassVar[Mapping[str, Any]] = {
        "extrapolant": "rational",
        "zeta": (0.5, 1.0, 1.5, 2.0),
        "draws": 100,
        "cov_method": None,
    }
    model_based = True

    def check(self, design: Design, size: ErrorSize, options: Options) -> None:
        refuse_berkson(size)
        settings = options.settings
        check_choice(settings, "extrapolant", ("rational", *_DEGREES))
        check_choice(settings, "cov_method", (None, "asymptotic", "jackknife"))
        if settings["cov_method"] == "asymptotic" and options.cov_type == "nonrobust":
            raise ValueError("The asymptotic covariance is a sandwich. Use cov_type='HC0'.")
        draws, levels = settings["draws"], _levels(options)
        if not isinstance(draws, int | np.integer) or draws % 2 or not 4 <= draws <= _MOST_DRAWS:
            raise ValueError(f"draws must be an even number from 4 to {_MOST_DRAWS:,}: {draws!r}")
        fewest = 1 if settings["extrapolant"] == "linear" else 2
        if not (fewest < len(levels) <= _MOST_LEVELS and levels[0] == 0 and levels[-1] < np.inf):
            raise ValueError(f"zeta must hold from {fewest} to {_MOST_LEVELS} positive numbers.")

    def solve(self, problem: Problem) -> Solution:
        options = problem.options
        name, pairs = options.settings["extrapolant"], options.settings["draws"] // 2
        jackknife = options.settings["cov_method"] == "jackknife" or options.cov_type == "nonrobust"
        simulation = Simulation(problem, problem.size, pairs, jackknife and options.covariance)
        curve, notes = simulation.curve, []
        fit: Polynomial | Rational
        try:
            rational = name == "rational"
            fit = (
                Rational(curve, problem.design.intercept)
                if rational
                else Polynomial(curve, _DEGREES[name])
            )
        except np.linalg.LinAlgError:
            name, fit = "quadratic", Polynomial(curve, 2)
            text = (
                "The rational extrapolant has a pole before the error reaches zero, so the "
                "quadratic one is used, which corrects too little."
            )
            notes.append(Note(text, UnstableEstimateWarning))
        grid = np.linspace(-1, curve.levels[-1], _PLOTTED)
        solution = Solution(fit.coef, dispersion=simulation.dispersion, notes=notes)
        solution.facts["SIMEX"] = f"{name} extrapolant, {2 * pairs} draws"
        solution.extras = {
            "simex_zeta": curve.levels,
            "simex_params": problem.params(curve.coefs),
            "simex_grid": grid,
            "simex_curve": problem.params(fit.at(grid)),
        }
        if options.covariance:
            solution.cov = simulation.covariance(fit)
            solution.facts["SIMEX"] += ", jackknife" if jackknife else ""
        return solution


class Simulation:
    """The refits at every level, and the sums that their covariance needs.

    Attributes
    ----------
    curve : Curve
        Their means.
    dispersion : float
        The naive residual variance in the Gaussian family, and otherwise 1.
    """

    def __init__(
        self, problem: Problem, size: ErrorSize, pairs: int, jackknife: bool = False
    ) -> None:
        self.problem, self.pairs, self.levels = problem, pairs, _levels(problem.options)
        count, p, nobs = len(self.levels), len(problem.columns), problem.design.nobs
        refitters = [Refitter(problem) for _ in self.levels]
        fits: list[list[Floats]] = [[] for _ in self.levels]
        grams, self._curvatures, self._covs = np.zeros((3, count, p, p))
        self._scores: list[Any] = [0.0] * count
        self._jackknife = jackknife
        for level, draws in remeasure(problem, size, self.levels, pairs):
            refitter = refitters[level]
            guess = fits[level - 1][0][0] if level else problem.naive
            coefs, eta, scores = refitter.fit(draws, guess)
            fits[level].append(coefs)
            grams[level] += draws.products(problem.weights) / nobs
            if problem.options.covariance:
                self._curvatures[level] += draws.products(refitter.curvatures(eta))
                self._scores[level] += draws.by_row(scores)
            if jackknife:
                self._covs[level] += _own_covariances(draws, scores, refitter.curvatures(eta))
            if not level:
                gaussian = problem.outcome is not None
                self.dispersion = (
                    float(scores[0] ** 2 @ problem.weights / nobs) if gaussian else 1.0
                )
        self._fits = [np.concatenate(coefs) for coefs in fits]
        self._counts = np.array([len(coefs) for coefs in self._fits])
        means = np.array([coefs.mean(axis=0) for coefs in self._fits])
        self.curve = Curve(self.levels, means, grams / self._counts[:, None, None])

    def covariance(self, fit: Polynomial | Rational) -> Floats | None:
        """Return the covariance of an extrapolated estimate."""
        problem, size = self.problem, self.problem.size
        identity = np.eye(len(fit.coef))
        cov = 0.0
        if size.influence is not None or not self._jackknife:
            rows = self._influence(fit)
            if self._jackknife:  # It takes D as given, so only D's share of the sandwich is added.
                cov = -problem.sandwich(rows, identity)
            if size.influence is not None:
                rows += size.influence @ self._error_effect(fit).T
            cov = cov + problem.sandwich(rows, identity)
        if self._jackknife:
            # The mean of an antithetic pair is nearly exact, so the divisor is the count.
            between = [np.atleast_2d(np.cov(coefs.T, bias=True)) for coefs in self._fits]
            cov = cov + fit.covariance(self._covs / self._counts[:, None, None] - np.array(between))
        return cov if (np.diagonal(cov) > 0).all() else None

    def _influence(self, fit: Polynomial | Rational) -> Floats:
        """Return what each row adds to the estimate."""
        problem = self.problem
        sums: list[Any] = [0.0] * len(self.levels)
        vectors = [fit.vectors(level) for level in range(len(self.levels))]
        if vectors[0]:
            for level, draws in remeasure(problem, problem.size, self.levels, self.pairs):
                sums[level] += np.array([draws.by_row(draws.predictors(v)) for v in vectors[level]])
        total = 0.0
        for level, count in enumerate(self._counts):
            rows = spread_out(problem, self._scores[level]) @ np.linalg.inv(self._curvatures[level])
            scale = count * problem.design.nobs
            products = (
                [spread_out(problem, part / scale) for part in sums[level]] if vectors[0] else []
            )
            total = total + fit.effect(level, rows, products)
        return total - problem.weights @ total / len(total)

    def _error_effect(self, fit: Polynomial | Rational) -> Floats:
        """Return the derivative of the estimate in the entries of D, from a few draws."""
        problem = self.problem
        quick = problem.with_options(replace(problem.options, covariance=False))
        pairs = min(max(_ROWS_FOR_EFFECT // problem.design.nobs, 1), self.pairs)

        def linearised(params: Floats) -> Floats:
            curve = Simulation(quick, problem.size.at(params), pairs).curve
            return sum(
                fit.effect(
                    level, curve.coefs[level], [curve.grams[level] @ v for v in fit.vectors(level)]
                )
                for level in range(len(self.levels))
            )

        return error_effect(problem.size, linearised, _EFFECT_STEP)


def _own_covariances(draws: Draws, scores: Floats, curvatures: Floats) -> Floats:
    """Add up the covariance that each refit would report by itself."""
    problem, total = draws.problem, 0.0
    for draw, score in enumerate(scores):
        one = draws.one(draw)
        curvature = one.products(curvatures[draw])
        if problem.options.cov_type != "nonrobust":
            total += problem.sandwich(spread_out(problem, one.by_row(score[None])), curvature)
            continue
        spare = len(score) - len(curvature)
        dispersion = score**2 @ problem.weights / spare if problem.family.has_dispersion else 1.0
        total += dispersion * np.linalg.inv(curvature)
    return total


def _levels(options: Options) -> Floats:
    return np.union1d(0.0, np.asarray(options.settings["zeta"], dtype=float))
