"""The steps from rows to a `Design`, for arrays, tables and the partitions of Dask alike."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from mepenal.design.curves import curve_roles
from mepenal.design.design import Design, Measurement
from mepenal.design.follow_up import check_family
from mepenal.design.measurement import Splitter, instrumented_roles, stated_roles
from mepenal.exceptions import FormulaError
from mepenal.formula.coding import INTERCEPT, lay_out
from mepenal.formula.expression import Categories
from mepenal.formula.factors import Learnt
from mepenal.formula.parse import parse_formula
from mepenal.formula.readings import define_mean, find_transforms, read_reading, read_with_gaps
from mepenal.formula.roles import Formula
from mepenal.inputs.columns import check_finite
from mepenal.inputs.frame import Frame
from mepenal.inputs.levels import find_levels, match_levels
from mepenal.inputs.rows import (
    PER_ROW,
    check_per_row,
    offset_columns,
    one_column_each,
    read_per_row,
    subset,
    usable_rows,
)
from mepenal.linalg.arrays import Floats
from mepenal.outcomes.families import Family
from mepenal.outcomes.risk_sets import TIES


@dataclass
class Builder:
    """All that defines a design but its columns and its data, so that it serves any set of rows.

    Attributes
    ----------
    family : Family
        Decides which outcomes are valid.
    per_row : mapping
        Some of `PER_ROW`, such as the weights: each a column's name, an array, or a Series that
        is aligned on the data's index.
    missing : {"drop", "raise"}
        What to do with incomplete rows.
    lonely_psu : str
        What to do with a stratum that has one PSU.
    stated : sequence of str
        The columns, or factors as written, whose error is stated.
    means : mapping
        Defines each key as a column: the mean of those of its readings that are present.
    truth : mapping
        The column of each variable's true values.
    extra : sequence of str
        Columns for `Design.extra`, which holds the readings too. They may have missing values.
    required : sequence of str
        Those of `extra` in which a missing value makes the row incomplete.
    labels : sequence of str
        Columns of any type for `Design.extra`, which are not converted to numbers.
    ties : str or None
        A Cox model's rule for tied events.
    """

    family: Family
    per_row: Mapping[str, Any]
    missing: str = "drop"
    lonely_psu: str = "fail"
    stated: Sequence[str] = ()
    means: Mapping[str, Sequence[str]] = field(default_factory=dict)
    truth: Mapping[str, str] = field(default_factory=dict)
    extra: Sequence[str] = ()
    required: Sequence[str] = ()
    labels: Sequence[str] = ()
    ties: str | None = None

    def __post_init__(self) -> None:
        if self.ties is not None and not self.family.survival:
            raise ValueError("ties= is for tied event times, and needs family='cox'.")
        if self.ties not in (None, *TIES):
            raise ValueError(f"ties must be 'efron' or 'breslow', not {self.ties!r}.")
        sampled = self.per_row.keys() & {"strata", "groups", "weights"}
        if self.family.survival and sampled == {"strata"}:
            raise ValueError(
                "strata= is a survey's design, which has weights= or groups= too. For baseline "
                "hazards, write strata(site) among the terms, or Surv(time, event, strata=site)."
            )
        if self.family.survival and "exposure" in self.per_row:
            raise ValueError("A Cox model has no exposure=, as Surv() holds the time at risk.")

    @classmethod
    def of(cls, **arguments: Any) -> Builder:
        """Take each attribute, and each of `PER_ROW`, as a keyword; None stands for absent."""
        per_row = {role: v for role in PER_ROW if (v := arguments.pop(role, None)) is not None}
        arguments["means"] = dict(arguments.get("means") or {})
        return cls(per_row=one_column_each(per_row), **arguments)

    @property
    def carried(self) -> list[str]:
        """The columns that go in `Design.extra`."""
        return list(dict.fromkeys(chain(self.extra, self.labels, *self.means.values())))

    @property
    def reserved(self) -> list[str]:
        """The columns that are read for other uses than as terms."""
        return [name for name in self.per_row.values() if isinstance(name, str)] + self.carried

    def parse(self, text: str, columns: Collection[str], instruments: bool) -> Formula:
        """Read a formula against the data's columns; the model may take `instruments`."""
        available = dict.fromkeys([*columns, *self.means]) if self.means else columns
        reserved = set(self.reserved).difference(self.means)
        transforms = find_transforms([*self.means, *self.truth], columns)
        averaged = {name: transforms[name] for name in transforms if name in self.means}
        formula = parse_formula(text, available, instruments, reserved, averaged)
        check_family(self.family, formula.survival)
        formula.transforms = transforms
        self._check_roles(formula)
        return formula

    def _check_roles(self, formula: Formula) -> None:
        """Refuse a column that is given two uses which contradict each other."""
        noisy = formula.mismeasured | {formula.transforms.get(name, name) for name in self.stated}
        exact = {
            name: f"{role.split()[0]}="
            for role, name in self.per_row.items()
            if isinstance(name, str) and role.startswith(("offset", "exposure", "absorb"))
        }
        exact |= dict.fromkeys(formula.columns(formula.strata), "strata()")
        if shared := noisy & exact.keys():
            raise FormulaError(f"The mismeasured {min(shared)} cannot define {exact[min(shared)]}.")
        readings = set(self.carried).difference(self.labels, self.required, noisy)
        if shared := readings.union(self.truth.values()).intersection(formula.used):
            raise FormulaError(
                f"errors= takes {min(shared)} as a further measurement of a variable, so it cannot "
                "stand in the formula too."
            )

    def read(
        self,
        frame: Frame,
        used: Collection[str],
        transforms: Mapping[str, str],
        beside: Sequence[Frame] = (),
        copy: bool = False,
    ) -> dict[str, Any]:
        """Load the columns used, and drop incomplete rows here and in the frames `beside`.

        Return what `design_fields` needs. With `copy`, later edits to the data reach nothing.
        """
        readings = {**self.means, **{name: [column] for name, column in self.truth.items()}}
        owner = {column: name for name, columns in readings.items() for column in columns}
        numbers = (column for column in self.carried if column not in self.labels)
        extra = {c: read_reading(frame, c, owner.get(c, c), transforms) for c in numbers}
        labels = {column: read_with_gaps(frame, column) for column in self.labels}
        per_row = read_per_row(self.per_row, frame)
        if "exposure" in per_row and self.family.link != "log":
            raise ValueError(
                "exposure needs a log link, as in family='poisson'. Use offset instead."
            )
        for name in filter(used.__contains__, self.means):
            define_mean(frame, name, self.means[name], transforms)
        frame.load(used)

        frames, nobs = [*beside, frame], len(frame.index)
        masks = [pair for each in frames for pair in each.missing.items()]
        masks += [(name, mask) for name in self.required if (mask := np.isnan(extra[name])).any()]
        rows, unused = usable_rows(masks, per_row, self.missing, frame.index)
        for each in frames:
            each.keep(rows, copy)
        extra = {name: subset(values, rows) for name, values in extra.items()}
        for name, values in extra.items():
            check_finite(np.where(np.isnan(values), 0, values), name, frame.index)
        return check_per_row(per_row, rows, frame.index) | {
            "index": frame.index,
            "positions": None if rows is None else np.flatnonzero(rows),
            "n_dropped": nobs - len(frame.index),
            "unused": unused,
            "extra": extra | {name: subset(values, rows) for name, values in labels.items()},
        }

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
        roles, splitter = Measurement.none(len(endog)), Splitter(formula, frame, regressors, learnt)
        if formula.mismeasured or formula.instruments:
            straight = self.family.linear or self.family.survival
            curve = None if straight else curve_roles(splitter)
            roles = curve or instrumented_roles(splitter, excluded)
        elif self.stated:
            roles = stated_roles(splitter, list(self.stated))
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
            encoder=replace(
                regressors.encoder, means=self.means, per_row=offsets, transforms=formula.transforms
            ),
            data={c: frame[c] for f in regressors.encoder.factors.values() for c in f.columns},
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
