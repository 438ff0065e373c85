"""Penalised regression when covariates are measured with error."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mepenal import criteria, datasets, errors, exceptions, penalties
from mepenal.formula.survival import Surv
from mepenal.models.penalized_glm import PenalizedGLM
from mepenal.models.riv import RIV
from mepenal.report.results import Results, load

if TYPE_CHECKING:
    from mepenal import simulate, tweedie
    from mepenal.models.calibration import Calibration
    from mepenal.models.corrected import CorrectedGLM
    from mepenal.models.local_polynomial import LocalPolynomial
    from mepenal.models.modified_moments import ModifiedMoments
    from mepenal.models.quantile import OrthogonalQuantile
    from mepenal.models.simex import SIMEX
    from mepenal.report.comparison import compare
    from mepenal.report.pooling import pool

__version__ = "0.2.0"

__all__ = [
    "RIV",
    "SIMEX",
    "Calibration",
    "CorrectedGLM",
    "LocalPolynomial",
    "ModifiedMoments",
    "OrthogonalQuantile",
    "PenalizedGLM",
    "Results",
    "Surv",
    "compare",
    "criteria",
    "datasets",
    "errors",
    "exceptions",
    "load",
    "penalties",
    "pool",
    "simulate",
    "tweedie",
]

# These load on first use, which spares a script that needs none of them their time and memory.
_MODULES = {
    "SIMEX": "models.simex",
    "Calibration": "models.calibration",
    "CorrectedGLM": "models.corrected",
    "LocalPolynomial": "models.local_polynomial",
    "ModifiedMoments": "models.modified_moments",
    "OrthogonalQuantile": "models.quantile",
    "compare": "report.comparison",
    "pool": "report.pooling",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(import_module(f"mepenal.{_MODULES[name]}"), name)
    if name in __all__:
        return import_module(f"mepenal.{name}")
    raise AttributeError(f"module 'mepenal' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
