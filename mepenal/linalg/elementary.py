"""The exponential and the logarithm of long vectors, which are most of a likelihood's cost.

NumPy takes them one number at a time unless the processor has AVX-512. These series use any vector
registers, which takes a fifth off a tall selection, and are right to a few units in the last place.
"""

import math
from typing import Any

import numpy as np

from mepenal.linalg.arrays import Floats
from mepenal.linalg.runtime import compiled

#: exp() of anything larger, times a count and summed, could overflow.
LARGEST_EXPONENT = 300.0
# Fewer numbers than this do not repay the compiling.
_FEW = 1000
_LOG_TWO = math.log(2)
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(12, -1, -1))
_LOG_SERIES = tuple(2 / power for power in range(19, 0, -2))
_ROOT_HALF = int(np.float64(0.5**0.5).view(np.int64))


def capped_exp(values: Floats) -> Floats:
    """Return the exponential, stopping well short of overflow."""
    if np.size(values) < _FEW:
        return np.exp(np.minimum(values, LARGEST_EXPONENT))
    return _apply(_exp, values)


def positive_log(values: Floats) -> Floats:
    """Return the logarithm of finite numbers above 1e-300."""
    return np.log(values) if np.size(values) < _FEW else _apply(_log, values)


def _apply(kernel: Any, values: Floats) -> Floats:
    out = np.empty_like(values := np.asarray(values, float, order="A"))
    kernel(values.ravel("K"), out.ravel("K"))
    return out


@compiled
def _exp(values: Floats, out: Floats) -> None:
    for i in range(len(values)):
        x = LARGEST_EXPONENT if values[i] > LARGEST_EXPONENT else values[i]
        power = np.rint(x / _LOG_TWO)
        rest, total = x - power * _LOG_TWO, 0.0
        for term in _EXP_SERIES:
            total = total * rest + term
        # The sum holds the biased exponent in its last bits.
        bits = np.float64(power + (2.0**52 + 1023)).view(np.int64) << 52
        out[i] = 0.0 if x < -708.0 else total * np.int64(bits).view(np.float64)


@compiled
def _log(values: Floats, out: Floats) -> None:
    for i in range(len(values)):
        bits = np.float64(values[i]).view(np.int64)
        power = (bits - _ROOT_HALF) >> 52
        rest = np.int64(bits - (power << 52)).view(np.float64)
        ratio, total = (rest - 1) / (rest + 1), 0.0
        square = ratio * ratio
        for term in _LOG_SERIES:
            total = total * square + term
        out[i] = total * ratio + np.int32(power) * _LOG_TWO + 0 * values[i]  # NaN stays so.
