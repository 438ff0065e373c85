"""Derivatives by central differences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mepenal.core.arrays import Floats

#: The step, as a share of a large change.
STEP = 1e-5


def differences(function: Callable[[Floats], Floats], at: Floats, scale: Any = 1.0) -> Floats:
    """Return a Jacobian by central differences; `scale` is a large change in each argument."""
    steps = STEP * np.broadcast_to(scale, at.shape)
    columns = [
        (function(at + step) - function(at - step)) / (2 * length or 1)
        for step, length in zip(np.diag(steps), steps, strict=True)
    ]
    return np.column_stack(columns)
