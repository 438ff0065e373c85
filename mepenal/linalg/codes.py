"""Rows that carry integer codes, such as their clusters or their levels of a factor."""

import numpy as np

from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.runtime import compiled


def renumbered(codes: Ints) -> tuple[Ints, Ints]:
    """Return the codes that occur and each row's place among them, with no sort if they are few."""
    if not len(codes) or codes.min() < 0 or codes.max() > 8 * len(codes):
        return np.unique(codes, return_inverse=True)
    occurs = np.zeros(codes.max() + 1, dtype=bool)
    occurs[codes] = True
    return occurs.nonzero()[0], codes if occurs.all() else (occurs.cumsum() - 1).take(codes)


@compiled
def add_effects(values: Floats, effects: Floats, codes: Ints) -> None:
    """Add to each row's value, in place, the effect of its code."""
    for i in range(len(codes)):
        values[i] += effects[np.uintp(codes[i])]
