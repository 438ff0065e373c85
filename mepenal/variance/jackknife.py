"""The adjusted jackknife of Hansen (2025), for rows and for clusters.

It is HC3 or CR3, divided by what it would overstate if the errors were independent and alike,
with Satterthwaite's degrees of freedom. With H the hat matrix and c the weights by which a
contrast reads the outcomes, a unit g has ``a_g = pinv(I - H_gg) c_g``, and
``M_gh = a_g' (I - H)_gh a_h``. The inflation is ``trace(M) / c'c``, and the degrees of freedom
are ``trace(M)**2 / sum(M**2)``.
"""

from collections.abc import Sequence

import numpy as np

from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.dense import invert_upper
from mepenal.linalg.matrix import cross_products, laid_out, row_squares
from mepenal.linalg.runtime import compiled
from mepenal.sampling.clusters import Strata
from mepenal.sampling.design import Sampling
from mepenal.variance.covariance import NO_RESIDUAL, Adjustment, Covariance
from mepenal.variance.equations import Equations
from mepenal.variance.leverage import MILD, NEGLIGIBLE, Leverage, Units

# Below this many degrees of freedom, the exact number is worth more than a floor for it.
_FEW_DF = 100.0
# In multiplications: so few that the exact numbers are always found, and the most spent on them.
_LITTLE_WORK, _MOST_WORK = 2e6, 1e9
# Among more numbers, the floor skips rows of negligible leverage. Together they add no more than
# that leverage to 1 / df, or 0.6% to an interval.
_MANY_CELLS = 1e7
# Sums over units with more leverage than this would cancel, so those are taken pair by pair.
_HEAVY = 0.9


def jackknife(
    alike: Sequence[Equations],
    bread: Floats,
    sampling: Sampling,
    leverage: Leverage,
    strata: Strata | None = None,
) -> list[Covariance]:
    """Return the covariances of equations that differ only in their scores.

    They are in coordinates where the weighted regressors are orthonormal. With `strata`, the
    changes from leaving out each cluster are compared within those.
    """
    first, meats = alike[0], [each.meat for each in alike if each.meat is not None]
    assert first.axes is not None
    width, axes = len(bread), first.axes @ leverage.whitener
    bread = invert_upper(leverage.whitener) @ bread
    contrasts = (axes / np.sqrt(row_squares(axes))[:, None]).T
    influences = []
    for meat in meats if sampling.n_clusters else ():
        codes, sums = meat(sampling).by_cluster()
        influences.append(np.ascontiguousarray(laid_out(sums @ bread.T)))
    inflation, hidden = np.eye(width), np.zeros((width, width))
    own_effects = np.zeros(len(influences[0]) if influences else 0)
    floors = np.zeros((4, len(axes))), np.zeros((4, width))
    batches: list[Units] = []  # A lone batch is kept; more are found again if they are needed.
    work, small = 0, sampling.nobs * width**3 < _LITTLE_WORK
    large = not sampling.n_clusters and sampling.nobs * width > _MANY_CELLS
    slight = 0.0 if strata is None else MILD
    for units in leverage.units(slight):
        rows, gain = units.rows, _gain(units.leverages)
        inflation += cross_products(rows, np.maximum(gain - 1, 0))
        if (lost := gain == 0).any():
            hidden += cross_products(rows[lost], np.ones(lost.sum()))
            if sampling.n_clusters:
                own_effects[codes.searchsorted(units.codes)] = units.sums(1.0 * lost)
        read = units.above(NEGLIGIBLE) if large else units
        gain, heavy = _gain(read.leverages), _heavy(read)
        for run, tile, bounds in () if small else read.tiles(contrasts):
            _add_floors(tile, bounds, gain, heavy[run], floors[0])
        for run, tile, bounds in read.tiles():
            if not small:
                _add_floors(tile, bounds, gain, heavy[run], floors[1])
            for influence in influences:
                own = influence[places := codes.searchsorted(read.codes[run])]
                _leave_out(tile, bounds, gain, own.copy(), own)
                influence[places] = own
        batches = [] if work else [units]
        work += len(rows) * width**2
    inflation -= hidden
    if strata is not None:
        inners = np.array([strata.total(codes, each, lambda v: v.T @ v) for each in influences])
    elif sampling.n_clusters:
        inners = np.array([influence.T @ influence for influence in influences])
    else:
        reweighted = leverage.reweighted(1.0)
        inners = np.array([bread @ meat(reweighted).squares @ bread.T for meat in meats])
    n_units, evenness = float(sampling.n_clusters or sampling.nobs), 1.0
    if first.regressors is not None and first.regressors.baseline:
        inners *= n_units / max(n_units - 1, 1)
    if first.outside is not None:
        inners += bread @ first.outside_variance @ bread.T
    traces = np.append(
        np.einsum("kd,kd->d", inflation @ contrasts, contrasts), inflation.diagonal()
    )
    # By the triangle inequality, the heavy units add at most their trace to the norm of M.
    light, heavy_trace = np.hstack(floors)[:2]
    df = _satterthwaite(traces, (np.sqrt(light) + heavy_trace) ** 2)
    exact = (df < _FEW_DF) | (work * width < _LITTLE_WORK)
    if 0 < work * exact.sum() < _MOST_WORK:
        directions = np.hstack([contrasts, np.eye(width)])[:, exact]
        df[exact] = _satterthwaite(
            traces[exact], _squares(batches or list(leverage.units(slight)), directions)
        )
    if strata is not None:
        # Centring adds products of pairs of clusters, whose noise adds to that of their squares.
        alone, paired = strata.noise(*leverage.by_cluster)
        df = np.maximum(1 / (np.maximum(1 / df, alone) + paired), 1.0)
        n_units, evenness = strata.rank + 1, 1 / (alone + paired) / strata.rank
    elif sampling.n_clusters:
        # Unequal clusters are worth fewer, by their leverage on all but their own effects.
        sizes = leverage.by_cluster[1][:, 0] - own_effects
        n_units = float(sizes.sum() ** 2 / (sizes @ sizes + 1e-300))
    unseen = hidden if hidden.any() else None
    adjustment = Adjustment(inflation, unseen, df[len(axes) :], n_units, evenness)
    return [Covariance((v + v.T) / 2, axes, df[: len(axes)], adjustment) for v in inners]


def _gain(leverages: Floats) -> Floats:
    """Return the diagonal of ``pinv(I - H_gg)``."""
    spare = 1 - leverages
    return np.where(spare <= NO_RESIDUAL, 0.0, 1 / np.maximum(spare, NO_RESIDUAL))


def _satterthwaite(traces: Floats, squares: Floats) -> Floats:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(traces > 1e-8, np.maximum(traces**2 / squares, 1.0), np.inf)


def _heavy(units: Units) -> Flags:
    return units.sums(_gain(units.leverages) > 1 / (1 - _HEAVY)) > 0


@compiled
def _add_floors(readings: Floats, bounds: Ints, gain: Floats, heavy: Flags, out: Floats) -> None:
    """Add up, by column, a bound on the light units' ``sum(M**2)`` and the heavy ones' trace.

    Those are the first two rows of `out`. The other two hold one unit's sums meanwhile.
    """
    width = readings.shape[1]
    for g in range(len(heavy)):
        for i in range(bounds[g], bounds[g + 1]):
            row, own = i - bounds[0], gain[i]
            for d in range(width):
                square = own * readings[row, d] * readings[row, d]
                out[2, d] += square
                out[3, d] += own * square
        share = 1.0 if heavy[g] else 0.0
        for d in range(width):
            out[0, d] += (1.0 - share) * out[2, d] * out[3, d]
            out[1, d] += share * out[2, d]
            out[2, d] = out[3, d] = 0.0


@compiled
def _leave_out(rows: Floats, bounds: Ints, gain: Floats, before: Floats, after: Floats) -> None:
    """Add to some clusters' influence what makes it the change in the fit without each."""
    for g in range(len(before)):
        for i in range(bounds[g], bounds[g + 1]):
            row, along = i - bounds[0], 0.0
            for k in range(rows.shape[1]):
                along += rows[row, k] * before[g, k]
            along *= gain[i] if gain[i] else -1.0
            for k in range(rows.shape[1]):
                after[g, k] += along * rows[row, k]


def _squares(batches: list[Units], directions: Floats) -> Floats:
    """Return ``sum(M**2)`` for each direction. Off the diagonal, ``M_gh`` is ``-b_g'b_h``."""
    rows = np.concatenate([laid_out(units.rows) for units in batches])
    leverages = np.concatenate([units.leverages for units in batches])
    gain = _gain(leverages)
    sizes = np.concatenate([np.diff(units.starts, append=len(units.rows)) for units in batches])
    units = Units(rows, leverages, sizes.cumsum() - sizes, batches[0].codes)
    heavy, totals = _heavy(units), []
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
