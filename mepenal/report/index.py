"""A pandas index as plain arrays and JSON values, and back."""

import datetime as dt
from collections.abc import Callable
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

# The labels that JSON lacks: each one's class, and how to write and read it. Subclasses go first.
_LABELS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "NA": (type(pd.NA), str, lambda _: pd.NA),
    "NaT": (type(pd.NaT), str, lambda _: pd.NaT),
    "float": (float, str, float),
    "decimal": (Decimal, str, Decimal),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "uuid": (UUID, str, UUID),
    "timestamp": (pd.Timestamp, str, pd.Timestamp),
    "datetime": (dt.datetime, str, dt.datetime.fromisoformat),
    "date": (dt.date, str, dt.date.fromisoformat),
    "time": (dt.time, str, dt.time.fromisoformat),
    "timedelta": (dt.timedelta, lambda span: str(pd.Timedelta(span)), pd.Timedelta),
    "period": (
        pd.Period,
        lambda period: [period.ordinal, period.freqstr],
        lambda saved: pd.Period(ordinal=saved[0], freq=saved[1]),
    ),
    "tuple": (
        tuple,
        lambda labels: [_write_label(label) for label in labels],
        lambda saved: tuple(map(_read_label, saved)),
    ),
}


def write_index(index: pd.Index) -> dict[str, Any]:
    """Describe an index, with its names and its type."""
    saved: dict[str, Any]
    if isinstance(index, pd.MultiIndex):
        saved = {"levels": [write_index(each) for each in index.levels], "codes": list(index.codes)}
    elif isinstance(index, pd.RangeIndex):
        saved = {"range": [index.start, index.stop, index.step]}
    elif isinstance(index, pd.CategoricalIndex):
        categories = write_index(index.categories)
        saved = {"categories": categories, "codes": index.codes, "ordered": index.ordered}
    elif isinstance(index, pd.IntervalIndex):
        saved = {
            "ends": [write_index(index.left), write_index(index.right)],
            "closed": index.closed,
        }
    elif isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex):
        saved = {"freq": _name(index.freqstr, to_offset, index.freq)}
        if isinstance(index, pd.DatetimeIndex) and index.tz is not None:
            saved["zone"] = str(index.tz) if _dtype_name(index) else "UTC"
            index = index.tz_convert(None)
        saved["times"] = index.to_numpy()
    elif isinstance(index.dtype, np.dtype) and index.dtype != object:
        saved = {"values": index.to_numpy()}
    else:
        saved = {"labels": [_write_label(label) for label in index], "dtype": _dtype_name(index)}
    return {**saved, "names": [_write_label(name) for name in index.names]}


def read_index(saved: dict[str, Any]) -> pd.Index:
    """Rebuild what `write_index` described."""
    index: pd.Index
    if "levels" in saved:
        index = pd.MultiIndex([read_index(level) for level in saved["levels"]], saved["codes"])
    elif "range" in saved:
        index = pd.RangeIndex(*saved["range"])
    elif "categories" in saved:
        categories = read_index(saved["categories"])
        index = pd.Index(pd.Categorical.from_codes(saved["codes"], categories, saved["ordered"]))
    elif "ends" in saved:
        left, right = map(read_index, saved["ends"])
        index = pd.IntervalIndex.from_arrays(left, right, saved["closed"])
    elif "times" in saved:
        times: Any = pd.Index(saved["times"])
        if "zone" in saved:
            times = times.tz_localize("UTC").tz_convert(saved["zone"])
        index = type(times)(times, freq=saved["freq"])
    elif "values" in saved:
        index = pd.Index(saved["values"])
    else:
        labels = [_read_label(label) for label in saved["labels"]]
        index = pd.Index(labels, dtype=saved["dtype"] or object, tupleize_cols=False)
    return index.set_names([_read_label(name) for name in saved["names"]])


def _dtype_name(index: pd.Index) -> str | None:
    return _name(str(index.dtype), pd.api.types.pandas_dtype, index.dtype)


def _name(text: Any, parse: Callable[[Any], Any], meant: Any) -> str | None:
    """Return the name of a type or frequency, unless pandas would not read it back as meant."""
    try:
        return text if parse(text) == meant else None
    except TypeError, ValueError, NotImplementedError:
        return None


def _write_label(label: Any) -> Any:
    if isinstance(label, np.number | np.bool_) and not isinstance(label, np.timedelta64):
        label = label.item()
    if label is None or isinstance(label, str | int):
        return label
    for name, (kind, write, _) in _LABELS.items():
        if isinstance(label, kind):
            return [name, write(label)]
    raise ValueError(
        f"The index holds a {type(label).__name__}, which a saved file cannot. Fit to "
        "data.reset_index(), or save without include_data."
    )


def _read_label(saved: Any) -> Any:
    return _LABELS[saved[0]][2](saved[1]) if isinstance(saved, list) else saved
