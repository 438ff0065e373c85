"""The corrected model, and its choice of method."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

from mepenal.core.estimate import Estimate
from mepenal.core.options import Options
from mepenal.design.design import Design
from mepenal.models.known.base import KnownErrorModel, check_choice, refuse_curved
from mepenal.models.known.corrected import scores
from mepenal.models.known.corrected.least_squares import least_squares_estimate
from mepenal.models.known.corrected.semiparametric import POSITED, solve_semiparametric
from mepenal.models.known.loadings import curved_terms
from mepenal.models.known.problem import Problem, Solution
from mepenal.models.known.roots import solve_score
from mepenal.models.known.size import ErrorSize
from mepenal.models.regression import Regression

# What the summary calls each method, and the families (or, for binary outcomes, links) it serves.
_METHODS = {
    "least_squares": ("corrected least squares", ("gaussian",)),
    "corrected_score": ("corrected score", ("gaussian", "poisson", "gamma")),
    "conditional_score": ("conditional score", ("gaussian", "logit")),
    "semiparametric": ("semiparametric score", ("logit", "probit")),
}


class CorrectedGLM(KnownErrorModel):
    """A generalised linear model whose equations are corrected for classical error.

    Every method is consistent whatever the distribution of the true values.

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
        ``"gaussian"``, ``"binomial"``, ``"poisson"`` or ``"gamma"``.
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
            Poisson and gamma outcomes (Nakamura 1990).
        ``"conditional_score"``
            Logistic or Gaussian outcomes with normal errors (Stefanski and Carroll 1987).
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
    0.61
    """

    settings: ClassVar[Mapping[str, Any]] = {"method": None, "posited": "normal"}
    model_based = classical = True
    partitioned = True

    def check(self, design: Design, size: ErrorSize, options: Options) -> None:
        check_choice(options.settings, "method", (None, *_METHODS))
        check_choice(options.settings, "posited", tuple(POSITED))
        method = self._method(design, size, options)
        label, kinds = _METHODS[method]
        if self._kind not in kinds:
            raise ValueError(
                f"{method!r} is for {' or '.join(kinds)} models, and this one is {self._kind}. "
                "Leave out method=."
            )
        if method != "semiparametric":
            refuse_curved(design, size, f"This method ({label})")
        elif len(size.names) > 1:
            raise ValueError(
                "With a probit link, Laplace errors or nonlinear terms, a binary outcome needs the "
                f"semiparametric score. It takes one mismeasured variable, not {len(size.names)}. "
                "Use SIMEX or Calibration."
            )
        if method == "conditional_score" and size.dist != "normal":
            raise ValueError("The conditional score needs normal errors. Leave out method=.")
        modelled = method == "least_squares" and _alike(design, size)
        modelled |= method == "conditional_score" and self._kind == "logit"
        if options.cov_type == "nonrobust" and not modelled:
            raise ValueError(
                f"Here the variance of this method ({label}) depends on the true values, so it has "
                "no model-based covariance. Use cov_type='HC0'."
            )

    def correct(self, regression: Regression, size: ErrorSize) -> Estimate:
        method = self._method(regression.design, size, regression.options)
        if method == "least_squares":
            estimate = least_squares_estimate(regression, size, self.measure)
        else:
            regression.design.require_rows(f"The {_METHODS[method][0]}")
            estimate = super().correct(regression, size)
        estimate.facts["Method"] = _METHODS[method][0]
        return estimate

    def needs_full_fit(self, regression: Regression, size: ErrorSize) -> bool:
        method = self._method(regression.design, size, regression.options)
        return method != "least_squares" or regression.options.penalty is None

    def solve(self, problem: Problem) -> Solution:
        method = self._method(problem.design, problem.size, problem.options)
        if problem.outcome is not None:
            return scores.solve_gaussian_conditional(problem)
        if method == "semiparametric":
            return solve_semiparametric(problem)
        score = scores.corrected_score if method == "corrected_score" else scores.conditional_score
        start = problem.calibrated if problem.start is None else problem.start
        path = problem.naive, problem.attenuation, start
        return solve_score(partial(score, problem), _METHODS[method][0], problem, *path)

    @property
    def _kind(self) -> str:
        return self.family.link if self.family.name == "binomial" else self.family.name

    def _method(self, design: Design, size: ErrorSize, options: Options) -> str:
        method = options.settings["method"]
        if self._kind == "gaussian" and method in (None, "corrected_score"):
            return "least_squares"
        if self._kind == "gaussian" and method == "conditional_score" and _alike(design, size):
            return "least_squares" if size.dist == "normal" else method  # The two then coincide.
        if method is not None:
            return method
        if self.family.name != "binomial":
            return "corrected_score"
        plain = self._kind == "logit" and size.dist == "normal" and not curved_terms(design, size)
        return "conditional_score" if plain else "semiparametric"


def _alike(design: Design, size: ErrorSize) -> bool:
    """Whether the error adds the same variance to every row's linear predictor."""
    return size.multipliers is None and not design.mismeasured.modifiers
