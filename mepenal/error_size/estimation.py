"""From what the user knows of the error to its size in a design.

Rows are read through `Design.reduce` alone, so they need never be held at once.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import singledispatch
from typing import NamedTuple

import numpy as np

from mepenal.design.design import NO_TERMS, Design, Measurement
from mepenal.design.measurement import measured_in, places_of
from mepenal.error_size.occasions import Drift, by_occasion, scatter
from mepenal.error_size.regression import Regression, linearised, predictors
from mepenal.error_size.size import ErrorSize, joined
from mepenal.error_size.substudy import substudies
from mepenal.errors import (
    Attenuation,
    Berkson,
    ErrorModel,
    Known,
    Reference,
    Reliability,
    Replicates,
    Resurvey,
    Validation,
)
from mepenal.errors.composite import Rescaled, Several
from mepenal.errors.stated import Stated
from mepenal.exceptions import DataError, IdentificationError
from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.table import Table
from mepenal.sampling.design import weights_of

#: From some of a design's rows to the size there, as estimated from all of them.
Sizer = Callable[[Design], ErrorSize]

# Estimating every covariance takes memory in the square of the number of variables.
_MOST_ENTRIES = 2**28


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
    if errors.se:
        numbers = np.array([errors.sizes[name] for name in errors.se], dtype=float)
        unit = _published(unit, errors, errors.power * numbers ** (errors.power - 1))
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
def _several(errors: Several, design: Design) -> Sizer:
    sizers = [_sizer(each, design) for each in errors.parts]
    return lambda part: joined([sizer(part) for sizer in sizers], part.nobs)


@_sizer.register
def _from_reference(errors: Reference, design: Design) -> Sizer:
    # Such an error has no one variance. The calibration equation takes its place.
    return lambda part: no_error(errors)


@_sizer.register
def _from_reliability(errors: Reliability, design: Design) -> Sizer:
    unit = _unit_size(errors)
    return _at_reliability(lambda part: unit, errors, design)


@_sizer.register
def _rescaled(errors: Rescaled, design: Design) -> Sizer:
    return _at_reliability(_sizer(errors.errors, design), errors, design)


@_sizer.register
def _from_attenuation(errors: Attenuation, design: Design) -> Sizer:
    """Take a share of each reading's variance given the exact columns and the other readings."""
    design.require_rows("Attenuation")
    places, share = places_of(design, errors.variables), 1 - np.array([*errors.ratios.values()])
    fit = Regression(predictors(design), design.measured.take().T, weights_of(design))
    precision = np.linalg.inv(fit.cov)[places]
    variances = 1 / precision[:, places].diagonal()
    squares = (precision * variances[:, None] @ fit.residual).T ** 2
    unit = _unit_size(errors).at(share * variances)
    size = replace(unit, influence=(squares - variances) * (share / design.nobs))
    size = _published(size, errors, -variances[_with_se(errors)])
    return lambda part: size


@_sizer.register
def _from_resurvey(errors: Resurvey, design: Design) -> Sizer:
    """Take ``(I - L) Var(w | z, y)``; L is the later readings' slope on w, given z and y."""
    design.require_rows("Resurvey")
    unit, places = _unit_covariances(errors, design), places_of(design, errors.variables)
    later, measured = np.array([design.extra[c] for c in errors.columns]), design.measured.take()
    rows, weights = np.flatnonzero(~np.isnan(later.sum(axis=0))), weights_of(design)
    given, k = predictors(design, design.endog[:, None]), measured.shape[1]
    spread = Regression(given, measured.T, weights)
    centre, scale = measured.mean(axis=0), measured.std(axis=0)
    columns = np.hstack([given[rows], (measured[rows] - centre) / np.where(scale > 0, scale, 1)])
    again = Regression(columns, later[:, rows], weights[rows], "resurveyed rows", needed=k)

    def entries(slopes: Floats, cov: Floats) -> Floats:
        error = (cov[places] - slopes[:, -k:] / scale @ cov)[:, places]
        return (error + error.T)[unit.first, unit.second] / 2

    def of(first: Floats, second: Floats) -> Floats:
        return entries(again.split(first)[0], spread.split(second)[1])

    params, (by_again, by_spread) = linearised(of, [again.value, spread.value])
    if (params[: len(places)] < 0).any():
        raise IdentificationError(
            f"The later reading of {errors.variables[params[: len(places)].argmin()]} has a slope "
            "above 1 on the baseline one, which implies a negative error variance. Either the "
            "error is too small for this resurvey to show, or the two are in different units."
        )
    influence = np.zeros((len(params), design.nobs)).T
    influence[rows] = again.influence(by_again)
    relative = influence[:, : len(places)] / params[: len(places)].clip(1e-300)
    found = substudies(unit.names, design, np.full(len(places), len(rows)), lambda _: relative)
    influence += spread.influence(by_spread)
    size = replace(unit, params=params, influence=influence, substudies=found)
    return lambda part: size


@_sizer.register
def _from_replicates(errors: Replicates, design: Design) -> Sizer:
    unit = _unit_covariances(errors, design)
    first, second, study = unit.first, unit.second, design
    if errors.outside:
        study = _as_design(errors.outside)
    drift = Drift(errors, study) if errors.drift else None

    def contributions(part: Design) -> _Contributions:
        readings = by_occasion(errors.readings, part.extra)
        absent = np.isnan(readings)
        if errors.dist == "multivariate_laplace" and (absent != absent[:, :1]).any():
            raise DataError(
                "Multivariate Laplace errors need every variable at each reading. Set the "
                "incomplete readings to missing for all the variables, or use dist='laplace'."
            )
        if drift is not None:
            readings -= drift.shifts[..., None]
        products, freedom, overlap, counts = scatter(readings, first, second)
        if drift is not None:
            freedom *= np.minimum(drift.spare[first], drift.spare[second])
        if errors.outside:
            return _Contributions(products, freedom)
        return _Contributions(products, freedom, overlap, counts)

    sizer = _pooled(unit, study, contributions, "two or more readings", bool(errors.outside))
    if not errors.outside:
        return sizer
    found = sizer(study)
    assert found.influence is not None
    size = replace(found, influence=None, outside=np.asarray(np.linalg.qr(found.influence, "r")))
    return lambda part: size


@_sizer.register
def _from_validation(errors: Validation, design: Design) -> Sizer:
    unit = _unit_covariances(errors, design)
    first, second = unit.first, unit.second

    def differences_in(part: Design) -> tuple[Floats, Flags]:
        truth = np.array([part.extra[c] for c in errors.columns]).T
        differences = measured_in(part, errors.variables) - truth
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
    outside: bool = False,
) -> Sizer:
    """Pool the contributions; `source` is what a row needs to make one, unless D is given."""

    def sums(part: Design) -> Floats:
        products, freedom, pattern, _ = contributions(part)
        pattern = np.ones_like(products) if pattern is None else pattern
        totals = [_total(values, part) for values in (products, freedom, pattern, pattern**2)]
        return np.array([*totals, np.count_nonzero(freedom, axis=0), freedom.sum(axis=0)])

    products, freedom, pattern, squares, informative, df = design.reduce(sums)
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

    def relative(part: Design) -> Floats:
        rows = contributions(part)
        return (rows.products - entries * rows.freedom)[:, :k] / products[:k].clip(1e-300)

    if source is not None:
        k = len(unit.names)
        found = substudies(unit.names, design, informative[:k], relative, df, outside)
        unit = replace(unit, substudies=found)
    return sizer


def _at_reliability(given: Sizer, errors: Reliability | Rescaled, design: Design) -> Sizer:
    """Scale the errors of some variables to a share of their measured variance."""
    position = {name: j for j, name in enumerate(errors.variables)}
    variables = np.array([position[name] for name in errors.ratios])
    ratio = np.array(list(errors.ratios.values()), dtype=float)
    share, nobs = 1 / ratio - 1 if errors.berkson else 1 - ratio, design.nobs
    places = places_of(design, list(errors.ratios))
    origin = design.head.measured.take(places, rows=slice(1))[0]

    def sums(part: Design) -> Floats:
        values = part.measured.take(places, origin)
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
        squares = part.measured.take(places, origin + mean) ** 2
        influence[:, variables] = (squares - variances) * (share / nobs)
        if size.outside is not None:
            size.outside[:, variables] = 0.0
        others = {name: each for name, each in size.substudies.items() if name not in errors.ratios}
        size = replace(size, influence=influence, substudies=others)
        if isinstance(errors, Rescaled):
            return size
        return _published(size, errors, -variances[_with_se(errors)])

    return sizer


def _published(size: ErrorSize, errors: Stated, slopes: Floats) -> ErrorSize:
    """Add the stated numbers' standard errors, given the variances' slopes in those numbers."""
    if not errors.se:
        return size
    outside = np.zeros((len(errors.se), len(size.params)))
    outside[np.arange(len(outside)), _with_se(errors)] = slopes * [*errors.se.values()]
    return replace(size, outside=outside)


def _with_se(errors: Stated) -> list[int]:
    return [errors.variables.index(name) for name in errors.se]


def _as_design(columns: Mapping[str, Floats]) -> Design:
    """Return unweighted rows that hold nothing but some readings."""
    nobs = len(next(iter(columns.values())))
    blank = Table(nobs), (), NO_TERMS
    return Design(np.zeros(nobs), "", *blank, False, Measurement.none(nobs), *blank, extra=columns)


def _unit_size(errors: ErrorModel, linked: Flags | None = None) -> ErrorSize:
    """List the variances, and then the covariances of the pairs that are linked, as ones."""
    first: Ints = np.arange(len(errors.variables))
    second = first
    if linked is not None:
        first, second = np.hstack([[first, second], np.nonzero(np.triu(linked, 1))])
    ones = np.ones(len(first))
    return ErrorSize(errors.variables, first, second, ones, errors.dist, errors.berkson)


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
