"""From what the user knows of the error to its size in a design."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import singledispatch

import numpy as np

from mepenal.core.arrays import Floats, Ints
from mepenal.design.design import Design
from mepenal.errors import Berkson, Known, MeasurementError, Reliability, Replicates, Validation
from mepenal.exceptions import DataError, IdentificationError
from mepenal.models.known.problem import measured_values
from mepenal.models.known.size import ErrorSize

# Estimating every covariance takes memory in the square of the number of variables.
_MOST_ENTRIES = 2**28


class Rescaled(MeasurementError):
    """Another description, with the errors of some variables scaled to given reliabilities."""

    def __init__(self, errors: MeasurementError, ratios: Mapping[str, float]) -> None:
        if unknown := ratios.keys() - set(errors.variables):
            raise ValueError(
                f"{min(unknown)!r} is not mismeasured; choose from {list(errors.variables)}."
            )
        super().__init__(errors.variables, errors.dist)
        self.errors, self.ratios = errors, Reliability(ratios).ratios


@singledispatch
def error_size(errors: MeasurementError, design: Design) -> ErrorSize:
    """Find the size of the error from a design's own rows, so that a resample repeats it."""
    raise NotImplementedError


@error_size.register(Known)
@error_size.register(Berkson)
def _given(errors: Known | Berkson, design: Design) -> ErrorSize:
    names, berkson = errors.variables, isinstance(errors, Berkson)
    if errors.cov is not None:
        first, second = _entries(len(names), errors.cov != 0)
        return ErrorSize(names, first, second, errors.cov[first, second], errors.dist, berkson)
    sizes = [_row_sizes(design, s) if isinstance(s, str) else s for s in errors.sizes.values()]
    if errors.columns:
        variances = np.column_stack(np.broadcast_arrays(*sizes)) ** errors.power
        params, multipliers = _split(variances, design)
    else:
        params, multipliers = np.array(sizes, dtype=float) ** errors.power, None
    return ErrorSize(names, *_entries(len(names)), params, errors.dist, berkson, multipliers)


@error_size.register
def _from_reliability(errors: Reliability, design: Design) -> ErrorSize:
    k = len(errors.variables)
    unit = ErrorSize(errors.variables, *_entries(k), np.ones(k), errors.dist)
    return _at_reliability(unit, errors.ratios, design)


@error_size.register
def _rescaled(errors: Rescaled, design: Design) -> ErrorSize:
    return _at_reliability(error_size(errors.errors, design), errors.ratios, design)


@error_size.register
def _from_replicates(errors: Replicates, design: Design) -> ErrorSize:
    k, occasions = len(errors.variables), max(map(len, errors.readings.values()))
    first, second = _estimated_entries(errors, design)
    readings = np.full((occasions, design.nobs, k), np.nan)
    for j, columns in enumerate(errors.readings.values()):
        readings[: len(columns), :, j] = [design.extra[column] for column in columns]
    present = ~np.isnan(readings)
    counts = present.sum(axis=0, dtype=float)
    if errors.dist == "multivariate_laplace" and (present != present[..., :1]).any():
        raise DataError(
            "Multivariate Laplace errors need every variable at each reading. Set the incomplete "
            "readings to missing for all the variables, or use dist='laplace'."
        )
    deviations = np.where(present, readings - measured_values(design), 0)
    products = sum(reading[:, first] * reading[:, second] for reading in deviations)
    shared = sum(reading[:, first] & reading[:, second] for reading in present)
    overlap = shared / counts[:, first] / counts[:, second]
    freedom = shared - overlap * (counts[:, first] + counts[:, second] - shared)
    freedom[np.minimum(counts[:, first], counts[:, second]) == 1] = 0
    _require_rows(errors, freedom, "two or more readings")
    single, influence = _ratio(products, freedom, design)
    share, multipliers = _split(overlap, design)
    return ErrorSize(
        errors.variables,
        first,
        second,
        single * share,
        errors.dist,
        multipliers=multipliers,
        influence=influence * share,
        counts=counts,
    )


@error_size.register
def _from_validation(errors: Validation, design: Design) -> ErrorSize:
    first, second = _estimated_entries(errors, design)
    gaps = measured_values(design) - np.column_stack([design.extra[c] for c in errors.columns])
    present = ~np.isnan(gaps)
    shared = (present[:, first] & present[:, second]).astype(float)
    _require_rows(errors, shared, "a true value")
    gaps = np.where(present, gaps, 0)
    gaps = np.where(present, gaps - _ratio(gaps, present, design)[0], 0)
    freedom = shared * (1 - 1 / shared.sum(axis=0).clip(2))
    params, influence = _ratio(gaps[:, first] * gaps[:, second], freedom, design)
    return ErrorSize(errors.variables, first, second, params, errors.dist, influence=influence)


def _at_reliability(size: ErrorSize, ratios: Mapping[str, float], design: Design) -> ErrorSize:
    position = {name: j for j, name in enumerate(size.names)}
    variables = np.array([position[name] for name in ratios])
    ratio = np.array(list(ratios.values()), dtype=float)
    share = 1 / ratio - 1 if size.berkson else 1 - ratio
    values = measured_values(design)[:, variables]
    values -= _total(values, design) / design.nobs
    variances, equations = _ratio(share * values**2, np.ones_like(values), design)
    targets = size.params[: len(size.names)].copy()
    targets[variables] = variances
    size = size.scaled_to(targets)
    influence = (
        np.zeros((design.nobs, len(size.params))) if size.influence is None else size.influence
    )
    influence[:, variables] = equations
    return replace(size, influence=influence)


def _entries(k: int, linked: Floats | None = None) -> tuple[Ints, Ints]:
    """List the variances, and then the covariances of the pairs that are linked."""
    diagonal = np.arange(k)
    if linked is None:
        return diagonal, diagonal
    first, second = np.nonzero(np.triu(linked, 1))
    return np.concatenate([diagonal, first]), np.concatenate([diagonal, second])


def _estimated_entries(errors: MeasurementError, design: Design) -> tuple[Ints, Ints]:
    k = len(errors.variables)
    if errors.dist == "laplace":
        return _entries(k)
    if design.nobs * k * (k + 1) // 2 > _MOST_ENTRIES:
        raise DataError(
            f"Estimating the covariance of {k:,} errors from {design.nobs:,} rows would take too "
            "much memory. Give their variances with Known(var=...)."
        )
    return _entries(k, np.ones((k, k)))


def _require_rows(errors: MeasurementError, freedom: Floats, what: str) -> None:
    for name, rows in zip(errors.variables, np.count_nonzero(freedom, axis=0), strict=False):
        if rows < 2:
            raise IdentificationError(
                f"The size of the error in {name!r} needs at least 2 rows with {what}, and "
                f"{rows} of the rows used have that."
            )


def _row_sizes(design: Design, column: str) -> Floats:
    sizes = design.extra[column]
    if not (sizes >= 0).all():
        raise DataError(
            f"The column {column!r} gives the size of the error, so it must be present and not "
            f"negative in every row; {np.count_nonzero(~(sizes >= 0))} rows are not."
        )
    return sizes


def _total(values: Floats, design: Design) -> Floats:
    return values.sum(axis=0) if design.weights is None else design.weights @ values


def _ratio(products: Floats, freedom: Floats, design: Design) -> tuple[Floats, Floats]:
    """Solve ``sum(products - params * freedom) = 0``; return params and each row's influence."""
    total = _total(freedom, design)
    total = np.where(total > 0, total, np.inf)
    params = _total(products, design) / total
    return params, (products - params * freedom) / total


def _split(entries: Floats, design: Design) -> tuple[Floats, Floats | None]:
    """Write entries that may vary by row as their mean times multipliers."""
    if (entries == entries[0]).all():
        return entries[0], None
    mean = _total(entries, design) / design.nobs
    return mean, np.divide(entries, mean, out=np.ones_like(entries), where=mean > 0)
