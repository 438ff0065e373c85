"""The rows and columns of a model with absorbed effects."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mepenal.design.design import Design
from mepenal.exceptions import DataError
from mepenal.linalg.arrays import Flags, Ints
from mepenal.outcomes.families import Family


def absorbing(design: Design, family: Family) -> Design:
    """Remove the intercept and the rows that absorbed effects fit exactly, if there are any."""
    if design.absorbed is None:
        return design
    codes, design = design.absorbed.codes, design.without_intercept()
    rows, notes = np.arange(design.nobs), []
    if family.counts:
        empty = _in_any([np.bincount(each, design.endog)[each] == 0 for each in codes])
        if empty.any():
            notes.append(
                f"Rows dropped in absorbed levels whose counts are all 0: {empty.sum():,}."
            )
            rows = rows[~empty]
    count = len(rows)
    while (alone := _in_any([_alone(each[rows]) for each in codes])).any():
        rows = rows[~alone]
    if len(rows) < count:
        notes.append(f"Rows dropped as alone in an absorbed level: {count - len(rows):,}.")
    if not len(rows):
        raise DataError(
            "The absorbed effects fit every row exactly, as each is alone in some level. "
            "Absorb factors whose levels have two rows or more."
        )
    if not notes:
        return design
    return replace(
        design.take(rows),
        index=design.index[rows],
        positions=rows if design.positions is None else design.positions[rows],
        n_dropped=design.n_dropped + design.nobs - len(rows),
        notes=(*design.notes, *notes),
    )


def _alone(codes: Ints) -> Flags:
    return (np.bincount(codes) == 1)[codes]


def _in_any(masks: list[Flags]) -> Flags:
    return np.logical_or.reduce(masks)
