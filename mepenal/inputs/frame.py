"""The columns of a data set that a model uses, with one mask over their rows."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import count, filterfalse, groupby, pairwise
from typing import Any

import numpy as np
import pandas as pd

from mepenal.exceptions import DataError
from mepenal.inputs.columns import (
    Column,
    align,
    as_floats,
    check_finite,
    from_arrow,
    is_numeric,
    is_partitioned,
    read_column,
    read_numbers,
)
from mepenal.inputs.messages import unknown_column
from mepenal.linalg.arrays import Flags, Floats, Ints

# pandas takes as long to hand over this many columns one by one as any number in one block.
_SHORTEST_BLOCK = 8
# Up to this size, columns that lie apart are copied into one block.
_GATHERED_CELLS = 4_000_000
# Up to this size, so are adjacent ones, which is quicker than slicing the table.
_TAKEN_CELLS = 250_000
_BLOCK_TYPES = frozenset(type(np.dtype(code)) for code in "efdbhilqBHI")
# A column's slot is its block's number times this, plus its place in the block.
_SLOTS = 2**32


class Frame:
    """A table of any library, or a mapping of columns, read by position.

    Parameters
    ----------
    data : object
        The table.
    index : pandas.Index, optional
        The labels of its rows, on which a mapping's Series are aligned; by default its own.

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

    def __init__(self, data: Any, index: pd.Index | None = None) -> None:
        self._source = data
        self._labels = labels_of(data)
        self._texts = texts = list(map(str, self._labels))
        self._position = dict(zip(texts, range(len(texts)), strict=True))
        self.names: Collection[str] = self._position
        self.index, self.labelled = self._find_index() if index is None else (index, True)
        self.missing: dict[str, Flags] = {}
        self.categorical: set[str] = set()
        self._declared = _pandas_categoricals(data)
        self._blocks: list[Any] = []
        self._block_names: list[Sequence[str]] = []
        self._finite: list[bool] = []

    def __getitem__(self, name: str) -> Any:
        number, j = divmod(self._slot[name], _SLOTS)
        block = self._blocks[number]
        return block if block.ndim == 1 else block[:, j]

    @cached_property
    def _slot(self) -> dict[str, int]:
        """Where each loaded column lies. A wide array that is used whole never needs this."""
        slots: dict[str, int] = {}
        for number, names in enumerate(self._block_names):
            slots.update(zip(names, count(number * _SLOTS)))
        return slots

    def read(self, name: str) -> Column:
        """Read one column of the source, with all its rows."""
        return self._read(self._positions([name])[0])

    def load(self, names: Collection[str]) -> None:
        """Read the columns that a model needs, each of which is named once."""
        if not names or self._block_names == [names]:
            return
        wanted = list(filterfalse(self._slot.__contains__, names)) if self._blocks else names
        for positions, block in self._pieces(self._positions(wanted)):
            if block is None:
                for position in positions:
                    self.add([self._texts[position]], self._read(position))
            else:
                column = read_numbers(block)
                self.add([self._texts[position] for position in positions], column)

    def add(self, names: Sequence[str], column: Column) -> None:
        """Hold a column, or a matrix of numbers, as if it had been loaded."""
        values, missing, finite = column
        self._blocks.append(values)
        self._block_names.append(names)
        self._finite.append(finite)
        vars(self).pop("_slot", None)
        if not is_numeric(values) or values.dtype.kind == "b":
            self.categorical.update(names)
        if missing is not None:
            missing = missing.reshape(len(missing), -1)
            incomplete = np.flatnonzero(missing.any(axis=0)).tolist()
            self.missing.update({names[j]: missing[:, j] for j in incomplete})

    def keep(self, rows: Flags | None, copy: bool = False) -> None:
        """Drop the rows outside a mask from the loaded columns. Nothing can be read after.

        With `copy`, no floats are shared with the source even if every row is kept.
        """
        if rows is not None:
            self._blocks = [block[rows] for block in self._blocks]
            self.index = self.index[rows]
        elif copy:
            self._blocks = [b.copy("K") if b.dtype == np.float64 else b for b in self._blocks]

    def blocks(self, names: Sequence[str]) -> list[Floats]:
        """Return numeric columns as finite floats, adjacent ones in one piece."""
        if not names:
            return []
        if names == self._block_names[0]:
            return [self._floats(0, names)]
        slots = np.fromiter(map(self._slot.__getitem__, names), np.int64, len(names))
        return [self._floats(int(slots[run.start]), names[run]) for run in _runs(slots)]

    def _floats(self, slot: int, names: Sequence[str]) -> Floats:
        """Return adjacent columns of one block."""
        number, j = divmod(slot, _SLOTS)
        block = self._blocks[number]
        if block.ndim == 1:
            block = as_floats(Column(block, None), names[0])[:, None]
        else:
            block = block[:, j : j + len(names)].astype(np.float64, copy=False)
        if not self._finite[number]:
            check_finite(block, names, self.index)
        return block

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
            for name, times in Counter(self._texts).items():
                if times > 1 and name in names:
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
        """Read columns of one NumPy type, as views where they are many rows."""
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


@dataclass
class Argument:
    """One argument of an array constructor.

    Attributes
    ----------
    frame : Frame
        Reads its columns.
    names : tuple of str
        One name a column.
    named : bool
        Whether the names are the user's.
    blocks : list of ndarray
        The columns, once the rows to use are known.
    """

    frame: Frame
    names: tuple[str, ...]
    named: bool
    blocks: list[Floats] = field(default_factory=list)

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


def read_argument(
    values: Any, role: str, prefix: str, index: pd.Index, labelled: bool, by_name: bool = False
) -> Argument:
    """Read an array, a Series or a table; columns without names are `prefix` and a number.

    A table's columns are left to be loaded, as an array's are if they will be read `by_name`.
    """
    if isinstance(values, str):
        raise TypeError(f"{role} must hold data, not the text {values!r}. See from_formula.")
    if hasattr(values, "toarray"):
        raise TypeError(f"{role} is a sparse matrix. Pass {role}.toarray().")
    values = align(values, index if labelled else None, role)
    if values is None or isinstance(values, Mapping):
        frame = Frame(values or {}, index if labelled or not values else None)
        names, named, nobs = tuple(frame.names), bool(values), len(frame.index)
    elif hasattr(values, "columns"):
        named = not isinstance(values.columns, pd.RangeIndex)
        if not named:
            values = values.set_axis(numbered(prefix, values.shape[1]), axis=1)
        frame, nobs = Frame(values, index), len(values)
        names = tuple(frame.names)
    else:
        array = np.asanyarray(values)
        if array.ndim not in (1, 2):
            raise DataError(f"{role} must have rows and columns, but has the shape {array.shape}.")
        named, nobs = array.ndim == 1 and bool(name_of(values)), len(array)
        columns = [values] if array.ndim == 1 else array.T
        names = (name_of(values),) if named else numbered(prefix, len(columns))
        if by_name or array.ndim == 1 or array.dtype.kind not in "fiub" or hasattr(array, "mask"):
            frame = Frame(dict(zip(names, columns, strict=True)), index)
        else:
            frame = Frame({}, index)
            frame.add(names, read_numbers(np.asarray(array)))
    frame.labelled = labelled
    if nobs != len(index):
        raise DataError(f"{role} has {nobs:,} rows, but endog has {len(index):,}.")
    return Argument(frame, names, named)


def name_of(values: Any) -> str:
    """Return the name of a Series, or an empty string."""
    name = getattr(values, "name", None)
    return "" if name is None else str(name)


@lru_cache(maxsize=16)
def numbered(prefix: str, count: int) -> tuple[str, ...]:
    """Return the default names of some columns."""
    return tuple([f"{prefix}{j}" for j in range(1, count + 1)])


def _runs(numbers: Ints) -> list[slice]:
    """Cut a sequence wherever it does not go up by one."""
    cuts = ((numbers[1:] - numbers[:-1] != 1).nonzero()[0] + 1).tolist()
    return [slice(*ends) for ends in pairwise([0, *cuts, len(numbers)]) if len(numbers)]


def _pandas_categoricals(data: Any) -> set[str]:
    """Name the columns of an Arrow table whose categories pandas put in order."""
    if not hasattr(type(data), "column_names"):
        return set()
    columns = (data.schema.pandas_metadata or {}).get("columns", ())
    return {each["field_name"] for each in columns if each["pandas_type"] == "categorical"}


def labels_of(data: Any) -> list[Any]:
    """Return the names of a table's columns."""
    if isinstance(data, Mapping):
        return list(data)
    if isinstance(data, pd.DataFrame):
        return data.columns.tolist()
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
