"""A `Design` from arrays, Series and DataFrames."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mepenal.core.arrays import Floats
from mepenal.core.families import Family
from mepenal.core.table import Table, ones
from mepenal.core.terms import Terms
from mepenal.design.coding import INTERCEPT
from mepenal.design.columns import align, read_column
from mepenal.design.design import NO_TERMS, Design, Mismeasured
from mepenal.design.encoder import Encoder
from mepenal.design.frame import Frame
from mepenal.design.matrix import Matrix, name_of, numbered, read_matrix
from mepenal.design.messages import listing, unknown_column
from mepenal.design.mismeasured import check_identified
from mepenal.design.outcome import read_outcome
from mepenal.design.partitioned import is_partitioned
from mepenal.design.readings import find_transforms
from mepenal.design.rows import (
    design_fields,
    offset_columns,
    read_extra,
    read_per_row,
    required_gaps,
    select_rows,
    subset,
)
from mepenal.exceptions import DataError

_PANDAS = (pd.Series, pd.DataFrame)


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
    required: Sequence[str] = (),
) -> Design:
    """Build a design from arrays. Its columns are the intercept, `mismeasured`, then `exog`.

    Columns without names are x1, x2, ...; beside mismeasured ones, the exact covariates are
    z1, z2, ... and the instruments w1, w2, .... pandas objects are aligned on the first one's
    index. `stated` names the columns of `exog` whose error is stated. `means` and `extra` name
    columns of `exog` too, which are then no regressors; a mean takes its first reading's place.
    The other parameters are those of `Builder`.
    """
    if isinstance(endog, str):
        raise TypeError(f"endog must hold data. For a formula, use from_formula({endog!r}, data).")
    if isinstance(endog, pd.DataFrame) and endog.shape[1] == 1:
        endog = endog.iloc[:, 0]
    given = (endog, mismeasured, exog, instruments, weights, groups, offset, exposure)
    if is_partitioned(endog) or is_partitioned(exog):
        raise TypeError("For a Dask DataFrame, use from_formula; or call .compute() first.")
    labels = next((each.index for each in given if isinstance(each, _PANDAS)), None)
    outcome, outcome_name = read_column(endog, "endog"), name_of(endog) or "y"
    nobs = len(outcome.values)

    exog = align(exog, labels, "exog")
    carried: dict[str, Floats] = {}
    transforms: dict[str, str] = {}
    if means or extra:
        exog, carried, transforms = _set_aside(exog, means or {}, extra)
    mismeasured = align(mismeasured, labels, "mismeasured")
    instruments = align(instruments, labels, "instruments")
    exact = read_matrix(exog, "exog", "x" if mismeasured is None else "z", nobs)
    measured = read_matrix(mismeasured, "mismeasured", "x", nobs)
    excluded = read_matrix(instruments, "instruments", "w", nobs)
    matrices = {"mismeasured": measured, "exog": exact, "instruments": excluded}
    if exact.named or measured.named or excluded.named:
        _check_names(matrices)

    index = (
        pd.RangeIndex.from_range(range(nobs)) if labels is None or len(labels) != nobs else labels
    )
    arguments = {"weights": weights, "groups": groups, "offset": offset, "exposure": exposure}
    per_row = read_per_row(arguments, index, None, index is labels)
    gaps = {} if outcome.missing is None else {outcome_name: outcome.missing}
    gaps |= required_gaps(carried, required)
    for matrix in matrices.values():
        for name, mask in matrix.gaps().items():
            gaps[name] = gaps.get(name, False) | mask
    rows, found = select_rows(gaps, per_row, carried, missing, family, index)
    fields = design_fields(found)
    index = fields["index"]
    nobs = len(index)
    endog, event = read_outcome(subset(outcome.values, rows).copy(), outcome_name, family, index)
    for role, matrix in matrices.items():
        matrix.keep(rows, index)
        if (j := matrix.find(endog)) is not None:
            raise DataError(f"{matrix.names[j]} in {role} is the outcome itself. Remove it there.")

    first: tuple[str, ...] = (INTERCEPT,) if intercept else ()
    if (constant := exact.find()) is not None:
        first, notes = _take_intercept(exact, constant)
        fields["notes"] += notes
        constant += len(measured.names)
    regressors = measured.names + exact.names
    names = first + regressors
    if not names:
        raise DataError("The model has no columns: exog is empty and there is no intercept.")
    if first and (exact.named or measured.named) and first[0] in regressors:
        raise DataError(f"The column named {first[0]} is not constant. Rename it.")
    table = Table(nobs, [ones(nobs)] * len(first) + measured.blocks + exact.blocks)

    if mismeasured is not None or instruments is not None:
        roles = _instrumented_roles(measured, exact, excluded, names, nobs)
    else:
        roles = _stated_roles(list(stated), names, table) if stated else Mismeasured.none(nobs)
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
        Terms.single(excluded.names) if excluded.names else NO_TERMS,
        event=event,
        encoder=Encoder(
            bool(first),
            regressors,
            {},
            means or {},
            offset_columns(arguments),
            True,
            constant,
            transforms,
        ),
        **fields,
    )


def _set_aside(
    exog: Any, means: Mapping[str, Sequence[str]], extra: Sequence[str]
) -> tuple[pd.DataFrame, dict[str, Floats], dict[str, str]]:
    """Take the readings and other extra columns out of `exog`, and put the means in."""
    if not (hasattr(exog, "columns") or isinstance(exog, Mapping)):
        exog = pd.DataFrame(exog)
    if isinstance(getattr(exog, "columns", None), pd.RangeIndex):
        exog = exog.set_axis(numbered("x", exog.shape[1]), axis=1)
    frame = Frame(exog)
    transforms = find_transforms(means, frame.names)
    carried = read_extra(frame, means, extra, transforms)
    place = {readings[0]: name for name, readings in means.items() if name not in frame.names}
    names = [place.get(name, name) for name in frame.names]
    names = [name for name in names if name in means or name not in carried]
    for name, readings in means.items():
        frame.define_mean(name, readings, transforms)
    frame.load(names)
    columns = (column for block in frame.blocks(names, complete=False) for column in block.T)
    return pd.DataFrame(dict(zip(names, columns, strict=True)), copy=False), carried, transforms


def _check_names(matrices: Mapping[str, Matrix]) -> None:
    taken = Counter(name for matrix in matrices.values() if matrix.named for name in matrix.names)
    for role, matrix in matrices.items():
        if not matrix.named and not taken.keys().isdisjoint(matrix.names):
            matrix.names = numbered(role, len(matrix.names))
    if repeated := [name for name in matrices["mismeasured"].names if taken[name] > 1]:
        raise DataError(
            f"The mismeasured {listing(repeated)} cannot also be in exog or instruments, which "
            "must be free of its error. Remove it there, or rename it if it is another variable."
        )


def _take_intercept(exact: Matrix, position: int) -> tuple[tuple[str], tuple[str, ...]]:
    """Remove a constant column. Return the intercept's name, and a note if it may surprise."""
    name = exact.names[position]
    is_ones = exact.pop(position) == 1
    expected = is_ones and (not exact.named or name.lower() in ("const", "constant", "intercept"))
    label = name if exact.named else position + 1
    notes = () if expected else (f"The constant column {label} of exog is taken as the intercept.",)
    return (name if is_ones and exact.named else INTERCEPT,), notes


def _instrumented_roles(
    measured: Matrix, exact: Matrix, excluded: Matrix, names: Sequence[str], nobs: int
) -> Mismeasured:
    if not measured.names:
        raise DataError("mismeasured has no columns. For exact data, use PenalizedGLM.")
    variable = np.arange(len(measured.names))
    columns = variable + names.index(measured.names[0])
    roles = Mismeasured(measured.names, Table(nobs, measured.blocks), columns, variable)
    own = set(excluded.names).difference(exact.names) if excluded.named else excluded.names
    check_identified(roles, names, len(own), "Exact covariates go in exog, and are no instruments.")
    return roles


def _stated_roles(stated: list[str], names: Sequence[str], table: Table) -> Mismeasured:
    position = {name: j for j, name in enumerate(names)}
    for name in stated:
        if name not in position:
            raise DataError(unknown_column(name, names))
    columns = np.array([position[name] for name in stated])
    order = columns.argsort()
    return Mismeasured(stated, Table(table.nobs, [table.take(columns)]), columns[order], order)
