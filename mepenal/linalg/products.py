"""The cross-products of a table's columns: the one costly pass of a linear fit."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from typing import Any, NamedTuple

import numba
import numpy as np

from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.strided import add_products, cross_products, mirror
from mepenal.linalg.table import Table, ones

# Beyond this many columns a tile outgrows the cache, and BLAS is quicker.
_MOST_COLUMNS = 320
# So it is for fewer numbers than this, as it needs nothing set up.
_FEW_CELLS = 2**15
# A tile of this many rows stays in the second-level cache; narrow ones take twice as many.
_TILE_ROWS = 256
# A thread's share: enough multiplications to repay it, and few enough to let Ctrl-C through.
_CHUNK_WORK = 2**28
_FEW_ROWS = 16
_NO_LAYOUT = np.empty((0, 2), dtype=np.int64)


class Scaled(NamedTuple):
    """Some columns, each times its own `scales` and times one combination of all the columns."""

    columns: Ints
    scales: Floats
    combination: Floats


def products(
    table: Table,
    shift: Floats,
    factors: Floats | None = None,
    parts: Sequence[Scaled] = (),
    dtype: Any = np.float64,
) -> Floats:
    """Return ``A.T @ A``, where A holds the shifted columns with each row times its factor.

    With `parts`, A holds those side by side instead. `dtype` is the precision of the products.
    """
    width = table.width
    size = sum(len(part.columns) for part in parts) or width
    if not table.nobs:
        return np.zeros((size, size))
    if size > _MOST_COLUMNS or table.nobs * size < _FEW_CELLS or table.sparse is not None:
        return _by_blas(table, shift, factors, parts, dtype)
    if parts:
        sources, scales = (np.concatenate([part[i] for part in parts]) for i in range(2))
        multipliers = np.array([np.append(part.combination, 0.0) for part in parts])
        ends = np.cumsum([len(part.columns) for part in parts])
    else:
        sources, scales, multipliers = np.arange(width), np.ones(width), np.eye(1, width + 1, width)
        ends = np.array([] if factors is None else [width], dtype=np.int64)
    by_row = Table(table.nobs, [ones(table.nobs) if factors is None else factors])
    layout, shift = np.concatenate([table.layout, by_row.layout]), np.append(shift, 0.0)
    height = _TILE_ROWS * (1 if size > 100 and dtype is np.float64 else 2)
    chunk = _CHUNK_WORK // (size + 8) ** 2

    def add_up(first: int) -> Floats:
        tile, out = _aligned(width + 2, height, np.float64), np.zeros((size + 3, size + 3))
        in_place = not parts and dtype is np.float64
        scaled = tile[:size] if in_place else _aligned(size, height, dtype)
        last, work = min(first + chunk, table.nobs), (tile, scaled, tile[-1], height)
        cross_products(layout, shift, first, last, sources, scales, multipliers, ends, *work, out)
        return out

    starts = range(0, table.nobs, chunk)
    if (threads := min(vars(numba.config)["NUMBA_NUM_THREADS"], len(starts))) == 1:
        lower = reduce(np.add, map(add_up, starts))
    else:
        with ThreadPoolExecutor(threads) as pool:
            lower = reduce(np.add, pool.map(add_up, starts))
    mirror(lower, whole := np.empty((size, size)))
    return whole


def weighted_products(values: Floats, weights: Floats) -> Floats:
    """Return ``values.T @ diag(weights) @ values``, with no copy of large `values`."""
    if values.size < _FEW_CELLS:
        return (values.T * weights) @ values
    table, shift = Table(len(values), [values]), np.zeros(values.shape[1])
    total = np.zeros((table.width, table.width))
    for sign in 1, -1:
        if (part := np.maximum(sign * weights, 0)).any():
            total += sign * products(table, shift, np.sqrt(part))
    return total


def thin_product(few: Floats, matrix: Floats) -> Floats:
    """Return ``few @ matrix``, for a few rows and a large column-major matrix."""
    large = matrix.size > _FEW_CELLS // 4
    if not (1 < len(few) <= _FEW_ROWS and large and matrix.flags.f_contiguous):
        return few @ matrix
    width, out = matrix.shape[1], np.zeros((matrix.shape[1] + 3, len(few) + 3))
    add_products(matrix.T, np.ascontiguousarray(few), len(matrix), False, out, _NO_LAYOUT, 0)
    return out[:width, : len(few)].T


def _aligned(count: int, height: int, dtype: Any) -> Floats:
    """Return work space whose rows start on a cache line."""
    height += 64 // np.dtype(dtype).itemsize  # So that the rows do not compete for the same lines.
    size = count * height * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, dtype=np.uint8)
    return np.ndarray((count, height), dtype, raw, -raw.__array_interface__["data"][0] % 64)


def _by_blas(
    table: Table, shift: Floats, factors: Floats | None, parts: Sequence[Scaled], dtype: Any
) -> Floats:
    total = 0.0
    for rows, tile in table.tiles(None, shift):
        if parts:
            scaled = [tile[:, c] * scales * (tile @ by)[:, None] for c, scales, by in parts]
            tile = np.concatenate(scaled, axis=1, dtype=dtype)
        if factors is not None:
            tile *= factors[rows, None]
        total = np.add(total, tile.T @ tile, dtype=float)
    return np.asarray(total)
