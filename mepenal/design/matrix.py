"""One argument of an array constructor, as named columns of floats."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from mepenal.core.arrays import Flags, Floats
from mepenal.design.columns import as_floats, check_finite, read_column, read_numbers
from mepenal.design.frame import Frame
from mepenal.exceptions import DataError


@dataclass
class Matrix:
    """Blocks of columns.

    Attributes
    ----------
    blocks : list of ndarray
        Two-dimensional, of floats.
    names : tuple of str
        One name a column.
    named : bool
        Whether the names are the user's.
    finite : bool
        Whether every value is known to be.
    """

    blocks: list[Floats]
    names: tuple[str, ...]
    named: bool = False
    finite: bool = True

    def gaps(self) -> dict[str, Flags]:
        """Return the masks of the columns that have missing values."""
        gaps, start = {}, 0
        for block in () if self.finite else self.blocks:
            missing = np.isnan(block)
            for j in np.flatnonzero(missing.any(axis=0)):
                gaps[self.names[start + j]] = missing[:, j]
            start += block.shape[1]
        return gaps

    def keep(self, rows: Flags | None, index: pd.Index) -> None:
        """Keep the rows under a mask, which must be finite. `index` labels them."""
        self.blocks = [block.copy("K") if rows is None else block[rows] for block in self.blocks]
        start = 0
        for block in () if self.finite else self.blocks:
            check_finite(block, self.names[start : start + block.shape[1]], index)
            start += block.shape[1]

    def find(self, values: Floats | None = None) -> int | None:
        """Return the first column equal to `values`; by default, constant and not zero."""
        start = 0
        for block in self.blocks:
            if (j := _find(block, values)) is not None:
                return start + j
            start += block.shape[1]
        return None

    def pop(self, position: int) -> float:
        """Remove a column without copying the others, and return its first value."""
        names = self.names
        self.names = names[:position] + names[position + 1 :] if self.named else names[:-1]
        number = 0
        while position >= self.blocks[number].shape[1]:
            position -= self.blocks[number].shape[1]
            number += 1
        block = self.blocks[number]
        pieces = (block[:, :position], block[:, position + 1 :])
        self.blocks[number : number + 1] = [piece for piece in pieces if piece.size]
        return block[0, position]


def read_matrix(values: Any, role: str, prefix: str, nobs: int) -> Matrix:
    """Read an array, a Series or a DataFrame; columns without names are `prefix` and a number."""
    if values is None:
        return Matrix([], ())
    if isinstance(values, str):
        raise TypeError(f"{role} must hold data, not the text {values!r}. See from_formula.")
    if hasattr(values, "toarray"):
        raise TypeError(f"{role} is a sparse matrix. Pass {role}.toarray().")
    names: tuple[str, ...] = ()
    if hasattr(values, "columns") or isinstance(values, Mapping):
        frame = Frame(values)
        frame.load(frame.names)
        blocks, finite = frame.blocks(list(frame.names), complete=False), frame.finite
        if not isinstance(getattr(values, "columns", None), pd.RangeIndex):
            names = tuple(frame.names)
    elif (array := np.asanyarray(values)).ndim == 1:
        names = (name,) if (name := name_of(values)) else ()
        column = read_column(values, role)
        blocks, finite = [as_floats(column, name or role)[:, None]], column.finite
    else:
        blocks, finite = _array_blocks(array, role)
    width = 0
    for block in blocks:
        if len(block) != nobs:
            raise DataError(f"{role} has {len(block):,} rows, but endog has {nobs:,}.")
        width += block.shape[1]
    return Matrix(blocks, names or numbered(prefix, width), bool(names), finite)


def name_of(values: Any) -> str:
    """Return the name of a Series, or an empty string."""
    name = getattr(values, "name", None)
    return "" if name is None else str(name)


@lru_cache(maxsize=16)
def numbered(prefix: str, count: int) -> tuple[str, ...]:
    """Return the default names of some columns."""
    return tuple([f"{prefix}{j}" for j in range(1, count + 1)])


def _array_blocks(array: Any, role: str) -> tuple[list[Floats], bool]:
    if array.ndim != 2:
        raise DataError(f"{role} must have rows and columns, but has the shape {array.shape}.")
    if array.dtype.kind in "fiub" and not hasattr(array, "mask"):
        numbers, _, finite = read_numbers(np.asarray(array))
        return [numbers.astype(np.float64, copy=False)], finite
    named = {f"Column {j} of {role}": column for j, column in enumerate(array.T, 1)}
    columns = [as_floats(read_column(each, name), name) for name, each in named.items()]
    return [column[:, None] for column in columns], False


def _find(block: Floats, values: Floats | None) -> int | None:
    """Compare ever more rows of ever fewer columns, so that most are ruled out by one value."""
    same = block[-1] == (block[0] if values is None else values[-1])
    if not np.count_nonzero(same):
        return None
    candidates = np.flatnonzero(same & (block[0] != 0) if values is None else same)
    start, step = 0, 16
    while len(candidates) and start < len(block):
        rows = slice(start, start + step)
        target = block[0, candidates] if values is None else values[rows, None]
        candidates = candidates[(block[rows, candidates] == target).all(axis=0)]
        start, step = start + step, min(4 * step, 16_384)
    return int(candidates[0]) if len(candidates) else None
