"""The regularised instrumental-variable estimator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from mepenal.core.estimate import Estimate
from mepenal.core.families import get_family
from mepenal.core.options import Options
from mepenal.design import build
from mepenal.design.design import Design
from mepenal.models.base import Model
from mepenal.models.first_stage import MODES
from mepenal.models.regression import Regression
from mepenal.models.two_stage import two_stage_estimate


class RIV(Model):
    """Selection and estimation with instruments for the mismeasured covariates (Xue 2020).

    Parameters
    ----------
    endog : array-like
        The outcome.
    exog : array-like or None
        The exact covariates. A constant column is taken as the intercept.
    mismeasured : array-like
        The covariates that are measured with error.
    instruments : array-like
        Variables that predict their true values, and are unrelated both to their errors and,
        given the true covariates, to the outcome.
    family : str or statsmodels family, default "gaussian"
        ``"gaussian"``, ``"binomial"``, ``"poisson"`` or ``"gamma"`` (log link). For probit, give
        statsmodels' ``Binomial(link=Probit())``.
    first_stage : {"auto", "full", "instruments"}
        What predicts the mismeasured covariates besides the instruments: the exact covariates
        that are found to matter, all of them, or none. The last is consistent only if they are
        unrelated to the true values, given the instruments.
    latent : SciPy distribution, optional
        The form of what the first stage leaves unexplained of the true values, if not normal.
        Its scale is estimated. The Gaussian family assumes no form.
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

    Notes
    -----
    For other families than the Gaussian, `fit` takes two more keywords:

    ``weighting`` : {"iterated", "identity", "two-step"}
        How the moment conditions are weighted. The last two are Xue's, and can be unstable.
    ``method`` : {"moments", "likelihood"}
        The likelihood also assumes normal measurement errors, and is more precise if they are.

    Examples
    --------
    >>> from mepenal import RIV, datasets
    >>> formula = "sbp ~ age + hdl + [bmi ~ waist + hip]"
    >>> RIV.from_formula(formula, datasets.load_diabetes()).fit().selected
    ['age', 'bmi']
    """

    settings: ClassVar[Mapping[str, Any]] = {"weighting": "iterated", "method": "moments"}

    def __init__(
        self,
        endog: Any,
        exog: Any,
        mismeasured: Any,
        instruments: Any,
        family: Any = "gaussian",
        *,
        first_stage: str = "auto",
        latent: Any = None,
        intercept: bool = True,
        weights: Any = None,
        groups: Any = None,
        offset: Any = None,
        exposure: Any = None,
        missing: str = "drop",
    ) -> None:
        self._configure(family, first_stage, latent)
        if mismeasured is None or instruments is None:
            raise ValueError("RIV needs mismeasured columns and instruments; see PenalizedGLM.")
        rows = {"weights": weights, "groups": groups, "offset": offset, "exposure": exposure}
        blocks = (endog, exog, mismeasured, instruments)
        self.design = build.from_arrays(
            *blocks, family=self.family, intercept=intercept, missing=missing, **rows
        )

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: Any,
        family: Any = "gaussian",
        *,
        first_stage: str = "auto",
        latent: Any = None,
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
            ``"y ~ x + z | w + z"``, ``"y ~ z | x | w"`` or ``"y ~ z + [x ~ w]"``, for a
            mismeasured x, an exact z and an instrument w. A formula is code: never take one
            from strangers.
        data : DataFrame
            Holds the columns that it names.
        family, first_stage, latent, weights, groups, offset, exposure, missing
            As for the class. For the rows' own values, a string names a column of `data`.

        Returns
        -------
        RIV
        """
        model = cls.__new__(cls)
        model._configure(family, first_stage, latent)
        rows = {"weights": weights, "groups": groups, "offset": offset, "exposure": exposure}
        model.design = build.from_formula(
            formula,
            data,
            family=model.family,
            partitioned=True,
            instruments=True,
            missing=missing,
            **rows,
        )
        return model

    def _configure(self, family: Any, first_stage: str, latent: Any) -> None:
        self.family, self.first_stage, self.latent = get_family(family), first_stage, latent
        if first_stage not in MODES:
            raise ValueError(f"first_stage must be one of {', '.join(MODES)}; not {first_stage!r}.")
        if latent is not None and self.family.name == "gaussian":
            raise ValueError("latent= has no effect on a linear mean, which needs no such form.")

    def estimate(self, design: Design, options: Options) -> Estimate:
        if self.family.name != "gaussian":
            from mepenal.models import nonlinear

            return nonlinear.estimate(design, options, self.family, self.first_stage, self.latent)
        for name, value in options.settings.items():
            if value != self.settings[name]:
                raise ValueError(
                    f"{name}={value!r} is for other families: a Gaussian model is fitted by "
                    "two-stage least squares."
                )
        return two_stage_estimate(Regression.of(design, options), self.first_stage)
