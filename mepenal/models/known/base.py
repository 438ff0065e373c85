"""What the models that take ``errors=`` share."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, Self

from mepenal.core.estimate import Estimate
from mepenal.core.families import get_family
from mepenal.core.options import Options
from mepenal.design import build
from mepenal.design.design import Design
from mepenal.design.messages import listing
from mepenal.errors import Berkson, ErrorModel, Known, Replicates, Validation
from mepenal.models.base import Model
from mepenal.models.known.flow import Flow
from mepenal.models.known.loadings import curved_terms
from mepenal.models.known.measure import Rescaled, error_size, no_error
from mepenal.models.known.problem import Problem, Solution
from mepenal.models.known.size import ErrorSize
from mepenal.models.known.spread import check_spread, describe_validation, validation_warnings
from mepenal.models.regression import Regression


class KnownErrorModel(Model):
    """A model that corrects for an error whose size is given or estimated.

    A subclass supplies `solve`, the unpenalised fit of some columns, and `check`.

    Attributes
    ----------
    errors : ErrorModel
        What is known of the error.
    """

    errors: ErrorModel
    #: Whether ``cov_type="nonrobust"`` can have a meaning.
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
        weights: Any = None,
        groups: Any = None,
        offset: Any = None,
        exposure: Any = None,
        missing: str = "drop",
        **keywords: Any,
    ) -> None:
        self._describe(errors, family, keywords)
        self.design = build.from_arrays(
            endog,
            exog,
            family=self.family,
            intercept=intercept,
            weights=weights,
            groups=groups,
            offset=offset,
            exposure=exposure,
            missing=missing,
            **self._roles("stated"),
        )

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: Any,
        errors: ErrorModel,
        *,
        family: Any = "gaussian",
        weights: Any = None,
        groups: Any = None,
        offset: Any = None,
        exposure: Any = None,
        missing: str = "drop",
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
        model._describe(errors, family, keywords)
        model.design = build.from_formula(
            formula,
            data,
            family=model.family,
            instruments=False,
            partitioned=cls.partitioned,
            weights=weights,
            groups=groups,
            offset=offset,
            exposure=exposure,
            missing=missing,
            truth=errors.truth if isinstance(errors, Validation) else {},
            **model._roles("mismeasured"),
        )
        return model

    def _describe(self, errors: ErrorModel, family: Any, keywords: Mapping[str, Any]) -> None:
        if not isinstance(errors, ErrorModel):
            raise TypeError(
                "errors must be an object from mepenal.errors, such as Known(var={'sbp': 0.01}), "
                f"not a {type(errors).__name__}."
            )
        if unknown := keywords.keys() - self.settings.keys():
            name = type(self).__name__
            raise TypeError(f"{name} got an unexpected keyword argument {min(unknown)!r}")
        self.errors, self.family = errors, get_family(family)
        # The constructor's keywords become this model's defaults for `fit`.
        vars(self)["settings"] = {**self.settings, **keywords}

    def _roles(self, keyword: str) -> dict[str, Any]:
        errors = self.errors
        means = errors.readings if isinstance(errors, Replicates) else None
        required = errors.columns if isinstance(errors, Known | Berkson) else ()
        return {
            keyword: errors.variables,
            "means": means,
            "extra": errors.columns,
            "required": required,
        }

    def with_reliability(self, reliability: Mapping[str, float]) -> Self:
        """Return the model with the errors of some variables scaled to these reliabilities."""
        model = copy.copy(self)
        model.errors = Rescaled(self.errors, reliability)
        return model

    def measure(self, design: Design) -> ErrorSize:
        """Find the size of the error in a design."""
        return error_size(self.errors, design)

    def estimate(self, design: Design, options: Options) -> Estimate:
        if options.cov_type == "nonrobust" and not self.model_based:
            raise ValueError(
                f"{type(self).__name__} has no model-based covariance, as its equations are not "
                "those of a likelihood. Use cov_type='HC0'."
            )
        size = self.measure(design)
        if self.classical:
            refuse_berkson(size)
        self.check(design, size, options)
        regression = Regression.of(design, options)
        if self.regresses_on_truth(options):
            facts, extras = describe_validation(self.errors, design)
            # Var(reading - truth) is no error variance here, and must not be checked as one.
            size = no_error(self.errors)
            problem = Problem(regression, self.family, size, regression.regressors)
            estimate = Flow(self.solve, lambda _: size, self.allows_for_columns).estimate(problem)
        else:
            sparse = not self.needs_full_fit(regression, size)
            facts, extras = check_spread(regression, size, sparse)
            estimate = self.correct(regression, size)
            estimate.notes += validation_warnings(self.errors, design)
        estimate.facts, estimate.extras = facts | estimate.facts, extras | estimate.extras
        return estimate

    def regresses_on_truth(self, options: Options) -> bool:
        """Whether the true values are regressed on the readings, which allows any form of error."""
        default_calibration = {"method": "auto", "density": None}.items()
        validated = isinstance(self.errors, Validation)
        return validated and default_calibration <= options.settings.items()

    def correct(self, regression: Regression, size: ErrorSize) -> Estimate:
        """Select terms round the fit with all of them, and fit those chosen."""
        problem = Problem(regression, self.family, size, regression.regressors)
        return Flow(self.solve, self.measure, self.allows_for_columns).estimate(problem)

    def needs_full_fit(self, regression: Regression, size: ErrorSize) -> bool:
        """Whether `correct` fits all the columns at once."""
        return True

    def allows_for_columns(self, problem: Problem) -> bool:
        """Whether `solve` stays consistent when the columns are a large share of the rows."""
        return False

    def check(self, design: Design, size: ErrorSize, options: Options) -> None:
        """Refuse, with the reason, what this estimator cannot correct."""

    def solve(self, problem: Problem) -> Solution:
        """Fit the problem's columns with no penalty, or raise an `EstimationError`."""
        raise NotImplementedError


def check_choice(settings: Mapping[str, Any], keyword: str, choices: tuple[Any, ...]) -> None:
    """Refuse a setting that is not among its choices."""
    if settings[keyword] not in choices:
        names = ", ".join(repr(choice) for choice in choices if choice is not None)
        raise ValueError(f"{keyword} must be one of {names}, not {settings[keyword]!r}.")


def refuse_berkson(size: ErrorSize) -> None:
    """Refuse Berkson error, which a correction for classical error would make worse."""
    if size.berkson:
        raise ValueError(
            "This model corrects classical error. Berkson error does not attenuate a slope, so "
            "that correction would add bias. Use Calibration."
        )


def refuse_curved(design: Design, size: ErrorSize, method: str) -> None:
    """Refuse terms that are not linear in the mismeasured variables."""
    if design.mismeasured.nonlinear:
        raise ValueError(
            f"{method} takes a mismeasured variable alone or times exact ones, and cannot "
            f"correct {listing(curved_terms(design, size))}. Use SIMEX or Calibration. Or, if "
            "the error is additive after a transform, name that in errors=, as in 'np.log(x)': "
            "Replicates and Validation then transform their columns, whereas a variance or a "
            "reliability must be that of the transformed variable."
        )
