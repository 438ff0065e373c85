"""From new data to a fitted model's regressors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mepenal.exceptions import DataError
from mepenal.formula.factors import Factor
from mepenal.formula.products import Product, multiply, multiply_sparsely, sparse_products, width
from mepenal.formula.readings import define_mean
from mepenal.inputs.columns import check_finite
from mepenal.inputs.frame import Frame
from mepenal.inputs.rows import check_per_row, complete_rows, read_per_row
from mepenal.linalg.arrays import Flags, Floats, Sparse
from mepenal.linalg.table import Table, ones


class Encoded(NamedTuple):
    """The regressors and any offset of the complete rows, and the labels of all the rows.

    `complete` marks the rows that have no missing value; None stands for all.
    """

    regressors: Table
    offset: Floats | None
    index: pd.Index  # type: ignore[assignment]
    complete: Flags | None


class Span(NamedTuple):
    """A piece of an encoder, the data's columns that it reads, and its regressors' positions."""

    piece: str | Product
    reads: list[str]
    places: range


@dataclass(frozen=True)
class Encoder:
    """All that is needed to build a model's regressors, and none of its rows.

    Attributes
    ----------
    intercept : bool
        Whether a column of ones comes first.
    pieces : sequence
        The other columns, in order: the name of a numeric column, or a product of factors.
    factors : mapping
        The factors of those products, by name.
    means : mapping
        The readings of each column that is their mean.
    per_row : mapping
        The column that held the ``"offset"`` or ``"exposure"``; None if it was given as values.
    positional : bool
        Whether the model came from arrays, so that new rows need no names.
    constant : int or None
        Where those arrays had a constant column.
    transforms : mapping
        The variable inside each mean whose name is code, which is applied to each reading.
    strata : Factor or None
        Gives each row's stratum in a Cox model.
    """

    intercept: bool
    pieces: Sequence[str | Product]
    factors: Mapping[str, Factor] = field(default_factory=dict)
    means: Mapping[str, Sequence[str]] = field(default_factory=dict)
    per_row: Mapping[str, str | None] = field(default_factory=dict)
    positional: bool = False
    constant: int | None = None
    transforms: Mapping[str, str] = field(default_factory=dict)
    strata: Factor | None = None

    @property
    def columns(self) -> list[str]:
        """The columns of the data that the regressors read."""
        names = [piece for piece in self.pieces if isinstance(piece, str)]
        names += [name for factor in self.factors.values() for name in factor.columns]
        return list(dict.fromkeys(names))

    def encode(self, data: Any, offset: Any = None, exposure: Any = None) -> Encoded:
        """Build the regressors of new rows.

        An offset or exposure that the model took from a named column is read from that column
        of `data`, unless it is given here.
        """
        frame = self.frame(data)
        index = frame.index
        arguments = {"offset": offset, "exposure": exposure}
        for role, name in self.per_row.items():
            if arguments[role] is not None:
                continue
            if name is None and len(self.per_row) > 1:
                raise DataError(
                    f"The model has both an offset and an exposure. Pass {role}= for the new rows."
                )
            if name is not None and name not in frame.names:
                raise DataError(f"The new data lack the {role} {name!r}. Add it, or {role}=.")
            arguments[role] = name
        per_row = read_per_row(arguments, frame)
        for name, readings in self.means.items():
            variable = name if name in frame.names else self.transforms.get(name, name)
            has_readings = all(reading in frame.names for reading in readings)
            if has_readings and (variable in readings or variable not in frame.names):
                define_mean(frame, name, readings, self.transforms)
            elif variable != name:
                define_mean(frame, name, [variable], self.transforms)
        frame.load(self.columns)
        rows = complete_rows([*frame.missing.values(), *(c.missing for c in per_row.values())])
        frame.keep(rows)

        empty = len(frame.index) == 0
        regressors = Table(0, [np.empty((0, self.width))]) if empty else self.table(frame)
        offset = check_per_row(per_row, rows, frame.index).get("offset")
        return Encoded(regressors, offset, index, rows)

    def frame(self, data: Any) -> Frame:
        """Return new data of any kind as named columns."""
        return Frame(self._named(data))

    def strata_of(self, data: Any) -> Any:
        """Return the code of each new row's stratum, or -1 where it is missing."""
        assert self.strata is not None
        frame = Frame(data) if self.positional else self.frame(data)
        frame.load(self.strata.columns)
        codes, rows = np.full(len(frame.index), -1), complete_rows(frame.missing.values())
        frame.keep(rows)
        codes[slice(None) if rows is None else rows] = self.strata.evaluate(frame, frame.index)
        return codes

    @property
    def width(self) -> int:
        """The number of regressors."""
        return self.intercept + sum(map(self._width, self.pieces))

    def spans(self) -> list[Span]:
        """Say where each piece lies among the regressors, and what it reads."""
        bounds = accumulate(map(self._width, self.pieces), initial=int(self.intercept))
        return [
            Span(piece, self._reads(piece), range(*ends))
            for piece, ends in zip(self.pieces, pairwise(bounds), strict=True)
        ]

    def only(self, spans: Sequence[Span], intercept: bool = False) -> Encoder:
        """Return the encoder of some pieces alone, which takes their columns as they are."""
        pieces = [span.piece for span in spans]
        names = (name for piece in pieces if not isinstance(piece, str) for name, _ in piece)
        return Encoder(intercept, pieces, {name: self.factors[name] for name in names})

    def _width(self, piece: str | Product) -> int:
        return 1 if isinstance(piece, str) else width(piece, self.factors)

    def _reads(self, piece: str | Product) -> list[str]:
        if isinstance(piece, str):
            return [piece]
        return [column for name, _ in piece for column in self.factors[name].columns]

    @property
    def has_large_factors(self) -> bool:
        """Whether some columns are sparse, given enough rows."""
        return bool(sparse_products(self._products, self.factors))

    @property
    def _products(self) -> list[Product]:
        return (
            [piece for piece in self.pieces if not isinstance(piece, str)] if self.factors else []
        )

    def table(self, frame: Frame, values: Mapping[str, Floats] | None = None) -> Table:
        """Build the columns of complete rows; `values` spares evaluating the factors again."""
        if values is None:
            values = {
                name: each.evaluate(frame, frame.index) for name, each in self.factors.items()
            }
        nobs = len(frame.index)
        return Table(nobs, [*[ones(nobs)] * self.intercept, *self._blocks(frame, values)])

    def to_json(self) -> dict[str, Any]:
        """Return the encoder as lists, dictionaries, strings and numbers."""
        pieces = [
            piece if isinstance(piece, str) else [{"factor": f, "full": full} for f, full in piece]
            for piece in self.pieces
        ]
        fields = asdict(replace(self, pieces=(), means=dict(self.means)))
        return fields | {"pieces": pieces, "factors": list(fields["factors"].values())}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Encoder:
        """Rebuild an encoder. Its code is compiled and run only by `encode`."""
        pieces = [
            piece if isinstance(piece, str) else tuple((f["factor"], f["full"]) for f in piece)
            for piece in stored["pieces"]
        ]
        factors = {factor["name"]: Factor(**factor) for factor in stored["factors"]}
        strata = Factor(**stored["strata"]) if stored.get("strata") else None
        fields: dict[str, Any] = {**stored, "pieces": pieces, "factors": factors, "strata": strata}
        fields.pop("version", None)  # Files of version 1 have one.
        return cls(**fields)

    def _blocks(self, frame: Frame, values: Mapping[str, Floats]) -> Iterator[Floats | Sparse]:
        sparse = sparse_products(self._products, self.factors, len(frame.index))
        runs: Iterable[tuple[type, Any]] = groupby(self.pieces, type)
        for kind, run in runs:
            if kind is str:
                yield from frame.blocks(list(run))
                continue
            for product in run:
                if product in sparse:
                    block, entries = multiply_sparsely(product, self.factors, values)
                else:
                    block = entries = multiply(product, self.factors, values)
                if len(product) > 1:
                    check_finite(entries, ":".join(name for name, _ in product), frame.index)
                yield block

    def _named(self, data: Any) -> Any:
        """Give names to one row held in a Series or dictionary, or to an array's columns."""
        if isinstance(data, pd.Series) and data.name in self.pieces:
            return data.to_frame()
        if isinstance(data, pd.Series) and not data.index.intersection(self.columns).empty:
            return data.to_frame().T
        if isinstance(data, Mapping):
            count = max((len(each) for each in data.values() if np.ndim(each)), default=1)
            return {name: each if np.ndim(each) else [each] * count for name, each in data.items()}
        numbered = isinstance(data, pd.DataFrame) and isinstance(data.columns, pd.RangeIndex)
        if not self.positional or (hasattr(data, "columns") and not numbered):
            return data
        count = len(self.pieces)
        array = np.asarray(data)
        if array.ndim < 2:
            array = array.reshape((-1, 1) if count == 1 else (1, -1))
        if array.ndim == 2 and array.shape[1] == count + 1 and self.intercept:
            for position in (self.constant or 0, 0):
                if (array[:, position] == array[:1, position]).all():
                    array = np.delete(array, position, axis=1)
                    break
        if array.shape[1:] != (count,):
            raise DataError(
                f"The new data have the shape {array.shape}, but need {count} columns: those "
                "of the coefficients, in order, without the intercept."
            )
        index = data.index if isinstance(data, pd.DataFrame | pd.Series) else None
        return pd.DataFrame(array, index, list(self.pieces), copy=False)
