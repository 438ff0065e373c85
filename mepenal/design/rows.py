"""Which rows are used, and their weights, clusters and offsets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mepenal.core.arrays import Flags, Floats
from mepenal.core.families import Family
from mepenal.design.columns import Column, align, as_floats, check_finite, read_column
from mepenal.design.frame import Frame
from mepenal.design.levels import check_exact_labels, find_levels
from mepenal.design.messages import listing, row_label
from mepenal.exceptions import DataError


def read_per_row(
    arguments: Mapping[str, Any], index: pd.Index, frame: Frame | None, labelled: bool = True
) -> dict[str, Column]:
    """Read weights, groups, offset and exposure: each a column's name, a Series or an array.

    A Series is aligned on `index` if that is `labelled`: the user's own, not mere positions.
    """
    columns = {}
    for role, value in arguments.items():
        if value is None:
            continue
        if isinstance(value, str):
            if frame is None:
                raise TypeError(f"{role}={value!r} names a column, which needs a formula's data.")
            columns[role] = frame.read(value)
            continue
        if role in ("offset", "exposure") and isinstance(value, int | float | np.number):
            value = np.full(len(index), value)
        columns[role] = read_column(align(value, index if labelled else None, role), role)
        if (count := len(columns[role].values)) != len(index):
            raise DataError(f"{role} has {count:,} rows, but the data have {len(index):,}.")
    return columns


class NoRows(DataError):
    """No row can be used. `n_zero` of them have a weight of zero."""

    n_zero = 0


def select_rows(
    gaps: Mapping[str, Flags],
    per_row: Mapping[str, Column],
    extra: Mapping[str, Floats],
    missing: str,
    family: Family,
    index: pd.Index,
) -> tuple[Flags | None, dict[str, Any]]:
    """Return the mask of the rows to use, None for all, and what `design_fields` needs of them."""
    if "exposure" in per_row and family.link != "log":
        raise ValueError("exposure needs a log link, as in family='poisson'. Use offset instead.")
    rows, n_zero = _usable_rows(dict(gaps), per_row, missing, index)
    kept = subset(index, rows)
    found = {
        "index": kept,
        "positions": None if rows is None else np.flatnonzero(rows),
        "n_dropped": len(index) - len(kept),
        "n_zero": n_zero,
        "offset": total_offset(per_row, rows, kept),
        "extra": {name: subset(values, rows) for name, values in extra.items()},
    }
    for name, values in found["extra"].items():
        check_finite(np.where(np.isnan(values), 0, values), name, kept)
    if "weights" in per_row:
        found["weights"] = _positive(per_row["weights"], rows, "weights", kept)
    if "groups" in per_row:
        found["groups"] = _cluster_labels(per_row["groups"], rows, kept)
    return rows, found


def design_fields(found: Mapping[str, Any]) -> dict[str, Any]:
    """Scale the weights and code the clusters, given all of a model's rows."""
    fields = dict(found)
    fields["notes"] = zero_weight_notes(fields.pop("n_zero"))
    if "weights" in fields:
        weights = fields["weights"] / fields["weights"].max()
        fields["weights"] = weights / weights.mean()
    if "groups" in fields:
        fields["groups"], labels = find_levels(fields["groups"])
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


def _usable_rows(
    gaps: dict[str, Flags], per_row: Mapping[str, Column], missing: str, index: pd.Index
) -> tuple[Flags | None, int]:
    if missing not in ("drop", "raise"):
        raise ValueError(f"missing must be 'drop' or 'raise', not {missing!r}.")
    for role, column in per_row.items():
        if column.missing is not None and role != "groups":
            gaps[role] = gaps.get(role, False) | column.missing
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
    dropped = any_of(gaps)
    if not len(index) or (dropped is not None and dropped.all()):
        worst = sorted(gaps, key=lambda name: -gaps[name].sum())
        counts = listing((f"{name} ({gaps[name].sum():,})" for name in worst), 5)
        cause = f" Rows that cannot be used, by column: {counts}." if gaps else ""
        error = NoRows(f"The data have no complete rows.{cause}")
        error.n_zero = n_zero
        raise error
    return None if dropped is None else ~dropped, n_zero


def any_of(masks: Mapping[str, Flags]) -> Flags | None:
    """Return the rows that any mask holds; None if there are no masks."""
    union = None
    for mask in masks.values():
        union = mask if union is None else union | mask
    return union


def total_offset(
    per_row: Mapping[str, Column], rows: Flags | None, index: pd.Index
) -> Floats | None:
    """Return the offset plus the log of the exposure."""
    total = None
    if "offset" in per_row:
        total = _numbers(per_row["offset"], rows, "offset", index)
    if "exposure" in per_row:
        logarithm = np.log(_positive(per_row["exposure"], rows, "exposure", index))
        total = logarithm if total is None else total + logarithm
    return total


def offset_columns(arguments: Mapping[str, Any]) -> dict[str, str | None]:
    """Return the column named as the offset and as the exposure; None if it was given as values."""
    given = {
        role: arguments[role] for role in ("offset", "exposure") if arguments[role] is not None
    }
    return {role: value if isinstance(value, str) else None for role, value in given.items()}


def subset(values: Any, rows: Flags | None) -> Any:
    """Return the rows under a mask; None stands for all."""
    return values if rows is None else values[rows]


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


def _cluster_labels(column: Column, rows: Flags | None, index: pd.Index) -> Any:
    if column.missing is not None and (unlabelled := subset(column.missing, rows)).any():
        raise DataError(
            f"groups has missing cluster labels, first in row "
            f"{row_label(index, int(unlabelled.argmax()))}. Label or remove those rows."
        )
    labels = subset(column.values, rows)
    check_exact_labels(labels, "groups")
    return labels


def carried_columns(means: Mapping[str, Sequence[str]], extra: Sequence[str]) -> list[str]:
    """Name the columns that a known-error model carries beside its regressors."""
    return list(dict.fromkeys([*extra, *(name for each in means.values() for name in each)]))


def read_extra(
    frame: Frame,
    readings: Mapping[str, Sequence[str]],
    extra: Sequence[str],
    transforms: Mapping[str, str],
) -> dict[str, Floats]:
    """Read those columns, each on its variable's scale, with NaN where they are missing."""
    owner = {column: name for name, columns in readings.items() for column in columns}
    return {
        column: frame.reading(column, owner.get(column, column), transforms).copy()
        for column in carried_columns(readings, extra)
    }


def required_gaps(carried: Mapping[str, Floats], required: Sequence[str]) -> dict[str, Flags]:
    """Return the masks of missing values in those carried columns that every row needs."""
    return {name: mask for name in required if (mask := np.isnan(carried[name])).any()}
