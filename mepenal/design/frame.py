"""The columns of a data set that a model uses, with one mask over their rows."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import pandas as pd

from mepenal.core.arrays import Flags, Floats, Ints
from mepenal.design.columns import (
    Column,
    align,
    as_floats,
    check_finite,
    from_arrow,
    is_numeric,
    read_column,
    read_numbers,
)
from mepenal.design.messages import unknown_column
from mepenal.design.partitioned import is_partitioned
from mepenal.design.readings import transform
from mepenal.exceptions import DataError

# pandas takes as long to hand over this many columns one by one as any number in one block.
_SHORTEST_BLOCK = 8
# Up to this size, columns that lie apart are copied into one block.
_GATHERED_CELLS = 4_000_000
_TAKEN_CELLS = 250_000
_BLOCK_TYPES = frozenset(type(np.dtype(code)) for code in "efdbhilqBHI")
# A column's slot is its block's number times this, plus its place in the block.
_SLOTS = 2**32


class Frame:
    """A pandas or polars DataFrame, or a mapping of columns, read by position.

    Attributes
    ----------
    names : collection of str
        All the columns on offer.
    index : pandas.Index
        The labels of the rows still held.
    labelled : bool
        Whether those are the user's own labels, and not mere positions.
    missing : dict
        The masks of the loaded columns that have missing values.
    categorical : set of str
        The loaded columns that hold neither floats nor integers.
    """

    def __init__(self, data: Any) -> None:
        self._source = data
        self._labels = _labels(data)
        self._texts = texts = list(map(str, self._labels))
        self._position = dict(zip(texts, range(len(texts)), strict=True))
        self.names: Collection[str] = self._position
        self.index, self.labelled = self._find_index()
        self.missing: dict[str, Flags] = {}
        self.categorical: set[str] = set()
        self._declared = _pandas_categoricals(data)
        self._blocks: list[Any] = []
        self._finite: list[bool] = []
        self._slot: dict[str, int] = {}

    def __getitem__(self, name: str) -> Any:
        number, j = divmod(self._slot[name], _SLOTS)
        block = self._blocks[number]
        return block if block.ndim == 1 else block[:, j]

    @property
    def finite(self) -> bool:
        """Whether all the loaded columns are known to hold finite numbers."""
        return all(self._finite)

    def read(self, name: str) -> Column:
        """Read one column of the source, with all its rows."""
        return self._read(self._positions([name])[0])

    def load(self, names: Collection[str]) -> None:
        """Read the columns that a model needs, each of which is named once."""
        wanted = [name for name in names if name not in self._slot] if self._slot else names
        for positions, block in self._pieces(self._positions(wanted)):
            if block is None:
                for position in positions:
                    self._add([self._texts[position]], self._read(position))
            else:
                column = read_numbers(block)
                self._add([self._texts[position] for position in positions], column)

    def reading(self, column: str, name: str, transforms: Mapping[str, str]) -> Floats:
        """Read a column as a reading of `name`: transformed, if that is among `transforms`."""
        values = as_floats(self.read(column), column)
        if name in transforms:
            return transform(name, transforms[name], values, column, self.index)
        return values

    def define_mean(
        self, name: str, readings: Sequence[str], transforms: Mapping[str, str]
    ) -> None:
        """Hold the mean of the readings present in each row, in place of any such column."""
        values = np.column_stack([self.reading(each, name, transforms) for each in readings])
        present = ~np.isnan(values)
        with np.errstate(invalid="ignore"):
            mean = np.where(present, values, 0).sum(axis=1) / present.sum(axis=1)
        self._add([name], read_column(mean, name))

    def keep(self, rows: Flags | None) -> None:
        """Drop the rows outside a mask from the loaded columns. Nothing can be read after."""
        if rows is not None:
            self._blocks = [block[rows] for block in self._blocks]
            self.index = self.index[rows]

    def detach(self) -> None:
        """Copy the loaded floats, so that later edits to the source do not reach a model."""
        self._blocks = [b.copy("K") if b.dtype == np.float64 else b for b in self._blocks]

    def blocks(self, names: Sequence[str], complete: bool = True) -> list[Floats]:
        """Return numeric columns as floats, adjacent ones in one piece; finite if `complete`."""
        slots = np.fromiter(map(self._slot.__getitem__, names), np.int64, len(names))
        return [self._floats(int(slots[run.start]), names[run], complete) for run in _runs(slots)]

    def _floats(self, slot: int, names: Sequence[str], complete: bool) -> Floats:
        """Return adjacent columns of one block."""
        number, j = divmod(slot, _SLOTS)
        block = self._blocks[number]
        if block.ndim == 1:
            gaps = None if complete else self.missing.get(names[0])
            block = as_floats(Column(block, gaps), names[0])[:, None]
        else:
            block = block[:, j : j + len(names)].astype(np.float64, copy=False)
        if complete and not self._finite[number]:
            check_finite(block, names, self.index)
        return block

    def _add(self, names: list[str], column: Column) -> None:
        values, missing, finite = column
        first = len(self._blocks) * _SLOTS
        self._slot.update(zip(names, range(first, first + len(names)), strict=True))
        self._blocks.append(values)
        self._finite.append(finite)
        if not is_numeric(values) or values.dtype.kind == "b":
            self.categorical.update(names)
        if missing is not None:
            missing = missing.reshape(len(missing), -1)
            gappy = np.flatnonzero(missing.any(axis=0))
            self.missing.update({names[j]: missing[:, j] for j in gappy})

    def _read(self, position: int) -> Column:
        name, values = self._texts[position], self._source[self._labels[position]]
        if name in self._declared:
            values = from_arrow(values, declared=True)
        elif not isinstance(self._source, pd.DataFrame):
            values = align(values, self.index, name)
        column = read_column(values, name)
        if len(column.values) != len(self.index):
            raise DataError(f"{name} has {len(column.values)} rows, not {len(self.index)}.")
        return column

    def _positions(self, names: Collection[str]) -> list[int]:
        if len(self._position) < len(self._texts):
            for name, count in Counter(self._texts).items():
                if count > 1 and name in names:
                    raise DataError(f"The data have several columns named {name!r}. Rename them.")
        try:
            return list(map(self._position.__getitem__, names))
        except KeyError as error:
            raise DataError(unknown_column(error.args[0], self.names)) from None

    def _pieces(self, positions: list[int]) -> Iterator[tuple[Iterable[int], Any]]:
        """Group columns, with their values if pandas can give those as one array of numbers."""
        if len(positions) < _SHORTEST_BLOCK or not isinstance(self._source, pd.DataFrame):
            yield positions, None
            return
        by_type: dict[type, list[int]] = defaultdict(list)
        for dtype, run in groupby(positions, self._source.dtypes.tolist().__getitem__):
            by_type[type(dtype)] += run
        for kind, alike in by_type.items():
            if kind in _BLOCK_TYPES and len(alike) >= _SHORTEST_BLOCK:
                yield from self._numeric_pieces(alike)
            else:
                yield alike, None

    def _numeric_pieces(self, positions: list[int]) -> Iterator[tuple[Iterable[int], Any]]:
        """Read columns of one NumPy type, copying no large data."""
        source, numbers = self._source, np.array(positions)
        cells, whole = len(positions) * len(source), len(positions) == len(self._texts)
        scattered = len(_runs(numbers)) >= _SHORTEST_BLOCK
        if cells <= (_GATHERED_CELLS if scattered else 0 if whole else _TAKEN_CELLS):
            yield positions, source.take(numbers, axis=1).to_numpy()
            return
        numbers.sort()
        for run in _runs(numbers):
            first, stop = numbers[run.start], numbers[run.stop - 1] + 1
            part = source if whole else source.iloc[:, first:stop]
            in_one = (stop - first) * len(source) <= _GATHERED_CELLS or np.may_share_memory(
                part.iloc[:1].to_numpy(), part.iloc[:, 0].to_numpy()
            )
            yield range(first, stop), part.to_numpy() if in_one else None

    def _find_index(self) -> tuple[pd.Index, bool]:
        if isinstance(self._source, pd.DataFrame):
            return self._source.index, True
        if isinstance(self._source, Mapping):
            for values in self._source.values():
                if isinstance(values, pd.Series):
                    return values.index, True
        first = self._source[self._labels[0]] if self._labels else ()
        if not hasattr(first, "__len__") or isinstance(first, str):
            raise DataError(f"{self._labels[0]} must be a column of values, such as [{first!r}].")
        return pd.RangeIndex(len(first)), False


def _runs(numbers: Ints) -> list[slice]:
    """Cut a sequence wherever it does not go up by one."""
    cuts = ((numbers[1:] - numbers[:-1] != 1).nonzero()[0] + 1).tolist()
    return [slice(*ends) for ends in pairwise([0, *cuts, len(numbers)]) if len(numbers)]


def _pandas_categoricals(data: Any) -> set[str]:
    """Name the columns of an Arrow table whose categories pandas put in order."""
    schema = data.schema if hasattr(type(data), "column_names") else None
    columns = (getattr(schema, "pandas_metadata", None) or {}).get("columns", ())
    return {each["field_name"] for each in columns if each["pandas_type"] == "categorical"}


def _labels(data: Any) -> list[Any]:
    if isinstance(data, pd.DataFrame):
        return data.columns.tolist()
    if isinstance(data, Mapping):
        return list(data)
    if isinstance(data, np.ndarray) and data.dtype.names:
        return list(data.dtype.names)
    if is_partitioned(data):
        raise ValueError(
            "A Dask DataFrame can only be fitted. To predict for one, use "
            "data.map_partitions(results.predict, meta=(None, float))."
        )
    if hasattr(data, "to_pandas") and hasattr(data, "columns"):
        return list(getattr(data, "column_names", data.columns))
    raise TypeError(
        "The data must be a pandas or polars DataFrame, an Arrow table or a dictionary of "
        f"columns, not {type(data).__name__}."
    )
