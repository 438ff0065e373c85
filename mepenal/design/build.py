"""The two ways to a `Design`: `from_formula` and `from_arrays`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from mepenal.design.absorbing import absorbing
from mepenal.design.builder import Builder, outcome_values
from mepenal.design.dask_rows import refuse
from mepenal.design.dask_scan import from_partitions
from mepenal.design.design import NO_TERMS, Design, Measurement
from mepenal.design.follow_up import Survival, add_columns, as_surv
from mepenal.design.measurement import check_identified
from mepenal.exceptions import DataError
from mepenal.formula.coding import INTERCEPT, factor_names
from mepenal.formula.encoder import Encoder
from mepenal.formula.factors import learn_factor
from mepenal.formula.readings import find_transforms
from mepenal.inputs.columns import is_partitioned, read_column
from mepenal.inputs.frame import Argument, Frame, name_of, numbered, read_argument
from mepenal.inputs.messages import listing, unknown_column
from mepenal.inputs.rows import design_fields, offset_columns, read_outcome
from mepenal.linalg.arrays import Floats
from mepenal.linalg.table import Table, ones
from mepenal.selection.blocks import Terms


def from_formula(
    formula: str,
    data: Any,
    *,
    partitioned: bool = False,
    instruments: bool = False,
    **arguments: Any,
) -> Design:
    """Build a design from a formula, with the `arguments` of `Builder.of`.

    `partitioned` says whether the model can be fitted to a Dask DataFrame, and `instruments`
    whether the formula must name some.
    """
    builder = Builder.of(**arguments)
    if is_partitioned(data) and hasattr(data, "columns"):
        if not partitioned:
            refuse("This model")
        if builder.family.survival:
            refuse("A Cox model")
        return from_partitions(builder, formula, instruments, data)
    frame = Frame(data)
    parsed = builder.parse(formula, frame.names, instruments)
    found = builder.read(frame, parsed.used, parsed.transforms, copy=True)
    fields = design_fields(found, builder.lonely_psu)
    index, survival = frame.index, None
    if parsed.survival:
        survival = Survival.of_formula(parsed, frame, builder.ties)
        endog, fields["event"] = survival.endog, survival.event
    else:
        outcome = outcome_values(parsed, frame)[0]
        endog, fields["event"] = read_outcome(outcome, parsed.outcome, builder.family, index)
    names = factor_names(parsed, frame)
    learnt = {name: learn_factor(parsed.factor(name), frame, index) for name in names}
    design = builder.assemble(parsed, frame, learnt, endog, fields | {"formula": formula})
    return survival.attached(design) if survival else absorbing(design, builder.family)


def from_arrays(
    endog: Any,
    exog: Any,
    mismeasured: Any = None,
    instruments: Any = None,
    *,
    intercept: bool = True,
    **arguments: Any,
) -> Design:
    """Build a design from arrays. Its columns are the intercept, `mismeasured`, then `exog`.

    Columns without names are x1, x2, ...; beside mismeasured ones, the exact covariates are
    z1, z2, ... and the instruments w1, w2, .... pandas objects are aligned on the first one's
    index. `stated` names the columns of `exog` whose error is stated. `means` and `extra` name
    columns of `exog` too, which are then no regressors; a mean takes its first reading's place.
    The other parameters are those of `Builder.of`.
    """
    if isinstance(endog, str):
        raise TypeError(f"endog must hold data. For a formula, use from_formula({endog!r}, data).")
    if isinstance(endog, pd.DataFrame) and endog.shape[1] == 1:
        endog = endog.iloc[:, 0]
    if is_partitioned(endog) or is_partitioned(exog):
        raise TypeError("For a Dask DataFrame, use from_formula; or call .compute() first.")
    builder = Builder.of(**arguments)
    for role, value in builder.per_row.items():
        if isinstance(value, str):
            raise TypeError(f"{role}={value!r} names a column, which needs a formula's data.")
    if surv := as_surv(endog, builder.family):
        endog, intercept = surv.columns["event"], False
    given = (endog, mismeasured, exog, instruments, *builder.per_row.values())
    labels = next((e.index for e in given if isinstance(e, pd.Series | pd.DataFrame)), None)
    column, endog_name = read_column(endog, "endog"), name_of(endog) or "y"
    labelled = labels is not None and len(labels) == len(column.values)
    index: Any = labels if labelled else pd.RangeIndex.from_range(range(len(column.values)))
    outcome = Frame({}, index)
    if surv:
        add_columns(surv, outcome, labelled)
        endog_name = f"Surv({', '.join(surv.columns)})"
    else:
        outcome.add([endog_name], column)

    prefix = "x" if mismeasured is None else "z"
    exact = read_argument(exog, "exog", prefix, index, labelled, bool(builder.carried))
    measured = read_argument(mismeasured, "mismeasured", "x", index, labelled)
    excluded = read_argument(instruments, "instruments", "w", index, labelled)
    transforms = find_transforms(builder.means, exact.frame.names)
    if builder.carried:
        exact.names, exact.named = _with_means(exact.names, builder), True
    for each in measured, excluded:
        each.frame.load(each.names)
    beside = [outcome, measured.frame, excluded.frame]
    found = builder.read(exact.frame, exact.names, transforms, beside, copy=True)
    fields = design_fields(found, builder.lonely_psu)
    survival = None
    if surv:
        survival = Survival({r: outcome[r] for r in surv.columns}, outcome.index, builder.ties)
        endog, fields["event"] = survival.endog, survival.event
    else:
        values = outcome[endog_name]
        endog, fields["event"] = read_outcome(values, endog_name, builder.family, outcome.index)
    _lay_out({"mismeasured": measured, "exog": exact, "instruments": excluded}, endog)

    first: tuple[str, ...] = (INTERCEPT,) if intercept else ()
    if (constant := None if survival else _find_column(exact.blocks)) is not None:
        first, notes = _take_intercept(exact, constant)
        fields["notes"] += notes
        constant += len(measured.names)
    regressors, nobs = measured.names + exact.names, len(endog)
    names = first + regressors
    if not names:
        raise DataError("The model has no columns: exog is empty and there is no intercept.")
    if first and (exact.named or measured.named) and first[0] in regressors:
        raise DataError(f"The column named {first[0]} is not constant. Rename it.")
    table = Table(nobs, [ones(nobs)] * len(first) + measured.blocks + exact.blocks)

    if mismeasured is not None or instruments is not None:
        roles = _instrumented_roles(measured, exact, excluded, names, nobs)
    elif builder.stated:
        roles = _stated_roles(list(builder.stated), names, table)
    else:
        roles = Measurement.none(nobs)
    offsets = offset_columns(builder.per_row)
    design = Design(
        endog,
        endog_name,
        table,
        names,
        Terms.single(names),
        bool(first),
        roles,
        Table(nobs, excluded.blocks),
        excluded.names,
        Terms.single(excluded.names) if excluded.names else NO_TERMS,
        encoder=Encoder(
            bool(first), regressors, {}, builder.means, offsets, True, constant, transforms
        ),
        **fields,
    )
    return survival.attached(design) if survival else absorbing(design, builder.family)


def _with_means(names: Sequence[str], builder: Builder) -> tuple[str, ...]:
    """Leave out the readings and other extra columns; a mean takes its first reading's place."""
    means, carried = builder.means, builder.carried
    place = {readings[0]: name for name, readings in means.items() if name not in names}
    names = [place.get(name, name) for name in names]
    return tuple(name for name in names if name in means or name not in carried)


def _lay_out(arguments: Mapping[str, Argument], endog: Floats) -> None:
    """Fill in each argument's blocks, and refuse columns that have two roles."""
    named = [each.names for each in arguments.values() if each.named]
    taken = Counter(chain(*named)) if named else {}
    for role, each in arguments.items():
        each.blocks = each.frame.blocks(each.names)
        if taken and not each.named and not taken.keys().isdisjoint(each.names):
            each.names = numbered(role, len(each.names))
        if (j := _find_column(each.blocks, endog)) is not None:
            raise DataError(f"{each.names[j]} in {role} is the outcome itself. Remove it there.")
    if repeated := [name for name in arguments["mismeasured"].names if taken.get(name, 0) > 1]:
        raise DataError(
            f"The mismeasured {listing(repeated)} cannot also be in exog or instruments, which "
            "must be free of its error. Remove it there, or rename it if it is another variable."
        )


def _find_column(blocks: Sequence[Floats], values: Floats | None = None) -> int | None:
    """Return the first column equal to `values`; by default, constant and not zero."""
    before = 0
    for block in blocks:
        # Ever more rows of ever fewer columns are compared, so one value rules out most.
        candidates = (block[-1] == (block[0] if values is None else values[-1])).nonzero()[0]
        if values is None and len(candidates):
            candidates = candidates[block[0, candidates] != 0]
        start, step = 0, 16
        while len(candidates) and start < len(block):
            rows = slice(start, start + step)
            target = block[0, candidates] if values is None else values[rows, None]
            candidates = candidates[(block[rows, candidates] == target).all(axis=0)]
            start, step = start + step, min(4 * step, 16_384)
        if len(candidates):
            return before + int(candidates[0])
        before += block.shape[1]
    return None


def _take_intercept(exact: Argument, position: int) -> tuple[tuple[str], tuple[str, ...]]:
    """Remove a constant column. Return the intercept's name, and a note if it may surprise."""
    name = exact.names[position]
    is_ones = exact.pop(position) == 1
    expected = is_ones and (not exact.named or name.lower() in ("const", "constant", "intercept"))
    label = name if exact.named else position + 1
    notes = () if expected else (f"The constant column {label} of exog is taken as the intercept.",)
    return (name if is_ones and exact.named else INTERCEPT,), notes


def _instrumented_roles(
    measured: Argument, exact: Argument, excluded: Argument, names: Sequence[str], nobs: int
) -> Measurement:
    if not measured.names:
        raise DataError("mismeasured has no columns. For exact data, use PenalizedGLM.")
    variable = np.arange(len(measured.names))
    columns = variable + names.index(measured.names[0])
    roles = Measurement(measured.names, Table(nobs, measured.blocks), columns, variable)
    own = set(excluded.names).difference(exact.names) if excluded.named else excluded.names
    check_identified(roles, names, len(own), "Exact covariates go in exog, and are no instruments.")
    return roles


def _stated_roles(stated: list[str], names: Sequence[str], table: Table) -> Measurement:
    position = {name: j for j, name in enumerate(names)}
    for name in stated:
        if name not in position:
            raise DataError(unknown_column(name, names))
    columns = np.array([position[name] for name in stated])
    order = columns.argsort()
    return Measurement(stated, Table(table.nobs, [table.take(columns)]), columns[order], order)
