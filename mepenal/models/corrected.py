"""The corrected model, and its choice of method."""

from collections.abc import Mapping
from typing import Any, ClassVar

from mepenal.design.design import Design
from mepenal.error_size.loadings import rows_alike
from mepenal.error_size.size import ErrorSize
from mepenal.estimators.corrected.least_squares import CorrectedLeastSquares
from mepenal.estimators.corrected.methods import METHODS, check_method, choose_method, solve_by
from mepenal.estimators.corrected.semiparametric import POSITED
from mepenal.estimators.known.problem import Correction, ErrorProblem
from mepenal.fitting.estimator import Estimator
from mepenal.fitting.problem import Problem
from mepenal.models.known_error import KnownErrorModel, check_choice
from mepenal.selection.options import Options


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
        check_choice(options.settings, "method", (None, *METHODS))
        check_choice(options.settings, "posited", tuple(POSITED))
        method = self._method(design, size, options)
        if design.absorbed is not None and method != "least_squares":
            raise ValueError("absorb= needs corrected least squares. Leave out method=.")
        check_method(design, size, self.family, method)
        modelled = method == "least_squares" and rows_alike(design, size)
        modelled |= method == "conditional_score" and self.family.link == "logit"
        if not modelled:
            label = METHODS[method][0]
            reason = f"Here the variance of this method ({label}) depends on the true values"
            options.sampling(design).require_robust(reason)

    def correct(self, problem: Problem, size: ErrorSize) -> Estimator:
        method = self._method(problem.design, size, problem.options)
        if method == "least_squares":
            estimator: Estimator = CorrectedLeastSquares(problem, size, self.measure)
        else:
            problem.design.require_rows(f"The {METHODS[method][0]}")
            estimator = super().correct(problem, size)
        estimator.details.facts["Method"] = METHODS[method][0]
        return estimator

    def needs_full_fit(self, problem: Problem, size: ErrorSize) -> bool:
        method = self._method(problem.design, size, problem.options)
        return method != "least_squares" or problem.options.penalty is None

    def solve(self, problem: ErrorProblem) -> Correction:
        method = self._method(problem.design, problem.size, problem.options)
        return solve_by(problem, method, problem.options.settings["posited"])

    def _method(self, design: Design, size: ErrorSize, options: Options) -> str:
        return choose_method(design, size, self.family, options.settings["method"])
