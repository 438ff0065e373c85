"""The adjusted jackknife of Hansen (2025), for rows and for clusters.

It is HC3 or CR3, divided by what it would overstate if the errors were independent and alike,
with Satterthwaite's degrees of freedom. With H the hat matrix and c the weights by which a
contrast reads the outcomes, a unit g has ``a_g = pinv(I - H_gg) c_g``, and
``M_gh = a_g' (I - H)_gh a_h``. The inflation is ``trace(M) / c'c``, and the degrees of freedom
are ``trace(M)**2 / sum(M**2)``.
"""

from __future__ import annotations

import numpy as np

from mepenal.linalg.arrays import Floats
from mepenal.linalg.dense import invert_upper
from mepenal.linalg.matrix import laid_out, row_squares
from mepenal.sampling.design import Sampling
from mepenal.variance.covariance import NO_RESIDUAL, Adjustment, Covariance
from mepenal.variance.equations import Equations
from mepenal.variance.leverage import Leverage, Units

# Below this many degrees of freedom, the exact number is worth more than a floor for it.
_FEW_DF = 100.0
# In multiplications: so few that the exact numbers are always found, and the most spent on them.
_LITTLE_WORK, _MOST_WORK = 2e6, 1e9
# Sums over units with more leverage than this would cancel, so those are taken pair by pair.
_HEAVY = 0.9


def jackknife(
    equations: Equations, bread: Floats, sampling: Sampling, leverage: Leverage
) -> Covariance:
    """Return the covariance, in coordinates where the weighted regressors are orthonormal."""
    assert equations.meat is not None
    assert equations.axes is not None
    width, axes = len(bread), equations.axes @ leverage.whitener
    bread = invert_upper(leverage.whitener) @ bread
    directions = np.concatenate([axes / np.sqrt(row_squares(axes))[:, None], np.eye(width)]).T
    if sampling.n_clusters:
        codes, sums = equations.meat(sampling).by_cluster()
        influence = laid_out(sums @ bread.T)
    inflation, hidden = np.eye(width), np.zeros((width, width))
    floor = np.zeros((2, directions.shape[1]))
    batches: list[Units] = []  # A lone batch is kept; more are found again if they are needed.
    work = 0
    for units in leverage.units():
        rows, gain = units.rows, _gain(units.rows)
        lost = gain == 0
        scaled = rows * np.sqrt(np.maximum(gain - 1, 0))[:, None]
        inflation += scaled.T @ scaled
        hidden += rows[lost].T @ rows[lost] if lost.any() else 0.0
        if units.codes is not None:
            places = codes.searchsorted(units.codes)
            along = np.einsum("ik,ik->i", rows, units.spread(influence[places]))
            influence[places] += units.sums(rows * (along * (gain - lost))[:, None])
        floor += _floor_sums(units, gain, directions[:, :width])
        work += rows.size * width
        batches = [] if work > rows.size * width else [units]
    inflation -= hidden
    if sampling.n_clusters:
        inner = influence.T @ influence
    else:
        inner = bread @ equations.meat(leverage.reweighted(1.0)).squares @ bread.T
    if equations.outside is not None:
        inner += bread @ equations.outside_variance @ bread.T
    traces = np.einsum("kd,kd->d", inflation @ directions, directions)
    # By the triangle inequality, the heavy units add at most their trace to the norm of M.
    df = _satterthwaite(traces, (np.sqrt(floor[0]) + floor[1]) ** 2)
    exact = (df < _FEW_DF) | (work * width < _LITTLE_WORK)
    if 0 < work * exact.sum() < _MOST_WORK:
        squares = _squares(batches or list(leverage.units()), directions[:, exact])
        df[exact] = _satterthwaite(traces[exact], squares)
    n_units = sampling.n_clusters or sampling.nobs
    adjustment = Adjustment(inflation, hidden if hidden.any() else None, df[width:], n_units)
    return Covariance((inner + inner.T) / 2, axes, df[:width], adjustment)


def _gain(rows: Floats) -> Floats:
    """Return the diagonal of ``pinv(I - H_gg)``."""
    spare = 1 - row_squares(rows)
    return np.where(spare <= NO_RESIDUAL, 0.0, 1 / np.maximum(spare, NO_RESIDUAL))


def _satterthwaite(traces: Floats, squares: Floats) -> Floats:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(traces > 1e-8, np.maximum(traces**2 / squares, 1.0), np.inf)


def _floor_sums(units: Units, gain: Floats, contrasts: Floats) -> Floats:
    """Return a bound on the light units' ``sum(M**2)``, and the heavy units' trace of M.

    Both are for some contrasts, and then for each coordinate.
    """
    heavy, sums = units.sums(gain > 1 / (1 - _HEAVY)) > 0, []
    for readings in (units.rows @ contrasts, units.rows):
        squares = readings * readings
        if units.codes is None:
            trace = (gain * heavy) @ squares
            sums.append([(gain**3 * ~heavy) @ np.square(squares, out=squares), trace])
        else:
            diagonal, lengths = (units.sums(squares * gain[:, None] ** p) for p in (1, 2))
            sums.append([~heavy @ (diagonal * lengths), heavy @ diagonal])
    return np.hstack(sums)


def _squares(batches: list[Units], directions: Floats) -> Floats:
    """Return ``sum(M**2)`` for each direction. Off the diagonal, ``M_gh`` is ``-b_g'b_h``."""
    rows = np.concatenate([units.rows for units in batches])
    gain = _gain(rows)
    sizes = np.concatenate([np.diff(units.starts, append=len(units.rows)) for units in batches])
    units = Units(rows, sizes.cumsum() - sizes, batches[0].codes)
    heavy, totals = units.sums(gain > 1 / (1 - _HEAVY)) > 0, []
    for some in np.array_split(
        directions.T, min(rows.size * directions.shape[1] // 2**18 + 1, directions.shape[1])
    ):
        readings = some @ rows.T
        diagonal = units.sums(readings**2 * gain, axis=1)
        b = units.sums((readings * gain)[:, :, None] * rows, axis=1)
        light = b[:, ~heavy] if heavy.any() else b
        gram = light.swapaxes(1, 2) @ light
        lengths = np.einsum("dgk,dgk->dg", light, light)
        total = row_squares(diagonal) + np.einsum("dij,dij->d", gram, gram) - row_squares(lengths)
        if heavy.any():
            b = b[:, heavy]
            pairs = b @ b.swapaxes(1, 2) * (1 - np.eye(b.shape[1]))
            total += (pairs**2).sum(axis=(1, 2)) + 2 * (b @ gram * b).sum(axis=(1, 2))
        totals.append(total)
    return np.concatenate(totals)
