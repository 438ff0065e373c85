"""Factors that jump as a variable moves, which are told by their values and not by their code."""

import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pandas as pd

from mepenal.exceptions import FormulaError
from mepenal.formula.expression import Categories
from mepenal.formula.factors import Factor
from mepenal.inputs.columns import is_numeric
from mepenal.linalg.arrays import Floats

_PROBES, _HALVINGS = 256, 40
# A jump below this share of a factor's range, as from rounding, is no group's border.
_LEAST_JUMP = 2e-3


def refuse_steps(factors: Iterable[Factor], data: Any, mismeasured: Collection[str]) -> None:
    """Refuse a step function of a mismeasured column, unless ``step()`` declares it real."""
    for factor in factors:
        if re.search(r"(?<![\w.])step\s*\(", factor.code or ""):
            continue
        for column in factor.columns:
            if column in mismeasured and jumps(factor, data, column):
                raise FormulaError(
                    f"{factor.name} is a step function of the mismeasured {column}. Unless the "
                    "outcome really jumps there, its corrected coefficient is not the contrast "
                    f"between the groups. Fit Calibration with {column} itself, and call "
                    f"results.grouped({column!r}, quantiles=4), or cuts=[...]. To declare a real "
                    f"step, write step({factor.name})."
                )


def jumps(factor: Factor, data: Any, column: str) -> bool:
    """Whether some change in a factor survives halving the column's change again and again."""
    if factor.code is None or not is_numeric(values := data[column]):
        return False
    order = np.argsort(values)
    rows = order[np.linspace(0, len(order) - 1, _PROBES).astype(int)]
    points = values[rows].astype(float)
    if np.isin(points, points[[0, -1]]).all():
        return False  # Any function of two values is a straight line.
    # Short spans find a jump beside a trend, and long ones a border that differs by row.
    low, high = np.tile(points, 2), np.r_[points[1:], points[-1], points[::-1]]
    others = {name: data[name][np.tile(rows, 2)] for name in factor.columns}

    def at(moved: Floats) -> Any:
        value = factor.run(others | {column: moved}, pd.RangeIndex(len(moved)))
        value = np.asarray(value.data if isinstance(value, Categories) else value)
        return value.reshape(len(moved), -1)

    left, right = at(low), at(high)
    numeric = left.dtype.kind in "fiu"
    scale = np.ptp(np.nan_to_num(np.r_[left, right]), axis=0) + 1e-300 if numeric else 1.0

    def gap(first: Any, second: Any) -> Floats:
        change = np.abs(1.0 * first - second) if numeric else first != second
        return np.nan_to_num(change / scale).max(axis=1)

    for _ in range(_HALVINGS):
        if gap(left, right).max() < _LEAST_JUMP:
            return False
        centre = at(middle := (low + high) / 2)
        lower = gap(left, centre) > gap(centre, right)
        low, high = np.where(lower, low, middle), np.where(lower, middle, high)
        left, right = np.where(lower[:, None], [left, centre], [centre, right])
    return True
