"""The fits that need no size of error: what each checks, solves and reports."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np

from mepenal.error_size.validation import calibration_doubts, describe_validation
from mepenal.estimators.known.estimator import Corrector
from mepenal.estimators.known.problem import Correction, ErrorProblem
from mepenal.estimators.labels.chances import calibrate_levels
from mepenal.estimators.labels.phases import TRUE, VALIDATED, Phases
from mepenal.estimators.labels.raking import solve_raking
from mepenal.estimators.labels.scores import solve_corrected, solve_outcome
from mepenal.fitting.estimate import Details
from mepenal.fitting.estimator import Estimator
from mepenal.fitting.problem import Problem
from mepenal.linalg.arrays import Floats


@dataclass(frozen=True)
class LabelMethod:
    """A fit that needs no size of error.

    Attributes
    ----------
    name : str
        What the summary calls it.
    additive : bool
        Whether the variables are smooth functions of numbers, which could have a reliability.
    outcome : bool
        Whether the outcome is mismeasured.
    """

    name: str
    additive: bool = False
    outcome: bool = False

    def solve(self, problem: ErrorProblem) -> Correction:
        """Fit the problem's columns with no penalty."""
        raise NotImplementedError

    def describe(self, problem: Problem) -> Details:
        """Check the data against the method's assumptions, and say what the error is."""
        raise NotImplementedError

    def estimator(self, problem: Problem, defaults: Mapping[str, Any]) -> Estimator:
        """Return the estimator; the model's own settings must be at their `defaults`."""
        for key, default in defaults.items():
            if problem.options.settings[key] != default:
                remedy = ", or give Validation representative=True" * self.additive
                raise ValueError(f"This fit ({self.name}) takes no {key}=. Leave it out{remedy}.")
        problem.sampling.require_robust(f"This method ({self.name}) is not a plain likelihood")
        if problem.design.absorbed is not None:
            raise ValueError(f"This method ({self.name}) takes no absorb=. Write C(name) instead.")
        details = Details({"Method": self.name}) | self.describe(problem)
        details.risk = False if self.outcome and problem.outcome.family.survival else None
        estimator = Corrector(self._solve).estimator(problem)
        estimator.details |= details
        return estimator

    def _solve(self, problem: ErrorProblem) -> Correction:
        affected = self.outcome or len(problem.mixing)
        return self.solve(problem) if affected else problem.uncorrected()


@dataclass(frozen=True)
class Raking(LabelMethod):
    """The validated rows, weighted to stand for all."""

    truth: dict[str, str] = field(default_factory=dict)

    def solve(self, problem: ErrorProblem) -> Correction:
        return solve_raking(problem)

    def describe(self, problem: Problem) -> Details:
        phases = Phases(problem.design, problem.outcome.family)
        if problem.options.covariance:  # A resample is not refused for what chance adds to it.
            phases.require_as_declared(problem)
        count = phases.strata.max() + 1
        rows = f"{phases.validated.sum():,} rows" + f", in {count:,} strata" * bool(count > 1)
        details = Details({"Error": "of any form", "Validated": rows})
        if self.additive:
            details = describe_validation(self.truth, phases.weighted(problem.design)) | details
        return details


@dataclass(frozen=True)
class ValidatedLevels(LabelMethod):
    """Calibration on chances that are regressed in a representative validation sample."""

    def solve(self, problem: ErrorProblem) -> Correction:
        return calibrate_levels(problem, None)

    def describe(self, problem: Problem) -> Details:
        design = problem.design
        measured = design.exog.take(design.mismeasured.columns)
        notes = calibration_doubts(problem, measured, design.extra[TRUE + "regressors"])
        return Details({"Validated": f"{design.extra[VALIDATED].sum():,.0f} rows"}, notes)


@dataclass(frozen=True)
class KnownRates(LabelMethod):
    """Labels that are wrong at known rates; `matrices` follow the order of the `levels`."""

    matrices: dict[str, Floats] = field(default_factory=dict)
    levels: dict[str, list[Any]] = field(default_factory=dict)
    calibrates: bool = False

    def solve(self, problem: ErrorProblem) -> Correction:
        matrix = reduce(np.kron, self.matrices.values())
        if self.calibrates:
            return calibrate_levels(problem, matrix)
        return (solve_outcome if self.outcome else solve_corrected)(problem, matrix)

    def describe(self, problem: Problem) -> Details:
        facts = {"Error": "misclassification, at given rates"}
        for name, matrix in self.matrices.items():
            rates = zip(self.levels[name], matrix.diagonal(), strict=True)
            facts[f"Right labels of {name}"] = ", ".join(f"{k}: {rate:.1%}" for k, rate in rates)
        return Details(facts)
