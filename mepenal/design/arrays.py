"""A `Design` from arrays, Series and DataFrames."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from mepenal.core.arrays import Flags, Floats
from mepenal.core.families import Family
from mepenal.core.table import Table, ones
from mepenal.core.terms import Terms
from mepenal.design.columns import align, as_floats, check_finite, is_finite, own, read_column
from mepenal.design.design import Design, Mismeasured
from mepenal.design.encoder import Encoder
from mepenal.design.expression import unknown_column
from mepenal.design.formula import listing
from mepenal.design.frame import Frame
from mepenal.design.layout import INTERCEPT
from mepenal.design.outcome import read_outcome
from mepenal.design.roles import check_identified
from mepenal.design.rows import (
    complete_rows,
    extra_fields,
    per_row_fields,
    read_extra,
    read_per_row,
    subset,
)
from mepenal.exceptions import DataError

_PANDAS = (pd.Series, pd.DataFrame)


@dataclass
class _Matrix:
    """One argument's columns, as blocks of floats."""

    blocks: list[Floats]
    names: tuple[str, ...]
    named: bool = False
    finite: bool = True

    def gaps(self) -> dict[str, Flags]:
        """Return the masks of the columns that have missing values."""
        if self.finite:
            return {}
        masks = (mask for block in self.blocks for mask in np.isnan(block).T)
        return {name: mask for name, mask in zip(self.names, masks, strict=True) if mask.any()}

    def keep(self, rows: Flags | None, index: pd.Index) -> None:
        """Keep some rows, which must be finite."""
        if rows is not None:
            self.blocks = [block[rows] for block in self.blocks]
        start = 0
        for block in () if self.finite else self.blocks:
            check_finite(block, self.names[start : start + block.shape[1]], index)
            start += block.shape[1]

    def pop_constant(self, prefix: str) -> tuple[int, str, float] | None:
        """Remove the first non-zero constant column, and return its position, name and value."""
        start = 0
        for number, block in enumerate(self.blocks):
            if (j := _find_constant(block)) is not None:
                pieces = (block[:, :j], block[:, j + 1 :])
                self.blocks[number : number + 1] = [piece for piece in pieces if piece.size]
                j, value, names = start + j, block[0, j], self.names
                self.names = names[:j] + names[j + 1 :] if self.named else names[:-1]
                return j, names[j] if self.named else INTERCEPT, value
            start += block.shape[1]
        return None


def from_arrays(
    endog: Any,
    exog: Any,
    mismeasured: Any = None,
    instruments: Any = None,
    *,
    family: Family,
    intercept: bool = True,
    weights: Any = None,
    groups: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: str = "drop",
    stated: Sequence[str] = (),
    means: Mapping[str, Sequence[str]] | None = None,
    extra: Sequence[str] = (),
) -> Design:
    """Build a design from arrays. Its columns are the intercept, `mismeasured`, then `exog`.

    Columns without names are x1, x2, ...; beside mismeasured ones, the exact covariates are
    z1, z2, ... and the instruments w1, w2, .... pandas objects are aligned on the first one's
    index. `stated` names the columns of `exog` whose error is stated. `means` and `extra` name
    columns of `exog` too, which are then no regressors; a mean takes its first reading's place.
    The other parameters are those of `from_formula`.
    """
    arguments = {"weights": weights, "groups": groups, "offset": offset, "exposure": exposure}
    labels = None
    for each in (endog, mismeasured, exog, instruments, weights, groups, offset, exposure):
        if isinstance(each, _PANDAS):
            labels = each.index
            break
    outcome_name = _outcome_name(endog)
    outcome = read_column(
        endog.iloc[:, 0]
        if outcome_name and isinstance(endog, pd.DataFrame) and endog.shape[1] == 1
        else endog,
        "endog",
    )
    nobs = len(outcome.values)
    index = _positions(nobs) if labels is None or len(labels) != nobs else labels

    prefix = "x" if mismeasured is None else "z"
    exog = align(exog, labels, "exog")
    frame = Frame(exog) if hasattr(exog, "columns") and (means or extra) else None
    carried = {}
    if means or extra:
        if frame is None:
            frame = Frame(
                pd.DataFrame(exog).set_axis(_numbered(prefix, np.shape(exog)[-1]), axis=1)
            )
        carried = read_extra(frame, means or {}, extra)
        exog = _with_means(frame, means or {}, carried)
    exact = _read_matrix(exog, "exog", prefix, nobs)
    measured = _read_matrix(align(mismeasured, labels, "mismeasured"), "mismeasured", "x", nobs)
    excluded = _read_matrix(align(instruments, labels, "instruments"), "instruments", "w", nobs)
    matrices = (measured, exact, excluded)

    per_row = read_per_row(arguments, index, None)
    gaps = {} if outcome.missing is None else {outcome_name: outcome.missing}
    for matrix in matrices:
        for name, mask in matrix.gaps().items():
            gaps[name] = gaps.get(name, False) | mask
    rows, fields = complete_rows(gaps, per_row, missing, index)
    index = subset(index, rows)
    nobs = len(index)
    for matrix in matrices:
        matrix.keep(rows, index)
    fields |= per_row_fields(per_row, rows, family, index) | extra_fields(carried, rows, index)
    endog, event = read_outcome(subset(outcome.values, rows), outcome_name, family, index)

    first, position = (INTERCEPT,) if intercept else (), None
    if constant := exact.pop_constant(prefix):
        position, name, value = constant
        position += len(measured.names)
        first = (name if value == 1 else INTERCEPT,)
        if name.lower() not in ("const", "constant", "intercept") or value != 1:
            label = name if exact.named else f"{position + 1}"
            fields["notes"] += (f"The constant column {label} is taken as the intercept.",)
    regressors = measured.names + exact.names
    names = first + regressors
    if not names:
        raise DataError("The model has no columns: exog is empty and there is no intercept.")
    if exact.named or measured.named or excluded.named:
        _check_names(
            names, measured.names, excluded.names, outcome_name, isinstance(endog, _PANDAS)
        )
    table = Table(nobs, [ones(nobs)] * len(first) + measured.blocks + exact.blocks)

    roles = Mismeasured.none(nobs)
    if mismeasured is not None or instruments is not None:
        if not measured.names:
            raise DataError("mismeasured has no columns. For exact data, use PenalizedGLM.")
        variable = np.arange(len(measured.names))
        roles = Mismeasured(
            measured.names, Table(nobs, measured.blocks), variable + len(first), variable
        )
        check_identified(roles, names, len(excluded.names), "Exact covariates go in exog.")
    elif stated:
        roles = _stated_roles(list(stated), names, table)
    return Design(
        endog,
        outcome_name,
        table,
        names,
        Terms.single(names),
        bool(first),
        roles,
        Table(nobs, excluded.blocks),
        excluded.names,
        Terms.single(excluded.names),
        index=index,
        event=event,
        encoder=Encoder(
            bool(first), regressors, means=means or {}, positional=True, constant=position
        ),
        **fields,
    )


def _outcome_name(endog: Any) -> str:
    if isinstance(endog, pd.DataFrame) and endog.shape[1]:
        return str(endog.columns[0])
    return _name_of(endog) or "y"


def _name_of(values: Any) -> str:
    name = getattr(values, "name", None)
    return "" if name is None else str(name)


def _read_matrix(values: Any, role: str, prefix: str, nobs: int) -> _Matrix:
    if values is None:
        return _Matrix([], ())
    if isinstance(values, str):
        raise TypeError(f"{role} must hold data, not the text {values!r}. See from_formula.")
    if hasattr(values, "toarray"):
        raise TypeError(f"{role} is a sparse matrix. Pass {role}.toarray().")
    names: tuple[str, ...] = ()
    if isinstance(values, Mapping):
        values = pd.DataFrame(values)
    if hasattr(values, "columns"):
        if not isinstance(values.columns, pd.RangeIndex):
            names = tuple(map(str, values.columns))
        blocks = _frame_blocks(values)
    elif np.ndim(values) == 1:
        names = (_name_of(values),) if _name_of(values) else ()
        blocks = [as_floats(read_column(values, role), role)[:, None]]
    else:
        blocks = _array_blocks(values, role)
    for block in blocks:
        if len(block) != nobs:
            raise DataError(f"{role} has {len(block):,} rows, but endog has {nobs:,}.")
    width = sum(block.shape[1] for block in blocks)
    return _Matrix(
        blocks, names or _numbered(prefix, width), bool(names), all(map(is_finite, blocks))
    )


def _frame_blocks(data: Any) -> list[Floats]:
    frame = Frame(data)
    frame.load(frame.names)
    return list(frame.blocks(list(frame.names), complete=False))


def _array_blocks(values: Any, role: str) -> list[Floats]:
    array = np.asanyarray(values)
    if array.ndim != 2:
        raise DataError(f"{role} must have rows and columns, but has the shape {array.shape}.")
    if array.dtype.kind in "fiub" and not np.ma.isMaskedArray(array):
        return [own(np.asarray(array, dtype=np.float64))]
    labels = (f"Column {j + 1} of {role}" for j in range(array.shape[1]))
    return [
        as_floats(read_column(c, name), name)[:, None]
        for c, name in zip(array.T, labels, strict=True)
    ]


def _with_means(
    frame: Frame, means: Mapping[str, Sequence[str]], carried: Mapping[str, Floats]
) -> pd.DataFrame:
    place = {readings[0]: name for name, readings in means.items() if name not in frame.names}
    names = [place.get(name, name) for name in frame.names]
    names = [name for name in names if name in means or name not in carried]
    for name, readings in means.items():
        frame.define_mean(name, readings)
    frame.load(names)
    columns = (column for block in frame.blocks(names, complete=False) for column in block.T)
    return pd.DataFrame(dict(zip(names, columns, strict=True)), copy=False)


def _stated_roles(stated: list[str], names: Sequence[str], table: Table) -> Mismeasured:
    for name in stated:
        if name not in names:
            raise DataError(unknown_column(name, names))
    columns = np.array([names.index(name) for name in stated])
    values = table.take(columns)
    order = columns.argsort()
    measured = dict(zip(stated, values.T, strict=True))
    return Mismeasured(stated, Table(table.nobs, [values]), columns[order], order, stated=measured)


def _check_names(
    names: Sequence[str],
    measured: Sequence[str],
    instruments: Sequence[str],
    outcome: str,
    named: bool,
) -> None:
    if len(set(names)) < len(names):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        raise DataError(
            f"Several regressors are named {listing(repeated)}. Give each column once, as either "
            "mismeasured or exact, and under a name of its own."
        )


def _find_constant(block: Floats) -> int | None:
    """Return the first column that is constant and not zero, reading few rows of the others."""
    top = block[0]
    same = top == block[-1]
    if not np.count_nonzero(same):
        return None
    candidates = np.flatnonzero(same & (top != 0))
    start, step = 1, 16
    while len(candidates) and start < len(block):
        rows = block[start : start + step, candidates]
        candidates = candidates[(rows == top[candidates]).all(axis=0)]
        start, step = start + step, min(4 * step, 16_384)
    return int(candidates[0]) if len(candidates) else None


@lru_cache(maxsize=16)
def _numbered(prefix: str, count: int) -> tuple[str, ...]:
    return tuple(f"{prefix}{j}" for j in range(1, count + 1))


def _positions(nobs: int) -> pd.Index:
    return pd.RangeIndex(nobs)
