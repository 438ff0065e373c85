"""Whatever the user calls a column, as plain values and a mask of the missing ones."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray
from pandas.api.types import infer_dtype

from mepenal.core.arrays import Flags, Floats
from mepenal.design.messages import row_label
from mepenal.exceptions import DataError

_INFERRED = {
    "boolean": "b",
    "integer": "i",
    "floating": "f",
    "integer-na": "f",
    "mixed-integer-float": "f",
    "decimal": "f",
    "empty": "f",
}
_LABELLED = (pd.Series, pd.Index)
_PLAIN: dict[str, Any] = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float64}


class Column(NamedTuple):
    """Values, and which of them are missing; None if none is.

    Numbers are a NumPy array of float64, int64 or bool. Anything else is a pandas array or an
    array of objects. `finite` is true if the values are known to be finite numbers.
    """

    values: Any
    missing: Flags | None
    finite: bool = False


def read_column(values: Any, name: str) -> Column:
    """Read a Series, a list or a one-dimensional array of any library and type.

    The result may share the user's memory.
    """
    if isinstance(values, _LABELLED):
        values = values.to_numpy() if isinstance(values.dtype, np.dtype) else values.array
    elif not isinstance(values, ExtensionArray):
        values = _as_array(values, name)
    kind = values.dtype.kind
    if isinstance(values, np.ndarray) and kind in _PLAIN:
        return read_numbers(values)
    missing = np.asarray(pd.isna(values))
    if kind == "O" and not isinstance(values.dtype, pd.CategoricalDtype | pd.StringDtype):
        values = np.asarray(values, dtype=object)
        kind = _INFERRED.get(infer_dtype(values[~missing]), "O")
    if kind not in _PLAIN:
        return Column(values, _mask(missing))
    present = np.asarray(values[~missing], dtype=_PLAIN[kind] if kind != "u" else None)
    numbers = np.full(len(values), np.nan if kind == "f" else 0, dtype=_plain_type(present))
    numbers[~missing] = present
    return Column(numbers, _mask(np.isnan(numbers) if kind == "f" else missing))


def read_numbers(values: Floats) -> Column:
    """Read a column or a matrix of any of NumPy's numeric types."""
    plain = values.astype(_plain_type(values), copy=False)
    if plain.dtype.kind != "f":
        return Column(plain, None, True)
    finite = _is_finite(plain)
    return Column(plain, None if finite else _mask(np.isnan(plain)), finite)


def is_numeric(values: Any) -> bool:
    """Whether a column's values are numbers or booleans."""
    return isinstance(values, np.ndarray) and values.dtype.kind in _PLAIN


def as_floats(column: Column, name: str) -> Floats:
    """Return a column that must be numeric, with NaN where it is missing."""
    values, missing, _ = column
    if not is_numeric(values):
        present = values if missing is None else values[~missing]
        example = f", such as {present[0]!r}" if len(present) else ""
        raise DataError(
            f"{name} must hold numbers, but holds {_describe(values)}{example}. Convert it, for "
            "instance with pandas.to_numeric; for categories, use a formula and C()."
        )
    values = values.astype(np.float64, copy=False)
    return values if missing is None else np.where(missing, np.nan, values)


def align(values: Any, index: pd.Index | None, name: str) -> Any:
    """Put the rows of a Series or DataFrame in the order of `index`."""
    if index is None or not isinstance(values, pd.Series | pd.DataFrame):
        return values
    if values.index is index or values.index.equals(index):
        return values
    if not (values.index.is_unique and index.is_unique):
        reason = "labels repeat"
    elif (positions := values.index.get_indexer(index)).min(initial=0) < 0:
        reason = f"it lacks the label {row_label(index, int(positions.argmin()))}"
    else:
        return values.iloc[positions]
    raise DataError(
        f"The index of {name} differs from that of the other data and {reason}, so the rows "
        "cannot be matched. Give them one index, or pass .to_numpy() to match by position."
    )


def check_finite(values: Floats, names: Any, index: pd.Index) -> None:
    """Refuse NaN or inf in a column or matrix. `names` is its name, or one a column."""
    if not _is_finite(values):
        row, *column = np.argwhere(~np.isfinite(values))[0]
        raise not_finite(names if isinstance(names, str) else names[column[0]], index, row)


def not_finite(name: str, index: pd.Index, position: int) -> DataError:
    """Return the error for NaN or inf that is no missing value."""
    return DataError(
        f"{name} is not finite (inf or NaN), first in row {row_label(index, position)}. "
        "Correct or remove such rows, or change the transform."
    )


def _is_finite(values: Floats) -> bool:
    """Whether no number is NaN or infinite; usually one pass, with no temporary."""
    if values.flags.forc:
        flat = values.ravel("K")
        total = np.vdot(flat, flat)
    else:
        total = np.einsum(values, range(values.ndim), ())
    return math.isfinite(total) or bool(np.isfinite(values).all())


def _as_array(values: Any, name: str) -> Any:
    if (order := getattr(getattr(values, "dtype", None), "categories", None)) is not None:
        return pd.Categorical(np.asarray(values), categories=list(order))  # a polars Enum
    if np.ma.isMaskedArray(values):
        values = np.where(np.ma.getmaskarray(values), np.array(None), values.data)
    array = np.asarray(values)
    if array.dtype.kind in "US":
        array = np.asarray(values, dtype=object)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise DataError(f"{name} must be one column of values, but has the shape {array.shape}.")
    return array


def _plain_type(values: Floats) -> Any:
    too_large = values.dtype == np.uint64 and values.max(initial=0) >= 2**63
    return np.float64 if too_large else _PLAIN[values.dtype.kind]


def _mask(missing: Flags) -> Flags | None:
    return missing if missing.any() else None


def _describe(values: Any) -> str:
    if isinstance(values.dtype, pd.CategoricalDtype):
        return "categories"
    return {"M": "dates", "m": "durations", "c": "complex numbers"}.get(values.dtype.kind, "text")
