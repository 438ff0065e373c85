"""The levels of a categorical variable."""

import datetime
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mepenal.exceptions import DataError
from mepenal.inputs.messages import listing
from mepenal.linalg.arrays import Ints

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\\.?"
_NUMBER = re.compile(r"['(<>]? ?[-+\u2212]?[$€£¥]? ?-?[.,]?\d[\d.,'\u2019\s]*(e[-+]?\d+)?[%$€£)-]?")
_DATE = re.compile(
    rf"(\d{{1,4}}[-/.]\d\d?[-/.]\d{{1,4}}|\d{{4}}[-/](0\d|1[0-2])|\d\d?[-. ]*{_MONTH}[- ]*\d+"
    rf"|{_MONTH}[- ](\d\d?,? )?\d{{4}}|\d\d?:\d\d)([ t:][\d:.+\-z apm]*)?"
)
_DATES = (datetime.date, datetime.time, datetime.timedelta, pd.Period, complex)
_QUANTITY = re.compile(r"-?\d[\d.,]* ?[^\d\s]{1,8}\d?")
# A few doses, such as 10 mg and 20 mg, are fair categories.
_MANY_QUANTITIES = 20
_MANY_LEVELS = 100


def find_levels(values: Any) -> tuple[Ints, list[Any]]:
    """Return each row's code, -1 if missing, and the levels that occur, in order."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "Mm":
        values = pd.array(values)
    codes, distinct = pd.factorize(values)
    if isinstance(values.dtype, pd.CategoricalDtype):
        order = pd.Categorical(distinct, dtype=values.dtype).codes.argsort()
    elif values.dtype.kind in "fiub":
        order = distinct.argsort()
    else:
        order = np.array(_sorted_positions(distinct.tolist()), dtype=np.int64)
    rank = np.full(len(order) + 1, -1)
    rank[order] = np.arange(len(order))
    return rank[codes], distinct[order].tolist()


def find_labels(values: Any, name: str) -> tuple[Ints, list[Any]]:
    """Return what `find_levels` does for clusters, strata or effects, whose labels no one sees."""
    codes, levels = find_levels(values)
    seen = {""}
    for level in () if values.dtype.kind in "fiub" else levels:
        # Among many labels, such as random keys, two may differ in case alone.
        bare = _bare(level) if len(levels) > _MANY_LEVELS else _folded(level)
        if bare in seen:
            raise DataError(
                f"{name} has the label {level!r}, which is blank or looks the same as another. "
                "Give each one spelling, as .str.strip().str.lower() may, and label or remove "
                "blank rows. If they really differ, number them with pandas.factorize."
            )
        seen.add(bare)
    return codes, levels


def match_levels(values: Any, levels: Sequence[Any], name: str) -> Ints:
    """Return each row's position among known levels, -1 if missing."""
    codes, found = find_levels(values)
    position = {plain_level(level): i for i, level in enumerate(levels)}
    for level in found:
        if plain_level(level) not in position:
            raise DataError(
                f"{name} has the level {level!r}, which is not among the model's: "
                f"{listing(map(repr, levels), 10)}. Recode or remove those rows."
            )
    return np.array([*(position[plain_level(level)] for level in found), -1])[codes]


def plain_level(level: Any) -> Any:
    """Return a level as JSON can hold it."""
    if isinstance(level, np.number | np.bool_):
        return level.item()
    return level if isinstance(level, str | int | float) else str(level)


def check_exact_labels(values: Any, name: str) -> None:
    """Refuse labels held as floats so large that neighbouring integers have been merged."""
    if values.dtype.kind == "f" and (largest := np.abs(values).max(initial=0)) > 2**53:
        if np.isinf(largest):
            raise DataError(f"{name} has an infinite label. Correct or remove such rows.")
        raise DataError(
            f"{name} has labels as long as {largest:.0f}, which floats cannot tell apart. Read "
            "the column as text or as integers, for instance with dtype='Int64' in read_csv."
        )


def recode(values: Any, categories: Sequence[Any], ordered: bool, name: str) -> pd.Categorical:
    """Give a column the categories that `plain_level` recorded."""
    own = values.dtype.categories if isinstance(values.dtype, pd.CategoricalDtype) else ()
    # Intervals and dates are recorded as text, but compare as themselves.
    levels = own if list(map(plain_level, own)) == categories else categories
    return pd.Categorical.from_codes(match_levels(values, categories, name), levels, ordered)


def check_categorical(levels: Sequence[Any], nobs: int, name: str) -> None:
    """Refuse values that were not declared as categories, and that look like something else."""
    remedy = f"If it really is categorical, write C({name})."
    sample = levels[:: len(levels) // 200 + 1]
    texts = [str(level).strip().casefold()[:60] for level in sample]
    pairs = list(zip(sample, texts, strict=True))
    dates = [level for level, text in pairs if isinstance(level, _DATES) or _DATE.fullmatch(text)]
    numbers = [level for level, text in pairs if _NUMBER.fullmatch(text)]
    if len(levels) > _MANY_QUANTITIES:
        numbers += [level for level, text in pairs if _QUANTITY.fullmatch(text)]
    if 2 * len(dates) > len(sample):
        raise DataError(
            f"{name} holds dates or times, such as {dates[0]!r}. Convert it to a number, such "
            f"as days since the start. {remedy}"
        )
    if 2 * len(numbers) > len(sample):
        odd = [level for level in levels if not is_float(level)] or numbers
        raise DataError(
            f"{name} holds numbers stored as text, such as {odd[0]!r}. Convert it with "
            f"pandas.to_numeric, or give read_csv its decimal=, thousands= or na_values=. {remedy}"
        )
    if len(levels) > _MANY_LEVELS and 2 * len(levels) > nobs:
        raise DataError(
            f"{name} holds {len(levels):,} different texts in {nobs:,} rows, such as "
            f"{levels[0]!r}. Leave it out or convert it to numbers. {remedy}"
        )
    _check_spellings(levels, name)


def _check_spellings(levels: Sequence[Any], name: str) -> None:
    spellings: dict[str, Any] = {}
    for level in levels:
        if not (key := _folded(level)):
            raise DataError(
                f"{name} holds the blank value {level!r}. If it means missing, use "
                f".replace({level!r}, None); if it is a level, write C({name})."
            )
        if (other := spellings.setdefault(key, level)) is not level:
            raise DataError(
                f"{name} has both {other!r} and {level!r}. Give them one spelling, for instance "
                f"with .str.strip().str.lower(). If they really differ, write C({name})."
            )


def _bare(level: Any) -> str:
    return " ".join(unicodedata.normalize("NFKC", str(level)).split())


def _folded(level: Any) -> str:
    return _bare(level).rstrip(".").casefold()


def is_float(level: Any) -> bool:
    """Whether a value, which may be text, can be read as a number."""
    try:
        float(level)
    except TypeError, ValueError:
        return False
    return True


def _sorted_positions(levels: list[Any]) -> list[int]:
    try:
        return sorted(range(len(levels)), key=levels.__getitem__)
    except TypeError:
        return sorted(range(len(levels)), key=lambda i: str(levels[i]))
