"""The SIMEX model, and its choice of extrapolant."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from mepenal.core.arrays import Floats
from mepenal.core.estimate import Note
from mepenal.core.options import Options
from mepenal.design.design import Design
from mepenal.exceptions import UnstableEstimateWarning
from mepenal.models.known.base import KnownErrorModel, check_choice
from mepenal.models.known.problem import Problem, Solution
from mepenal.models.known.simex.extrapolation import Curve, Polynomial, Rational
from mepenal.models.known.simex.simulation import Simulation
from mepenal.models.known.size import ErrorSize

_DEGREES = {"linear": 1, "quadratic": 2}
_MOST_DRAWS, _MOST_LEVELS = 100_000, 100
_PLOTTED = 61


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
    0.51
    """

    settings: ClassVar[Mapping[str, Any]] = {
        "extrapolant": "rational",
        "zeta": (0.5, 1.0, 1.5, 2.0),
        "draws": 100,
        "cov_method": None,
    }
    model_based = classical = True

    def check(self, design: Design, size: ErrorSize, options: Options) -> None:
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

    def allows_for_columns(self, problem: Problem) -> bool:
        return problem.outcome is not None

    def solve(self, problem: Problem) -> Solution:
        options, levels = problem.options, _levels(problem.options)
        name, draws = options.settings["extrapolant"], options.settings["draws"]
        jackknife = options.settings["cov_method"] == "jackknife" or options.cov_type == "nonrobust"
        simulation = Simulation(problem, levels, draws // 2, jackknife)
        fit, name, doubt = _extrapolate(simulation.curve, name, problem.family.name == "binomial")
        solution = Solution(fit.coef, notes=[Note(doubt, UnstableEstimateWarning)] if doubt else [])
        if problem.outcome is not None:
            solution.dispersion = problem.mean_square(problem.naive)
        grid = np.linspace(-1, levels[-1], _PLOTTED)
        solution.extras = {
            "simex_zeta": levels,
            "simex_params": problem.params(simulation.curve.coefs),
            "simex_grid": grid,
            "simex_curve": problem.params(fit.at(grid)),
        }
        solution.facts["SIMEX"] = f"{name}, {draws} draws" + (", jackknife" if jackknife else "")
        if options.covariance:
            solution.cov = simulation.covariance(fit)
        return solution


def _extrapolate(
    curve: Curve, name: str, binary: bool
) -> tuple[Polynomial | Rational, str, str | None]:
    """Return the fitted extrapolant, its name, and any reason to doubt it."""
    if name != "rational":
        return Polynomial(curve, _DEGREES[name]), name, None
    doubt = "The rational extrapolant has a pole too near zero error, so "
    try:
        fit = Rational(curve, binary)
    except np.linalg.LinAlgError:
        doubt += "the quadratic one is used, which corrects too little."
        return Polynomial(curve, 2), "quadratic", doubt
    doubt += "it is held at a distance. More draws may help; the estimate may correct too little."
    return fit, name, doubt if fit.held else None


def _levels(options: Options) -> Floats:
    return np.union1d(0.0, np.asarray(options.settings["zeta"], dtype=float))
