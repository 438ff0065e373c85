"""Statistics of the fit as a whole, and tests of whole terms."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from mepenal.design.design import Design
from mepenal.inference.coefficients import Coefficients, kept
from mepenal.linalg.arrays import Floats
from mepenal.report.levels import absorbed_part, within_squares
from mepenal.sampling.design import weights_of

if TYPE_CHECKING:
    from statsmodels.stats.contrast import WaldTestResults

_NAMES = ("rsquared", "rsquared_within", "scale", "deviance", "llf")


class FitStatistics(Coefficients):
    """The part of `Results` that measures the fit.

    A statistic that has no meaning for a fit raises an `AttributeError` that says why.
    """

    @property
    def rsquared(self) -> float:
        """The share of a Gaussian outcome's variance explained; below 0 is possible in `RIV`."""
        return self._statistic("rsquared")

    @property
    def rsquared_within(self) -> float:
        """The same share, of the variance that the absorbed effects alone leave."""
        return self._statistic("rsquared_within")

    @property
    def scale(self) -> float:
        """The dispersion: Pearson's statistic over `df_resid`, or 1 if the family has none."""
        return self._statistic("scale")

    @property
    def deviance(self) -> float:
        """The deviance of a fit in which nothing is mismeasured."""
        return self._statistic("deviance")

    @property
    def llf(self) -> float:
        """The log-likelihood of a fit with nothing mismeasured and no sampling weights."""
        return self._statistic("llf")

    @property
    def aic(self) -> float:
        """Akaike's criterion, from `llf` and the number of coefficients fitted."""
        return 2 * (self.nobs - self.df_resid) - 2 * self._statistic("llf", "aic")

    @property
    def bic(self) -> float:
        """Schwarz's criterion, which statsmodels' generalised linear models call ``bic_llf``."""
        return math.log(self.nobs) * (self.nobs - self.df_resid) - 2 * self._statistic("llf", "bic")

    def wald_test_terms(self, skip_single: bool = False) -> WaldTestResults:
        """Test that all the coefficients of each fitted term are zero, as `wald_test` does.

        Parameters
        ----------
        skip_single : bool
            Whether to leave out the terms of one column.

        Returns
        -------
        statsmodels.stats.contrast.WaldTestResults
            Its ``table`` has a row a term, which is NaN if the rows or clusters are too few.
        """
        from mepenal.inference.hypotheses import term_tests

        terms = {k: v for k, v in self._term_columns.items() if len(v) > skip_single}
        return term_tests(self.estimate, terms, self.df_resid, self.use_t)

    @kept
    def _term_columns(self) -> dict[str, list[int]]:
        design, names, found = self.model.design, self.model.exog_names, dict[str, list[int]]()
        own = names != list(design.names)
        for j in self.estimate.support.tolist():
            found.setdefault(
                names[j] if own else design.terms.names[design.terms.of_column[j]], []
            ).append(j)
        return found

    def _statistic(self, key: str, name: str | None = None) -> float:
        if isinstance(value := self._statistics[key], str):
            raise AttributeError(f"This fit has no {name or key}: {value}.")
        return value

    @kept
    def _statistics(self) -> dict[str, Any]:
        """Each statistic, or the reason why there is none."""
        if reason := self._no_statistics():
            return dict.fromkeys(_NAMES, reason)
        design, family, nobs = self.model.design, self.model.family, self.nobs
        with design.threads():
            level = float(np.mean(design.head.endog))
            pearson, deviance, total, squares, logs = design.reduce(
                lambda part: self._sums(part, level)
            )
        centred = len(self.estimate.support) > self.df_model or design.absorbed is not None
        squares += -(total**2) / nobs if centred else level * (2 * total + nobs * level)
        scale = pearson / max(self.df_resid, 1) if family.has_dispersion else 1.0
        found: dict[str, Any] = {"scale": float(scale), "deviance": float(deviance)}
        found["rsquared"] = "it is for the Gaussian family, with an outcome that varies"
        if family.linear and squares > 0:
            found["rsquared"] = float(1 - pearson / squares)
        found["rsquared_within"] = "it is for the Gaussian family, with absorb="
        if family.linear and design.absorbed and (within := within_squares(design, family)) > 0:
            found["rsquared_within"] = float(1 - pearson / within)
        found["llf"] = "the fit is exact, so its likelihood has no bound"
        if design.weights is not None:
            found["llf"] = "sampling weights give no likelihood"
        elif not family.has_dispersion:
            found["llf"] = float(logs - deviance / 2)
        elif family.linear and pearson > 0:
            found["llf"] = -nobs / 2 * (1 + math.log(2 * math.pi * pearson / nobs))
        elif pearson > 0:
            shape = 1 / scale
            constant = shape * (math.log(shape) - 1) - math.lgamma(shape)
            found["llf"] = float(nobs * constant + logs - shape * deviance / 2)
        if design.mismeasured.names:
            found |= dict.fromkeys(["deviance", "llf"], "instruments maximise no likelihood")
        return found

    def _no_statistics(self) -> str | None:
        model, design = self.model, self.model.design
        if not model.can_fit:
            return "it was pooled, or saved without one"
        if not self.converged or self.estimate.separate or self.estimate.limit is not None:
            return "its coefficients are not the solution of one model"
        if model.family.survival:
            return "a Cox model leaves the baseline hazard free"
        if design.mismeasured.names and not (design.instruments.width and model.family.linear):
            return (
                "the correction solves estimating equations, and residuals at the readings hold "
                "their error too. naive() gives that of the uncorrected fit"
            )
        return None

    def _sums(self, part: Design, level: float) -> Floats:
        """Sum the Pearson and deviance terms, the outcome's moments and likelihood's constants."""
        from scipy.special import gammaln, xlogy

        family, y = self.model.family, part.endog
        offset = 0.0 if part.offset is None else part.offset
        eta = part.exog.dot(self.estimate.params) + offset + absorbed_part(self)
        weights, gap = weights_of(part), y - level
        moments = weights @ gap, weights @ gap**2
        if family.linear:
            return np.array([squares := weights @ (y - eta) ** 2, squares, *moments, 0.0])
        pearson: Any = 0.0
        constant: Any = 0.0
        if family.has_dispersion:
            mean = family.mean(eta)
            pearson = weights @ ((y - mean) ** 2 / family.variance(mean))
            constant = -weights @ np.log(y)
        elif family.counts:
            constant = weights @ (xlogy(y, y) - y - gammaln(y + 1))
        deviance = 2 * weights @ (family.loss(y, eta).value - family.least_loss(y))
        return np.array([pearson, deviance, *moments, constant])
