"""The corrected model, and its choice of method."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from mepenal.design.design import Design
from mepenal.error_size.checks import refuse_curved
from mepenal.error_size.loadings import rows_alike
from mepenal.error_size.size import ErrorSize
from mepenal.estimators.corrected import scores
from mepenal.estimators.corrected.least_squares import CorrectedLeastSquares
from mepenal.estimators.corrected.semiparametric import POSITED, solve_semiparametric
from mepenal.estimators.cox.scores import solve_cox_score
from mepenal.estimators.known.problem import Correction, ErrorProblem
from mepenal.estimators.known.roots import solve_score
from mepenal.fitting.estimator import Estimator
from mepenal.fitting.problem import Problem
from mepenal.linalg.arrays import Floats
from mepenal.models.known_error import KnownErrorModel, check_choice
from mepenal.outcomes.families import Family
from mepenal.selection.options import Options

# What the summary calls each method, and the families (or, for binary outcomes, links) it serves.
_METHODS = {
    "least_squares": ("corrected least squares", ("gaussian",)),
    "corrected_score": ("corrected score", ("gaussian", "poisson", "gamma", "cox")),
    "conditional_score": ("conditional score", ("gaussian", "logit", "cox")),
    "semiparametric": ("semiparametric score", ("logit", "probit")),
}


class CorrectedGLM(KnownErrorModel):
    """A generalised linear model whose equations are corrected for classical error.

    Every method is consistent whatever the distribution of the true values. With ``Validation`` it
    rakes, and with ``Misclassified`` it corrects wrong labels; neither takes a `method`.

    Parameters
    ----------
    endog : array-like
        The outcome.
    exog : array-like
        The regressors as measured, with any further columns that `errors` names. The columns of
        a plain array are named x1, x2 and so on.
    errors : ErrorModel
        An object from `mepenal.errors`.
    family : str or statsmodels family, default "gaussian"
        ``"gaussian"``, ``"binomial"``, ``"poisson"``, ``"gamma"`` or ``"cox"``.
    intercept : bool, default True
        Whether to fit one.
    weights, groups, offset, exposure : array-like, optional
        Sampling weights, cluster labels, an offset, and an exposure whose log is one.
    missing : {"drop", "raise"}
        What to do with incomplete rows.
    method : str, optional
        The default is the first of these that applies.

        ``"least_squares"``
            Gaussian outcomes (Fuller 1987). It takes more columns than rows.
        ``"corrected_score"``
            Poisson and gamma outcomes, and Cox models with Laplace errors (Nakamura 1990).
        ``"conditional_score"``
            Logistic, Cox or Gaussian outcomes with normal errors (Stefanski and Carroll 1987).
        ``"semiparametric"``
            Binary outcomes with one mismeasured variable, in any terms and with any of the laws
            of error (Tsiatis and Ma 2004).
    posited : {"normal", "uniform"}
        The semiparametric score's guess at the distribution of the true values. A wrong guess
        costs only precision.

    See Also
    --------
    SIMEX, Calibration : For any family and any terms.

    Notes
    -----
    `fit` also accepts `method` and `posited`.

    Examples
    --------
    >>> from mepenal import CorrectedGLM, datasets, errors
    >>> twice = errors.Replicates({"pressure": ["dbp", "dbp2"]})
    >>> model = CorrectedGLM.from_formula("chol ~ pressure + age", datasets.load_diabetes(), twice)
    >>> print(f"{model.fit(penalty=None).params['pressure']:.2f}")
    0.60
    """

    settings: ClassVar[Mapping[str, Any]] = {"method": None, "posited": "normal"}
    model_based = classical = True
    partitioned = takes_labels = True

    @property
    def can_absorb(self) -> bool:
        return self.family.linear

    def check(self, design: Design, size: ErrorSize, options: Options) -> None:
        check_choice(options.settings, "method", (None, *_METHODS))
        check_choice(options.settings, "posited", tuple(POSITED))
        method = self._method(design, size, options)
        if design.absorbed is not None and method != "least_squares":
            raise ValueError("absorb= needs corrected least squares. Leave out method=.")
        check_method(design, size, self.family, method)
        modelled = method == "least_squares" and rows_alike(design, size)
        modelled |= method == "conditional_score" and self.family.link == "logit"
        if not modelled:
            label = _METHODS[method][0]
            reason = f"Here the variance of this method ({label}) depends on the true values"
            options.sampling(design).require_robust(reason)

    def correct(self, problem: Problem, size: ErrorSize) -> Estimator:
        method = self._method(problem.design, size, problem.options)
        if method == "least_squares":
            estimator: Estimator = CorrectedLeastSquares(problem, size, self.measure)
        else:
            problem.design.require_rows(f"The {_METHODS[method][0]}")
            estimator = super().correct(problem, size)
        estimator.details.facts["Method"] = _METHODS[method][0]
        return estimator

    def needs_full_fit(self, problem: Problem, size: ErrorSize) -> bool:
        method = self._method(problem.design, size, problem.options)
        return method != "least_squares" or problem.options.penalty is None

    def solve(self, problem: ErrorProblem) -> Correction:
        method = self._method(problem.design, problem.size, problem.options)
        return solve_by(problem, method, problem.options.settings["posited"])

    def _method(self, design: Design, size: ErrorSize, options: Options) -> str:
        return choose_method(design, size, self.family, options.settings["method"])


def choose_method(design: Design, size: ErrorSize, family: Family, method: str | None) -> str:
    """Return the method that a user names, or else the first that applies."""
    normal = size.dist == "normal"
    coincides = method == "conditional_score" and normal and rows_alike(design, size)
    if family.linear and (method in (None, "corrected_score") or coincides):
        return "least_squares"
    if method is not None:
        return method
    if family.binary:
        plain = family.link == "logit" and normal and not design.curved_terms
        return "conditional_score" if plain else "semiparametric"
    return "conditional_score" if family.survival and normal else "corrected_score"


def check_method(design: Design, size: ErrorSize, family: Family, method: str) -> None:
    """Refuse a family, terms or an error that a method cannot correct."""
    (label, kinds), kind = _METHODS[method], family.link if family.binary else family.name
    if kind not in kinds:
        raise ValueError(
            f"{method!r} is for {' or '.join(kinds)} models, and this one is {kind}. "
            "Leave out method=."
        )
    if method != "semiparametric":
        refuse_curved(design, f"This method ({label})")
    elif len(size.names) > 1:
        raise ValueError(
            "With a probit link, Laplace errors or nonlinear terms, a binary outcome needs the "
            f"semiparametric score. It takes one mismeasured variable, not {len(size.names)}. "
            "Use SIMEX or Calibration."
        )
    if method == "conditional_score" and size.dist != "normal":
        raise ValueError("The conditional score needs normal errors. Leave out method=.")


def solve_by(problem: ErrorProblem, method: str, posited: str = "normal") -> Correction:
    """Solve the equations of any method but least squares."""
    if problem.family.linear:
        return scores.solve_gaussian_conditional(problem)
    if problem.family.survival:
        return solve_cox_score(problem, method == "conditional_score")
    if method == "semiparametric":
        return solve_semiparametric(problem, posited)
    score = scores.corrected_score if method == "corrected_score" else scores.conditional_score
    return solve_score(partial(score, problem), _METHODS[method][0], problem)


def distance_to_score(problem: ErrorProblem, coef: Floats) -> Floats:
    """Return, as a column, the move to the default score's estimate, or raise a `ValueError`."""
    design, size, family = problem.design, problem.size, problem.family
    check_method(design, size, family, method := choose_method(design, size, family, None))
    return (solve_by(unchecked(problem, coef), method).coef - coef)[:, None]


def unchecked(problem: ErrorProblem, start: Floats, **changes: Any) -> ErrorProblem:
    """Return the problem of a fit whose coefficients alone are wanted, under other options."""
    options = replace(problem.options, covariance=False, **changes)
    return replace(problem, whole=replace(problem.whole, options=options), start=start)
