"""The labelled coefficients of a fit, and what follows from their covariance."""

from __future__ import annotations

from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mepenal.core.arrays import Floats, Ints
from mepenal.core.estimate import Estimate
from mepenal.core.options import Options
from mepenal.inference.reference import critical_value, wald_pvalue

if TYPE_CHECKING:
    from statsmodels.stats.contrast import ContrastResults


class Coefficients:
    """The part of `Results` that needs neither the rows nor the estimator."""

    def __init__(self, model: Any, options: Options, estimate: Estimate) -> None:
        self.model = model
        self.options = options
        self.estimate = estimate

    @cached_property
    def params(self) -> pd.Series:
        """The coefficients of all columns; 0 where dropped."""
        return pd.Series(self.estimate.params.copy(), self._names, copy=False)

    @cached_property
    def bse(self) -> pd.Series:
        """Their standard errors; NaN where dropped, and throughout if the fit did not converge."""
        estimate = self.estimate
        bse = np.full(len(estimate.params), np.nan)
        if estimate.cov is not None and estimate.converged:
            variance = estimate.cov if estimate.cov.ndim == 1 else estimate.cov.diagonal()
            bse[estimate.support] = np.sqrt(np.where(variance >= 0, variance, np.nan))
        return pd.Series(bse, self._names, copy=False)

    @property
    def tvalues(self) -> pd.Series:
        """Each coefficient over its standard error."""
        return self.params / self.bse

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values, which take the selection as given."""
        return wald_pvalue(self.tvalues**2, 1, self.df_inference)

    @property
    def selected(self) -> list[str]:
        """The names of the columns in the fitted model, without the intercept."""
        names, first = self.model.exog_names, int(self.has_intercept)
        return [names[j] for j in self.estimate.support if j >= first]

    @cached_property
    def nobs(self) -> int:
        """The number of rows used."""
        return self.model.design.nobs

    @cached_property
    def n_groups(self) -> int | None:
        """The number of clusters, if the model has any."""
        return self.model.design.n_groups

    @property
    def alpha(self) -> float | None:
        """The penalty level; None without a penalty."""
        return self.estimate.alpha

    @property
    def converged(self) -> bool:
        """Whether the estimate solves its equations."""
        return bool(self.estimate.converged)

    @property
    def cov_type(self) -> str:
        """The kind of standard errors."""
        return self.options.cov_type

    @property
    def df_model(self) -> int:
        """The number of coefficients fitted, without the intercept."""
        return len(self.selected)

    @property
    def df_resid(self) -> int:
        """The number of rows less the number of coefficients fitted."""
        return self.nobs - len(self.estimate.support)

    @property
    def df_inference(self) -> float:
        """The degrees of freedom of tests and intervals; infinite for the normal distribution.

        They are one fewer than the clusters for clustered errors, and `df_resid` for classical
        errors with an estimated dispersion.
        """
        if self.cov_type == "cluster" and self.n_groups:
            return self.n_groups - 1
        if self.cov_type == "nonrobust" and self.model.family.has_dispersion:
            return self.df_resid
        return np.inf

    @property
    def use_t(self) -> bool:
        """Whether tests use Student's t."""
        return bool(np.isfinite(self.df_inference))

    def cov_params(self) -> pd.DataFrame:
        """Return the covariance of the coefficients in the fitted model; dropped ones have none."""
        support = self.estimate.support
        names = self._names[support]
        return pd.DataFrame(self.covariance(np.arange(len(support))), names, names)

    def covariance(self, places: Ints) -> Floats:
        """Return the covariance at some positions among the fitted columns; NaN if unknown."""
        cov = self.estimate.cov
        block = np.full((len(places), len(places)), np.nan)
        if cov is None or not self.converged:
            return block
        if cov.ndim == 2:
            return cov[np.ix_(places, places)]
        # Terms that were debiased one at a time have variances alone.
        np.fill_diagonal(block, cov[places])
        return block

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return ``1 - alpha`` intervals, with lower limits in column 0 and upper in column 1.

        They take the selection as given; those of `debiased` do not.
        """
        margin = critical_value(alpha, self.df_inference) * self.bse.to_numpy()
        params = self.estimate.params
        return pd.DataFrame(np.column_stack([params - margin, params + margin]), self._names)

    def summary_frame(self, alpha: float = 0.05, exponentiate: bool = False) -> pd.DataFrame:
        """Return the table of coefficients, dropped ones included.

        Parameters
        ----------
        alpha : float
            One minus the intervals' level.
        exponentiate : bool
            Whether to give odds, rate or mean ratios, with standard errors by the delta method.

        Returns
        -------
        DataFrame
            With columns ``coef``, ``std_err``, ``statistic``, ``pvalue``, ``lower`` and ``upper``.
        """
        frame = pd.concat(
            [self.params, self.bse, self.tvalues, self.pvalues, self.conf_int(alpha)], axis=1
        )
        frame.columns = ["coef", "std_err", "statistic", "pvalue", "lower", "upper"]
        if exponentiate:
            if self.model.family.link == "probit":
                raise ValueError(
                    "A probit coefficient has no ratio. For odds ratios, use family='binomial'."
                )
            ratios = ["coef", "lower", "upper"]
            with np.errstate(over="ignore"):
                frame[ratios] = np.exp(frame[ratios])
            frame["std_err"] *= frame["coef"]
        return frame

    def t_test(self, hypotheses: Any) -> ContrastResults:
        """Test linear restrictions one by one.

        Parameters
        ----------
        hypotheses : str, array or tuple
            As in statsmodels: ``"bmi = 0, age = 2 * chol"``, a matrix over all the columns of
            `params`, or that matrix and the right-hand sides.
        """
        from mepenal.report.hypotheses import t_test

        return t_test(self, hypotheses)

    def wald_test(
        self, hypotheses: Any, use_f: bool | None = None, scalar: bool = True
    ) -> ContrastResults:
        """Test linear restrictions jointly.

        Parameters
        ----------
        hypotheses : str, array or tuple
            As for `t_test`.
        use_f : bool, optional
            Whether to use the F distribution or chi-squared. The default follows `use_t`.
        scalar : True
            As in statsmodels; the statistic is always a number.
        """
        from mepenal.report.hypotheses import wald_test

        if not scalar:
            raise ValueError("The statistic is always a number; leave out scalar=False.")
        return wald_test(self, hypotheses, self.use_t if use_f is None else use_f)

    def f_test(self, hypotheses: Any) -> ContrastResults:
        """Test linear restrictions, given as for `t_test`, jointly by an F statistic."""
        return self.wald_test(hypotheses, use_f=True)

    @cached_property
    def _names(self) -> pd.Index:
        return _index(tuple(self.model.exog_names)).view()

    @property
    def has_intercept(self) -> bool:
        """Whether the first coefficient is an intercept."""
        # A model with parameters of its own need not have the design's intercept among them.
        design = self.model.design
        return design.intercept and self.model.exog_names[:1] == [design.names[0]]


@lru_cache(maxsize=4)
def _index(names: tuple[str, ...]) -> pd.Index:
    """Index some names once for a loop of like fits, as that is a tenth of a small one's time."""
    return pd.Index(names, tupleize_cols=False)
