"""Descriptions that are made of others, and the rules for which may be listed together."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from mepenal.errors.base import ErrorModel, distinct, repeated
from mepenal.errors.measured import Reference
from mepenal.errors.misclassified import Misclassified
from mepenal.errors.stated import Reliability


class Several(ErrorModel):
    """Descriptions of different variables, whose errors are independent of each other."""

    def __init__(self, parts: Sequence[ErrorModel]) -> None:
        if any(isinstance(part, Misclassified) or part.sampled_by for part in parts):
            raise ValueError(
                "Misclassified, or a Validation with strata= or probability=, cannot be listed "
                "beside other kinds of error. If some rows hold every variable's true value, name "
                "them all in one Validation. Otherwise correct one kind of error at a time."
            )
        if sum(isinstance(part, Reference) for part in parts) > 1:
            raise ValueError("Give the references of all the variables in one Reference.")
        if len({part.berkson for part in parts}) > 1:
            raise ValueError("Berkson error cannot be listed beside other kinds.")
        if len({part.dist for part in parts}) > 1 or parts[0].dist == "multivariate_laplace":
            raise ValueError("The errors in a list must be all normal, or all dist='laplace'.")
        super().__init__([name for part in parts for name in part.variables], parts[0].dist)
        self._parts, self.berkson = list(parts), parts[0].berkson
        self.columns = tuple(column for part in parts for column in part.columns)
        self.required = tuple(column for part in parts for column in part.required)
        distinct([column for column in self.columns if column not in self.required])
        self.means = {name: each for part in parts for name, each in part.means.items()}
        self.truth = {name: each for part in parts for name, each in part.truth.items()}

    @property
    def parts(self) -> Sequence[ErrorModel]:
        return self._parts

    def redrawn(self, rng: np.random.Generator) -> Self:
        return self.replaced(_parts=[part.redrawn(rng) for part in self.parts])


class Rescaled(ErrorModel):
    """Another description, with the errors of some variables scaled to given reliabilities."""

    def __init__(self, errors: ErrorModel, ratios: Mapping[str, float]) -> None:
        if unknown := ratios.keys() - set(errors.variables):
            raise ValueError(
                f"{min(unknown)!r} is not mismeasured; choose from {list(errors.variables)}."
            )
        if isinstance(errors, Rescaled):
            ratios = {**errors.ratios, **ratios}
            errors = errors.errors
        super().__init__(errors.variables, errors.dist)
        self.errors: ErrorModel = errors
        self.ratios: dict[str, float] = Reliability(ratios).ratios
        self.berkson, self.means = errors.berkson, errors.means

    @property
    def parts(self) -> Sequence[ErrorModel]:
        return self.errors.parts

    def redrawn(self, rng: np.random.Generator) -> Self:
        return self.replaced(errors=self.errors.redrawn(rng))


def as_one(errors: Any) -> ErrorModel:
    """Return the one description that the argument ``errors=`` amounts to."""
    listed = list(errors) if isinstance(errors, list | tuple) and errors else [errors]
    for each in listed:
        if not isinstance(each, ErrorModel):
            raise TypeError(
                "errors must be an object from mepenal.errors, such as Known(var={'sbp': 0.01}), "
                f"or a list of them; not a {type(each).__name__}."
            )
    if len(listed) == 1:
        return listed[0]
    if (name := repeated([name for each in listed for name in each.variables])) is not None:
        raise ValueError(f"The error in {name!r} is described twice. Describe it once.")
    if all(isinstance(each, Misclassified) for each in listed):
        tables = {name: table for each in listed for name, table in each.matrices.items()}
        levels = {name: own for each in listed for name, own in each.levels.items()}
        return Misclassified(tables).replaced(levels=levels)
    return Several([part for each in listed for part in each.parts])


def reference_in(errors: ErrorModel) -> Reference | None:
    """Return the references of the variables that have any, and were not given a reliability."""
    rescaled = errors.ratios if isinstance(errors, Rescaled) else {}
    for part in errors.parts:
        if isinstance(part, Reference):
            left = {name: own for name, own in part.readings.items() if name not in rescaled}
            return part.replaced(readings=left) if left else None
    return None
