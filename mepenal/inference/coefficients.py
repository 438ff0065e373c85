"""The labelled coefficients of a fit, and what follows from their covariance."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from functools import cached_property, lru_cache, wraps
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mepenal.design.design import Design
from mepenal.exceptions import EstimationError, warn_of
from mepenal.fitting.estimate import Estimate
from mepenal.inference.contrasts import Contrasts
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.matrix import Matrix, cross_products, read
from mepenal.sampling.design import Sampling
from mepenal.selection.options import Options

if TYPE_CHECKING:
    from statsmodels.stats.contrast import ContrastResults

_FRAME_COLUMNS = pd.Index(["coef", "std_err", "statistic", "pvalue", "lower", "upper"])
_KEPT: list[str] = []


def kept[T](function: Callable[[Any], T]) -> cached_property[T]:
    """Make a property of results that needs the rows, so that a saved model keeps its value."""
    _KEPT.append(name := function.__name__)

    @wraps(function)
    def value(results: Any) -> T:
        stored, key = {} if results.model.can_fit else results.model.kept, name.lstrip("_")
        return stored[key] if key in stored else function(results)

    return cached_property(value)


def kept_values(results: Coefficients) -> dict[str, Any]:
    """Return all that is `kept`, which is JSON and arrays."""
    return {name.lstrip("_"): getattr(results, name) for name in _KEPT}


class Coefficients:
    """The part of `Results` that needs neither the rows nor the estimator."""

    def __init__(self, model: Any, options: Options, estimate: Estimate) -> None:
        self.model = model
        self.options = options
        self._found = estimate

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_found": self.estimate}

    @property
    def estimate(self) -> Estimate:
        """The fit as plain arrays. Standard errors that were put off are found now."""
        if (early := self._found).finish is not None:
            with self.model.design.threads():
                self._found = early.finish()
            warn_of([n for n in self._found.details.notes if n not in early.details.notes], 2)
        return self._found

    @cached_property
    def sampling(self) -> Sampling:
        """How the rows were sampled, and the kind of standard errors."""
        return self.options.sampling(self.model.design)

    @cached_property
    def params(self) -> pd.Series:
        """The coefficients of all columns; 0 where dropped."""
        return pd.Series(self._found.params.copy(), self._names, copy=False)

    @cached_property
    def bse(self) -> pd.Series:
        """Their standard errors, with all the terms in; NaN where dropped or unknown."""
        return pd.Series(self._spread(self._fitted.bse), self._names, copy=False)

    @property
    def tvalues(self) -> pd.Series:
        """Each coefficient over its standard error."""
        return self.params / self.bse

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values. After a selection, each is the larger of the two fits'."""
        return pd.Series(self._spread(self._pvalues), self._names, copy=False)

    @property
    def selected(self) -> list[str]:
        """The names of the columns in the fitted model, without the intercept."""
        names, first = self.model.exog_names, int(self.has_intercept)
        return [names[j] for j in self._found.support if j >= first]

    @kept
    def nobs(self) -> int:
        """The number of rows used."""
        return self.model.design.nobs

    @kept
    def n_groups(self) -> int | None:
        """The number of clusters, if the model has any."""
        return self.model.design.n_groups

    @property
    def alpha(self) -> float | None:
        """The penalty level; None without a penalty."""
        return self._found.alpha

    @property
    def converged(self) -> bool:
        """Whether the estimate solves its equations."""
        return bool(self._found.converged)

    @property
    def cov_type(self) -> str:
        """The kind of standard errors."""
        return self.options.cov_type

    @kept
    def df_model(self) -> int:
        """The number of coefficients fitted, less one if their columns span a constant."""
        design, support = self.model.design, self.estimate.support
        if self.has_intercept or self.model.exog_names != list(design.names):
            return len(self.selected)
        with design.threads():
            return len(support) - _spans_constant(design, support)

    @kept
    def df_resid(self) -> int:
        """The number of rows less the number of coefficients fitted and of effects absorbed."""
        absorbed = self.model.design.lost_freedom[0] if self.model.design.absorbed else 0
        return self.nobs - len(self.estimate.support) - int(absorbed)

    @property
    def df_inference(self) -> float | pd.Series:
        """The degrees of freedom of tests and intervals; infinite for the normal distribution.

        Under the adjusted jackknife each coefficient has its own, unless no row or cluster has
        much leverage. Otherwise they are one fewer than the clusters for clustered errors, and
        `df_resid` for classical errors with an estimated dispersion.
        """
        df = self._fitted.df
        return pd.Series(self._spread(df), self._names) if np.ndim(df) else df

    @property
    def use_t(self) -> bool:
        """Whether tests use Student's t."""
        return bool(np.isfinite(self._fitted.df).any())

    def cov_params(self) -> pd.DataFrame:
        """Return the covariance of the selected coefficients, with all the terms in."""
        claims, names = self._fitted.claims, self._names[self.estimate.support]
        return pd.DataFrame(claims[-1].cov.matrix.copy() if claims else np.nan, names, names)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return ``1 - alpha`` intervals, with lower limits in column 0 and upper in column 1.

        After a selection, each is the smallest that holds the intervals of both the selected fit
        and the fit with all the terms. A limit is infinite where the data set none.
        """
        return pd.DataFrame(self._spread(self._fitted.limits(alpha)), self._names)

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
        errors = self._spread(self._fitted.bse)
        with np.errstate(divide="ignore", invalid="ignore"):
            figures = [self.estimate.params, errors, self.estimate.params / errors]
        figures += [self._spread(self._pvalues), *self._spread(self._fitted.limits(alpha)).T]
        frame = pd.DataFrame(np.array(figures).T, self._names, _FRAME_COLUMNS)
        if exponentiate:
            if self.model.family.ratio is None and not self.model.family.linear:
                raise ValueError(
                    f"A {self.model.family.link} coefficient has no ratio. For odds ratios, use "
                    "family='binomial'."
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
        from mepenal.inference.hypotheses import t_test

        return t_test(*self._contrast(hypotheses), self.df_resid)

    def wald_test(
        self, hypotheses: Any, use_f: bool | None = None, scalar: bool = True
    ) -> ContrastResults:
        """Test linear restrictions jointly, leaving out any that the others imply.

        Parameters
        ----------
        hypotheses : str, array or tuple
            As for `t_test`.
        use_f : bool, optional
            Whether to use the F distribution or chi-squared. The default follows `use_t`.
        scalar : True
            As in statsmodels; the statistic is always a number.
        """
        from mepenal.inference.hypotheses import wald_test

        if not scalar:
            raise ValueError("The statistic is always a number; leave out scalar=False.")
        return wald_test(*self._contrast(hypotheses), self.df_resid, use_f)

    def f_test(self, hypotheses: Any) -> ContrastResults:
        """Test linear restrictions, given as for `t_test`, jointly by an F statistic."""
        return self.wald_test(hypotheses, use_f=True)

    def _contrast(self, hypotheses: Any) -> tuple[Contrasts, Floats]:
        """Return the left sides of some restrictions, and their right sides."""
        from patsy import DesignInfo, PatsyError

        params, support = self.params, self.estimate.support
        columns = np.arange(len(params))
        if isinstance(hypotheses, str):
            # patsy compiles every name into one pattern, which takes seconds when there are many.
            columns = np.flatnonzero([name in hypotheses for name in params.index.tolist()])
        try:
            names = params.index[columns].tolist()
            constraint = DesignInfo(names or params.index[:1].tolist()).linear_constraint(
                hypotheses
            )
        except PatsyError as error:
            raise ValueError(
                f"Cannot read the hypothesis; name coefficients as in params.index. {error}"
            ) from None
        coefs = np.zeros((len(constraint.coefs), len(params)))
        coefs[:, columns] = constraint.coefs
        dropped = np.count_nonzero(coefs, axis=0) > 0
        dropped[support] = False
        if dropped.any():
            raise ValueError(
                f"{params.index[dropped][0]!r} is not in the fitted model, so it has no standard "
                "error. Test it on debiased(), or fit again with it in keep=."
            )
        if self.estimate.reported.cov is None:
            raise EstimationError("This fit has no standard errors; its summary says why.")
        return Contrasts.linear(self.estimate, coefs), constraint.constants.ravel()

    @cached_property
    def _fitted(self) -> Contrasts:
        return Contrasts.coefficients(self.estimate, self.estimate.support)

    @cached_property
    def _pvalues(self) -> Floats:
        return self._fitted.pvalues()

    def _spread(self, values: Floats) -> Floats:
        """Put the fitted columns' figures among all the columns; the others get NaN."""
        figures = np.full((len(self.estimate.params), *values.shape[1:]), np.nan)
        figures[self.estimate.support] = values
        return figures

    @cached_property
    def _names(self) -> pd.Index:
        return _index(tuple(self.model.exog_names)).view()

    @property
    def has_intercept(self) -> bool:
        """Whether the first coefficient is an intercept."""
        # A model with parameters of its own need not have the design's intercept among them.
        design = self.model.design
        return design.intercept and self.model.exog_names[:1] == [design.names[0]]


def need_rows(results: Coefficients, purpose: str) -> Design:
    """Return the design, whose rows must be in memory."""
    design = results.model.design
    design.require_rows(purpose)
    if not design.nobs:
        raise ValueError(
            f"{purpose} need the rows of the fit, which this result was saved or pooled without. "
            "Pass new data to predict(), or save with include_data=True."
        )
    return design


def need_estimator(results: Coefficients, purpose: str) -> Any:
    """Return the model, which must be able to fit again."""
    if not results.model.can_fit:
        raise ValueError(
            f"{purpose} needs the model and its data, which a saved or pooled result does not "
            "hold. Fit again, or keep the results with pickle."
        )
    return results.model


def need_one_fit(results: Coefficients, purpose: str) -> None:
    """Refuse coefficients that do not together form a model."""
    if results.estimate.separate:
        raise ValueError(
            f"{purpose} needs a whole model, and double selection estimates terms beside "
            "controls of their own. Use the results that debiased() was called on."
        )


def need_all_terms(results: Coefficients, purpose: str) -> None:
    """Refuse errors for what depends on every term, if they rest on double selection."""
    if results.estimate.reported.separate:
        raise ValueError(
            f"{purpose} has no interval here: it depends on the dropped terms too, and no fit with "
            "all the terms could bound their effects. Fit fewer terms or, if you know those "
            "effects to be zero, use given_selection()."
        )


def need_converged(results: Coefficients, purpose: str) -> None:
    """Refuse coefficients that do not solve the equations of one model."""
    need_one_fit(results, purpose)
    if not results.converged:
        raise EstimationError(f"{purpose} needs a fit that converged; see summary().")


def need_solution(results: Coefficients, purpose: str) -> None:
    """Refuse a result that cannot be refitted as one model, or that did not converge."""
    need_estimator(results, purpose)
    need_converged(results, purpose)


def on_fitted_rows(results: Coefficients) -> Coefficients:
    """Return the same fit, with a model that lacks any rows that separation left out."""
    if (estimate := results.estimate).design is None:
        return results
    model = copy(results.model)
    model.design = estimate.design
    return Coefficients(model, results.options, estimate.finite)


def _spans_constant(design: Design, columns: Ints) -> bool:
    """Whether least squares on some columns fits a constant, as a factor's indicators do."""
    if not 0 < len(columns) < design.nobs:
        return bool(len(columns))

    def regressors(part: Design) -> Matrix:
        return read(part.exog, columns, np.zeros(len(columns)))

    def products(part: Design) -> Floats:
        values, ones = regressors(part), np.ones((part.nobs, 1))
        return np.vstack(
            [cross_products(values, ones[:, 0]), cross_products(ones, ones[:, 0], values)]
        )

    *gram, sums = design.reduce(products)
    # The ridge, which is of the size of rounding error, admits collinear columns.
    coef = np.linalg.solve(gram + np.diag(1e-14 * np.diag(gram)), sums)
    squares = design.reduce(lambda part: np.sum((1 - regressors(part) @ coef) ** 2))
    return bool(squares < 1e-14 * design.nobs)


@lru_cache(maxsize=4)
def _index(names: tuple[str, ...]) -> pd.Index:
    """Index some names once for a loop of like fits, as that is a tenth of a small one's time."""
    return pd.Index(names, tupleize_cols=False)
