"""Which rows are used, and their outcome, weights, clusters and offsets."""

from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from mepenal.exceptions import DataError
from mepenal.inputs.clusters import code_clusters
from mepenal.inputs.columns import Column, align, as_floats, check_finite, is_numeric, read_column
from mepenal.inputs.frame import Frame, labels_of, name_of
from mepenal.inputs.levels import check_categorical, check_exact_labels, find_labels, find_levels
from mepenal.inputs.messages import listing, row_label
from mepenal.least_squares.absorbed import Absorbed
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
            f"{role.split()[0]} has missing {'cluster ' * (role != 'strata')}labels, first in row "
            f"{row_label(index, int(unlabelled.argmax()))}. Label or remove those rows."
        )
    labels = subset(column.values, rows)
    check_exact_labels(labels, role)
    return labels


#: The arguments that give a value for each row, and what checks each on the rows used.
PER_ROW: dict[str, Any] = {
    "offset": _numbers,
    "exposure": _positive,
    "weights": _positive,
    "groups": _labels,
    "strata": _labels,
    "absorb": _labels,
    "subset": None,
}
#: Those that describe the sampling design, in which a missing value is an error.
LABELS = ("groups", "groups 2", "strata")
# A longer list holds one label a row.
_MOST_FACTORS = {"groups": 3, "absorb": 12}
_OFFSETS = ("offset", "exposure")


class NoRows(DataError):
    """No row can be used. `unused` counts some causes, and `labels` is as in `check_per_row`."""

    unused: Mapping[str, int] = {}
    labels: Mapping[str, Any] = {}


def one_column_each(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Give each column of an argument a role: ``groups 2``, or ``absorb`` and a name."""
    roles: dict[str, Any] = {}
    for role, value in arguments.items():
        columns = _columns_of(value, role) if role in _MOST_FACTORS else [value]
        if role == "absorb":
            names = [c if isinstance(c, str) else name_of(c) for c in columns]
            names = [name if names.count(name) == 1 else "" for name in names]
            keys = [f"absorb {name or f'factor {j + 1}'}" for j, name in enumerate(names)]
        elif len(columns) > len(keys := [role, f"{role} 2"]):
            raise ValueError(f"groups takes one or two ways of clustering, not {len(columns)}.")
        roles.update(zip(keys, columns, strict=False))
    return roles


def _columns_of(value: Any, role: str) -> list[Any]:
    if isinstance(value, pd.MultiIndex):
        raise TypeError(f"For a factor from each level of an index, give {role}=index.to_frame().")
    if isinstance(value, pd.DataFrame):
        return [column for _, column in value.items()]
    if len(getattr(value, "shape", ())) == 2:
        return [*value.T] if isinstance(value, np.ndarray) else [value[c] for c in labels_of(value)]
    listed = isinstance(value, list | tuple) and len(value) <= _MOST_FACTORS[role]
    return list(value) if listed and all(map(np.iterable, value)) else [value]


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
                raise DataError(
                    f"{role} has {count:,} rows, but the data have {nobs:,}. Give the name of one "
                    "column, or a value for each row."
                    + f" At most {_MOST_FACTORS['absorb']} can be absorbed."
                    * ("absorb" in role)
                )
    return columns


def check_per_row(
    per_row: Mapping[str, Column], rows: Flags | None, index: pd.Index
) -> dict[str, Any]:
    """Return the values in the rows used. The offset includes the log of the exposure.

    ``labels`` holds those of `LABELS`, as `code_clusters` takes them, and ``absorb`` the factors.
    """
    found: dict[str, Any] = {"labels": {}, "absorb": {}}
    for role, column in per_row.items():
        kind, _, name = role.partition(" ")
        if PER_ROW[kind] is not None:
            into = found["labels"] if role in LABELS else found.get(kind, found)
            into[name if kind == "absorb" else role] = PER_ROW[kind](column, rows, role, index)
    found["labels"] = _whole_survey(per_row, rows) or found["labels"]
    if "exposure" in found:
        found["offset"] = found.get("offset", 0) + np.log(found.pop("exposure"))
    return found


def _whole_survey(per_row: Mapping[str, Column], rows: Flags | None) -> dict[str, Any]:
    """Return the labels of all rows that have them, if there are strata, and mark those used."""
    if "strata" not in per_row:
        return {}
    columns = {role: per_row[role] for role in LABELS if role in per_row}
    labelled = complete_rows(column.missing for column in columns.values())
    used = np.ones(len(columns["strata"].values), dtype=bool) if rows is None else rows
    values = {role: column.values for role, column in columns.items()} | {"used": used}
    return {role: subset(each, labelled) for role, each in values.items()}


def _outside(column: Column) -> Flags:
    flags = as_floats(column, "subset") if is_numeric(column.values) else np.array([-1.0])
    if not np.isin(flags[~np.isnan(flags)], (0, 1)).all():
        raise DataError("subset must be True or False in each row, as data.age >= 18 is.")
    return flags == 0


def offset_columns(arguments: Mapping[str, Any]) -> dict[str, str | None]:
    """Return the column named as the offset and as the exposure; None if it was given as values."""
    given = {role: value for role, value in arguments.items() if role in _OFFSETS}
    return {role: value if isinstance(value, str) else None for role, value in given.items()}


def usable_rows(
    masks: Iterable[tuple[str, Flags]], per_row: Mapping[str, Column], missing: str, index: pd.Index
) -> tuple[Flags | None, dict[str, int]]:
    """Return the mask of the rows to use, None for all, and counts of others by their cause.

    `masks` pairs the names of columns with their missing values.
    """
    if missing not in ("drop", "raise"):
        raise ValueError(f"missing must be 'drop' or 'raise', not {missing!r}.")
    others = [(role, column.missing) for role, column in per_row.items() if role not in LABELS]
    gaps: dict[str, Flags] = {}
    outside = _outside(per_row["subset"]) if "subset" in per_row else None
    for name, each in [*masks, *others]:
        each = each if each is None or outside is None else each & ~outside
        if each is not None and (outside is None or each.any()):
            gaps[name] = gaps.get(name, False) | each
    if gaps and missing == "raise":
        name, mask = next(iter(gaps.items()))
        raise DataError(
            f"There are missing values in {listing(gaps)}; the first of {name} is in row "
            f"{row_label(index, int(mask.argmax()))}. Fill them in, or use missing='drop'."
        )
    unused = {}
    if "weights" in per_row and (zero := as_floats(per_row["weights"], "weights") == 0).any():
        gaps["weights"], unused["zero"] = gaps.get("weights", False) | zero, int(zero.sum())
    if outside is not None and outside.any():
        gaps["subset"], unused["outside"] = gaps.get("subset", False) | outside, int(outside.sum())
    rows = complete_rows(gaps.values())
    if not len(index) or (rows is not None and not rows.any()):
        worst = sorted(gaps, key=lambda name: -gaps[name].sum())
        counts = listing((f"{name} ({gaps[name].sum():,})" for name in worst), 5)
        cause = f" Rows that cannot be used, by column: {counts}." if gaps else ""
        error = NoRows(f"The data have no complete rows.{cause}")
        error.unused, error.labels = unused, _whole_survey(per_row, rows)
        raise error
    return rows, unused


def complete_rows(masks: Iterable[Flags | None]) -> Flags | None:
    """Return the rows that no mask holds; None if there are no masks."""
    present = [mask for mask in masks if mask is not None]
    return ~reduce(np.logical_or, present) if present else None


def subset(values: Any, rows: Flags | None) -> Any:
    """Return the rows under a mask; None stands for all."""
    return values if rows is None else values[rows]


def design_fields(found: Mapping[str, Any], lonely_psu: str) -> dict[str, Any]:
    """Scale the weights and code the labels, given all of a model's rows."""
    fields = dict(found)
    fields["notes"] = unused_notes(fields.pop("unused"))
    if "weights" in fields:
        weights = fields["weights"] / fields["weights"].max()
        fields["weights"] = weights / weights.mean()
    if factors := fields.pop("absorb"):
        codes, levels = zip(*map(find_labels, factors.values(), factors, strict=True), strict=True)
        fields["absorbed"] = Absorbed(tuple(factors), codes, levels)
    labels = fields.pop("labels")
    return fields | code_clusters(labels, lonely_psu)


def unused_notes(counts: Mapping[str, int]) -> tuple[str, ...]:
    """Return the summary's notes on rows that were dropped though they may be complete."""
    causes = {"zero": "for a weight of zero", "outside": "as outside the subset"}
    return tuple(
        f"Rows dropped {why}: {counts[k]:,}." for k, why in causes.items() if counts.get(k)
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
