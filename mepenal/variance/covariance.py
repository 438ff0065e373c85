"""The covariance of some estimates, and what it says of their contrasts."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mepenal.exceptions import EstimationError
from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.dense import occupied
from mepenal.linalg.matrix import row_squares

#: A direction whose leverage is this close to 1 leaves no residual.
NO_RESIDUAL = 1e-9
# If a unit with no residual has twice the standard deviation of the others and carries this share
# of a contrast, 95% intervals still cover 93%.
_MOST_HIDDEN = 0.05


class NoCovariance(EstimationError):
    """An estimate has no standard errors, for the reason given."""


class Adjustment(NamedTuple):
    """What the jackknife needs for any contrast, in coordinates where the columns are orthonormal.

    Attributes
    ----------
    inflation : ndarray
        The expected jackknife covariance, if the true one were the identity.
    hidden : ndarray or None
        The part of that identity which comes from units with no residual.
    df : ndarray
        The degrees of freedom of each coordinate.
    n_units : float
        The number of rows, or of equal clusters that the clusters are worth.
    evenness : float
        The share of their degrees of freedom that a survey's unequal PSUs leave.
    """

    inflation: Floats
    hidden: Floats | None
    df: Floats
    n_units: float
    evenness: float = 1.0

    def df_of(self, directions: Floats) -> Floats:
        """Estimate the degrees of freedom of some directions, one a row, without the data.

        The start is the harmonic mean of their coordinates', which follow the order of the terms
        and so depend on no unit or origin. A direction that rests on m equal units has m - 1, and
        an inflation of 1 + 1 / (m - 1). So inflation beyond its coordinates' is added to 1 / df.
        """
        directions = directions / (np.sqrt(row_squares(directions)) + 1e-300)[:, None]
        shares, own = directions**2, np.einsum("ij,ij->i", directions @ self.inflation, directions)
        excess = np.maximum(own - shares @ self.inflation.diagonal(), 0.0)
        return 1 / np.clip(shares @ (1 / self.df) + excess, 1e-300, 1.0)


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
    df : float or ndarray
        The degrees of freedom of each coefficient; infinite for the normal distribution.
    adjustment : Adjustment or None
        Present if `inner` is the jackknife's.
    floors : tuple of Covariance
        If it is not, jackknives whose intervals its own must hold.
    """

    inner: Floats
    axes: Floats | None = None
    df: Any = np.inf
    adjustment: Adjustment | None = None
    floors: tuple[Covariance, ...] = ()

    @cached_property
    def matrix(self) -> Floats:
        """The covariance of the coefficients; NaN where it is unknown."""
        if self.inner.ndim == 1:
            return np.where(np.eye(len(self.inner), dtype=bool), self.inner, np.nan)
        matrix = self.inner if self.axes is None else self.axes @ self.inner @ self.axes.T
        return (matrix + matrix.T) / 2 * np.outer(self._deflation, self._deflation)

    @cached_property
    def bse(self) -> Floats:
        """The standard error of each coefficient; NaN if the data cannot tell."""
        if self.axes is None:
            variances = self.inner if self.inner.ndim == 1 else self.inner.diagonal()
        else:
            variances = self._along_axes(self.inner)
        # A two-way variance can be negative, and the one-way ones then stand in for it.
        other = np.max([each.bse for each in self.floors], axis=0) if self.floors else np.nan
        return np.where(variances >= 0, np.sqrt(np.abs(variances)), other) * self._deflation

    @property
    def hidden(self) -> Flags:
        """Marks the coefficients that rest on rows or clusters with no residual."""
        return np.isnan(np.broadcast_to(self._deflation, self.bse.shape))

    def of(self, contrasts: Floats) -> Covariance:
        """Return the covariance of some contrasts of the coefficients, one a row."""
        inner, df = self.inner, self.df
        if np.ndim(df):
            df = df[np.abs(contrasts).argmax(axis=1)]
        if inner.ndim == 1:
            if len(used := occupied(contrasts)) > 1:
                raise ValueError(
                    "These coefficients come from separate fits, so their covariance is unknown. "
                    "Estimate them together with debiased(terms=[...])."
                )
            inner, contrasts = np.diag(inner[used]), contrasts[:, used]
        axes = contrasts if self.axes is None else contrasts @ self.axes
        if self.adjustment is not None:
            df = np.where(np.count_nonzero(contrasts, axis=1) == 1, df, self.adjustment.df_of(axes))
        floors = tuple(each.of(contrasts) for each in self.floors)
        return Covariance(inner, axes, df, self.adjustment, floors)

    def take(self, places: Ints) -> Covariance:
        """Keep some of the coefficients."""
        df = self.df[places] if np.ndim(self.df) else self.df
        if self.inner.ndim == 1:
            return Covariance(self.inner[places], None, df)
        if self.axes is None:
            return self.of(np.eye(len(self.inner))[places])
        return replace(
            self,
            axes=self.axes[places],
            df=df,
            floors=tuple(each.take(places) for each in self.floors),
        )

    @property
    def joints(self) -> list[Joint]:
        """`joint` and those of the floors, as far as they can be made; a test must pass all."""
        covs = () if self.floors and self.hidden.any() else (self, *self.floors)
        return [each.joint for each in covs if each.joint is not None]

    @cached_property
    def joint(self) -> Joint | None:
        """What a test of all the coefficients at once needs; None if it cannot be made."""
        assert self.axes is not None
        if self.floors and self.hidden.any():
            return None
        adjustment = self.adjustment
        scale = np.sqrt(np.abs(self.inner.diagonal()) + 1e-300) if adjustment is None else 1.0
        lengths = np.sqrt(row_squares(self.axes * scale)) + 1e-300
        left, sizes, right = np.linalg.svd(self.axes * scale / lengths[:, None], False)
        kept = sizes > 1e-13 * sizes[0]
        left, right, count = left[:, kept], right[kept] / scale, int(kept.sum())
        values, vectors = np.linalg.eigh(right @ self.inner @ right.T)
        if not count or values[0] <= 1e-12 * values[-1]:
            # As in `bse`, a one-way covariance stands in for a two-way one that is negative.
            return next(filter(None, (each.joint for each in self.floors)), None)
        whitener = (left / lengths[:, None] / sizes[kept]) @ (vectors / np.sqrt(values))
        implied = (np.eye(len(left)) - left @ left.T) / lengths[:, None]
        if adjustment is None:
            return Joint(whitener, implied, float(np.min(self.df)))
        inflation, hidden, df, n_units, evenness = adjustment
        if hidden is not None and np.linalg.eigvalsh(right @ hidden @ right.T)[-1] > _MOST_HIDDEN:
            return None
        # The least favourable direction sets the scale and the degrees of freedom. Hotelling's
        # factor allows for estimating a whole matrix from the units.
        least = np.linalg.eigvalsh(right @ inflation @ right.T)[0]
        fewest = 1 / max(np.linalg.eigvalsh(right / df @ right.T)[-1], 1e-300)
        spare = max((n_units - count) * evenness, 1)
        whitener *= np.sqrt(least * spare / (spare + count - 1))
        return Joint(whitener, implied, self.df[0] if len(left) == 1 else min(fewest, spare))

    @cached_property
    def _deflation(self) -> Any:
        if self.floors:
            return np.where(np.any([each.hidden for each in self.floors], axis=0), np.nan, 1.0)
        if self.adjustment is None or self.axes is None:
            return 1.0
        lengths, (inflation, hidden, *_) = row_squares(self.axes) + 1e-300, self.adjustment
        ratios = lengths / np.maximum(self._along_axes(inflation), 1e-300)
        if hidden is not None:
            ratios[self._along_axes(hidden) > _MOST_HIDDEN * lengths] = np.nan
        return np.sqrt(ratios)

    def _along_axes(self, matrix: Floats) -> Floats:
        assert self.axes is not None
        return np.einsum("ij,ij->i", self.axes @ matrix, self.axes)


class Joint(NamedTuple):
    """Several coefficients, taken together.

    Attributes
    ----------
    whitener : ndarray
        Turns their errors into independent ones of variance 1, as many as none of them implies.
    implied : ndarray
        Turns them into the combinations that are zero by construction.
    df : float
        The degrees of freedom of the covariance.
    """

    whitener: Floats
    implied: Floats
    df: float
