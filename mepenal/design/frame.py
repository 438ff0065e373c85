"""The columns of a data set that a model uses, with one mask over their rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from mepenal.core.arrays import Flags, Floats
from mepenal.design.columns import (
    Column,
    align,
    as_floats,
    check_finite,
    is_finite,
    is_numeric,
    own,
    read_column,
)
from mepenal.design.messages import unknown_column
from mepenal.design.partitioned import is_partitioned
from mepenal.exceptions import DataError

# pandas takes as long to hand over one column as a block of adjacent ones.
_SHORTEST_RUN = 16
# Up to this size, adjacent columns are read as one block even if pandas must copy them.
_GATHERED_CELLS = 4_000_000
_FLOAT = np.dtype(np.float64)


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
    """

    def __init__(self, data: Any) -> None:
        self._source = data
        self._labels = _labels(data)
        texts = list(map(str, self._labels))
        self._position = dict(zip(texts, range(len(texts)), strict=True))
        self._repeated = set()
        if len(self._position) < len(texts):
            self._repeated = {name for name, count in Counter(texts).items() if count > 1}
        self.names: Collection[str] = self._position
        self.index, self.labelled = self._find_index()
        self.missing: dict[str, Flags] = {}
        self._blocks: list[Any] = []
        self._finite: set[int] = set()
        self._place: dict[str, tuple[int, int | None]] = {}

    def __getitem__(self, name: str) -> Any:
        number, j = self._place[name]
        return self._blocks[number] if j is None else self._blocks[number][:, j]

    def numeric_names(self) -> set[str]:
        """Return the loaded columns that hold floats or integers."""
        numeric = [is_numeric(block) and block.dtype.kind != "b" for block in self._blocks]
        return {name for name, (number, _) in self._place.items() if numeric[number]}

    def read(self, name: str) -> Column:
        """Read one column of the source, with all its rows."""
        self._check_names([name])
        values = self._source[self._labels[self._position[name]]]
        if not isinstance(self._source, pd.DataFrame):
            values = align(values, self.index, name)
        column = read_column(values, name)
        if len(column.values) != len(self.index):
            raise DataError(f"{name} has {len(column.values)} rows, not {len(self.index)}.")
        return column

    def load(self, names: Iterable[str]) -> None:
        """Read the columns that a model needs."""
        wanted = [name for name in dict.fromkeys(names) if name not in self._place]
        self._check_names(wanted)
        for run in self._runs(wanted):
            block = self._read_run(run) if len(run) >= _SHORTEST_RUN else None
            if block is None:
                for name in run:
                    self.define(name, self.read(name))
                continue
            number = len(self._blocks)
            self._blocks.append(block)
            self._place.update({name: (number, j) for j, name in enumerate(run)})
            if is_finite(block):
                self._finite.add(number)
            else:
                gaps = np.isnan(block)
                self.missing.update({run[j]: gaps[:, j] for j in np.flatnonzero(gaps.any(axis=0))})

    def define(self, name: str, column: Column) -> None:
        """Hold a column under a name, in place of any that the source has."""
        self._place[name] = len(self._blocks), None
        self._blocks.append(column.values)
        if column.missing is not None:
            self.missing[name] = column.missing

    def define_mean(self, name: str, readings: Sequence[str]) -> None:
        """Hold the mean of the readings present in each row."""
        values = np.column_stack([as_floats(self.read(each), each) for each in readings])
        present = ~np.isnan(values)
        with np.errstate(invalid="ignore"):
            mean = np.where(present, values, 0).sum(axis=1) / present.sum(axis=1)
        self.define(name, read_column(mean, name))

    def keep(self, rows: Flags | None) -> None:
        """Drop the rows outside a mask from the loaded columns. Nothing can be read after."""
        if rows is not None:
            self._blocks = [block[rows] for block in self._blocks]
            self.index = self.index[rows]

    def blocks(self, names: Sequence[str], complete: bool = True) -> Iterator[Floats]:
        """Yield numeric columns as floats, adjacent ones in one piece; finite if `complete`."""
        places = [self._place[name] for name in names]
        start = 0
        for stop, (number, j) in enumerate(places, 1):
            if j is not None and stop < len(places) and places[stop] == (number, j + 1):
                continue
            block = self._blocks[number]
            if j is None:
                gaps = None if complete else self.missing.get(names[start])
                block = as_floats(Column(block, gaps), names[start])[:, None]
            else:
                block = block[:, j + 1 - (stop - start) : j + 1]
            if complete and number not in self._finite:
                check_finite(block, names[start:stop], self.index)
            yield block
            start = stop

    def _check_names(self, names: Sequence[str]) -> None:
        for name in names:
            if name not in self._position:
                raise DataError(unknown_column(name, self.names))
            if name in self._repeated:
                raise DataError(f"The data have several columns named {name!r}. Rename them.")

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

    def _runs(self, names: list[str]) -> list[list[str]]:
        """Group names into runs of adjacent columns that pandas holds as NumPy's floats."""
        if len(names) < _SHORTEST_RUN or not isinstance(self._source, pd.DataFrame):
            return [[name] for name in names]
        names = sorted(names, key=self._position.__getitem__)
        positions = np.array([self._position[name] for name in names])
        floats = self._source.dtypes.to_numpy()[positions]
        floats = np.array([dtype is _FLOAT or dtype == _FLOAT for dtype in floats])
        joined = (np.diff(positions) == 1) & floats[1:] & floats[:-1]
        cuts = [0, *(np.flatnonzero(~joined) + 1).tolist(), len(names)]
        return [names[start:stop] for start, stop in pairwise(cuts)]

    def _read_run(self, run: list[str]) -> Floats | None:
        """Return adjacent columns as one block, unless that would copy large data."""
        first = self._position[run[0]]
        part = self._source.iloc[:, first : first + len(run)]
        if part.size > _GATHERED_CELLS:
            top = part.iloc[:1].to_numpy()
            if not np.may_share_memory(top, part.iloc[:, 0].to_numpy()):
                return None
        return own(part.to_numpy())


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
        "The data must be a pandas or polars DataFrame, or a dictionary of columns, "
        f"not {type(data).__name__}."
    )
