"""The steps from a formula and rows to a `Design`."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from mepenal.core.arrays import Floats
from mepenal.core.families import Family
from mepenal.design.coding import INTERCEPT, lay_out
from mepenal.design.design import Design, Mismeasured
from mepenal.design.expression import Categories
from mepenal.design.factors import Learnt
from mepenal.design.frame import Frame
from mepenal.design.levels import find_levels, match_levels
from mepenal.design.mismeasured import Splitter, instrumented_roles, stated_roles
from mepenal.design.parse import parse_formula
from mepenal.design.readings import find_transforms
from mepenal.design.roles import Formula
from mepenal.design.rows import (
    carried_columns,
    offset_columns,
    read_extra,
    read_per_row,
    required_gaps,
    select_rows,
)
from mepenal.exceptions import FormulaError


@dataclass
class Builder:
    """All that defines a design but the data, so that it serves any set of rows.

    Attributes
    ----------
    text : str
        The formula. It must name instruments if `instruments` is true, and must not otherwise.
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
    means : mapping
        Defines each key as a column: the mean of those of its readings that are present.
    truth : mapping
        The column of each variable's true values.
    extra : sequence of str
        Columns for `Design.extra`, which holds the readings too. They may have gaps.
    required : sequence of str
        Those of `extra` in which a gap makes the row incomplete.
    """

    text: str
    family: Family
    instruments: bool
    weights: Any = None
    groups: Any = None
    offset: Any = None
    exposure: Any = None
    missing: str = "drop"
    mismeasured: Sequence[str] = ()
    means: Mapping[str, Sequence[str]] = field(default_factory=dict)
    truth: Mapping[str, str] = field(default_factory=dict)
    extra: Sequence[str] = ()
    required: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.means = dict(self.means or {})

    @property
    def per_row(self) -> dict[str, Any]:
        """The weights, groups, offset and exposure."""
        return {role: getattr(self, role) for role in ("weights", "groups", "offset", "exposure")}

    @property
    def named(self) -> dict[str, str]:
        """The columns that are named as weights, groups, offset or exposure."""
        return {role: name for role, name in self.per_row.items() if isinstance(name, str)}

    @property
    def reserved(self) -> list[str]:
        """The columns that are read for other uses than the formula's."""
        return [*self.named.values(), *carried_columns(self.means, self.extra)]

    def parse(self, columns: Collection[str]) -> Formula:
        """Read the formula against the data's columns."""
        available = dict.fromkeys([*columns, *self.means]) if self.means else columns
        reserved = set(self.reserved).difference(self.means)
        transforms = find_transforms([*self.means, *self.truth], columns)
        averaged = {name: transforms[name] for name in transforms if name in self.means}
        formula = parse_formula(self.text, available, self.instruments, reserved, averaged)
        formula.transforms = transforms
        return formula

    def keep_usable(self, formula: Formula, frame: Frame) -> dict[str, Any]:
        """Load the columns used and drop incomplete rows. Return what `select_rows` finds."""
        readings = {**self.means, **{name: [column] for name, column in self.truth.items()}}
        carried = read_extra(frame, readings, self.extra, formula.transforms)
        per_row = read_per_row(self.per_row, frame.index, frame, frame.labelled)
        for name in filter(formula.used.__contains__, self.means):
            frame.define_mean(name, self.means[name], formula.transforms)
        frame.load(formula.used)
        gaps = frame.missing | required_gaps(carried, self.required)
        rows, fields = select_rows(gaps, per_row, carried, self.missing, self.family, frame.index)
        frame.keep(rows)
        return fields

    def assemble(
        self,
        formula: Formula,
        frame: Frame,
        learnt: Mapping[str, Learnt],
        endog: Floats,
        fields: Mapping[str, Any],
    ) -> Design:
        """Build the columns from their evaluated factors, and find their roles."""
        regressors, excluded, notes = lay_out(formula, learnt, len(endog))
        if not regressors.names:
            raise FormulaError(f"The model has no columns. {' '.join(notes)}")
        if formula.intercept and regressors.names.count(INTERCEPT) > 1:
            raise FormulaError(f"A column named {INTERCEPT} is a term. Rename it, or leave it out.")
        roles, splitter = Mismeasured.none(len(endog)), Splitter(formula, frame, regressors, learnt)
        if self.instruments:
            roles = instrumented_roles(splitter, excluded)
        elif self.mismeasured:
            roles = stated_roles(splitter, list(self.mismeasured))
        values = {name: each.values for name, each in learnt.items()}
        offsets = offset_columns(self.per_row)
        return Design(
            endog,
            formula.outcome,
            regressors.encoder.table(frame, values),
            regressors.names,
            regressors.terms,
            formula.intercept,
            roles,
            excluded.encoder.table(frame, values),
            excluded.names,
            excluded.terms,
            formula=self.text,
            encoder=replace(
                regressors.encoder, means=self.means, per_row=offsets, transforms=formula.transforms
            ),
            **{**fields, "notes": fields["notes"] + notes},
        )


def outcome_values(formula: Formula, frame: Frame) -> tuple[Any, dict[str, Any]]:
    """Return the outcome as a column, and what its code learnt from these rows."""
    factor = formula.factor(formula.outcome)
    value = factor.run(frame, frame.index, learn=True)
    if not isinstance(value, Categories):
        return factor.as_column(value, frame.index), factor.state
    values = factor.as_column(value.data, frame.index)
    try:
        levels = pd.Index(find_levels(values)[1] if value.levels is None else value.levels)
        dtype = pd.CategoricalDtype(levels)
    except (TypeError, ValueError) as error:
        raise FormulaError(f"Cannot code {factor.name}: {error}.") from error
    codes = match_levels(values, levels.tolist(), factor.name)
    return pd.Categorical.from_codes(codes, dtype=dtype), factor.state
