"""From the columns of a `Surv` to checked events, times and strata."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mepenal.design.design import Design
from mepenal.exceptions import DataError, FormulaError
from mepenal.formula.factors import Factor
from mepenal.formula.roles import Formula
from mepenal.formula.survival import Surv
from mepenal.inputs.columns import Column, align, as_floats, check_finite, is_numeric, read_column
from mepenal.inputs.frame import Frame
from mepenal.inputs.levels import check_exact_labels, find_labels, find_levels, plain_level
from mepenal.inputs.messages import listing, row_label
from mepenal.inputs.rows import read_outcome
from mepenal.linalg.arrays import Floats
from mepenal.outcomes.families import Family, Logit
from mepenal.outcomes.risk_sets import FollowUp


def check_family(family: Family, survival: bool) -> None:
    """Refuse a `Surv` without the Cox family, and that family without one."""
    if survival and not family.survival:
        raise FormulaError("Surv() is the outcome of a Cox model. Add family='cox'.")
    if family.survival and not survival:
        raise FormulaError(
            "The outcome of a Cox model is Surv(time, event), or Surv(entry, exit, event): write "
            "that left of '~', or pass mepenal.Surv(time, event) as endog."
        )


class Survival:
    """A survival outcome on complete rows.

    Parameters
    ----------
    columns : mapping
        The values of each of a `Surv`'s columns.
    index : pandas.Index
        The rows' labels.
    ties : str or None
        The rule for tied events, if not Efron's.
    strata : Factor, optional
        What gave the strata, if a formula did.

    Attributes
    ----------
    endog : ndarray
        1 for an event, else 0.
    event : str
        The value that stands for one.
    """

    def __init__(
        self,
        columns: Mapping[str, Any],
        index: pd.Index,
        ties: str | None,
        strata: Factor | None = None,
    ) -> None:
        self.endog, self.event = _events(columns["event"], index)
        times = [_times(columns[r], r, index) for r in ("time", "exit", "entry") if r in columns]
        if len(times) > 1 and (wrong := times[0] <= times[1]).any():
            row = int(wrong.argmax())
            raise DataError(
                f"An exit must be later than its entry, but row {row_label(index, row)} enters at "
                f"{times[1][row]:g} and leaves at {times[0][row]:g}. Correct or remove such rows."
            )
        self.follow_up = FollowUp(times[0], (*times, None)[1], None, ties or "efron")
        self.strata = None
        if "strata" in columns:
            check_exact_labels(columns["strata"], "strata")
            codes, levels = find_labels(columns["strata"], "strata")
            eventless = np.flatnonzero(np.bincount(codes, self.endog) == 0)
            if idle := [repr(levels[h]) for h in eventless]:
                raise DataError(
                    f"There are no events in the stratum {listing(idle, 5)}, so it says nothing of "
                    "the hazard ratios. Merge it with a like stratum, or leave it out with subset=."
                )
            self.follow_up = replace(self.follow_up, strata=codes)
            self.strata = replace(
                strata or Factor("strata", ["strata"]), levels=list(map(plain_level, levels))
            )

    @classmethod
    def of_formula(cls, formula: Formula, frame: Frame, ties: str | None) -> Survival:
        """Evaluate a formula's outcome and strata."""
        factor, index, strata = formula.factor(formula.outcome), frame.index, None
        outcome = factor.run(frame, index, learn=True)
        if not isinstance(outcome, Surv) or "strata" in outcome.columns:
            raise FormulaError("Left of '~' write Surv() alone, and strata(site) among the terms.")
        columns = {role: factor.as_column(v, index) for role, v in outcome.columns.items()}
        if formula.strata:
            calls = ", ".join(formula.expressions[name].code for name in formula.strata)
            used = list(formula.columns(formula.strata))
            strata = Factor(" + ".join(formula.strata), used, f"strata({calls})")
            columns["strata"] = strata.as_column(strata.run(frame, index, learn=True), index)
        return cls(columns, index, ties, strata)

    def attached(self, design: Design) -> Design:
        """Give a design the follow-up. The baseline hazard takes the place of any intercept."""
        encoder = replace(design.encoder, strata=self.strata)
        return replace(design, follow_up=self.follow_up, encoder=encoder).without_intercept()


def as_surv(endog: Any, family: Family) -> Surv | None:
    """Return an array model's outcome if it is a `Surv`, or for Cox a table of its columns."""
    if family.survival and np.ndim(endog) == 2 and np.shape(endog)[1] in (2, 3):
        table = endog if isinstance(endog, pd.DataFrame) else pd.DataFrame(np.asarray(endog))
        take = (lambda v: v) if table is endog else np.asarray
        endog = Surv(*(take(values) for _, values in table.items()))
    check_family(family, isinstance(endog, Surv))
    return endog if family.survival else None


def add_columns(outcome: Surv, frame: Frame, labelled: bool) -> None:
    """Load a `Surv`'s columns into a frame, under the names of their roles."""
    for role, values in outcome.columns.items():
        column = read_column(align(values, frame.index if labelled else None, role), role)
        if len(column.values) != len(frame.index):
            raise DataError(
                f"In Surv, {role} has {len(column.values):,} rows, and the event "
                f"{len(frame.index):,}."
            )
        frame.add([role], column)


def _times(values: Any, role: str, index: pd.Index) -> Floats:
    name = f"Surv's {role}"
    times = as_floats(Column(values, None), name).copy()
    check_finite(times, name, index)
    if times.min() < 0:
        row = int(times.argmin())
        raise DataError(
            f"Times cannot be negative, but {name} is {times[row]:g} in row "
            f"{row_label(index, row)}. Correct such rows, or count from an earlier origin."
        )
    return times


def _events(values: Any, index: pd.Index) -> tuple[Floats, str]:
    levels = find_levels(values)[1]
    if len(levels) > 2:
        raise DataError(
            f"An event has two values, but the last column of Surv() has {len(levels):,} "
            f"({listing(map(repr, levels), 5)}). The times come first. Of several causes, name "
            f"one, as in Surv(time, status == {levels[-1]!r})."
        )
    if len(levels) == 2:
        endog, event = read_outcome(values, "event", Logit(), index)
        return endog, str(event)
    if is_numeric(values) and levels[0] == 1:
        return np.ones(len(index)), "True" if levels[0] is True else "1"
    raise DataError(
        f"There are no events: the event column is {levels[0]!r} in all the rows used. If that "
        "means that no row is censored, code it as 1."
    )
