"""First stages that are built from normal distributions, for any number of variables."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from mepenal.error_size.regression import standardised
from mepenal.error_size.size import ErrorSize
from mepenal.estimators.calibration.stage import Part, TrueValues, symmetric
from mepenal.estimators.known.readings import Readings, orthonormal, projection
from mepenal.exceptions import IdentificationError
from mepenal.linalg.arrays import Floats
from mepenal.linalg.matrix import row_squares
from mepenal.linalg.stacks import solver

#: Independent Laplace errors take a product of rules, which holds at most 64 normals.
MOST_LAPLACE_ERRORS = 6
# Beyond this leverage, a row says next to nothing of the other columns.
_ALONE = 0.999


class NormalStage(TrueValues):
    """True values that are normal given the exact columns.

    If the error is normal too, their conditional mean is the best linear predictor.

    Parameters
    ----------
    readings : Readings
    laplace : bool
        False takes the error as normal, whatever its law.
    """

    def __init__(self, readings: Readings, laplace: bool = False) -> None:
        super().__init__(readings)
        self.label = "normal true values" if laplace else "best linear predictor"
        self.scales = _scale_mixture(readings.size) if laplace else [(1.0, 1.0)]
        self.basis = readings.exact.beside(np.ones((1, 1)))
        self.estimate_cov(readings.residual, readings.inflation)

    def parts(self, params: Floats, size: ErrorSize, fit_change: Floats) -> list[Part]:
        size, residual = self.readings.standard(size), self.residual - fit_change[:, None]
        true_cov, parts, logs = symmetric(params, len(fit_change)) - size.mean, [], []

        def left_over(solve: Callable[[Floats], Floats], vectors: Floats) -> Floats:
            return np.dot(true_cov, vectors - solve(np.dot(true_cov, vectors)))

        for share, factor in self.scales:
            matrices = size.matrix(size.entries.T * factor)
            matrices += true_cov[..., None]
            solve, pivots = solver(matrices)
            pull = solve(residual)
            parts.append(Part(1.0, np.dot(true_cov, pull) - residual, partial(left_over, solve)))
            if len(self.scales) > 1:
                logs.append(np.log(share / pivots.prod(axis=1)) - (pull * residual).sum(axis=0) / 2)
        if not logs:
            return parts
        shares = np.exp(logs - np.max(logs, axis=0))
        shares /= shares.sum(axis=0)
        return [part._replace(share=share) for part, share in zip(parts, shares, strict=True)]


class BerksonStage(TrueValues):
    """True values that scatter round the assigned ones. Nothing is estimated."""

    label = "Berkson error"

    def __init__(self, readings: Readings, laplace: bool = False) -> None:
        super().__init__(readings)
        self.basis = readings.exact @ np.empty((readings.exact.width, 0))
        self.scales = _scale_mixture(readings.size) if laplace else [(1.0, 1.0)]

    def parts(self, params: Floats, size: ErrorSize, fit_change: Floats) -> list[Part]:
        still, size = np.zeros_like(self.residual), self.readings.standard(size)

        def cov(factor: Any, vectors: Floats) -> Floats:
            return factor * size.times(vectors.T).T

        return [Part(share, still, partial(cov, factor)) for share, factor in self.scales]


class ValidationStage(TrueValues):
    """The true values where they are known, and elsewhere their regression in those rows.

    The readings may be biased, and their error may depend on the true values.
    """

    def __init__(self, readings: Readings, truth: Floats) -> None:
        super().__init__(readings)
        self.known = np.isfinite(truth.sum(axis=0))
        self.label = f"regression in {self.known.sum():,} validation rows"
        self.gaps = np.where(self.known, truth - readings.problem.measured, 0)
        # A row with a column to itself is fitted whatever its true value, so its reading serves.
        self.known |= readings.leverage() > _ALONE
        count, weights = int(self.known.sum()), readings.weights * self.known
        self.gaps /= readings.scale[:, None]
        columns = readings.exact.beside(np.ones((1, 1))).beside(readings.residual)
        if further := readings.further_predictors(readings.columns, count):
            values = standardised([np.column_stack([*further.values()])])[0]
            columns = orthonormal(columns.beside(values.T[1:]), readings.weights)
        self.basis, spare = orthonormal(columns, weights), count - columns.width
        if self.basis.width < columns.width or spare <= len(truth):
            raise IdentificationError(
                f"The {count} rows with true values cannot fit their regression on "
                f"{columns.width} columns: they are too few, or a column or level does not "
                "vary among them. method='linear' needs only the error's variance from them."
            )
        self.fitted = projection(self.basis, self.gaps, weights)
        self.residual = (self.gaps - self.fitted) * self.known
        self.estimate_cov(self.residual, count / spare, self.known)
        if readings.problem.options.covariance and readings.problem.whole.sampling.adjusts:
            leverage = weights * row_squares(self.basis) / readings.nobs
            self.residual /= np.maximum(1 - leverage, 1 - _ALONE)  # As in the jackknife.
        else:
            self.residual *= np.sqrt(count / spare)

    def parts(self, params: Floats, size: ErrorSize, fit_change: Floats) -> list[Part]:
        move, cov = self.fitted + fit_change[:, None], symmetric(params, len(fit_change))
        return [Part(self.known, self.gaps), Part(~self.known, move, cov.dot)]


def _scale_mixture(size: ErrorSize) -> list[tuple[Any, Any]]:
    """Write a Laplace error as a mixture of normal ones: their shares, and factors for D.

    The factor is exponential, or gamma for a mean of readings. One serves all the variables of
    a multivariate error, and each independent error has its own.
    """
    from scipy.special import roots_genlaguerre

    rules = []
    count = 1 if size.dist == "multivariate_laplace" else len(size.names)
    for readings in (np.ones((1, count)) * size.readings).T:
        shapes, row = np.unique(readings, return_inverse=True)
        row = row[:1] if len(shapes) == 1 else row
        order = {1: 8, 2: 5, 3: 4}.get(count, 2)
        nodes, weights = np.stack([roots_genlaguerre(order, m - 1) for m in shapes], axis=2)
        rules.append(
            zip((weights / weights.sum(axis=0))[:, row], (nodes / shapes)[:, row], strict=True)
        )
    mixture = []
    for choice in product(*rules):
        shares, factors = (np.broadcast_arrays(*values) for values in zip(*choice, strict=True))
        mixture.append((np.prod(shares, axis=0), np.array(factors)))
    return mixture
