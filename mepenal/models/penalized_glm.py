"""Penalised regression on columns that are taken at face value."""

from typing import Any, Self, Unpack

from mepenal.design import build
from mepenal.design.design import Design
from mepenal.estimators.glm import uncorrected_estimator
from mepenal.fitting.estimator import Estimator
from mepenal.fitting.problem import Problem
from mepenal.models.base import Model, RowArguments
from mepenal.outcomes.families import Family, get_family


class PenalizedGLM(Model):
    """A generalised linear model with selection, for exact data or as the naive fit.

    Parameters
    ----------
    endog : array-like
        The outcome; for a Cox model, a `Surv` or a table of its columns.
    exog : array-like
        The covariates. A constant column is taken as the intercept.
    family : str or statsmodels family, default "gaussian"
        ``"gaussian"``, ``"binomial"``, ``"probit"``, ``"poisson"``, ``"gamma"`` (log link) or
        ``"cox"``.
    intercept : bool, default True
        Whether to fit one.
    weights : array-like, optional
        Sampling weights.
    groups : array-like, optional
        Cluster labels, or a list of two columns for two-way clusters; with `strata`, the PSUs.
    strata : array-like, optional
        A survey's strata.
    lonely_psu : {"fail", "adjust", "certainty", "remove", "average"}
        What to do with a stratum of one PSU, as in R's survey.
    subset : array-like of bool, optional
        The rows to use. The others still count in a survey's design.
    absorb : array-like or list, optional
        Factors whose fixed effects are swept out, for Gaussian and Poisson outcomes.
    ties : {"efron", "breslow"}
        A Cox model's rule for tied events.
    offset, exposure : array-like, optional
        The offset, and the log of the exposure, are added to the linear predictor.
    missing : {"drop", "raise"}
        What to do with incomplete rows.

    Examples
    --------
    >>> from mepenal import PenalizedGLM, datasets
    >>> model = PenalizedGLM.from_formula("sbp ~ age + height + hdl", datasets.load_diabetes())
    >>> model.fit().selected
    ['age']
    """

    def __init__(
        self,
        endog: Any,
        exog: Any,
        family: Any = "gaussian",
        *,
        intercept: bool = True,
        **rows: Unpack[RowArguments],
    ) -> None:
        self.family = get_family(family)
        self.design = build.from_arrays(endog, exog, intercept=intercept, **self._checked(rows))

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: Any,
        family: Any = "gaussian",
        **rows: Unpack[RowArguments],
    ) -> Self:
        """Build the model from a formula.

        Parameters
        ----------
        formula : str
            Such as ``"y ~ age + C(region)"``. A formula is code: never take one from strangers.
        data : DataFrame
            Holds the columns that it names.
        family, weights, groups, offset, exposure, missing
            As for the class. A string names a column of `data`.

        Returns
        -------
        PenalizedGLM
        """
        model = cls.__new__(cls)
        model.family = get_family(family)
        model.design = build.from_formula(formula, data, partitioned=True, **model._checked(rows))
        return model

    @classmethod
    def on(cls, design: Design, family: Family) -> Self:
        """Wrap a design that is already built."""
        model = cls.__new__(cls)
        model.design, model.family = design, family
        return model

    @property
    def can_absorb(self) -> bool:
        return self.family.linear or self.family.counts

    def uncorrected(self) -> Model:
        return self

    def estimator(self, problem: Problem) -> Estimator:
        return uncorrected_estimator(problem)
