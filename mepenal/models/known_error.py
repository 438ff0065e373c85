"""What the models that take ``errors=`` share."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from mepenal.design import build
from mepenal.design.design import Design
from mepenal.error_size.checks import (
    check_spread,
    refuse_binary,
    refuse_constant,
    refuse_local_readings,
    require_enough_clusters,
)
from mepenal.error_size.equation import CalibrationEquation
from mepenal.error_size.estimation import error_size, no_error
from mepenal.error_size.occasions import drifts_in
from mepenal.error_size.outside import read_studies
from mepenal.error_size.regression import exact_columns
from mepenal.error_size.size import ErrorSize
from mepenal.error_size.validation import calibration_doubts, classical_doubts, describe_validation
from mepenal.errors import ErrorModel, Misclassified, Reference, Validation
from mepenal.errors.composite import Rescaled, as_one, reference_in
from mepenal.errors.misclassified import checked_matrix
from mepenal.estimators.known.estimator import Corrector
from mepenal.estimators.known.inputs import Moved, UncertainInputs, review_substudies
from mepenal.estimators.known.problem import Correction, ErrorProblem
from mepenal.estimators.labels.methods import KnownRates, LabelMethod
from mepenal.estimators.labels.phases import VALIDATED, Phases
from mepenal.fitting.estimate import Estimate
from mepenal.fitting.estimator import Estimator
from mepenal.fitting.problem import Problem
from mepenal.inputs.columns import is_partitioned
from mepenal.linalg.arrays import Floats, Ints
from mepenal.models.base import Model
from mepenal.models.labels import Build, read_labels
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
    #: Whether it averages any smooth curve over the true values, as `Results.grouped` needs.
    integrates = False
    #: Whether the model can calibrate a reading against references.
    takes_references = False
    #: Whether the model can rake, and correct misclassification; and the method, if it does.
    takes_labels = False
    label_method: LabelMethod | None = None
    #: Whether the model can be fitted to a Dask DataFrame.
    partitioned = False
    #: The changes, in standard errors, over which a refit finds the effect of an outside estimate
    #: of the error's size. There are none if the method's own equations include it.
    outside_steps: tuple[float, ...] = (0.05,)

    def __init__(
        self,
        endog: Any,
        exog: Any,
        errors: ErrorModel | Sequence[ErrorModel],
        *,
        family: Any = "gaussian",
        intercept: bool = True,
        **keywords: Any,
    ) -> None:
        rows = self._describe(errors, family, keywords)
        self._read(partial(build.from_arrays, endog, exog, intercept=intercept, **rows))

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: Any,
        errors: ErrorModel | Sequence[ErrorModel],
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
        errors : ErrorModel or list of ErrorModel
            An object from `mepenal.errors`, or several for different variables.
        family, weights, groups, offset, exposure, missing, **keywords
            As in the constructor. A string names a column of `data`.
        """
        model = cls.__new__(cls)
        rows = model._describe(errors, family, keywords)
        reader = partial(build.from_formula, formula, data, partitioned=cls.partitioned, **rows)
        model._read(reader, not is_partitioned(data))
        return model

    def _read(self, reader: Build, in_memory: bool = True) -> None:
        """Build the design, and find whether its error needs a method of its own."""
        errors = self.errors
        if self.takes_labels and in_memory and isinstance(errors, Misclassified | Validation):
            self.label_method, self.design = read_labels(
                errors, reader, self.family, self.integrates
            )
        elif isinstance(errors, Misclassified) or errors.sampled_by:
            what = "strata= or probability=" if errors.sampled_by else "Misclassified"
            raise ValueError(
                f"{what} is for CorrectedGLM and Calibration, with the rows in memory."
                + " There is no MC-SIMEX, which only approximates them."
                * (not (errors.sampled_by or self.takes_labels))
            )
        elif self.takes_labels and isinstance(errors, Validation) and not errors.representative:
            raise ValueError(
                "Raking needs the rows in memory. If the validated rows are a random sample with "
                "classical error, give Validation representative=True."
            )
        else:
            self.errors, self.design = read_studies(errors, reader())

    def _describe(self, errors: Any, family: Any, keywords: dict[str, Any]) -> dict[str, Any]:
        """Take the model's own keywords, and return those for the design's builder."""
        self.errors, self.family = (errors := as_one(errors)), get_family(family)
        if self.reference is not None and not self.takes_references:
            raise ValueError(
                f"{type(self).__name__} corrects classical error, and a reading that needs a "
                "Reference may be biased. Use Calibration."
            )
        # The constructor's keywords become this model's defaults for `fit`.
        vars(self)["settings"] = {k: keywords.pop(k, v) for k, v in self.settings.items()}
        return self._checked(keywords) | {
            "stated": errors.variables,
            "means": errors.means,
            "truth": errors.truth,
            "extra": errors.columns,
            "required": errors.required,
        }

    def with_reliability(self, reliability: Mapping[str, float]) -> Self:
        """Return the model with the errors of some variables scaled to these reliabilities."""
        model = copy.copy(self)
        model.errors, model.label_method = Rescaled(self.errors, reliability), None
        return model

    def with_rates(self, name: str, matrix: Floats) -> Self:
        """Return the model with another matrix of misclassification for one variable."""
        assert isinstance(self.label_method, KnownRates)
        model, matrices = copy.copy(self), {name: checked_matrix(name, matrix)}
        model.label_method = replace(
            self.label_method, matrices=self.label_method.matrices | matrices
        )
        return model

    @property
    def rates(self) -> Mapping[str, Floats]:
        """The matrix of each variable that is misclassified at known rates."""
        return self.label_method.matrices if isinstance(self.label_method, KnownRates) else {}

    def require_additive(self, what: str) -> None:
        """Refuse what has a meaning only for the error in a number."""
        if self.label_method is not None and not self.label_method.additive:
            raise ValueError(
                f"Only a numeric covariate in smooth terms has {what}. This fit "
                f"({self.label_method.name}) is of categories, steps or a mismeasured outcome."
            )

    def redrawn(self, rng: np.random.Generator) -> Self:
        model = copy.copy(self)
        model.errors = self.errors.redrawn(rng)
        return model

    @property
    def reference(self) -> Reference | None:
        """The references of the variables that have any, and have not been given a reliability."""
        return reference_in(self.errors)

    def linear_calibration(
        self, columns: Ints, options: Options, rows: Ints | None = None
    ) -> CalibrationEquation:
        """Return the true values' regression on the readings and the exact ones of some columns.

        `rows` keeps some of those that it would rest on.
        """
        design, reference, noisy = self.design, self.reference, True
        design.require_rows("The first stage")
        self.require_additive("a calibration equation")
        if self.label_method is not None:
            design = Phases(design, self.family).weighted(design)
        design = self.without_drift(design if rows is None else design.take(rows))
        if reference is None and self.regresses_on_truth(options):
            reference, noisy = Reference(self.errors.truth), False
        size = self.measure(design) if noisy else no_error(self.errors)
        sampling, exact = options.sampling(design).robust(), exact_columns(design, columns)
        return CalibrationEquation(design, sampling, size, exact, reference, noisy)

    def measure(self, design: Design) -> ErrorSize:
        """Find the size of the error in a design."""
        return error_size(self.errors, design)

    def estimate(self, design: Design, options: Options) -> Estimate:
        return super().estimate(self.without_drift(design), options)

    def estimator(self, problem: Problem) -> Estimator:
        design, options = problem.design, problem.options
        if options.covariance and problem.sampling.adjusts:
            if self.label_method is None:
                refuse_local_readings(self.errors, design)
            elif VALIDATED in design.extra:
                require_enough_clusters(design, lambda rows: rows.extra[VALIDATED] > 0)
        if self.label_method is not None:
            return self.label_method.estimator(problem, type(self).settings)
        # A resample needs no covariance, and is not refused for what chance adds to it.
        if options.covariance:
            refuse_constant(self.errors, design)
        size = self.measure(design)
        drifts = drifts_in(self.errors, design) if options.covariance else []
        estimator = self._estimator(problem, size)
        for drift in drifts:
            drift.require_alike(problem)
        changes = size.outside if self.outside_steps and size.outside is not None else ()
        shifts = [(drift, each) for drift in drifts for each in drift.alternatives()]

        def inputs() -> Iterator[Moved]:
            for change in changes:
                sizes = [(step, size.shifted(step * change)) for step in self.outside_steps]
                yield [(step, self.correct(problem, moved)) for step, moved in sizes]
            for drift, each in shifts:
                moved = Problem.of(drift.removed(design, each), options, self.family)
                yield [(1.0, self.correct(moved, size))]

        sized = self.reference is not None or not self.regresses_on_truth(options)
        review = partial(review_substudies, size, partial(self.correct, problem))
        reviews = [review] if size.few and sized and problem.sampling.adjusts else []
        doubted = len(changes) or shifts or reviews
        return UncertainInputs(estimator, inputs, reviews) if doubted else estimator

    def without_drift(self, design: Design) -> Design:
        """Return a design, less any shift between the occasions on which readings were taken."""
        for drift in drifts_in(self.errors, design):
            design = drift.removed(design)
        return design

    def _estimator(self, problem: Problem, size: ErrorSize) -> Estimator:
        design, options = problem.design, problem.options
        if not self.model_based:
            reason = f"The equations of {type(self).__name__} are not those of a likelihood"
            problem.sampling.require_robust(reason)
        if self.classical:
            size.require_classical()
        self.check(design, size, options)
        if self.reference is None and self.regresses_on_truth(options):
            # Var(reading - truth) is no error variance here, and must not be checked as one.
            details, size = describe_validation(self.errors.truth, design), no_error(self.errors)
            truth = np.column_stack([design.extra[column] for column in self.errors.columns])
            details.notes += calibration_doubts(problem, design.measured.take(), truth)
            method = Corrector(self.solve, lambda _: size, self.allows_for_columns)
            estimator = method.estimator(problem, size)
        else:
            refuse_binary(self.errors, design, size)
            referenced = () if self.reference is None else self.reference.readings
            details = check_spread(
                problem, size, not self.needs_full_fit(problem, size), referenced
            )
            checked = options.covariance and not isinstance(self.errors, Rescaled)
            for part in self.errors.parts:
                if checked and isinstance(part, Validation):
                    details.notes += classical_doubts(part, design)
            estimator = self.correct(problem, size)
        estimator.details = details | estimator.details
        return estimator

    def uncorrected(self) -> Model:
        return PenalizedGLM.on(self.design.as_exact(), self.family)

    def regresses_on_truth(self, options: Options) -> bool:
        """Whether the fit reads true values or labels, so that the readings may have any bias."""
        return self.label_method is not None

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
