"""The two ways to a `Design`: `from_formula`, and `from_arrays`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from mepenal.core.families import Family
from mepenal.design.arrays import from_arrays
from mepenal.design.design import Design, Mismeasured
from mepenal.design.expression import Categories
from mepenal.design.factors import Factor
from mepenal.design.formula import parse_formula
from mepenal.design.frame import Frame
from mepenal.design.instrumented import instrumented_roles
from mepenal.design.layout import lay_out
from mepenal.design.levels import find_levels, match_levels
from mepenal.design.outcome import read_outcome
from mepenal.design.rows import read_extra, read_per_row, select_rows
from mepenal.design.splitter import Splitter
from mepenal.design.stated import stated_roles
from mepenal.exceptions import FormulaError

__all__ = ["from_arrays", "from_formula"]


def from_formula(
    formula: str,
    data: Any,
    *,
    family: Family,
    instruments: bool,
    weights: Any = None,
    groups: Any = None,
    offset: Any = None,
    exposure: Any = None,
    missing: str = "drop",
    mismeasured: Sequence[str] = (),
    means: Mapping[str, Sequence[str]] | None = None,
    extra: Sequence[str] = (),
) -> Design:
    """Build a design from a formula.

    Parameters
    ----------
    formula : str
        It must name instruments if `instruments` is true, and must not otherwise.
    data : DataFrame or mapping
        Large columns of floats are not copied unless rows are dropped.
    family : Family
        Decides which outcomes are valid.
    instruments : bool
        Whether the model has instruments.
    weights, groups, offset, exposure : str, Series or array, optional
        A Series is aligned on the data's index.
    missing : {"drop", "raise"}
        What to do with incomplete rows.
    mismeasured : sequence of str
        The columns, or factors as written, whose error is stated.
    means : mapping, optional
        Defines each key as a column: the mean of those of its readings that are present.
    extra : sequence of str
        Columns for `Design.extra`, which holds the readings too. They may have gaps.
    """
    frame = Frame(data)
    means = dict(means or {})
    arguments = {"weights": weights, "groups": groups, "offset": offset, "exposure": exposure}
    named = {role: name for role, name in arguments.items() if isinstance(name, str)}
    carried = read_extra(frame, means, extra)
    available = dict.fromkeys([*frame.names, *means]) if means else frame.names
    reserved = [*named.values(), *(carried.keys() - means.keys())]
    parsed = parse_formula(formula, available, instruments, reserved)

    per_row = read_per_row(arguments, frame.index, frame, frame.labelled)
    used = parsed.columns([(parsed.outcome,), *parsed.regressors, *parsed.instruments])
    for name in means.keys() & used:
        frame.define_mean(name, means[name])
    frame.load(used)
    rows, fields = select_rows(frame.missing, per_row, carried, missing, family, frame.index)
    frame.keep(rows)
    index = frame.index
    outcome = _outcome_values(parsed.factor(parsed.outcome), frame)
    endog, event = read_outcome(outcome, parsed.outcome, family, index)

    regressors, excluded, learnt, notes = lay_out(parsed, frame)
    fields["notes"] += notes
    if not regressors.names:
        raise FormulaError(f"The model has no columns. {' '.join(notes)}")
    roles = Mismeasured.none(len(index))
    if instruments:
        roles = instrumented_roles(Splitter(parsed, frame, regressors, learnt), excluded)
    elif mismeasured:
        roles = stated_roles(Splitter(parsed, frame, regressors, learnt), list(mismeasured))
    values = {name: each.values for name, each in learnt.items()}
    offsets = {role: named[role] for role in ("offset", "exposure") if role in named}
    return Design(
        endog,
        parsed.outcome,
        regressors.encoder.table(frame, values),
        regressors.names,
        regressors.terms,
        parsed.intercept,
        roles,
        excluded.encoder.table(frame, values),
        excluded.names,
        excluded.terms,
        formula=formula,
        event=event,
        encoder=replace(regressors.encoder, means=means, per_row=offsets),
        **fields,
    )


def _outcome_values(factor: Factor, frame: Frame) -> Any:
    value = factor.run(frame, frame.index, learn=True)
    if not isinstance(value, Categories):
        return factor.as_column(value, frame.index)
    values = factor.as_column(value.data, frame.index)
    levels = find_levels(values)[1] if value.levels is None else list(value.levels)
    return pd.Categorical.from_codes(match_levels(values, levels, factor.name), pd.Index(levels))
