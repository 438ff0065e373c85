"""From what the user knows of the error to its size in a design.

Rows are read through `Design.reduce` alone, so they need never be held at once.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import singledispatch
from typing import NamedTuple

import numpy as np

from mepenal.design.design import Design
from mepenal.error_size.size import ErrorSize
from mepenal.errors import Berkson, ErrorModel, Known, Reliability, Replicates, Validation
from mepenal.exceptions import DataError, IdentificationError
from mepenal.linalg.arrays import Flags, Floats, Ints

#: From some of a design's rows to the size there, as estimated from all of them.
Sizer = Callable[[Design], ErrorSize]

# Estimating every covariance takes memory in the square of the number of variables.
_MOST_ENTRIES = 2**28


class Rescaled(ErrorModel):
    """Another description, with the errors of some variables scaled to given reliabilities."""

    def __init__(self, errors: ErrorModel, ratios: Mapping[str, float]) -> None:
        if unknown := ratios.keys() - set(errors.variables):
            raise ValueError(
                f"{min(unknown)!r} is not mismeasured; choose from {list(errors.variables)}."
            )
        super().__init__(errors.variables, errors.dist)
        self.errors, self.ratios = errors, Reliability(ratios).ratios


class _Contributions(NamedTuple):
    """By row and entry: ``products - entry * freedom`` has mean zero, and D is entry x pattern."""

    products: Floats
    freedom: Floats
    pattern: Floats | None = None
    counts: Floats | None = None


def error_size(errors: ErrorModel, design: Design) -> ErrorSize:
    """Find the size of the error from a design's own rows, so that a resample repeats it."""
    sizer = _sizer(errors, design)
    return replace(sizer(design.head), sizer=sizer)


def no_error(errors: ErrorModel) -> ErrorSize:
    """Return a size of zero for the same variables."""
    return _unit_size(errors).at(np.zeros(len(errors.variables)))


@singledispatch
def _sizer(errors: ErrorModel, design: Design) -> Sizer:
    raise NotImplementedError


@_sizer.register(Known)
@_sizer.register(Berkson)
def _given(errors: Known | Berkson, design: Design) -> Sizer:
    unit = _unit_size(errors, None if errors.cov is None else errors.cov != 0)
    if errors.columns:

        def contributions(part: Design) -> _Contributions:
            sizes = [_row_sizes(part, size) for size in errors.sizes.values()]
            ones = np.ones((len(sizes), part.nobs)).T
            return _Contributions(ones, ones, np.array(sizes).T ** errors.power)

        return _pooled(unit, design, contributions, None)
    if errors.cov is None:
        size = unit.at(np.array(list(errors.sizes.values()), dtype=float) ** errors.power)
    else:
        size = unit.at(errors.cov[unit.first, unit.second])
    return lambda part: size


@_sizer.register
def _from_reliability(errors: Reliability, design: Design) -> Sizer:
    unit = _unit_size(errors)
    return _at_reliability(lambda part: unit, errors, design, berkson=False)


@_sizer.register
def _rescaled(errors: Rescaled, design: Design) -> Sizer:
    given = errors.errors
    while isinstance(given, Rescaled):
        given = given.errors
    return _at_reliability(
        _sizer(errors.errors, design), errors, design, isinstance(given, Berkson)
    )


@_sizer.register
def _from_replicates(errors: Replicates, design: Design) -> Sizer:
    unit, occasions = _unit_covariances(errors, design), max(map(len, errors.readings.values()))
    first, second = unit.first, unit.second

    def contributions(part: Design) -> _Contributions:
        readings = np.full((occasions, len(errors.variables), part.nobs), np.nan)
        for j, columns in enumerate(errors.readings.values()):
            readings[: len(columns), j] = [part.extra[c] for c in columns]
        present = ~np.isnan(readings)
        if errors.dist == "multivariate_laplace" and (present != present[:, :1]).any():
            raise DataError(
                "Multivariate Laplace errors need every variable at each reading. Set the "
                "incomplete readings to missing for all the variables, or use dist='laplace'."
            )
        counts, deviations = present.sum(axis=0, dtype=float), readings - part.measured.take().T
        deviations = np.fmax(deviations, 0) + np.fmin(deviations, 0)  # Absent ones become zero.
        products = np.einsum("oei,oei->ei", deviations[:, first], deviations[:, second])
        shared = (present[:, first] & present[:, second]).sum(axis=0, dtype=float)
        overlap = shared / (counts[first] * counts[second])
        freedom = overlap * ((counts[first] - 1) * (counts[second] - 1) + (shared - 1))
        return _Contributions(products.T, freedom.T, overlap.T, counts.T)

    return _pooled(unit, design, contributions, "two or more readings")


@_sizer.register
def _from_validation(errors: Validation, design: Design) -> Sizer:
    unit = _unit_covariances(errors, design)
    first, second = unit.first, unit.second

    def differences_in(part: Design) -> tuple[Floats, Flags]:
        differences = part.measured.take() - np.array([part.extra[c] for c in errors.columns]).T
        return np.nan_to_num(differences), ~np.isnan(differences)

    def sums(part: Design) -> Floats:
        differences, present = differences_in(part)
        return np.array([_total(differences, part), _total(present, part), present.sum(axis=0)])

    total, weight, count = design.reduce(sums)
    centre = total / np.where(weight > 0, weight, 1)
    bessel = 1 - 1 / np.maximum(count[first], count[second]).clip(2)

    def contributions(part: Design) -> _Contributions:
        differences, present = differences_in(part)
        differences = (differences - centre) * present
        shared = present[:, first] & present[:, second]
        return _Contributions(differences[:, first] * differences[:, second], shared * bessel)

    return _pooled(unit, design, contributions, "a true value")


def _pooled(
    unit: ErrorSize,
    design: Design,
    contributions: Callable[[Design], _Contributions],
    source: str | None,
) -> Sizer:
    """Pool the contributions; `source` is what a row needs to make one, unless D is given."""

    def sums(part: Design) -> Floats:
        products, freedom, pattern, _ = contributions(part)
        pattern = np.ones_like(products) if pattern is None else pattern
        totals = [_total(values, part) for values in (products, freedom, pattern, pattern**2)]
        return np.array([*totals, np.count_nonzero(freedom, axis=0)])

    products, freedom, pattern, squares, informative = design.reduce(sums)
    for name, rows in zip(unit.names, informative, strict=False):
        if source is not None and rows < 2:
            raise IdentificationError(
                f"The size of the error in {name!r} needs at least 2 rows with {source}, and "
                f"{rows:.0f} of the rows used have that."
            )
    freedom = np.where(freedom > 0, freedom, np.inf)
    entries, mean = products / freedom, pattern / design.nobs
    varies = (squares / design.nobs > mean**2 * (1 + 1e-10)).any()

    def sizer(part: Design) -> ErrorSize:
        rows = contributions(part)
        size = replace(unit, params=entries * mean, counts=rows.counts)
        if varies and rows.pattern is not None:
            multipliers = np.divide(rows.pattern, mean, np.ones_like(rows.pattern), where=mean > 0)
            size = replace(size, multipliers=multipliers)
        if source is None:
            return size
        return replace(size, influence=(rows.products - entries * rows.freedom) * (mean / freedom))

    return sizer


def _at_reliability(
    given: Sizer, errors: Reliability | Rescaled, design: Design, berkson: bool
) -> Sizer:
    """Scale the errors of some variables to a share of their measured variance."""
    position = {name: j for j, name in enumerate(errors.variables)}
    variables = np.array([position[name] for name in errors.ratios])
    ratio = np.array(list(errors.ratios.values()), dtype=float)
    share, nobs = 1 / ratio - 1 if berkson else 1 - ratio, design.nobs
    origin = design.head.measured.take(variables, rows=slice(1))[0]

    def sums(part: Design) -> Floats:
        values = part.measured.take(variables, origin)
        return np.array([_total(values, part), _total(values**2, part)])

    mean, square = design.reduce(sums) / nobs
    variances = np.maximum(square - mean**2, 0.0)

    def sizer(part: Design) -> ErrorSize:
        size = given(part)
        targets = size.params[: len(size.names)].copy()
        targets[variables] = share * variances
        size = size.scaled_to(targets)
        shape = (len(size.params), part.nobs)
        influence = np.zeros(shape).T if size.influence is None else size.influence
        squares = part.measured.take(variables, origin + mean) ** 2
        influence[:, variables] = (squares - variances) * (share / nobs)
        return replace(size, influence=influence)

    return sizer


def _unit_size(errors: ErrorModel, linked: Flags | None = None) -> ErrorSize:
    """List the variances, and then the covariances of the pairs that are linked, as ones."""
    first: Ints = np.arange(len(errors.variables))
    second = first
    if linked is not None:
        first, second = np.hstack([[first, second], np.nonzero(np.triu(linked, 1))])
    berkson = isinstance(errors, Berkson)
    return ErrorSize(errors.variables, first, second, np.ones(len(first)), errors.dist, berkson)


def _unit_covariances(errors: ErrorModel, design: Design) -> ErrorSize:
    k = len(errors.variables)
    if errors.dist == "laplace":
        return _unit_size(errors)
    if design.head.nobs * k * (k + 1) // 2 > _MOST_ENTRIES:
        raise DataError(
            f"Estimating the covariance of {k:,} errors from {design.nobs:,} rows would take too "
            "much memory. Give their variances with Known(var=...)."
        )
    return _unit_size(errors, np.ones((k, k), dtype=bool))


def _row_sizes(design: Design, size: float | str) -> Floats:
    if not isinstance(size, str):
        return np.full(design.nobs, float(size))
    sizes = design.extra[size]
    if not (sizes >= 0).all():
        raise DataError(
            f"The column {size!r} gives the size of the error, so it cannot be negative. "
            "Correct or remove such rows."
        )
    return sizes


def _total(values: Floats, design: Design) -> Floats:
    return values.sum(axis=0) if design.weights is None else design.weights @ values
