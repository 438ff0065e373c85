"""Rubin's rules, for fits to multiply imputed data."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.matrix import row_squares
from mepenal.variance.covariance import Covariance, Joint
from mepenal.variance.intervals import Claim, RobustSet
from mepenal.variance.wald import critical_value

# As in R's mice, which keeps the degrees of freedom finite where nothing was imputed.
_LEAST_MISSING = 1e-4


@dataclass(frozen=True)
class PooledCovariance(Covariance):
    """The mean of several covariances plus the variance between their estimates.

    `axes` has a column for each imputation: its estimates less their mean.

    Attributes
    ----------
    within : tuple of Covariance
        One for each imputation.
    df_resid : int
        The most degrees of freedom that complete data would have.
    """

    within: tuple[Covariance, ...] = ()
    df_resid: int = 0

    @classmethod
    def combine(
        cls, deviations: Floats, within: Sequence[Covariance], df_resid: int
    ) -> PooledCovariance:
        """Pool, with the degrees of freedom of Barnard and Rubin (1999)."""
        m = len(within)
        share = (1 + 1 / m) / (m - 1)
        between = share * row_squares(deviations)
        total = between + np.mean([each.bse**2 for each in within], axis=0)
        missing = np.fmax(between / (total + 1e-300), _LEAST_MISSING)
        complete = sum(np.minimum(each.df, df_resid) for each in within) / m
        observed = (complete + 1) / (complete + 3) * complete * (1 - missing)
        df = 1 / (missing**2 / (m - 1) + 1 / (observed + 1e-300))
        return cls(share * np.eye(m), deviations, df, within=tuple(within), df_resid=df_resid)

    @cached_property
    def between(self) -> Floats:
        """The part of each variance that is due to the missing values."""
        return self._along_axes(self.inner)

    @cached_property
    def matrix(self) -> Floats:
        assert self.axes is not None
        mean = np.mean([each.matrix for each in self.within], axis=0)
        return mean + self.axes @ self.inner @ self.axes.T

    @cached_property
    def bse(self) -> Floats:
        return np.sqrt(self.between + np.mean([each.bse**2 for each in self.within], axis=0))

    @property
    def hidden(self) -> Flags:
        return np.any([each.hidden for each in self.within], axis=0)

    def of(self, contrasts: Floats) -> Covariance:
        within = [each.of(contrasts) for each in self.within]
        return self.combine(contrasts @ self.axes, within, self.df_resid)

    def take(self, places: Ints) -> Covariance:
        return self.of(np.eye(len(self.bse))[places])

    @cached_property
    def joint(self) -> Joint | None:
        if self.hidden.any():
            return None
        # The variance between a few imputations has a low rank, so its mean share of the whole is
        # given to every direction (Li, Raghunathan and Rubin 1991).
        mean = np.mean([each.matrix for each in self.within], axis=0)
        joint = Covariance(mean, np.eye(len(mean)), float(self.df.min())).joint
        if joint is None or self.axes is None:
            return None
        increase = self.inner[0, 0] * row_squares(joint.whitener.T @ self.axes).mean()
        return joint._replace(whitener=joint.whitener / np.sqrt(1 + increase))


@dataclass(frozen=True)
class PooledSets(RobustSet):
    """Rubin's rules applied to each side of the imputations' own intervals.

    Attributes
    ----------
    members : list
        For each imputation, what `RobustSet.fields` returns for each of its sets.
    """

    members: list[list[Any]]

    @property
    def label(self) -> str:
        labels = dict.fromkeys(each.label for sets in self._sets for each in sets)
        return "; ".join(labels) or "Wald"

    def limits(self, claim: Claim, alpha: Any) -> tuple[Floats, Floats]:
        cov, squares = claim.cov, np.zeros((2, len(claim.effect)))
        assert isinstance(cov, PooledCovariance)
        assert cov.axes is not None
        alpha = np.minimum(alpha, 1 - 1e-6)  # Nearer to 1, a critical value can round to zero.
        critical = critical_value(alpha, cov.df)
        for deviation, own, sets in zip(cov.axes.T, cov.within, self._sets, strict=True):
            member = Claim(claim.effect + deviation, own, claim.rows, sets)
            sides = (np.array(member.limits(alpha)) - member.effect) / critical_value(alpha, own.df)
            squares += sides**2 / len(self.members)
        below, above = critical * np.sqrt(squares + cov.between)
        return claim.effect - below, claim.effect + above

    @cached_property
    def _sets(self) -> list[list[RobustSet]]:
        return [[RobustSet.from_fields(each) for each in sets] for sets in self.members]
