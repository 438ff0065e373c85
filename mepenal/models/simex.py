"""The SIMEX model, and its choice of extrapolant."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

import numpy as np

from mepenal.design.design import Design
from mepenal.error_size.size import ErrorSize
from mepenal.errors import ErrorModel
from mepenal.estimators.cox.baseline import Inflation
from mepenal.estimators.cox.simex import CoxSimulation
from mepenal.estimators.known.problem import Correction, ErrorProblem
from mepenal.estimators.simex.extrapolation import Polynomial, Rational, Refitted
from mepenal.estimators.simex.simulation import Simulation
from mepenal.exceptions import EstimationError
from mepenal.fitting.estimate import Details, SimexCurve
from mepenal.linalg.arrays import Floats
from mepenal.models.calibration import Calibration, calibrate, check_integrable
from mepenal.models.corrected import distance_to_score, unchecked
from mepenal.models.known_error import KnownErrorModel, check_choice
from mepenal.outcomes.families import Family
from mepenal.selection.options import Options
from mepenal.variance.covariance import NoCovariance

_DEGREES = {"linear": 1, "quadratic": 2}
_MOST_DRAWS, _MOST_LEVELS = 100_000, 100
_PLOTTED = 61


class SIMEX(KnownErrorModel):
    """Correction by simulation and extrapolation (Cook and Stefanski 1994).

    The model is refitted with more and more error added, and the trend is followed back to no
    error. It serves every family and any terms, and is exact for a linear model. In other
    models, the default standard errors include the distance to a consistent estimate or, if
    there is none, to the quadratic extrapolant.

    Parameters
    ----------
    endog, exog, errors, family, intercept, weights, groups, offset, exposure, missing
        As in `CorrectedGLM`.
    extrapolant : {"rational", "quadratic", "linear"}, default "rational"
        The quadratic one is the default of R's simex, and leaves half the bias at a reliability
        of 0.5.
    zeta : sequence of float, optional
        The multiples of the error's covariance to add: 0.5, 1, 1.5 and 2, or for Cox a quarter.
    draws : int, default 100
        The number of refits at each, in antithetic pairs.
    cov_method : {"asymptotic", "jackknife"}, optional
        The default is the asymptotic covariance (Carroll et al. 1996), unless the errors are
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
        "zeta": None,
        "draws": 100,
        "cov_method": None,
    }
    model_based = classical = True

    def check(self, design: Design, size: ErrorSize, options: Options) -> None:
        settings = options.settings
        check_choice(settings, "extrapolant", ("rational", *_DEGREES))
        check_choice(settings, "cov_method", (None, "asymptotic", "jackknife"))
        if settings["cov_method"] == "asymptotic":
            options.sampling(design).require_robust("The asymptotic covariance is a sandwich")
        draws, levels = settings["draws"], _levels(options, self.family)
        if not isinstance(draws, int | np.integer) or draws % 2 or not 4 <= draws <= _MOST_DRAWS:
            raise ValueError(f"draws must be an even number from 4 to {_MOST_DRAWS:,}: {draws!r}")
        fewest = 1 if settings["extrapolant"] == "linear" else 2
        if not (fewest < len(levels) <= _MOST_LEVELS and levels[0] == 0 and levels[-1] < np.inf):
            raise ValueError(f"zeta must hold from {fewest} to {_MOST_LEVELS} positive numbers.")

    def allows_for_columns(self, problem: ErrorProblem) -> bool:
        return problem.family.linear

    def solve(self, problem: ErrorProblem) -> Correction:
        options, levels = problem.options, _levels(problem.options, self.family)
        name, draws = options.settings["extrapolant"], options.settings["draws"]
        jackknife = (
            options.settings["cov_method"] == "jackknife" or problem.whole.sampling.model_based
        )
        simulation = (CoxSimulation if problem.family.survival else Simulation)(
            problem, levels, draws // 2, jackknife
        )
        fit = _extrapolate(problem, simulation.curve, name)
        grid, coefs = np.linspace(-1, levels[-1], _PLOTTED), simulation.curve.coefs
        details = Details(
            {"SIMEX": f"{name}, {draws} draws" + (", jackknife" if jackknife else "")},
            simex=SimexCurve(levels, problem.params(coefs), grid, problem.params(fit.at(grid))),
            risk=Inflation.of_error(problem, fit.coef) if problem.family.survival else None,
        )
        found = Correction(
            fit.coef, partial(simulation.equations, fit), problem.dispersion, details
        )
        if name == "rational" and not jackknife and (problem.curved or not problem.family.linear):
            found.bias = partial(_shortfall, problem, self.errors, fit)
        return found


def _shortfall(problem: ErrorProblem, errors: ErrorModel, fit: Polynomial | Rational) -> Floats:
    """Return the distance to a consistent estimate, which stands for the extrapolant's bias.

    Added in quadrature, it keeps the coverage however large that bias is. Calibration serves
    where no score applies or has a root. If that fails too, the yardstick is the quadratic
    extrapolant, which errs further than this one.
    """
    design, size, family, coef = problem.design, problem.size, problem.family, fit.coef
    with suppress(ValueError):
        return distance_to_score(problem, coef)
    with suppress(ValueError):
        check_integrable(design, size, family, "auto")
        same = unchecked(problem, coef, settings=Calibration.settings)
        return (calibrate(same, errors).coef - coef)[:, None]
    if family.survival:  # Its levels lie so close that the two extrapolants can err alike.
        raise NoCovariance(
            "no consistent estimate shows how far this Cox model's extrapolant errs. Try terms "
            "that CorrectedGLM can fit; cov_type='HC0' takes the extrapolant as exact"
        )
    return (Polynomial(fit.curve, 2).coef - coef)[:, None]


def _extrapolate(problem: ErrorProblem, curve: Refitted, name: str) -> Polynomial | Rational:
    if name != "rational":
        return Polynomial(curve, _DEGREES[name])
    with suppress(np.linalg.LinAlgError):
        fit = Rational(curve, problem.family.binary)
        if not (fit.held and problem.options.covariance):  # A resample is not refused for it.
            return fit
    raise EstimationError(
        "The refits' curve has a pole at or near zero error, so it gives no estimate there: the "
        "error is too large for these terms and rows. Check its size, fit fewer terms, or use "
        "Calibration. extrapolant='quadratic' gives a partial correction."
    )


def _levels(options: Options, family: Family) -> Floats:
    if (zeta := options.settings["zeta"]) is None:
        # A Cox model's curve is rational only nearby: levels up to 2 overcorrect by as much as 9%.
        return np.linspace(0, 0.5 if family.survival else 2, 5)
    return np.union1d(0.0, np.asarray(zeta, dtype=float))
