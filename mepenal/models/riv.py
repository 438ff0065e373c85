"""The regularised instrumental-variable estimator."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self, Unpack

from mepenal.design import build
from mepenal.estimators.iv.first_stage import MODES
from mepenal.estimators.iv.linear import TwoStageLeastSquares
from mepenal.estimators.weak.slopes import METHODS
from mepenal.fitting.estimator import Estimator
from mepenal.fitting.problem import Problem
from mepenal.models.base import Model, RowArguments
from mepenal.models.penalized_glm import PenalizedGLM
from mepenal.outcomes.families import get_family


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
        ``"gaussian"``, ``"binomial"``, ``"probit"``, ``"poisson"``, ``"gamma"`` (log link) or
        ``"cox"``.
    first_stage : {"auto", "full", "instruments"}
        What predicts the mismeasured covariates besides the instruments: the exact covariates
        that are found to matter, all of them, or none. The last is consistent only if they are
        unrelated to the true values, given the instruments.
    latent : SciPy distribution, optional
        The form of what the first stage leaves unexplained of the true values, if not normal.
        Its scale is estimated. The Gaussian family assumes no form.
    intercept, weights, groups, offset, exposure, missing
        As in `PenalizedGLM`.

    Notes
    -----
    For a Gaussian outcome, `fit` takes ``method="2sls"``, ``"liml"`` or ``"fuller"``. The default
    is 2SLS, unless the instruments are :doc:`many and weak </methods/riv>`.

    For other families, `fit` takes two more keywords:

    ``weighting`` : {"iterated", "identity", "two-step"}
        How the moment conditions are weighted. The last two are Xue's, and can be unstable.
    ``method`` : {"moments", "likelihood", "control_function"}
        The likelihood also assumes normal measurement errors, and is more precise if they are.
        The control function is for omitted causes, and is inconsistent under measurement error.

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
        **rows: Unpack[RowArguments],
    ) -> None:
        self._configure(family, first_stage, latent)
        if mismeasured is None or instruments is None:
            raise ValueError("RIV needs mismeasured columns and instruments; see PenalizedGLM.")
        blocks = (endog, exog, mismeasured, instruments)
        self.design = build.from_arrays(*blocks, intercept=intercept, **self._checked(rows))

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: Any,
        family: Any = "gaussian",
        *,
        first_stage: str = "auto",
        latent: Any = None,
        **rows: Unpack[RowArguments],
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
        model.design = build.from_formula(
            formula, data, partitioned=True, instruments=True, **model._checked(rows)
        )
        return model

    def _configure(self, family: Any, first_stage: str, latent: Any) -> None:
        self.family, self.first_stage, self.latent = get_family(family), first_stage, latent
        if first_stage not in MODES:
            raise ValueError(f"first_stage must be one of {', '.join(MODES)}; not {first_stage!r}.")
        if latent is not None and self.family.linear:
            raise ValueError("latent= has no effect on a linear mean, which needs no such form.")

    @property
    def can_absorb(self) -> bool:
        return self.family.linear

    def uncorrected(self) -> Model:
        return PenalizedGLM.on(self.design.as_exact(), self.family)

    def estimator(self, problem: Problem) -> Estimator:
        options = problem.options
        if self.family.survival:
            from mepenal.estimators.cox.instruments import instrumented_cox

            if options.settings != self.settings or self.first_stage != "auto" or self.latent:
                raise ValueError(
                    "A Cox model is fitted by the instrument score. Leave out method=, "
                    "weighting=, first_stage= and latent=."
                )
            return instrumented_cox(problem)
        if not self.family.linear:
            from mepenal.estimators.iv_glm.glm import estimator_for

            return estimator_for(problem, self.family, self.first_stage, self.latent)
        if (weighting := options.settings["weighting"]) != self.settings["weighting"]:
            raise ValueError(
                f"weighting={weighting!r} is for other families: a Gaussian model is fitted by "
                "two-stage least squares."
            )
        return TwoStageLeastSquares(problem, self.first_stage, self._linear_method(problem))

    def _linear_method(self, problem: Problem) -> str | None:
        if (method := problem.options.settings["method"]) == self.settings["method"]:
            return None
        if not isinstance(method, str) or method not in METHODS:
            raise ValueError(
                f"For a Gaussian outcome, method must be one of {', '.join(METHODS)}; not "
                f"{method!r}. The other methods are for other families."
            )
        if method != "2sls" and not problem.options.refit:
            raise ValueError(f"method={method!r} has no penalised form. Use refit=True.")
        if method != "2sls" and self.first_stage == "instruments":
            raise ValueError(
                f"method={method!r} needs the exact terms in the first stage. Leave out "
                "first_stage='instruments'."
            )
        return method
