"""The degrees of freedom that columns use up, and the part of the error that they leave.

Fitting the exact columns takes up each row's error in proportion to its leverage. A correction
for the whole error is then too large: twice so beside fixed effects of two rows.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mepenal.design.design import Design
from mepenal.error_size.size import ErrorSize
from mepenal.exceptions import EstimationError
from mepenal.fitting.problem import Problem
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.dense import orthonormalize, squared_norms
from mepenal.linalg.matrix import combined, read
from mepenal.sampling.design import weights_of

#: The relative bias of ignoring the columns is about their share of the rows. This much may pass.
FEW_LOST = 0.05
_TILE_ROWS = 1024


def require_few_columns(design: Design, count: int) -> None:
    """Refuse columns that bias an estimator which makes no allowance for them.

    The bias is about ``count / nobs`` of the estimate, and ``count / sqrt(nobs)`` standard errors
    for an effect as large as the noise. It must be small by one measure or the other.
    """
    most = int(max(FEW_LOST * design.nobs, 2 * np.sqrt(design.nobs)))
    if count - design.intercept > most:
        raise EstimationError(
            f"{count} columns are too many for {design.nobs} rows: beyond {most}, this estimator "
            "is biased by their incidental parameters. Fit fewer terms, or merge small levels. "
            "For a linear mean, corrected least squares and SIMEX allow for any number."
        )


def leverage(regression: Problem, columns: Ints) -> Callable[[Design], Floats]:
    """Return what finds some rows' leverage on independent columns, the intercept aside."""
    sample, columns = regression.sample, columns[columns >= regression.design.intercept]
    if regression.design.absorbed is not None:
        return lambda _: sample.swept_leverage(columns)
    if not len(columns):
        return lambda part: np.zeros(part.nobs)
    shift, whiten = sample.shift[columns], orthonormalize(sample.root[:, columns])[1]
    nobs = sample.nobs

    def of(part: Design) -> Floats:
        tiles = (slice(start, start + _TILE_ROWS) for start in range(0, part.nobs, _TILE_ROWS))
        # A Cox model's sample is of centred columns, so its shift does not apply to the design's.
        table = part.exog if part.follow_up is None else sample.rows.table
        values = (combined(read(table, columns, shift, rows), whiten) for rows in tiles)
        return np.concatenate([squared_norms(tile.T) for tile in values]) * weights_of(part) / nobs

    return of


def size_left(regression: Problem, size: ErrorSize, columns: Ints) -> ErrorSize:
    """Return the error that a least-squares fit of the exact ones of some columns leaves.

    The intercept is not counted, so that a lone slope is the naive one over the reliability.
    """
    design, exact = regression.design, regression.exact(columns)
    exact = regression.independent(exact) if len(exact) else exact
    # Absorbed effects hold the intercept.
    lost = len(exact) + (regression.sampling.absorbed or 0)
    first = design.intercept or design.absorbed is not None
    if not first < lost < design.nobs:
        return size
    if (
        design.head.weights is None
        and size.multipliers is None
        and not design.mismeasured.modifiers
    ):
        # Rows are then alike but for their leverages, which add up to the number of columns.
        return scaled(size, 1 - (lost - first) / design.nobs)
    taken = leverage(regression, exact)

    def pattern(part: Design, own: ErrorSize) -> Floats:
        multipliers = np.ones(len(own.params)) if own.multipliers is None else own.multipliers
        return (1 - taken(part))[:, None] * multipliers

    def total(part: Design) -> Floats:
        return weights_of(part) @ pattern(part, size.sizer(part))

    def left(own: ErrorSize, rows: Floats) -> ErrorSize:
        return replace(scaled(own, mean), multipliers=rows / np.where(mean > 0, mean, 1))

    head = pattern(design.head, size)
    mean = weights_of(design) @ head if design.head is design else design.reduce(total)
    mean /= design.nobs
    return replace(
        left(size, head), sizer=lambda part: left(own := size.sizer(part), pattern(part, own))
    )


def share_left(attenuation: Floats, mismeasured: int, nobs: int) -> float:
    """Return the share of the error that the other mismeasured columns leave to each.

    `attenuation` is the error's part of the products of orthonormal columns, after `size_left`.
    The correction is a ridge penalty with a negative sign, so a mismeasured direction uses up one
    over its reliability in degrees of freedom. The least reliable is not counted, which leaves
    the textbook's estimate for one column.
    """
    if mismeasured < 2 or (shares := np.linalg.eigvalsh(attenuation)[-mismeasured:])[-1] >= 1:
        return 1.0
    from scipy.optimize import brentq

    rows = nobs - len(attenuation) + mismeasured
    return brentq(lambda left: (1 - left) * rows - (1 / (1 - left * shares[:-1])).sum(), 0, 1)


def scaled(size: ErrorSize, share: Floats | float) -> ErrorSize:
    """Return a share of an error: one for all its entries, or one for each."""
    return replace(
        size,
        params=size.params * share,
        influence=None if size.influence is None else size.influence * share,
        sizer=lambda part: scaled(size.sizer(part), share),
    )
