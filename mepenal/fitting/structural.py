"""The mean that setting the covariates would give, in a fit that controls for omitted causes."""

from typing import NamedTuple

import numpy as np

from mepenal.linalg.arrays import Floats
from mepenal.outcomes.families import Family
from mepenal.variance.covariance import Covariance

_GROUPS = 50


class Structural(NamedTuple):
    """The average structural function of Blundell and Powell (2004).

    Attributes
    ----------
    offsets, shares : ndarray
        The distribution of what the controls add to the linear predictor.
    cov : Covariance or None
        Of the support's coefficients, and then of the log of the offsets' scale.
    """

    offsets: Floats
    shares: Floats
    cov: Covariance | None

    @classmethod
    def of(
        cls, family: Family, added: Floats, weights: Floats, cov: Covariance | None
    ) -> Structural:
        """Summarise the rows' offsets by quantile groups; under the log link, nothing is lost."""
        order = np.argsort(added)
        added, weights = added[order], weights[order]
        groups = (_GROUPS * (weights.cumsum() - weights / 2) / weights.sum()).astype(int)
        shares = np.bincount(groups, weights)
        totals = np.bincount(groups, weights * (added if family.binary else family.mean(added)))
        means = totals[shares > 0] / shares[shares > 0]
        offsets = means if family.binary else family.predictor(means)
        return cls(offsets, shares[shares > 0] / shares.sum(), cov)

    def predictor(self, family: Family, eta: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the link of the averaged mean, and its derivatives in `eta` and that log scale."""
        # A binary mean keeps its digits only in the lower tail.
        sign = np.where(family.binary & (eta > 0), -1.0, 1.0)
        mean, slope, pull = np.zeros((3, *eta.shape))
        for offset, share in zip(self.offsets, self.shares, strict=True):
            moved = np.maximum(sign * (eta + offset), -700.0)
            own = share * family.slope(moved)
            mean, slope, pull = mean + share * family.mean(moved), slope + own, pull + own * offset
        link = family.predictor(mean)
        return sign * link, slope / family.slope(link), pull / family.slope(link)
