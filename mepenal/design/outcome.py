"""The outcome, as the numbers that its family allows."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from mepenal.core.arrays import Floats
from mepenal.core.families import Family
from mepenal.design.columns import check_finite, is_numeric
from mepenal.design.levels import check_categorical, find_levels
from mepenal.design.messages import listing, row_label
from mepenal.exceptions import DataError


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
        what = "one class" if event or family.name == "binomial" else f"one value, {lowest:g},"
        raise DataError(
            f"The outcome {name} has only {what} in the rows used, so there is nothing to fit."
        )
    if family.name == "binomial":
        if (between := (endog != lowest) & (endog != highest)).any():
            raise DataError(
                f"A binomial outcome has two values, but {name} has {lowest:g}, "
                f"{endog[between][0]:g} and {highest:g}. Recode it, as in I({name} > {lowest:g}), "
                "or choose another family."
            )
        return (endog == highest).astype(np.float64), event or f"{highest:g}"
    if family.link == "log" and (lowest < 0 or (lowest == 0 and family.name == "gamma")):
        rule = "positive: no zeros" if family.name == "gamma" else "a count: not negative"
        row = int(endog.argmin())
        raise DataError(
            f"A {family.name} outcome must be {rule}{' or negatives' * (family.name == 'gamma')}. "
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
