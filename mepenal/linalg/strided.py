"""Compiled passes over columns that lie anywhere in memory.

A *layout* gives each column's first address and its step between rows, in bytes.
"""

from typing import Any

from llvmlite import ir
from numba import carray, types
from numba.core import cgutils
from numba.extending import intrinsic

from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.runtime import compiled, inner

# Rows of a row-major array are transposed in strips that stay in the first-level cache.
_STRIP = 64
# numba's annotations do not drop the context argument.
_intrinsic: Any = intrinsic


@_intrinsic
def _pointer(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.float64)(address), generate


@_intrinsic
def _prefetch(context: Any, address: Any) -> Any:
    """Ask for an address to be brought into the second-level cache; any address is harmless."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, word = builder.inttoptr(arguments[0], cgutils.voidptr_t), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
        builder.call(function, [pointer, word(0), word(2), word(1)])

    return types.void(address), generate


@compiled
def by_column(blocks: Ints, layout: Ints) -> None:
    """Fill a layout from each block's address, its two strides and its width."""
    column = 0
    for b in range(len(blocks)):
        for j in range(blocks[b, 3]):
            layout[column, 0], layout[column, 1] = blocks[b, 0] + j * blocks[b, 2], blocks[b, 1]
            column += 1


@inner
def _strip(layout: Ints, count: int) -> int:
    """Return how many of `count` rows to copy at a time."""
    for j in range(len(layout)):
        if abs(layout[j, 1]) > 8:
            return _STRIP
    return max(count, 1)


@compiled
def pick(layout: Ints, nobs: int, rows: Ints, out: Floats) -> None:
    """Copy the rows at some positions; each column fills a row of `out`."""
    for row in rows:
        if not 0 <= row < nobs:
            raise IndexError("A position lies outside the rows.")
    strip = _strip(layout, len(rows))
    for start in range(0, len(rows), strip):
        part = rows[start : start + strip]
        for j in range(len(layout)):
            address, step, target = layout[j, 0], layout[j, 1], out[j, start:]
            for i in range(len(part)):
                target[i] = _pointer(address + part[i] * step)[0]


@compiled
def gather(layout: Ints, first: int, count: int, shift: Floats, out: Floats) -> None:
    """Copy `count` rows from `first` on, less `shift`; each column fills a row of `out`."""
    strip = _strip(layout, count)
    for start in range(0, count, strip):
        height = min(strip, count - start)
        for j in range(len(layout)):
            step, centre = layout[j, 1], shift[j]
            address = layout[j, 0] + (first + start) * step
            target = carray(_pointer(out.ctypes.data + j * out.strides[0] + 8 * start), height)
            if step == 8:
                source = carray(_pointer(address), height)
                for i in range(height):
                    target[i] = source[i] - centre
            else:
                for i in range(height):
                    target[i] = _pointer(address + i * step)[0] - centre


@inner
def _add_three(out: Floats, i: int, j: int, first: float, second: float, third: float) -> None:
    out[i, j] += first
    out[i, j + 1] += second
    out[i, j + 2] += third


@compiled
def add_products(
    left: Floats, right: Floats, count: int, lower: bool, out: Floats, layout: Ints, coming: int
) -> None:
    """Add ``left @ right.T`` over `count` terms, or only its `lower` triangle.

    `out` needs three spare rows and columns. The rows of `layout` from `coming` on are fetched
    meanwhile. Twelve running sums fill the vector registers: on shapes as thin as these, BLAS
    is half as fast, and leaves the memory idle while it multiplies.
    """
    last, end, zero = len(left) - 1, len(right) - 1, left.dtype.type(0)
    runs = (count + 63) >> 6
    column, run, due, rate = 0, 0, 0.0, 24 * runs * len(layout) / (len(left) * len(right))
    for i in range(0, last + 1, 4):
        i1, i2, i3 = min(i + 1, last), min(i + 2, last), min(i + 3, last)
        for j in range(0, (i3 if lower else end) + 1, 3):
            j1, j2, due = min(j + 1, end), min(j + 2, end), due + rate
            while due > 0.0 and column < len(layout):
                # Starting each column on another row also covers the lines of a row-major array.
                step = layout[column, 1]
                address = layout[column, 0] + (coming + 64 * run + (column & 7)) * step
                for line in range(8):
                    _prefetch(address + 8 * line * step)
                due, run = due - 1.0, run + 1
                if run == runs:
                    column, run = column + 1, 0
            s00 = s01 = s02 = s10 = s11 = s12 = s20 = s21 = s22 = s30 = s31 = s32 = zero
            for r in range(count):
                a0, a1, a2, a3 = left[i, r], left[i1, r], left[i2, r], left[i3, r]
                b0, b1, b2 = right[j, r], right[j1, r], right[j2, r]
                s00, s01, s02 = s00 + a0 * b0, s01 + a0 * b1, s02 + a0 * b2
                s10, s11, s12 = s10 + a1 * b0, s11 + a1 * b1, s12 + a1 * b2
                s20, s21, s22 = s20 + a2 * b0, s21 + a2 * b1, s22 + a2 * b2
                s30, s31, s32 = s30 + a3 * b0, s31 + a3 * b1, s32 + a3 * b2
            _add_three(out, i, j, s00, s01, s02)
            _add_three(out, i + 1, j, s10, s11, s12)
            _add_three(out, i + 2, j, s20, s21, s22)
            _add_three(out, i + 3, j, s30, s31, s32)


@compiled
def cross_products(
    layout: Ints,
    shift: Floats,
    first: int,
    last: int,
    sources: Ints,
    scales: Floats,
    multipliers: Floats,
    ends: Ints,
    tile: Floats,
    scaled: Floats,
    factor: Floats,
    height: int,
    out: Floats,
) -> None:
    """Add to `out` the cross-products of some rows; see `mepenal.linalg.products`.

    The last column of `layout` multiplies each row, and that of `multipliers` is a constant.
    `tile`, `scaled` and `factor` are work space for `height` rows.
    """
    width = len(shift) - 1
    for start in range(first, last, height):
        count = min(height, last - start)
        gather(layout, start, count, shift, tile)
        begin = 0
        for m in range(len(ends)):
            for i in range(count):
                factor[i] = multipliers[m, width]
            for j in range(width):
                weight = multipliers[m, j]
                for i in range(count if weight != 0.0 else 0):
                    factor[i] += weight * tile[j, i]
            for i in range(count):
                factor[i] *= tile[width, i]
            for c in range(begin, ends[m]):
                source, scale = sources[c], scales[c]
                for i in range(count):
                    scaled[c, i] = tile[source, i] * scale * factor[i]
            begin = ends[m]
        add_products(scaled, scaled, count, True, out, layout, start + height)


@compiled
def mirror(lower: Floats, out: Floats) -> None:
    """Fill a symmetric matrix from the lower triangle of one that is at least as large."""
    for i in range(len(out)):
        for j in range(i + 1):
            out[i, j] = out[j, i] = lower[i, j]
