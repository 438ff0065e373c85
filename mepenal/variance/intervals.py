"""Intervals and p-values for contrasts of one fit's coefficients."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial, reduce
from typing import Any, ClassVar

import numpy as np

from mepenal.linalg.arrays import Floats
from mepenal.variance.covariance import Covariance
from mepenal.variance.wald import critical_value, wald_pvalue

# A p-value is found on the scale of a normal deviate: up to the largest, and to this tolerance.
_LARGEST_DEVIATE, _TOLERANCE = 37.0, 1e-9
# After so many steps, a limit is taken to jump, and its place is found by halving.
_SECANT_STEPS = 12


@dataclass(frozen=True)
class RobustSet:
    """Intervals that hold where Wald's do not, such as with weak instruments.

    A subclass is a frozen dataclass of arrays, numbers and text, so that it can be saved.
    """

    #: Each subclass by its name.
    kinds: ClassVar[dict[str, type]] = {}

    def __init_subclass__(cls) -> None:
        cls.kinds[cls.__name__] = cls

    def fields(self) -> list[Any]:
        """Return the kind's name and the attributes, as a saved file holds them."""
        return [type(self).__name__, asdict(self)]

    @staticmethod
    def from_fields(fields: Sequence[Any]) -> RobustSet:
        """Undo `fields`."""
        return RobustSet.kinds[fields[0]](**fields[1])

    @property
    def label(self) -> str:
        """What the summary calls the intervals."""
        raise NotImplementedError

    def limits(self, claim: Claim, alpha: Any) -> tuple[Floats, Floats]:
        """Return each contrast's lower and upper limit; `alpha` is one number, or one for each."""
        raise NotImplementedError

    def pvalues(self, claim: Claim, null: Floats) -> Floats:
        """Return the largest `alpha` at which each interval still holds its null value."""
        return invert_limits(partial(self.limits, claim), claim.effect, null)

    def joint_pvalue(self, claim: Claim, null: Floats) -> float:
        """Return a floor for the p-value of a joint Wald test; by default, Bonferroni's."""
        return min(len(null) * float(self.pvalues(claim, null).min()), 1.0)


@dataclass(frozen=True)
class Claim:
    """What one fit says of some contrasts.

    Attributes
    ----------
    effect : ndarray
        Their estimates.
    cov : Covariance
        Their covariance.
    rows : ndarray
        Their derivatives in the coefficients of the fit's support, one row a contrast.
    sets : sequence of RobustSet
        If there are any, an interval is the smallest that holds all theirs and the estimate.
    """

    effect: Floats
    cov: Covariance
    rows: Floats
    sets: Sequence[RobustSet] = ()

    def wald_margin(self, alpha: Any) -> Floats:
        """Return the multiple of each standard error that a level calls for."""
        covs = self.cov, *self.cov.floors
        return reduce(np.maximum, (critical_value(alpha, cov.df) * cov.bse for cov in covs))

    def wald_limits(self, alpha: Any) -> tuple[Floats, Floats]:
        """Return the estimates less and plus that margin."""
        margin = self.wald_margin(alpha)
        return self.effect - margin, self.effect + margin

    def wald_pvalues(self, null: Any) -> Floats:
        """Return the two-sided p-values that go with them."""
        with np.errstate(divide="ignore", invalid="ignore"):
            gap, covs = self.effect - null, (self.cov, *self.cov.floors)
            return reduce(np.maximum, (wald_pvalue((gap / c.bse) ** 2, 1, c.df) for c in covs))

    def limits(self, alpha: float) -> tuple[Floats, Floats]:
        """Return the lower and upper limits. They are infinite where no variance is known."""
        ends = [each.limits(self, alpha) for each in self.sets] or [self.wald_limits(alpha)]
        lower, upper = envelope([(self.effect, self.effect), *ends])
        return np.where(self.cov.hidden, -np.inf, lower), np.where(self.cov.hidden, np.inf, upper)

    def pvalues(self, null: Floats) -> Floats:
        """Return the two-sided p-values."""
        if not self.sets:
            return self.wald_pvalues(null)
        pvalues = np.max([each.pvalues(self, null) for each in self.sets], axis=0)
        return np.where(self.cov.hidden, np.nan, pvalues)

    def joint_test(self, null: Floats) -> tuple[float, int, float]:
        """Return the Wald statistic, its number of restrictions, and the covariance's df."""
        gap, joints = self.effect - null, self.cov.joints
        if not joints:
            raise ValueError(
                "The rows or clusters are too few to give these restrictions a covariance. Test "
                "fewer at once."
            )
        if np.abs(gap @ joints[0].implied).max() > 1e-6 * max(np.abs(gap / self.cov.bse).max(), 1):
            raise ValueError("The restrictions contradict each other.")
        tests = [
            (float(np.sum((gap @ j.whitener) ** 2)), j.whitener.shape[1], j.df) for j in joints
        ]
        return max(tests, key=lambda test: float(wald_pvalue(*test)))


@dataclass(frozen=True)
class SubstudySet(RobustSet):
    """Wald's intervals, stretched on the side to which a larger error would move a contrast.

    A variance from a small substudy is skewed, and its standard error shrinks with it. So its share
    of the squared margin is taken at the upper limit of its chi-squared interval (Zou and Donner
    2008).

    Attributes
    ----------
    changes : ndarray
        A column for each variance: the change in the coefficients at one standard error of it.
    counted, df : ndarray
        For each, the share of that standard error in Wald's margin, and the degrees of freedom.
    """

    changes: Floats
    counted: Floats
    df: Floats

    @property
    def label(self) -> str:
        return "allowing for the small substudy"

    def limits(self, claim: Claim, alpha: Any) -> tuple[Floats, Floats]:
        from scipy.special import gammaincinv

        moves, level, half = claim.rows @ self.changes, np.reshape(alpha, (-1, 1)), self.df / 2
        reach = half / gammaincinv(half, level / 2).clip(1e-100) - 1
        added = (half * reach**2 - (critical_value(level) * self.counted) ** 2).clip(0) * moves**2
        margin = claim.wald_margin(alpha)
        below, above = (
            np.sqrt(margin**2 + np.vecdot(added, side)) for side in (moves < 0, moves > 0)
        )
        return claim.effect - below, claim.effect + above

    def joint_pvalue(self, claim: Claim, null: Floats) -> float:
        # Wald's statistic is that of the most significant combination, so judge that one again.
        whitener, _, df = claim.cov.joints[0]
        best = ((claim.effect - null) @ whitener @ whitener.T)[None]
        one = Claim(best @ claim.effect, claim.cov.of(best), best @ claim.rows)
        deviate = critical_value(self.pvalues(one, best @ null), one.cov.df).item()
        return float(wald_pvalue(deviate**2, whitener.shape[1], df))


def invert_limits(
    limits: Callable[[Floats], tuple[Floats, Floats]], effect: Floats, null: Floats
) -> Floats:
    """Return the levels at which limits reach null values, by secant steps within a bracket."""
    from scipy.special import ndtr

    low, high = np.zeros(len(null)), np.full(len(null), _LARGEST_DEVIATE)
    gap, step = null - effect, 0
    last, last_excess, deviate = low, None, np.full(len(null), 2.0)
    while (high - low > _TOLERANCE).any():
        lower, upper = limits(2 * ndtr(-deviate))
        holds = (lower <= null) & (null <= upper)
        low, high = np.where(holds, low, deviate), np.where(holds, deviate, high)
        with np.errstate(all="ignore"):
            # This is linear in the deviate for Wald's limits, and finite for infinite ones.
            excess = deviate * (gap / (np.where(gap < 0, lower, upper) - effect) - 1)
            slope = -1 if last_excess is None else (excess - last_excess) / (deviate - last)
            # Going a little too far closes the bracket from the other side.
            guess = deviate - excess / slope + np.where(holds, -_TOLERANCE, _TOLERANCE) / 4
        guess = np.minimum(guess, _LARGEST_DEVIATE - _TOLERANCE / 2)
        trusted = (low < guess) & (guess < high) & ((step := step + 1) < _SECANT_STEPS)
        last, last_excess, deviate = deviate, excess, np.where(trusted, guess, (low + high) / 2)
    return 2 * ndtr(-low)


def envelope(intervals: Sequence[tuple[Floats, Floats]]) -> tuple[Floats, Floats]:
    """Return the smallest intervals that hold several others."""
    lower, upper = zip(*intervals, strict=True)
    return np.min(lower, axis=0), np.max(upper, axis=0)
