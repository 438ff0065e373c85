"""The decorators for compiled functions."""

from collections.abc import Callable
from typing import Any

import numba

# NaN and inf keep their meaning; sums may be reordered, so that they vectorise.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract", "nsz"},
}


def compiled(function: Callable[..., Any]) -> Any:
    """Compile a function on first use, and cache it on disk where that is possible.

    The cache does not notice edits in other files, so keep a function with those it calls.
    """
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # Neither the install nor the home folder is writable.
        return numba.njit(**_OPTIONS)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a step of an inner loop into the functions that call it."""
    return numba.njit(inline="always", **_OPTIONS)(function)
