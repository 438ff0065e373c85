"""The calibration model, and its choice of first stage."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

import numpy as np

from mepenal.design.design import Design
from mepenal.error_size.freedom import require_few_columns
from mepenal.error_size.loadings import rows_alike
from mepenal.error_size.size import ErrorSize
from mepenal.errors import ErrorModel, Validation
from mepenal.errors.composite import reference_in
from mepenal.estimators.calibration.density import KnownStage, MixtureStage
from mepenal.estimators.calibration.fit import best_fit
from mepenal.estimators.calibration.mean import CURVED_NODES
from mepenal.estimators.calibration.normal import (
    MOST_LAPLACE_ERRORS,
    BerksonStage,
    NormalStage,
    ValidationStage,
)
from mepenal.estimators.calibration.reference import ReferenceStage
from mepenal.estimators.calibration.stage import TrueValues
from mepenal.estimators.corrected.least_squares import CorrectedLeastSquares
from mepenal.estimators.cox.calibration import calibrate_cox
from mepenal.estimators.known.problem import Correction, ErrorProblem
from mepenal.estimators.known.readings import Readings
from mepenal.estimators.simex.extrapolation import Rational
from mepenal.estimators.simex.simulation import Simulation
from mepenal.exceptions import FAILURES, DataError, Note
from mepenal.fitting.estimator import Estimator
from mepenal.fitting.problem import Problem
from mepenal.linalg.arrays import Floats
from mepenal.models.corrected import distance_to_score
from mepenal.models.known_error import KnownErrorModel, check_choice
from mepenal.outcomes.families import Family
from mepenal.selection.options import Options

_METHODS = ("auto", "linear", "mixture", "kernel")
# The standard errors take a pass over the rows for each pair of variables.
_MOST_VARIABLES = 60
# These integrate an exponential of up to three conditional standard deviations to 1e-3.
_NODES = 12
# SIMEX is only a yardstick here, and its antithetic draws are precise.
_PAIRS_OF_DRAWS = 10
_DOUBT = (
    "This fit takes one law for all the true values, which may bias it here. {} assumes none, and "
    "the default errors add the distance to its estimate where it has one."
)


class Calibration(KnownErrorModel):
    """Regression calibration: fit the outcome's mean given the readings.

    A first stage estimates the law of the true values given the readings and the exact
    covariates. The outcome's mean is averaged over that law and fitted by quasi-likelihood.
    Standard errors include the first stage, and the error's size where that is estimated.
    With ``Validation`` it rakes instead, unless the rows are declared representative.

    Parameters
    ----------
    endog, exog, errors, intercept, weights, groups, offset, exposure, missing
        As in `CorrectedGLM`.
    family : str or statsmodels family, default "gaussian"
        ``"gaussian"``, ``"binomial"``, ``"poisson"``, ``"gamma"``, ``"probit"`` or ``"cox"``.
    method : {"auto", "linear", "mixture", "kernel"}, default "auto"
        The first stage. ``"linear"`` is the best linear predictor, with normal scatter round it.
        ``"mixture"`` and ``"kernel"`` estimate the density of one variable, as a normal mixture
        chosen by BIC or as weighted kernels. ``"auto"`` takes the first that applies of: the
        regression in the validation rows or on the references; the best linear predictor, if the
        mean is linear in the true values; for one variable, whichever of that and the mixture
        gives the outcome the lower deviance; normal true values.
    density : frozen continuous distribution of scipy.stats, optional
        The distribution of the one mismeasured variable's true values, if it is known.
    integrate : bool, default True
        False puts each column's conditional mean in the linear predictor. That is the textbook
        estimator, which is only approximate outside the Gaussian family.

    See Also
    --------
    mepenal.tweedie : The conditional expectations themselves.
    CorrectedGLM : Assumes nothing of the true values' distribution, and takes wide data.

    Notes
    -----
    The true values must be a linear function of the exact columns plus an independent term.
    `fit` also accepts `method`, `density` and `integrate`.

    Examples
    --------
    >>> from mepenal import Calibration, datasets, errors
    >>> known = errors.Reliability({"bmi": 0.8})
    >>> model = Calibration.from_formula("sbp ~ bmi + age", datasets.load_diabetes(), known)
    >>> print(f"{model.fit(penalty=None).params['bmi']:.2f}")
    0.51
    """

    settings: ClassVar[Mapping[str, Any]] = {"method": "auto", "density": None, "integrate": True}
    takes_references = takes_labels = integrates = True
    outside_steps = ()

    def check(self, design: Design, size: ErrorSize, options: Options) -> None:
        method, density, integrate = (options.settings[key] for key in Calibration.settings)
        check_choice(options.settings, "method", _METHODS)
        if not isinstance(integrate, bool | np.bool_):
            raise TypeError(f"integrate must be True or False, not {integrate!r}.")
        if density is not None and method != "auto":
            raise ValueError("A known density needs no method. Give density= or method=, not both.")
        if density is not None or method in ("mixture", "kernel"):
            if self.reference is not None:
                raise ValueError("References need no density. Leave out method= and density=.")
            if size.berkson:
                raise ValueError("Berkson error needs no density. Leave out method= and density=.")
            if (k := len(size.names)) > 1:
                raise ValueError(
                    f"A density is for one mismeasured variable, and there are {k}. "
                    "Leave out method= and density=."
                )
        check_integrable(design, size, self.family, method)

    def regresses_on_truth(self, options: Options) -> bool:
        default = options.settings["method"] == "auto" and options.settings["density"] is None
        validated = default and isinstance(self.errors, Validation)
        return validated or self.reference is not None or self.label_method is not None

    def allows_for_columns(self, problem: ErrorProblem) -> bool:
        size, settings = problem.size, problem.options.settings
        if not problem.family.linear or problem.curved or size.berkson:
            return problem.family.linear and not problem.curved
        # Only the best linear predictor does, for exact columns, if it shrinks all rows alike.
        require_few_columns(problem.design, len(problem.mixing))
        methods = ("linear",) if isinstance(self.errors, Validation) else ("linear", "auto")
        alike = rows_alike(problem.design, size)
        return alike and settings["method"] in methods and settings["density"] is None

    def correct(self, problem: Problem, size: ErrorSize) -> Estimator:
        design = problem.design
        straight = design.mismeasured.modifiers and not design.curved_terms
        if not (self.family.linear and straight and self._assumes_a_law(problem, size)):
            return super().correct(problem, size)
        estimator = CorrectedLeastSquares(problem, size, self.measure)
        estimator.details.facts["Calibration"] = "best linear predictor of each column"
        return estimator

    def solve(self, problem: ErrorProblem) -> Correction:
        found = calibrate(problem, self.errors)
        wanted = problem.options.covariance and problem.whole.sampling.adjusts
        if wanted and self._assumes_a_law(problem.whole, problem.size) and _is_doubtful(problem):
            found.bias = partial(_misfit, problem, found.coef)
            other = "SIMEX" if problem.curved else "CorrectedGLM"
            found.details.notes.append(Note(_DOUBT.format(other)))
        return found

    def _assumes_a_law(self, problem: Problem, size: ErrorSize) -> bool:
        """Whether the default would deduce one law for all the true values from their readings."""
        settings = problem.options.settings
        default = all(settings[key] == value for key, value in Calibration.settings.items())
        return default and not (size.berkson or self.regresses_on_truth(problem.options))


def _is_doubtful(problem: ErrorProblem) -> bool:
    """Whether the law may be wrong and matters, as it does to products, curves and log links."""
    design, family = problem.design, problem.family
    if not len(problem.variables) or (family.survival and problem.curved):
        return False
    modified = not design.mismeasured.modifiers.keys().isdisjoint(problem.columns.tolist())
    if modified or (family.counts and design.offset is not None):
        return True
    if (family.linear or family.binary) and not problem.curved:
        return False
    readings = Readings(problem)  # The mixture fits the shape of one variable alone.
    return readings.uneven or (len(problem.variables) > 1 and readings.non_normal)


def _misfit(problem: ErrorProblem, coef: Floats) -> Floats:
    """Return, as a column, the distance to an estimate that assumes no law, if there is one."""
    with suppress(*FAILURES, ValueError):
        if not problem.curved:
            return distance_to_score(problem, coef)
        curve = Simulation(problem, np.linspace(0, 2, 5), _PAIRS_OF_DRAWS, False).curve
        return (Rational(curve, problem.family.binary).coef - coef)[:, None]
    return np.empty((len(coef), 0))


def check_integrable(design: Design, size: ErrorSize, family: Family, method: str) -> None:
    """Refuse more variables than can be integrated over."""
    k, curved = len(size.names), design.curved_terms
    if k > _MOST_VARIABLES:
        raise DataError(
            f"Calibration takes at most {_MOST_VARIABLES} mismeasured variables, and there "
            f"are {k}. Use CorrectedGLM."
        )
    if curved and k not in CURVED_NODES:
        raise ValueError(
            f"With a nonlinear term such as {curved[0]}, Calibration takes at most "
            f"{max(CURVED_NODES)} mismeasured variables. Use SIMEX."
        )
    nonlinear = curved or not family.linear
    if nonlinear and size.dist == "laplace" and method == "auto" and k > MOST_LAPLACE_ERRORS:
        raise ValueError(
            f"Calibration integrates over at most {MOST_LAPLACE_ERRORS} independent Laplace "
            "errors. method='linear' takes them as normal, which is approximate."
        )


def calibrate(problem: ErrorProblem, errors: ErrorModel) -> Correction:
    """Fit the outcome after the first stage that the settings and the error call for."""
    if problem.family.survival:
        return calibrate_cox(problem, partial(_first_stage, errors))
    gaussian = problem.family.linear
    integrate = bool(problem.options.settings["integrate"] and not gaussian)
    integrate &= len(problem.variables) > 0
    stage = _first_stage(errors, Readings(problem), integrate)
    how = "" if gaussian else ", integrated" if integrate else ", plugged in"
    stages = [stage]
    automatic = problem.options.settings["method"] == "auto"
    if automatic and isinstance(stage, MixtureStage) and stage.components > 1:
        stages.append(NormalStage(stage.readings))
    best, solution = best_fit(stages, integrate)
    solution.details.facts["Calibration"] = best.label + how
    solution.details.notes += best.review(solution.coef)
    return solution


def _first_stage(errors: ErrorModel, readings: Readings, integrate: bool) -> TrueValues:
    problem, size, curved = readings.problem, readings.size, readings.problem.curved
    method, density = (problem.options.settings[key] for key in ("method", "density"))
    # Where the mean is linear in the true values, their law matters no further.
    shape_matters = method == "auto" and (curved or integrate)
    laplace = shape_matters and size.dist != "normal"
    nodes = CURVED_NODES[1] if curved else _NODES if integrate else 1
    if (reference := reference_in(errors)) and not reference.readings.keys().isdisjoint(size.names):
        return ReferenceStage(readings, reference)
    if size.berkson:
        return BerksonStage(readings, laplace)
    if method == "linear" or not len(size.names):
        return NormalStage(readings)
    if isinstance(errors, Validation) and method == "auto" and density is None:
        truth = [problem.design.extra[errors.truth[name]] for name in size.names]
        return ValidationStage(readings, np.array(truth))
    if not size.params.any():
        return NormalStage(readings)
    if density is not None:
        return KnownStage(readings, nodes, density)
    if method != "auto" or (shape_matters and len(size.names) == 1):
        stage = MixtureStage(readings, nodes, kernel=method == "kernel")
        if stage.components > 1 or size.dist != "normal":
            return stage
    return NormalStage(readings, laplace)
