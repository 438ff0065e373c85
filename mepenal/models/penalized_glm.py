"""Penalised regression on columns that are taken at face value."""

from __future__ import annotations

from typing import Any, Self

from mepenal.core.estimate import Estimate
from mepenal.core.families import get_family
from mepenal.core.glm import GLMLoss
from mepenal.core.least_squares import LeastSquares
from mepenal.core.options import Options
from mepenal.core.selection import select
from mepenal.design import build
from mepenal.design.design import Design
from mepenal.models.base import Model
from mepenal.models.generalized import glm_estimate, glm_folds
from mepenal.models.linear import linear_estimate, linear_folds
from mepenal.models.regression import Regression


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
        weights: Any = None,
        groups: Any = None,
        offset: Any = None,
        exposure: Any = None,
        missing: str = "drop",
    ) -> None:
        self.family = get_family(family)
        rows = {"weights": weights, "groups": groups, "offset": offset, "exposure": exposure}
        self.design = build.from_arrays(
            endog, exog, family=self.family, intercept=intercept, missing=missing, **rows
        )

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: Any,
        family: Any = "gaussian",
        *,
        weights: Any = None,
        groups: Any = None,
        offset: Any = None,
        exposure: Any = None,
        missing: str = "drop",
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
        rows = {"weights": weights, "groups": groups, "offset": offset, "exposure": exposure}
        model.design = build.from_formula(
            formula,
            data,
            family=model.family,
            partitioned=True,
            instruments=False,
            missing=missing,
            **rows,
        )
        return model

    def estimate(self, design: Design, options: Options) -> Estimate:
        regression, family, selection = Regression.of(design, options), self.family, None
        if family.name == "gaussian":

            def squares(part: Regression) -> tuple[LeastSquares, None]:
                return LeastSquares(part.basis(), part.outcome), None

            if options.penalty is not None:
                loss = squares(regression)[0]
                selection = select(loss, options, lambda: linear_folds(regression, squares))
            return linear_estimate(regression, selection, regression.support(selection), None)

        def deviance(part: Regression) -> GLMLoss:
            return GLMLoss(part.basis(), family, design.endog, design.offset)

        if options.penalty is not None:
            selection = select(
                deviance(regression), options, lambda: glm_folds(regression, family, deviance)
            )
        return glm_estimate(regression, family, selection, regression.support(selection))
