"""Replicates and true values, on the scale on which their variable's error is additive."""

import ast
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mepenal.exceptions import DataError, FormulaError
from mepenal.formula.expression import Expression
from mepenal.formula.factors import Factor, learn_factor
from mepenal.inputs.columns import as_floats, read_numbers
from mepenal.inputs.frame import Frame
from mepenal.linalg.arrays import Floats

FOR_CATEGORIES = (
    "For categories, give CorrectedGLM or Calibration errors.Misclassified, or one Validation; two "
    "fallible classifications are not supported."
)
_REMEDY = "Compute the variable and its readings as columns, and use their plain names."


def find_transforms(names: Iterable[str], columns: Collection[str]) -> dict[str, str]:
    """Map each name that is code, such as ``np.log(sbp - 50)``, to the variable inside it.

    That variable need not be among the data's `columns`, as its readings stand for it.
    """
    found = {}
    for name in names:
        words = set(re.findall(r"[^\W\d][\w.]*", name))
        is_code = re.search(r"\w\(", name) or (words and all(word in columns for word in words))
        if name in columns or not is_code:
            continue
        variable, *others = columns_in(name, columns)
        if others:
            raise FormulaError(
                f"{name} uses several columns, so it is unclear which was measured again. {_REMEDY}"
            )
        found[name] = variable
    return found


def columns_in(code: str, known: Collection[str]) -> Sequence[str]:
    """Return the columns that some code reads, whether or not they are among those `known`."""
    inner = {*re.findall(r"\w+", code), *re.findall(r"""Q\(["'](.*?)["']\)""", code)} - {"np"}
    return Expression(code, inner.union(known)).columns


def read_reading(frame: Frame, column: str, name: str, transforms: Mapping[str, str]) -> Floats:
    """Read a column as a reading of `name`: transformed, if that is among `transforms`."""
    try:
        values = as_floats(frame.read(column), column)
    except DataError as error:
        if name == column or column not in frame.names:
            raise
        raise DataError(f"{error} {FOR_CATEGORIES}") from error
    if name in transforms:
        return transform(name, transforms[name], values, column, frame.index)
    return values.copy()


def read_with_gaps(frame: Frame, column: str) -> Any:
    """Copy a column of any type, with NaN where it is missing."""
    values, missing, _ = frame.read(column)
    return values.copy() if missing is None else pd.Series(values).mask(missing).array


def define_mean(
    frame: Frame, name: str, readings: Sequence[str], transforms: Mapping[str, str]
) -> None:
    """Load the mean of the readings present in each row, in place of any column of that name."""
    values = np.column_stack([read_reading(frame, each, name, transforms) for each in readings])
    present = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        mean = np.where(present, values, 0).sum(axis=1) / present.sum(axis=1)
    frame.add([name], read_numbers(mean))


def transform(name: str, variable: str, values: Floats, column: str, index: pd.Index) -> Floats:
    """Evaluate the code `name` with a column's values in place of `variable`, keeping its gaps."""
    present, result = ~np.isnan(values), values.copy()
    if not present.any():
        return result
    factor = Factor(name, [variable], name)
    try:
        learnt = learn_factor(factor, {variable: values[present]}, index[present])
    except DataError as error:
        raise DataError(
            f"{name} is applied to the column {column!r}, which must hold {variable} as "
            f"measured, before any transform. {error}"
        ) from error
    if factor.state or factor.levels is not None or factor.width != 1:
        raise FormulaError(
            f"{name} is applied to each reading, so it must give one number and learn nothing "
            f"from the other rows. Write its constants out, as in I({variable} - 120)."
        )
    result[present] = learnt.values[:, 0]
    return result


def quote_transforms(code: str, transforms: Collection[str]) -> str:
    """Rewrite a factor's code to read each of the `transforms` as the column of that name."""
    try:
        tree = ast.parse(code, mode="eval")
    except SyntaxError, ValueError:
        return code
    names = {ast.dump(ast.parse(name, mode="eval").body): name for name in transforms}
    source, end, pieces = code.encode(), 0, []
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.expr)]
    for node in sorted(nodes, key=lambda node: node.col_offset):
        if node.col_offset >= end and node.end_col_offset and ast.dump(node) in names:
            pieces += [source[end : node.col_offset].decode(), f"Q({names[ast.dump(node)]!r})"]
            end = node.end_col_offset
    return "".join(pieces) + source[end:].decode()


def check_scale(name: str, columns: Sequence[str], scales: Mapping[str, Sequence[str]]) -> None:
    """Refuse a factor that reads all the columns of a transform whose error is stated."""
    for piece, inside in scales.items():
        if set(inside).issubset(columns):
            raise FormulaError(
                f"The error is stated for {piece}, but {name} uses the same measurement on "
                f"another scale. Write it in terms of {piece}, or state the column's own error."
            )
