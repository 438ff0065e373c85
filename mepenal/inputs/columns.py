"""Whatever the user calls a column, as plain values and a mask of the missing ones."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray
from pandas.api.types import infer_dtype, is_hashable
from pandas.io.stata import StataMissingValue

from mepenal.exceptions import DataError
from mepenal.inputs.levels import is_float
from mepenal.inputs.messages import row_label
from mepenal.linalg.arrays import Flags, Floats

_INFERRED = {
    "boolean": "b",
    "floating": "f",
    "mixed-integer-float": "f",
    "decimal": "f",
    "empty": "f",
}
_LABELLED = (pd.Series, pd.Index)
_PLAIN: dict[str, Any] = {"b": np.bool_, "i": np.int64, "u": np.uint64, "f": np.float64}


class Column(NamedTuple):
    """Values, and which of them are missing; None if none is.

    Numbers are a NumPy array of float64, 64-bit integers or bool. Anything else is a pandas array
    or an array of objects. `finite` is true if the values are known to be finite numbers.
    """

    values: Any
    missing: Flags | None
    finite: bool = False


def read_column(values: Any, name: str) -> Column:
    """Read a Series, a list or a one-dimensional array of any library and type.

    The result may share the user's memory.
    """
    values = _as_array(values, name)
    kind = values.dtype.kind
    if isinstance(values, np.ndarray) and kind in _PLAIN:
        return read_numbers(values)
    missing = np.asarray(pd.isna(values))
    if kind == "O" and not isinstance(values.dtype, pd.CategoricalDtype | pd.StringDtype):
        values = np.asarray(values, dtype=object)
        if infer_dtype(values[~missing]).startswith("mixed"):
            missing = missing | _stata_missing(values)
        kind = _kind_of_objects(values[~missing], name)
    if kind not in _PLAIN:
        return Column(values, _mask(missing))
    numbers = np.full(len(values), np.nan if kind == "f" else 0, dtype=_PLAIN[kind])
    numbers[~missing] = np.asarray(values[~missing], dtype=numbers.dtype)
    return Column(
        read_numbers(numbers).values, _mask(np.isnan(numbers) if kind == "f" else missing)
    )


def read_numbers(values: Floats) -> Column:
    """Read a column or a matrix of any of NumPy's numeric types."""
    kind = values.dtype.kind
    if kind == "u" and values.max(initial=0) < 2**63:
        kind = "i"
    plain = values.astype(_PLAIN[kind], copy=False)
    finite = kind != "f" or _is_finite(plain)
    return Column(plain, None if finite else _mask(np.isnan(plain)), finite)


def from_arrow(values: Any, declared: bool = False) -> Any:
    """Convert an Arrow column to an array of NumPy or pandas.

    An unordered dictionary usually lists its values as the rows first had them, so they are
    sorted, unless the order is known to have been `declared`.
    """
    import pyarrow as pa

    column = pa.array(values) if isinstance(values, ExtensionArray) else values
    if not pa.types.is_dictionary(column.type):
        return _unlabelled(column.to_pandas(integer_object_nulls=True, date_as_object=False))
    ordered = column.type.ordered
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    entries = pd.Index(from_arrow(column.dictionary))
    levels = entries.dropna().unique().infer_objects()
    levels = levels if ordered or declared else levels.sort_values()
    codes = np.append(levels.get_indexer(entries), -1)
    rows = column.indices.cast(pa.int64()).fill_null(-1).to_numpy()
    return pd.Categorical.from_codes(codes[rows], levels, ordered)


def is_partitioned(data: Any) -> bool:
    """Whether data are a Dask collection; Dask itself is not imported."""
    return hasattr(type(data), "to_delayed")


def is_numeric(values: Any) -> bool:
    """Whether a column's values are numbers or booleans."""
    return isinstance(values, np.ndarray) and values.dtype.kind in _PLAIN


def as_floats(column: Column, name: str) -> Floats:
    """Return a column that must be numeric, with NaN where it is missing."""
    values, missing, _ = column
    if not is_numeric(values):
        present = values if missing is None else values[~missing]
        odd = next((value for value in present if not is_float(value)), next(iter(present), None))
        example = f", such as {odd!r}" if len(present) else ""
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
    """Return a one-dimensional array of NumPy or pandas."""
    if isinstance(values, _LABELLED):
        values = _unlabelled(values)
    elif hasattr(values, "to_arrow") and not hasattr(values, "columns"):
        if str(values.dtype).endswith("Int128"):  # Arrow has no such type.
            raise DataError(f"{name} holds 128-bit integers. Cast it to Int64, or to text.")
        values = values.to_arrow()
    is_arrow = hasattr(values, "null_count") and hasattr(values, "type")
    if is_arrow or isinstance(getattr(values, "dtype", None), pd.ArrowDtype):
        values = from_arrow(values)
    if isinstance(values, ExtensionArray):
        return values
    if np.ma.isMaskedArray(values):
        values = np.where(np.ma.getmaskarray(values), np.array(None), values.data)
    array = np.asarray(values)
    # NumPy turns a list of long integers and NaN into floats, and of text and NaN into text.
    if array.dtype.kind in "US" or (array.dtype.kind == "f" and isinstance(values, list | tuple)):
        array = np.asarray(values, dtype=object)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise DataError(f"{name} must be one column of values, but has the shape {array.shape}.")
    return array


def _unlabelled(values: pd.Series | pd.Index) -> Any:
    return values.to_numpy() if isinstance(values.dtype, np.dtype) else values.array


def _stata_missing(values: Any) -> Flags:
    """Find the codes that ``read_stata(convert_missing=True)`` leaves, unknown to ``isna``."""
    return np.array([isinstance(value, StataMissingValue) for value in values])


def _kind_of_objects(present: Any, name: str) -> str:
    """Return the kind of NumPy type that holds some Python objects, or "O"."""
    inferred = infer_dtype(present)
    if inferred == "integer":
        lowest, highest = present.min(), present.max()
        if lowest >= -(2**63) and highest < 2**63:
            return "i"
        return "u" if lowest >= 0 and highest < 2**64 else "f"
    if inferred.startswith("mixed") and not all(map(is_hashable, present)):
        raise DataError(f"{name} must hold one value in each row, but holds lists or the like.")
    return _INFERRED.get(inferred, "O")


def _mask(missing: Flags) -> Flags | None:
    return missing if missing.any() else None


def _describe(values: Any) -> str:
    if isinstance(values.dtype, pd.CategoricalDtype):
        return "categories"
    return {"M": "dates", "m": "durations", "c": "complex numbers"}.get(values.dtype.kind, "text")
