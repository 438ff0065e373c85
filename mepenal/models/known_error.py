"""What the models that take ``errors=`` share."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, Self

from mepenal.design import build
from mepenal.design.design import Design
from mepenal.error_size.checks import check_spread, describe_validation, validation_warnings
from mepenal.error_size.estimation import Rescaled, error_size, no_error
from mepenal.error_size.size import ErrorSize
from mepenal.errors import Berkson, ErrorModel, Known, Replicates, Validation
from mepenal.estimators.known.estimator import Corrector
from mepenal.estimators.known.problem import Correction, ErrorProblem
from mepenal.fitting.estimator import Estimator
from mepenal.fitting.problem import Problem
from mepenal.inputs.messages import listing
from mepenal.models.base import Model
from mepenal.models.penalized_glm import PenalizedGLM
from mepenal.outcomes.families import get_family
from mepenal.selection.options import Options


class KnownErrorModel(Model):
    """A model that corrects for an error whose size is given or estimated.

    A subclass supplies `solve`, the unpenalised fit of some columns, and `check`.

    Attributes
    ----------
    errors : ErrorModel
        What is known of the error.
    """

    errors: ErrorModel
    #: Whether model-based standard errors can have a meaning.
    model_based = False
    #: Whether the error must be classical: of mean zero, whatever the true value.
    classical = False
    #: Whether the model can be fitted to a Dask DataFrame.
    partitioned = False

    def __init__(
        self,
        endog: Any,
        exog: Any,
        errors: ErrorModel,
        *,
        family: Any = "gaussian",
        intercept: bool = True,
        **keywords: Any,
    ) -> None:
        rows = self._describe(errors, family, keywords)
        self.design = build.from_arrays(endog, exog, intercept=intercept, **rows)

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: Any,
        errors: ErrorModel,
        *,
        family: Any = "gaussian",
        **keywords: Any,
    ) -> Self:
        """Create the model from a formula with no bar, such as ``"y ~ sbp + age"``.

        Parameters
        ----------
        formula : str
            In patsy's language.
        data : pandas.DataFrame
            The columns that the formula and `errors` name.
        errors : ErrorModel
            An object from `mepenal.errors`.
        family, weights, groups, offset, exposure, missing, **keywords
            As in the constructor. A string names a column of `data`.
        """
        model = cls.__new__(cls)
        rows = model._describe(errors, family, keywords)
        model.design = build.from_formula(formula, data, partitioned=cls.partitioned, **rows)
        return model

    def _describe(
        self, errors: ErrorModel, family: Any, keywords: dict[str, Any]
    ) -> dict[str, Any]:
        """Take the model's own keywords, and return those for the design's builder."""
        if not isinstance(errors, ErrorModel):
            raise TypeError(
                "errors must be an object from mepenal.errors, such as Known(var={'sbp': 0.01}), "
                f"not a {type(errors).__name__}."
            )
        self.errors, self.family = errors, get_family(family)
        # The constructor's keywords become this model's defaults for `fit`.
        vars(self)["settings"] = {k: keywords.pop(k, v) for k, v in self.settings.items()}
        return self._checked(keywords) | {
            "stated": errors.variables,
            "means": errors.readings if isinstance(errors, Replicates) else None,
            "truth": errors.truth if isinstance(errors, Validation) else {},
            "extra": errors.columns,
            "required": errors.columns if isinstance(errors, Known | Berkson) else (),
        }

    def with_reliability(self, reliability: Mapping[str, float]) -> Self:
        """Return the model with the errors of some variables scaled to these reliabilities."""
        model = copy.copy(self)
        model.errors = Rescaled(self.errors, reliability)
        return model

    def measure(self, design: Design) -> ErrorSize:
        """Find the size of the error in a design."""
        return error_size(self.errors, design)

    def estimator(self, problem: Problem) -> Estimator:
        design, options = problem.design, problem.options
        if not self.model_based:
            reason = f"The equations of {type(self).__name__} are not those of a likelihood"
            problem.sampling.require_robust(reason)
        size = self.measure(design)
        if self.classical:
            size.require_classical()
        self.check(design, size, options)
        if self.regresses_on_truth(options):
            # Var(reading - truth) is no error variance here, and must not be checked as one.
            details, size = describe_validation(self.errors, design), no_error(self.errors)
            method = Corrector(self.solve, lambda _: size, self.allows_for_columns)
            estimator = method.estimator(problem, size)
        else:
            details = check_spread(problem, size, not self.needs_full_fit(problem, size))
            details.notes += validation_warnings(self.errors, design)
            estimator = self.correct(problem, size)
        estimator.details = details | estimator.details
        return estimator

    def uncorrected(self) -> Model:
        return PenalizedGLM.on(self.design.as_exact(), self.family)

    def regresses_on_truth(self, options: Options) -> bool:
        """Whether the true values are regressed on the readings, which allows any form of error."""
        return False

    def allows_for_columns(self, problem: ErrorProblem) -> bool:
        """Whether `solve` stays consistent when the columns are a large share of the rows."""
        return False

    def correct(self, problem: Problem, size: ErrorSize) -> Estimator:
        """Return the estimator, which by default selects round the fit with all the terms."""
        return Corrector(self.solve, self.measure, self.allows_for_columns).estimator(problem, size)

    def needs_full_fit(self, problem: Problem, size: ErrorSize) -> bool:
        """Whether `correct` fits all the columns at once."""
        return True

    def check(self, design: Design, size: ErrorSize, options: Options) -> None:
        """Refuse, with the reason, what this estimator cannot correct."""

    def solve(self, problem: ErrorProblem) -> Correction:
        """Fit the problem's columns with no penalty, or raise an `EstimationError`."""
        raise NotImplementedError


def check_choice(settings: Mapping[str, Any], keyword: str, choices: tuple[Any, ...]) -> None:
    """Refuse a setting that is not among its choices."""
    if settings[keyword] not in choices:
        names = ", ".join(repr(choice) for choice in choices if choice is not None)
        raise ValueError(f"{keyword} must be one of {names}, not {settings[keyword]!r}.")


def refuse_curved(design: Design, size: ErrorSize, method: str) -> None:
    """Refuse terms that are not linear in the mismeasured variables."""
    if design.mismeasured.nonlinear:
        raise ValueError(
            f"{method} takes a mismeasured variable alone or times exact ones, and cannot "
            f"correct {listing(design.curved_terms)}. Use SIMEX or Calibration. Or, if "
            "the error is additive after a transform, name that in errors=, as in 'np.log(x)': "
            "Replicates and Validation then transform their columns, whereas a variance or a "
            "reliability must be that of the transformed variable."
        )
