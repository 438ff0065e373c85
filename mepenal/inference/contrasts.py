"""Functions of the coefficients, with intervals and tests that hold whatever was selected."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mepenal.fitting.estimate import Estimate
from mepenal.linalg.arrays import Floats, Ints
from mepenal.variance.intervals import Claim, envelope
from mepenal.variance.wald import Statistic, check_alpha


@dataclass(frozen=True)
class Contrasts:
    """Estimates whose every claim must hold in both the selected fit and the all-terms fit.

    The standard errors are those of the second (Harrell 2015, section 4.3).

    Attributes
    ----------
    effect : ndarray
        The estimates, from the selected fit.
    claims : sequence of Claim
        What each fit says of them, the all-terms fit last. Empty if there are no standard errors.
    """

    effect: Floats
    claims: Sequence[Claim]

    @classmethod
    def of(
        cls, estimate: Estimate, function: Callable[[Estimate], tuple[Floats, Floats]]
    ) -> Contrasts:
        """Take any smooth function of a whole model, such as a prediction, by the delta method.

        `function` returns a fit's values, and their derivatives in its support's coefficients.
        A control function's mean has one more, in the scale of its controls.
        """
        found = [function(fit) for fit in estimate.fits]
        effect = found[0][0] if estimate.fits[0] is estimate else function(estimate)[0]
        claims = [
            Claim(values, _covariance(fit, rows), rows[:, : len(fit.support)], fit.details.sets)
            for fit, (values, rows) in zip(estimate.fits, found, strict=True)
            if fit.cov is not None
        ]
        return cls(effect, claims if estimate.reported.cov is not None else ())

    @classmethod
    def linear(cls, estimate: Estimate, rows: Floats) -> Contrasts:
        """Take combinations of the coefficients; `rows` has a column for each of them.

        Both fits' coefficients have the meaning that they have in the selected one.
        """

        def function(fit: Estimate) -> tuple[Floats, Floats]:
            own = rows[:, fit.support]
            own = own if fit.comparable is None else own @ fit.comparable
            return own @ fit.params[fit.support], own

        return cls.of(estimate, function)

    @classmethod
    def coefficients(cls, estimate: Estimate, columns: Ints) -> Contrasts:
        """Take the coefficients of some columns."""
        claims = []
        for fit in estimate.fits if estimate.reported.cov is not None else ():
            if fit.cov is not None:
                places, params = fit.support.searchsorted(columns), fit.params[fit.support]
                if fit.comparable is None:
                    rows = 1.0 * (places[:, None] == np.arange(len(params)))
                    claims.append(
                        Claim(params[places], fit.cov.take(places), rows, fit.details.sets)
                    )
                else:
                    rows = fit.comparable[places]
                    claims.append(Claim(rows @ params, fit.cov.of(rows), rows, fit.details.sets))
        return cls(estimate.params[columns], claims)

    @property
    def bse(self) -> Floats:
        """The standard errors."""
        return self.claims[-1].cov.bse if self.claims else self._unknown

    @property
    def df(self) -> Any:
        """Their degrees of freedom: one number, or one for each."""
        return self.claims[-1].cov.df if self.claims else np.inf

    def limits(self, alpha: float) -> Floats:
        """Return the smallest intervals that hold every fit's, one a row."""
        check_alpha(alpha)
        ends: list[Any] = [claim.limits(alpha) for claim in self.claims] or [[self._unknown] * 2]
        # A two-way variance can be negative, and the selected fit then offers just its estimate.
        ends[:-1] = [np.where(np.isnan(own), self.effect, own) for own in ends[:-1]]
        return np.column_stack(envelope(ends))

    def pvalues(self, null: Any = 0.0) -> Floats:
        """Return the largest of the fits' p-values, or 1 where they lie on opposite sides."""
        if not self.claims:
            return self._unknown
        null = np.broadcast_to(null, self.effect.shape)
        pvalues = [claim.pvalues(null) for claim in self.claims]
        # The effect of a dropped term is zero with no variance, which has no p-value of its own.
        opposed = (self.claims[0].effect - null) * (self.claims[-1].effect - null) <= 0
        return np.where(np.isnan(pvalues[-1]), np.nan, np.fmax.reduce([1.0 * opposed, *pvalues]))

    def joint_test(self, null: Any = 0.0) -> Statistic:
        """Test all the contrasts at once, by the F test of the fit that rejects least."""
        null, tests = np.broadcast_to(null, self.effect.shape), []
        for claim in [each for each in self.claims[:-1] if each.cov.joints] + [self.claims[-1]]:
            test = Statistic.f(*claim.joint_test(null))
            floor = max((each.joint_pvalue(claim, null) for each in claim.sets), default=0.0)
            tests.append(test._replace(pvalue=max(test.pvalue, floor)))
        test = max(tests, key=lambda test: test.pvalue)
        return test._replace(pvalue=float(self.pvalues(null)[0])) if len(null) == 1 else test

    @property
    def _unknown(self) -> Floats:
        return np.full(len(self.effect), np.nan)


def _covariance(fit: Estimate, rows: Floats) -> Any:
    source: Any = fit.details.structural if rows.shape[1] > len(fit.support) else fit
    return source.cov.of(rows)
