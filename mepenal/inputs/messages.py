"""Pieces of error messages, and the sizes past which a formula is refused."""

import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from itertools import islice

import pandas as pd

# Comparing a name with more columns than this would make the refusal slow.
_MOST_COMPARED = 20_000


def listing(names: Iterable[str], most: int = 12) -> str:
    """Join names, leaving out those past the first few."""
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def row_label(index: pd.Index, position: int) -> str:
    """Name a row."""
    return repr(index[position : position + 1].tolist()[0])


def unknown_column(name: str, available: Collection[str]) -> str:
    """Say that a column is absent, and which names are nearest."""
    columns = [column for column in islice(available, _MOST_COMPARED) if len(column) < 200]
    folded = {column.strip().casefold(): column for column in columns}
    near = [folded[key] for key in get_close_matches(name[:200].casefold(), folded)]
    near += [column for column in columns if column.startswith(name)][:3]
    if len(available) == 1 and (separator := re.search(r"[;\t|]", only := next(iter(available)))):
        return (
            f"The data have no column {name!r}, but only {only[:80]!r}. Was the file read "
            f"without sep={separator[0]!r}?"
        )
    if not near:
        listed = listing((repr(column[:80]) for column in available), 8) or "none"
        return f"The data have no column {name!r}. They have: {listed}."
    spelt = [
        column if column.isidentifier() else f"Q({column!r})" for column in dict.fromkeys(near)
    ]
    return f"The data have no column {name!r}. Did you mean {' or '.join(spelt)}?"


MAX_CHARACTERS = 5_000_000
MAX_FACTOR_CHARACTERS = 10_000
MAX_NESTING = 50
MAX_TERMS = 200_000
MAX_FACTORS_IN_TERM = 8
MAX_TERM_COLUMNS = 10_000
MAX_SPLINE_COLUMNS = 200
MAX_CONTRAST_LEVELS = 1_000
