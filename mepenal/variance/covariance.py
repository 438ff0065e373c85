"""The covariance of the solution of estimating equations."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mepenal.exceptions import EstimationError
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.dense import cholesky, invert, occupied, squared_norms
from mepenal.linalg.matrix import Matrix, laid_out
from mepenal.sampling.design import Sampling
from mepenal.variance.equations import Equations

_TILE_ROWS = 4096


class NoCovariance(EstimationError):
    """An estimate has no standard errors, for the reason given."""


@dataclass(frozen=True)
class Covariance:
    """The covariance of coefficients, held in coordinates where it keeps its digits.

    In the user's own columns, such as a year and its cube, a variance can be a tiny difference
    between huge entries. So a contrast is first carried to the coordinates, and then squared.

    Attributes
    ----------
    inner : ndarray
        The covariance of the coordinates; a vector if only variances are known.
    axes : ndarray or None
        The coefficients are these times the coordinates; None for the identity.
    df : float
        The degrees of freedom of tests; infinite for the normal distribution.
    """

    inner: Floats
    axes: Floats | None = None
    df: float = np.inf

    @cached_property
    def matrix(self) -> Floats:
        """The covariance of the coefficients; NaN where it is unknown."""
        if self.inner.ndim == 1:
            return np.where(np.eye(len(self.inner), dtype=bool), self.inner, np.nan)
        matrix = self.inner if self.axes is None else self.axes @ self.inner @ self.axes.T
        return (matrix + matrix.T) / 2

    @cached_property
    def bse(self) -> Floats:
        """The standard error of each coefficient."""
        if self.axes is None:
            variances = self.inner if self.inner.ndim == 1 else self.inner.diagonal()
        else:
            variances = np.einsum("ij,ij->i", self.axes @ self.inner, self.axes)
        return np.sqrt(np.where(variances >= 0, variances, np.nan))

    def of(self, contrasts: Floats) -> Covariance:
        """Return the covariance of some contrasts of the coefficients, one a row."""
        inner = self.inner
        if inner.ndim == 1:
            if len(used := occupied(contrasts)) > 1:
                raise ValueError(
                    "These coefficients come from separate fits, so their covariance is unknown. "
                    "Estimate them together with debiased(terms=[...])."
                )
            inner, contrasts = np.diag(inner[used]), contrasts[:, used]
        axes = contrasts if self.axes is None else contrasts @ self.axes
        return replace(self, inner=inner, axes=axes)

    def take(self, places: Ints) -> Covariance:
        """Keep some of the coefficients."""
        return self.of(np.eye(len(self.bse))[places])

    def errors(self, contrasts: Matrix) -> Floats:
        """Return the standard error of each of many contrasts."""
        tiles = range(0, len(contrasts), _TILE_ROWS)
        errors = [self.of(laid_out(contrasts[start : start + _TILE_ROWS])).bse for start in tiles]
        return np.concatenate([np.empty(0), *errors])

    def wald(self, gap: Floats) -> tuple[float, int]:
        """Return ``gap' inv(V) gap``, and the number of its entries that others do not imply."""
        assert self.axes is not None
        scale = np.sqrt(self.inner.diagonal().clip(1e-300))
        lengths = np.sqrt(squared_norms((self.axes * scale).T)) + 1e-300
        left, sizes, right = np.linalg.svd(self.axes * scale / lengths[:, None], False)
        kept, gap = sizes > 1e-13 * sizes[0], gap / lengths
        parts, right = left[:, kept].T @ gap, right[kept] / scale
        values, vectors = np.linalg.eigh(right @ self.inner @ right.T)
        unexplained = np.abs(gap - left[:, kept] @ parts).max()
        if unexplained > 1e-6 * max(np.abs(gap).max(), 1) or values[0] < 1e-12 * values[-1]:
            raise ValueError(
                "The restrictions contradict each other, or outnumber what the clusters can test. "
                "Test fewer at once."
            )
        return float(np.sum((vectors.T @ (parts / sizes[kept])) ** 2 / values)), int(kept.sum())


def covariance(
    equations: Equations,
    sampling: Sampling,
    has_dispersion: bool = False,
    penalty: Floats | None = None,
) -> Covariance:
    """Return the sandwich ``inv(J) V inv(J)'``, or raise `NoCovariance`.

    Parameters
    ----------
    equations : Equations
        At their solution.
    sampling : Sampling
        Decides V and the degrees of freedom.
    has_dispersion : bool
        Whether a model-based V has an estimated scale.
    penalty : ndarray, optional
        The Hessian of a penalty on the mean loss, among the reported coefficients.
    """
    jacobian, axes = equations.jacobian, equations.axes
    if penalty is not None and penalty.any():
        assert axes is not None
        jacobian = jacobian + sampling.nobs * axes.T @ penalty @ axes
        convex = cholesky(jacobian + jacobian.T) is not None
        if not (convex or np.linalg.eigvals(jacobian).real.min() > 0):
            raise NoCovariance(
                "the penalised objective is not convex at this estimate. Use refit=True"
            )
    bread = invert(jacobian)
    inner = None if bread is None else bread @ equations.variance(sampling) @ bread.T
    if inner is None or not np.isfinite(inner).all():
        raise NoCovariance("the fit is singular")
    count = len(jacobian) if axes is None else len(axes)
    return Covariance((inner + inner.T) / 2, axes, sampling.df(count, has_dispersion))
