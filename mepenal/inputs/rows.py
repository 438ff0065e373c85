"""Which rows are used, and their outcome, weights, clusters and offsets."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from mepenal.exceptions import DataError
from mepenal.inputs.columns import Column, align, as_floats, check_finite, is_numeric, read_column
from mepenal.inputs.frame import Frame
from mepenal.inputs.levels import check_categorical, check_exact_labels, find_levels
from mepenal.inputs.messages import listing, row_label
from mepenal.linalg.arrays import Flags, Floats
from mepenal.outcomes.families import Family


def _numbers(column: Column, rows: Flags | None, role: str, index: pd.Index) -> Floats:
    values = subset(as_floats(column, role), rows).copy()
    check_finite(values, role, index)
    return values


def _positive(column: Column, rows: Flags | None, role: str, index: pd.Index) -> Floats:
    values = _numbers(column, rows, role, index)
    if (wrong := values <= 0).any():
        row = int(wrong.argmax())
        rule = "cannot be negative" if role == "weights" else "must be positive"
        raise DataError(
            f"{role} {rule}, but row {row_label(index, row)} has {values[row]:g}. "
            "Correct or remove such rows."
        )
    return values


def _labels(column: Column, rows: Flags | None, role: str, index: pd.Index) -> Any:
    if column.missing is not None and (unlabelled := subset(column.missing, rows)).any():
        raise DataError(
            f"{role} has missing cluster labels, first in row "
            f"{row_label(index, int(unlabelled.argmax()))}. Label or remove those rows."
        )
    labels = subset(column.values, rows)
    check_exact_labels(labels, role)
    return labels


#: The arguments that give a value for each row, and what checks each on the rows used.
PER_ROW = {
    "offset": _numbers,
    "exposure": _positive,
    "weights": _positive,
    "groups": _labels,
}
#: Those that are coded from 0 up, and in which a missing value is an error.
LABELS = [role for role, check in PER_ROW.items() if check is _labels]
_OFFSETS = ("offset", "exposure")


class NoRows(DataError):
    """No row can be used. `n_zero` of them have a weight of zero."""

    n_zero = 0


def read_per_row(arguments: Mapping[str, Any], frame: Frame) -> dict[str, Column]:
    """Read some of `PER_ROW`: each a column's name, a Series or an array."""
    columns, nobs = {}, len(frame.index)
    for role, value in arguments.items():
        if isinstance(value, str):
            columns[role] = frame.read(value)
        elif role in _OFFSETS and isinstance(value, int | float | np.number):
            columns[role] = read_column(np.full(nobs, value), role)
        elif value is not None:
            value = align(value, frame.index if frame.labelled else None, role)
            columns[role] = read_column(value, role)
            if (count := len(columns[role].values)) != nobs:
                raise DataError(f"{role} has {count:,} rows, but the data have {nobs:,}.")
    return columns


def check_per_row(
    per_row: Mapping[str, Column], rows: Flags | None, index: pd.Index
) -> dict[str, Any]:
    """Return the values in the rows used. The offset includes the log of the exposure."""
    found = {role: PER_ROW[role](column, rows, role, index) for role, column in per_row.items()}
    if "exposure" in found:
        found["offset"] = found.get("offset", 0) + np.log(found.pop("exposure"))
    return found


def offset_columns(arguments: Mapping[str, Any]) -> dict[str, str | None]:
    """Return the column named as the offset and as the exposure; None if it was given as values."""
    given = {role: value for role, value in arguments.items() if role in _OFFSETS}
    return {role: value if isinstance(value, str) else None for role, value in given.items()}


def usable_rows(
    masks: Iterable[tuple[str, Flags]], per_row: Mapping[str, Column], missing: str, index: pd.Index
) -> tuple[Flags | None, int]:
    """Return the mask of the rows to use, None for all, and the number of zero weights.

    `masks` pairs the names of columns with their missing values.
    """
    if missing not in ("drop", "raise"):
        raise ValueError(f"missing must be 'drop' or 'raise', not {missing!r}.")
    others = [(role, column.missing) for role, column in per_row.items() if role not in LABELS]
    gaps: dict[str, Flags] = {}
    for name, each in [*masks, *others]:
        if each is not None:
            gaps[name] = gaps.get(name, False) | each
    if gaps and missing == "raise":
        name, mask = next(iter(gaps.items()))
        raise DataError(
            f"There are missing values in {listing(gaps)}; the first of {name} is in row "
            f"{row_label(index, int(mask.argmax()))}. Fill them in, or use missing='drop'."
        )
    n_zero = 0
    if "weights" in per_row:
        zero = as_floats(per_row["weights"], "weights") == 0
        if n_zero := int(zero.sum()):
            gaps["weights"] = gaps.get("weights", False) | zero
    rows = complete_rows(gaps.values())
    if not len(index) or (rows is not None and not rows.any()):
        worst = sorted(gaps, key=lambda name: -gaps[name].sum())
        counts = listing((f"{name} ({gaps[name].sum():,})" for name in worst), 5)
        cause = f" Rows that cannot be used, by column: {counts}." if gaps else ""
        error = NoRows(f"The data have no complete rows.{cause}")
        error.n_zero = n_zero
        raise error
    return rows, n_zero


def complete_rows(masks: Iterable[Flags | None]) -> Flags | None:
    """Return the rows that no mask holds; None if there are no masks."""
    present = [mask for mask in masks if mask is not None]
    return ~reduce(np.logical_or, present) if present else None


def subset(values: Any, rows: Flags | None) -> Any:
    """Return the rows under a mask; None stands for all."""
    return values if rows is None else values[rows]


def design_fields(found: Mapping[str, Any]) -> dict[str, Any]:
    """Scale the weights and code the labels, given all of a model's rows."""
    fields = dict(found)
    fields["notes"] = zero_weight_notes(fields.pop("n_zero"))
    if "weights" in fields:
        weights = fields["weights"] / fields["weights"].max()
        fields["weights"] = weights / weights.mean()
    for role in filter(fields.__contains__, LABELS):
        fields[role], labels = find_levels(fields[role])
        if role == "groups":
            check_clusters(labels)
    return fields


def zero_weight_notes(count: int) -> tuple[str, ...]:
    """Return the summary's note on rows of no weight, if there are any."""
    return (f"Rows dropped for a weight of zero: {count:,}.",) if count else ()


def check_clusters(labels: Sequence[Any]) -> None:
    """Refuse a single cluster."""
    if len(labels) < 2:
        raise DataError(
            f"groups has only one cluster, {labels[0]!r}, and clustered standard errors need "
            "several. Leave groups out, or give other labels."
        )


def read_outcome(
    values: Any, name: str, family: Family, index: pd.Index
) -> tuple[Floats, str | None]:
    """Return the outcome of complete rows, and the level that is the event if it is binary."""
    event = None
    if not is_numeric(values):
        values, event = _from_levels(values, name)
    elif values.dtype == bool:
        event = "True"
    endog = np.ascontiguousarray(values, dtype=np.float64)
    check_finite(endog, name, index)
    lowest, highest = endog.min(), endog.max()
    if lowest == highest:
        what = "one class" if event or family.binary else f"one value, {lowest:g},"
        raise DataError(
            f"The outcome {name} has only {what} in the rows used, so there is nothing to fit."
        )
    if family.binary:
        if (between := (endog != lowest) & (endog != highest)).any():
            raise DataError(
                f"A binomial outcome has two values, but {name} has {lowest:g}, "
                f"{endog[between][0]:g} and {highest:g}. Recode it, as in I({name} > {lowest:g}), "
                "or choose another family."
            )
        return (endog == highest).astype(np.float64), event or f"{highest:g}"
    if family.link == "log" and (lowest < 0 or (lowest == 0 and not family.counts)):
        rule = "a count: not negative" if family.counts else "positive: no zeros or negatives"
        row = int(endog.argmin())
        raise DataError(
            f"A {family.name} outcome must be {rule}. "
            f"{name} is {lowest:g} in row {row_label(index, row)}. Correct such rows, or choose "
            "another family."
        )
    return endog, event


def _from_levels(values: Any, name: str) -> tuple[Floats, str]:
    codes, levels = find_levels(values)
    if not isinstance(values.dtype, pd.CategoricalDtype):
        check_categorical(levels, len(codes), name)
        # Capitals sort first, which would make "no" the event beside "Yes".
        if len(levels) == 2 and str(levels[0]).casefold() > str(levels[1]).casefold():
            codes, levels = 1 - codes, levels[::-1]
    if len(levels) > 2:
        raise DataError(
            f"The outcome {name} has {len(levels):,} levels ({listing(map(repr, levels), 5)}), but "
            f"must be numeric or have two. Recode it, as in I({name} == {levels[-1]!r})."
        )
    return codes, str(levels[-1])
