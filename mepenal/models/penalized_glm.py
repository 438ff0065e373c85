"""Penalised regression on columns that are taken at face value."""

from __future__ import annotations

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
        The outcome.
    exog : array-like
        The covariates. A constant column is taken as the intercept.
    family : str or statsmodels family, default "gaussian"
        ``"gaussian"``, ``"binomial"``, ``"poisson"`` or ``"gamma"`` (log link). For probit, give
        statsmodels' ``Binomial(link=Probit())``.
    intercept : bool, default True
        Whether to fit one.
    weights : array-like, optional
        Sampling weights.
    groups : array-like, optional
        Cluster labels.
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

    def uncorrected(self) -> Model:
        return self

    def estimator(self, problem: Problem) -> Estimator:
        return uncorrected_estimator(problem)
