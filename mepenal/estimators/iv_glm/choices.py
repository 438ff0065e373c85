"""Which estimator the user asked for."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mepenal.criteria import CV
from mepenal.design.design import Design
from mepenal.estimators.iv_glm.alternation import Iterate, Method
from mepenal.estimators.iv_glm.control import ControlFunction
from mepenal.estimators.iv_glm.iterated import Iterated
from mepenal.estimators.iv_glm.latent import Integrator, NonNormal, Shape
from mepenal.estimators.iv_glm.likelihood import Likelihood
from mepenal.estimators.iv_glm.problem import LatentProblem, StageRows
from mepenal.estimators.iv_glm.weighted_moments import Objective
from mepenal.exceptions import FormulaError
from mepenal.linalg.arrays import Floats
from mepenal.outcomes.families import Family
from mepenal.selection.options import Options

_CHOICES = {
    "weighting": ("iterated", "identity", "two-step"),
    "method": ("moments", "likelihood", "control_function"),
}


@dataclass(frozen=True)
class Choices:
    """The model's and the fit's choices, checked.

    Attributes
    ----------
    family : Family
        The outcome's distribution.
    mode : str
        What the first stage holds.
    shape : Shape or None
        The latent error's, if not normal.
    weighting : str
        How the moments are weighted.
    name : str
        The method: those moments, the likelihood or the control function.
    seed : int
        For importance sampling.
    """

    family: Family
    mode: str
    shape: Shape | None
    weighting: str
    name: str
    seed: int

    @classmethod
    def of(
        cls, design: Design, options: Options, family: Family, mode: str, latent: Any
    ) -> Choices:
        """Refuse what makes no sense, with the reason."""
        if (reason := design.mismeasured.nonlinear) and design.mismeasured.recipe is None:
            raise FormulaError(
                f"RIV cannot fit this {family.name} model: {reason.rstrip('.')}. Outside the "
                "Gaussian family, each mismeasured term must be one continuous variable in one "
                "form, alone or times exact covariates. A square or a spline is possible if no "
                "other variable is mismeasured."
            )
        for name, choices in _CHOICES.items():
            if (value := options.settings[name]) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}; not {value!r}.")
        shape = None if latent is None else Shape.of(latent, family)
        weighting = options.settings["weighting"]
        name = options.settings["method"]
        if name != "moments" and weighting != "iterated":
            raise ValueError(f"method={name!r} has no moments to weight. Leave out weighting=.")
        if name != "moments" and shape is not None:
            takes = "as normal" if name == "likelihood" else "from the first stage's residuals"
            raise ValueError(
                f"method={name!r} takes the latent error {takes}. Leave out one or the other."
            )
        if name == "control_function" and not options.refit:
            raise ValueError(
                "method='control_function' reports the unpenalised fit of the selected terms. "
                "Use a penalty that selects, and leave out refit=False."
            )
        if name != "moments" or shape or weighting != "iterated":
            reason = "The method, weighting or latent error is not the default"
            options.sampling(design).require_robust(reason)
        if weighting != "iterated" and isinstance(options.criterion, CV):
            raise ValueError(
                f"Cross-validation compares deviances, and weighting={weighting!r} has none. "
                "Use criterion='bic', or the default weighting."
            )
        return cls(family, mode, shape, weighting, name, options.seed)

    @property
    def controls(self) -> bool:
        """Whether the method is the control function."""
        return self.name == "control_function"

    @property
    def facts(self) -> dict[str, str]:
        """The lines for the head of the summary."""
        if self.controls:
            return {"Method": "control function"}
        method = f"moments, {self.weighting} weights" if self.name == "moments" else self.name
        return {
            "Method": method,
            "Latent error": "normal" if self.shape is None else self.shape.name,
        }

    def method(self, problem: LatentProblem) -> Method:
        """Return the estimator that alternates. The thesis's objective starts from its solution."""
        if self.controls:
            return ControlFunction(problem)
        if self.name == "likelihood":
            return Likelihood(problem)
        if self.shape is None:
            return Iterated(problem)
        return NonNormal(problem, self.shape, np.random.default_rng(self.seed))

    def objective(
        self, method: Method, default: Iterate, stage: StageRows, weight: Floats | None = None
    ) -> Objective:
        """Return the thesis's objective, with the weights of its last step unless given."""
        assert isinstance(method, Iterated)
        integrators = [method.integrator] if isinstance(method, NonNormal) else []
        if self.shape is not None and integrators[0].sampled:
            rng = np.random.default_rng([self.seed, 1])
            integrators.append(Integrator(method.problem, self.shape, rng))
        objective = Objective(method, default, stage.measured, stage.scale, integrators)
        if weight is not None:
            objective.weight = weight
        elif self.weighting == "two-step":
            objective.reweight(objective.solve(objective.start))
        return objective
