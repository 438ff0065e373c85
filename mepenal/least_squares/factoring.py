"""A square root of the cross-products of columns, some of which may nearly repeat others."""

from typing import Any

import numpy as np
from scipy.linalg import lapack

from mepenal.least_squares.rows import Rows, Tile
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.dense import cholesky, cholesky_solve
from mepenal.linalg.matrix import combined, laid_out

#: A Gram matrix squares the condition number. It is trusted only for columns that keep this share
#: of their length outside the span of the others.
GRAM_SHARE = 2e-3
# For fewer multiplications than this, one QR pass over all the columns is quicker than two passes.
_LITTLE_WORK = 2e6


def trusted_factor(gram: Floats, scale: Floats) -> Floats | None:
    """Return the Cholesky factor if it keeps enough digits of the squares in `scale`."""
    root = cholesky(gram)
    trusted = root is not None and (root.diagonal() ** 2 > GRAM_SHARE**2 * scale).all()
    return root if trusted else None


def factor_from_rows(
    rows: Rows, shift: Floats, nobs: int, gram: Floats | None, scale: Any
) -> Floats:
    """Return a root of the mean products of the shifted columns; triangular unless they are wide.

    `gram` serves for as many columns as it can. What the others add to those is read from the rows.
    """
    if gram is not None and nobs * rows.width**2 > _LITTLE_WORK:
        sound = _sound_columns(gram, scale)
        factor = cholesky(gram[sound][:, sound])
        if factor is not None and len(sound) > rows.width / 2:
            return _completed(rows, shift, nobs, gram, sound, factor)
    root = _stacked(rows, shift, None)
    root /= np.sqrt(nobs)
    return root


def _completed(
    rows: Rows, shift: Floats, nobs: int, gram: Floats, sound: Ints, factor: Floats
) -> Floats:
    """Extend the factor of the sound columns by the residuals of the others."""
    others, root = np.delete(np.arange(rows.width), sound), np.zeros((rows.width, rows.width))
    root[: len(sound), sound] = factor
    if not len(others):
        return _triangle(root)
    residuals = np.eye(rows.width)[:, others]
    residuals[sound] -= cholesky_solve(factor, gram[sound][:, others])

    def overlap(tile: Tile) -> Floats:
        values = combined(tile.values, residuals).T
        return (values if tile.weights is None else values * tile.weights) @ tile.values

    # One step of refinement takes out the rounding error of the Gram matrix.
    residuals[sound] -= cholesky_solve(factor, rows.reduce(overlap, None, shift).T[sound] / nobs)
    root[: len(sound), others] = -factor @ residuals[sound]
    root[len(sound) :, others] = _stacked(rows, shift, residuals) / np.sqrt(nobs)
    return _triangle(root)


def _sound_columns(gram: Floats, scale: Floats) -> Ints:
    """Return as many columns as are well conditioned together."""
    unit = 1 / np.sqrt(np.where(scale > 0, scale, np.inf))
    _, order, rank, _ = lapack.dpstrf(gram * unit * unit[:, None], GRAM_SHARE**2)
    return order[:rank] - 1


def _triangle(values: Floats) -> Any:
    return np.linalg.qr(values, mode="r")


class _Stack:
    """Rows that are replaced by their QR factor whenever they outnumber the columns."""

    def __init__(self, values: Floats) -> None:
        tall = len(values) > values.shape[1]
        self.values = _triangle(values) if tall else values

    def __add__(self, other: _Stack) -> _Stack:
        return _Stack(np.concatenate([self.values, other.values]))


def _stacked(rows: Rows, shift: Floats, combinations: Floats | None) -> Floats:
    """Return the QR factor of the weighted columns, or of some combinations of them."""

    def stack(tile: Tile) -> _Stack:
        values = tile.values
        values = laid_out(values) if combinations is None else combined(values, combinations)
        if tile.weights is not None:
            values *= np.sqrt(tile.weights)[:, None]
        return _Stack(values)

    return rows.reduce(stack, None, shift).values
