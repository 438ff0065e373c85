"""Ways to choose among the fits on a path, for the ``criterion`` argument of ``fit``.

An information criterion is ``D / kappa + cost``. D is ``n log(RSS / n)`` for Gaussian outcomes
and otherwise the deviance. The design effect kappa carries the first stage's noise,
overdispersion, weights and clusters into the choice. In a Cox model, the n of ``log n`` is the
number of events.
"""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

from mepenal.linalg.arrays import Floats

__all__ = ["AIC", "BIC", "CV", "EBIC", "GCV", "MBIC", "RIC", "Cp", "Criterion"]


class Setting(NamedTuple):
    """What a criterion knows besides each fit's deviance and size.

    Attributes
    ----------
    nobs : int
        The number of rows.
    candidates : int
        The number of penalised columns.
    kept : int
        The number of free columns, the intercept aside.
    intercept : bool
        Whether there is one.
    profiled : bool
        Whether the deviance is a residual sum of squares.
    variance : float
        If so, the residual variance with all the columns (NaN if they are too many); else 1.
    size : int or None
        The n in ``log n``, if not the number of rows: a Cox model counts its events.
    """

    nobs: int
    candidates: int
    kept: int
    intercept: bool
    profiled: bool
    variance: float
    size: int | None = None

    @property
    def log_n(self) -> float:
        """The log of the sample size."""
        return math.log(self.size or self.nobs)


class Criterion:
    """Base class of the criteria. The smallest value wins, and ties go to the sparser fit."""

    def __str__(self) -> str:
        return type(self).__name__


@dataclass(frozen=True)
class InformationCriterion(Criterion):
    """A criterion that weighs fit against size.

    Parameters
    ----------
    adjust : bool, default True
        False sets the design effect to 1.
    ceiling : float, default 3
        Among many columns, the most that a term's score variance counts for, relative to the
        average one. A higher ceiling guards better against heavy tails, and finds fewer terms.
    """

    _: KW_ONLY
    adjust: bool = True
    ceiling: float = 3.0

    def __post_init__(self) -> None:
        if not self.ceiling >= 1:
            raise ValueError(f"ceiling must be at least 1, not {self.ceiling}.")

    def __str__(self) -> str:
        return super().__str__() + ("" if self.adjust else " (unadjusted)")

    def value(self, deviance: Any, df: Floats, effect: float, setting: Setting) -> Floats:
        """Return the criterion for fits with `df` columns besides the intercept."""
        return self.misfit(deviance, setting) / effect + self.cost(df, setting)

    def misfit(self, deviance: Any, setting: Setting) -> Any:
        """Return D."""
        return setting.nobs * np.log(deviance / setting.nobs) if setting.profiled else deviance

    def cost(self, df: Floats, setting: Setting) -> Floats:
        """Return the cost of each size."""
        raise NotImplementedError


class AIC(InformationCriterion):
    """Akaike's criterion: each column costs 2.

    Parameters
    ----------
    adjust : bool, default True
        False sets the design effect to 1.
    """

    def cost(self, df: Floats, setting: Setting) -> Floats:
        return 2.0 * df


class BIC(InformationCriterion):
    """Schwarz's criterion: each column costs ``log n``.

    Parameters
    ----------
    adjust : bool, default True
        False sets the design effect to 1.
    """

    def cost(self, df: Floats, setting: Setting) -> Floats:
        return setting.log_n * df


class RIC(InformationCriterion):
    """The risk inflation criterion: each of d candidate columns costs ``2 log d``.

    Parameters
    ----------
    adjust : bool, default True
        False sets the design effect to 1.
    """

    def cost(self, df: Floats, setting: Setting) -> Floats:
        return 2 * math.log(max(setting.candidates, 1)) * df


class MBIC(InformationCriterion):
    """The modified BIC: each of d candidate columns costs ``log n + 2 log max(1, d / 4)``.

    Parameters
    ----------
    adjust : bool, default True
        False sets the design effect to 1.
    """

    def cost(self, df: Floats, setting: Setting) -> Floats:
        return (setting.log_n + 2 * math.log(max(1, setting.candidates / 4))) * df

    def __str__(self) -> str:
        return super().__str__().replace("M", "m", 1)


@dataclass(frozen=True)
class EBIC(InformationCriterion):
    """The extended BIC of Chen and Chen (2008): k of d columns cost ``2 gamma log C(d, k)`` more.

    Parameters
    ----------
    gamma : float, optional
        The default is ``max(0, 1 - log n / (4 log d))``.
    adjust : bool, default True
        False sets the design effect to 1.
    ceiling : float, default 3
        Among many columns, the most that a term's score variance counts for, relative to the
        average one.
    """

    gamma: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gamma is not None and not 0 <= self.gamma < math.inf:
            raise ValueError(f"gamma must be zero or more, not {self.gamma}.")

    def cost(self, df: Floats, setting: Setting) -> Floats:
        log_n, d, gamma = setting.log_n, setting.candidates, self.gamma
        if gamma is None:
            gamma = max(0.0, 1 - log_n / (4 * math.log(d))) if d > 1 else 0.0
        sizes = np.clip(df - setting.kept, 0, d).tolist()
        choices = [math.lgamma(d + 1) - math.lgamma(k + 1) - math.lgamma(d - k + 1) for k in sizes]
        return log_n * df + 2 * gamma * np.array(choices)


class Cp(InformationCriterion):
    """Mallows' criterion, ``RSS / (kappa s2) - n + 2 df``, with s2 from all the columns.

    For other families the deviance takes the place of ``RSS / s2``.

    Parameters
    ----------
    adjust : bool, default True
        False sets the design effect to 1.
    """

    def misfit(self, deviance: Any, setting: Setting) -> Any:
        if math.isnan(setting.variance):
            raise ValueError(
                "Cp needs the residual variance of the fit with all columns, and there are too "
                "few rows for that fit. Use criterion='ebic' or 'cv'."
            )
        return deviance / setting.variance

    def cost(self, df: Floats, setting: Setting) -> Floats:
        return 2.0 * (df + setting.intercept) - setting.nobs


class GCV(InformationCriterion):
    """Generalised cross-validation, ``(deviance / n) / (1 - df / n)**2``.

    The design effect multiplies df, in proportion to the mean deviance for other families
    than the Gaussian.

    Parameters
    ----------
    adjust : bool, default True
        False sets the design effect to 1.
    """

    def value(self, deviance: Any, df: Floats, effect: float, setting: Setting) -> Floats:
        n = setting.nobs
        if self.adjust and not setting.profiled:
            # GCV already divides by the dispersion, which kappa includes.
            effect = effect * n / max(np.fmin.reduce(np.ravel(deviance), initial=np.inf), 1e-300)
        return deviance / n / np.maximum(1 - (effect * df + setting.intercept) / n, 1e-8) ** 2

    def cost(self, df: Floats, setting: Setting) -> Floats:
        return -2.0 * setting.nobs * np.log1p(-(df + setting.intercept) / setting.nobs)


@dataclass(frozen=True)
class CV(Criterion):
    """Cross-validation of the model's own loss, with everything fitted again in each fold.

    Random folds follow ``rng``, keep clusters whole and balance a binary outcome.

    Parameters
    ----------
    folds : int, array-like or iterable, default 10
        The number of random folds; or a fold label for each row (a Series is aligned on its
        index); or pairs of training and test positions, as scikit-learn's splitters give.
    rule : {"min", "1se"}
        Take the smallest mean loss, or the largest penalty within a standard error of it.
    """

    folds: Any = 10
    rule: str = "min"

    def __post_init__(self) -> None:
        if self.rule not in ("min", "1se"):
            raise ValueError(f"rule must be 'min' or '1se', not {self.rule!r}.")
        if np.isscalar(self.folds):
            if not isinstance(self.folds, int | np.integer) or self.folds < 2:
                raise ValueError(
                    f"folds must be a count of 2 or more, or a label for each row: {self.folds!r}"
                )
        elif not hasattr(self.folds, "__len__"):
            object.__setattr__(self, "folds", list(self.folds))  # A generator runs only once.

    def __str__(self) -> str:
        folds = f"{self.folds!s}-fold" if np.isscalar(self.folds) else "given folds"
        return f"CV ({folds}, {'minimum' if self.rule == 'min' else 'one standard error'})"


BY_NAME: Mapping[str, Criterion] = {
    "bic": BIC(),
    "aic": AIC(),
    "ebic": EBIC(),
    "gcv": GCV(),
    "cp": Cp(),
    "ric": RIC(),
    "mbic": MBIC(),
    "cv": CV(),
}
