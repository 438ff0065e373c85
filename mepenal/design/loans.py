"""The user's large arrays, which a model reads where they lie, and must notice edits to."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pandas as pd
from numpy import uint64
from numpy.lib.stride_tricks import as_strided

from mepenal.core.arrays import Floats
from mepenal.core.compiled import compiled

#: Arrays this small are copied, so that the user is free to edit them.
COPIED_CELLS = 250_000
_SPOT_ROWS = 16


class Loans:
    """Arrays that were too large to copy, each with a checksum of its bits.

    The checksum comes from the pass that looks for missing values, and adds nothing to its time.
    """

    def __init__(self, broken: bool = False) -> None:
        self._broken = broken
        self._held: list[tuple[Floats, int, bytes]] = []
        self._pinned: list[Any] = []

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a model owns its data, as they were when it was copied.
        return Loans, (self.edited(),)

    def hold(self, values: Floats) -> tuple[Floats, bool]:
        """Return floats that cannot change unnoticed, and whether all are finite."""
        if values.size <= COPIED_CELLS or min(values.strides) < 0 or not values.flags.aligned:
            values = values.copy("K")
            return values, is_finite(values)
        checksum, finite = _inspect(values)
        self._held.append((values, checksum, _spot(values)))
        return values, finite

    def pin(self, *sources: Any) -> None:
        """Refer to the arrays' pandas objects, which pandas 3 will then copy before an edit."""
        if self._held:
            labelled = (each for each in sources if isinstance(each, pd.DataFrame | pd.Series))
            self._pinned += [each.copy(deep=False) for each in labelled]

    def release(self) -> None:
        """Forget the arrays, once the model has copied what it needs of them."""
        self._held.clear()

    def edited(self, every_row: bool = True) -> bool:
        """Whether any array has changed, judged by all its rows or by a few."""
        return self._broken or any(
            _inspect(values)[0] != checksum if every_row else _spot(values) != spot
            for values, checksum, spot in self._held
        )


def is_finite(values: Floats) -> bool:
    """Whether no number is NaN or infinite; usually one pass, with no temporary."""
    if values.flags.forc:
        flat = values.ravel("K")
        total = np.vdot(flat, flat)
    else:
        total = np.einsum(values, range(values.ndim), ())
    return math.isfinite(total) or bool(np.isfinite(values).all())


def _spot(values: Floats) -> bytes:
    """Return a few rows from the middle, where they lie together in any layout."""
    middle = len(values) // 2
    return values[middle : middle + _SPOT_ROWS : 1 + values.size // len(values) // 64].tobytes()


def _inspect(values: Floats) -> tuple[int, bool]:
    """Return an array's checksum and whether it is finite, reading it in the order of memory."""
    lines = values.ravel("K")[None] if values.flags.forc else np.atleast_2d(values.squeeze())
    lines = lines if len(lines) == 1 or lines.strides[0] > lines.strides[1] else lines.T
    (count, length), jump, step = lines.shape, lines.strides[0] // 8, lines.strides[1] // 8
    span = (count - 1) * jump + (length - 1) * step + 1
    words = as_strided(lines.view(uint64), (span,), (8,), writeable=False)
    return _checksum(words, count, length, jump, step)


@compiled
def _checksum(words: Any, count: int, length: int, jump: int, step: int) -> tuple[Any, Any]:
    """Hash each word with a key for its position, as NH does (Black and others 1999)."""
    total = largest = key = uint64(0)
    for line in range(count):
        for i in range(length):
            word = words[uint64(line * jump + i * step)]
            key += uint64(0x9E3779B97F4A7C15)
            keyed = word + key
            total += (keyed >> uint64(32)) * (keyed & uint64(0xFFFFFFFF))
            largest = max(largest, word << uint64(1))
    # Without its sign, a float that is not finite starts with eleven ones.
    return total, largest < uint64(0xFFE0000000000000)
