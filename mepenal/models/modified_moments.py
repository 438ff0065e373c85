"""Estimating equations of any form, corrected for Laplace error."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from mepenal.design.design import Design
from mepenal.error_size.size import ErrorSize
from mepenal.errors import ErrorModel
from mepenal.estimators.known.problem import Correction, ErrorProblem
from mepenal.estimators.laplace.gmm import GMM, Modified, MomentFunction, natural_scale
from mepenal.estimators.laplace.stencil import require_laplace, solve_modified_score
from mepenal.fitting.estimator import Estimator, OwnParameters, Solution
from mepenal.fitting.problem import Problem
from mepenal.linalg.arrays import Floats
from mepenal.models.base import Model
from mepenal.models.known_error import KnownErrorModel
from mepenal.selection.options import Options
from mepenal.solvers.roots import differences

if TYPE_CHECKING:
    from mepenal.report.results import Results


class ModifiedMoments(KnownErrorModel):
    """Estimate any smooth model under Laplace error, by modified moments.

    Subtracting half the error's variance times a moment's second derivative gives a function of
    the readings with the mean that the moment has at the true values, whatever their
    distribution. ``dist="laplace"`` gives the form of Hong and Tamer (2003), for independent
    errors, and ``dist="multivariate_laplace"`` that of Song (2016). Derivatives are numerical.

    Parameters
    ----------
    endog : array_like
        The outcome.
    exog : array_like
        The regressors as measured, and any further columns that `errors` names.
    errors : ErrorModel
        An object from `mepenal.errors`, with a Laplace law.
    family : str or statsmodels family, default "gaussian"
        With neither `mean` nor `moments`, the moments are this family's score.
    intercept, weights, groups, offset, exposure, missing
        As in `RIV`.
    mean : callable, optional
        ``mean(params, X)`` returns each row's mean. X is the array of regressors, in the order
        of ``design.names``: the intercept, if any, comes first. Without `moments`, it is fitted
        by modified least squares.
    moments : callable, optional
        ``moments(params, y, X)`` returns an array with a row for each observation and a column
        for each moment. They have mean zero at the truth, and are smooth in X.
    start : mapping or array_like, optional
        Starting values. A mapping also names the parameters, which may be any in number.
        Otherwise there is one for each regressor, and the default is zero.
    estimate_error : bool, default False
        Whether to estimate the error's covariance jointly, starting from that in `errors`. It
        needs a further moment for each entry, and is in ``results.estimate.extras["error_cov"]``.
    two_step : bool, default True
        Whether to refit with the efficient weights when moments outnumber parameters.

    Examples
    --------
    >>> import numpy as np
    >>> from mepenal import ModifiedMoments, errors
    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(size=20_000)
    >>> data = {"y": 2 * np.sin(x) + rng.normal(size=x.size), "x": rng.laplace(x, 0.4)}
    >>> model = ModifiedMoments.from_formula(
    ...     "y ~ 0 + x",
    ...     data,
    ...     errors.Known(var={"x": 0.32}, dist="laplace"),
    ...     mean=lambda params, X: params[0] * np.sin(params[1] * X[:, 0]),
    ...     start={"height": 1, "frequency": 1},
    ... )
    >>> model.fit().params.round(1).to_dict()
    {'height': 2.0, 'frequency': 1.0}
    """

    settings: ClassVar[Mapping[str, Any]] = {"two_step": True}

    def _describe(
        self, errors: ErrorModel, family: Any, keywords: dict[str, Any]
    ) -> dict[str, Any]:
        self.mean, self.moments = keywords.pop("mean", None), keywords.pop("moments", None)
        start = keywords.pop("start", None)
        self.estimate_error = keywords.pop("estimate_error", False)
        rows = super()._describe(errors, family, keywords)
        functions = [function for function in (self.mean, self.moments) if function is not None]
        if not all(map(callable, functions)):
            raise TypeError(
                "mean must be a function of (params, X), and moments of (params, y, X)."
            )
        self.own_function = bool(functions)
        if self.own_function and not self.family.linear:
            raise ValueError("mean= and moments= take the place of family=. Give one or the other.")
        if start is not None and not self.own_function:
            raise ValueError("start goes with mean= or moments=. A family's score needs none.")
        if self.estimate_error and self.moments is None:
            raise ValueError("estimate_error needs more moments than parameters. Give moments=.")
        self.labels = None
        if hasattr(start, "keys"):
            self.labels, start = [str(name) for name in start.keys()], list(dict(start).values())  # noqa: SIM118
        self.start = None if start is None else np.array(start, dtype=float).ravel()
        return rows

    @property
    def exog_names(self) -> list[str]:
        """The names of the parameters."""
        return list(self.labels or self.design.names)

    @property
    def positional(self) -> bool:
        """True, as a user's start or function knows the columns by their positions."""
        return True

    @property
    def mean_at(self) -> Callable[..., Floats] | None:
        """The user's own mean, for prediction; None where the family gives it."""
        return self._predict if self.own_function else None

    def fit(self, penalty: Any = "auto", *arguments: Any, **keywords: Any) -> Results:
        """Estimate the parameters; the arguments are those of every model's ``fit``.

        By default a family's terms are selected by SCAD, and a user's function is not penalised.
        It can be, if it has one parameter for each regressor and zero leaves that one out.
        """
        if isinstance(penalty, str) and penalty == "auto":
            penalty = None if self.own_function else "scad"
        return super().fit(penalty, *arguments, **keywords)

    def uncorrected(self) -> Model:
        """Return the model that takes the same rows at face value."""
        if not self.own_function:
            return super().uncorrected()
        return self.with_reliability(dict.fromkeys(self.errors.variables, 1.0))

    def with_reliability(self, reliability: Mapping[str, float]) -> ModifiedMoments:
        """Return the model with the errors of some variables fixed at these reliabilities."""
        model = super().with_reliability(reliability)
        model.estimate_error = False
        return model

    def check(self, design: Design, size: ErrorSize, options: Options) -> None:
        if self.family.survival:
            raise ValueError("ModifiedMoments fits a mean. For a Cox model, use CorrectedGLM.")
        require_laplace(size, "ModifiedMoments")
        if self.own_function and design.offset is not None:
            raise ValueError(
                "With mean= or moments=, make the offset a regressor and use it there."
            )
        if self.labels and (options.penalty is not None or options.exclude):
            raise ValueError(
                "Named parameters are not terms, so none can be selected. Use penalty=None."
            )
        if self.start is not None and len(self.start) != len(self.exog_names):
            raise ValueError(
                f"start has {len(self.start)} values for {len(design.names)} regressors. For "
                "parameters of your own, give a mapping from their names to their values."
            )

    def correct(self, problem: Problem, size: ErrorSize) -> Estimator:
        def find() -> Solution:
            found = self._gmm(problem, size, lambda params: params, self.start)
            support = np.arange(len(found.coef))
            return Solution(found.coef, support, found.equations, details=found.details)

        return OwnParameters(problem, find) if self.labels else super().correct(problem, size)

    def allows_for_columns(self, problem: ErrorProblem) -> bool:
        return problem.family.linear and not (self.own_function or problem.curved)

    def solve(self, problem: ErrorProblem) -> Correction:
        if not self.own_function:
            return solve_modified_score(problem)
        # The user's function sees its own units, and the solver the working ones.
        origin = problem.params(np.zeros(len(problem.columns)))[problem.columns]
        shifted = problem.basis.params(np.eye(len(origin)))
        linear = problem.sample.unshift(shifted[:, : len(self.exog_names)])
        to_working = np.linalg.inv(linear[:, problem.columns])
        start = np.zeros(len(origin)) if self.start is None else self.start[problem.columns]
        found = self._gmm(problem.whole, problem.size, lambda at: at @ linear, start @ to_working)
        return replace(found, coef=found.coef - origin @ to_working)

    def _gmm(
        self,
        regression: Problem,
        size: ErrorSize,
        expand: Callable[[Floats], Floats],
        start: Any,
    ) -> Correction:
        """Fit the user's function, whose parameters `expand` makes from the free ones."""
        design = regression.design
        y = design.endog.copy()

        def mean(params: Floats, regressors: Floats) -> Floats:
            return self._predict(expand(params), regressors)

        def own(params: Floats, regressors: Floats) -> Floats:
            return _by_row(self.moments(expand(params), y, regressors), len(y), "moments")

        moments: MomentFunction = own
        if self.moments is None:
            start, moments = _least_squares(mean, y, design.exog.take(), start)
        gmm = GMM(Modified(moments, design, size), size, self.estimate_error)
        return gmm.solve(start, regression.options, descent=self.moments is None)

    def _predict(self, params: Floats, regressors: Floats, offset: Floats | None = None) -> Floats:
        if self.mean is None:
            raise ValueError("Moments alone predict nothing. Give the model mean= as well.")
        return _by_row(self.mean(params, regressors), len(regressors), "mean")[:, 0]


def _by_row(values: Any, nobs: int, name: str) -> Floats:
    values = np.array(values, dtype=float)
    if values.ndim not in (1, 2) or len(values) != nobs:
        raise ValueError(
            f"{name} must return one row for each of the {nobs} observations, and returned the "
            f"shape {values.shape}. Join several moments with numpy.column_stack."
        )
    return values.reshape(nobs, -1)


def _least_squares(
    mean: MomentFunction, y: Floats, measured: Floats, start: Floats
) -> tuple[Floats, MomentFunction]:
    """Return the uncorrected fit of a mean, and the moments of least squares."""
    from scipy.optimize import least_squares

    def residual(params: Floats) -> Floats:
        return (y - mean(params, measured)) / (y.std() or 1)

    if not np.isfinite(residual(start)).all():
        raise ValueError("The mean is not finite at the start. Give another in start=.")
    scale = natural_scale(residual, start)
    with np.errstate(over="ignore", invalid="ignore"):
        change = least_squares(lambda at: residual(start + scale * at), np.zeros(len(start))).x
    start = start + scale * change
    # Any function of the regressors would be a valid instrument, so wide steps cost nothing.
    scale = 100 * natural_scale(residual, start)

    def moments(params: Floats, regressors: Floats) -> Floats:
        gradient = differences(lambda at: mean(at, regressors), params, scale)
        return (y - mean(params, regressors))[:, None] * gradient

    return start, moments
