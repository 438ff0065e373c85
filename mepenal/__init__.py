"""Penalised regression when covariates are measured with error."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mepenal import criteria, datasets, errors, exceptions, penalties
from mepenal.models.penalized_glm import PenalizedGLM
from mepenal.models.riv import RIV
from mepenal.report.results import Results, load

if TYPE_CHECKING:
    from mepenal import simulate, tweedie
    from mepenal.models.known.calibration import Calibration
    from mepenal.models.known.corrected import CorrectedGLM
    from mepenal.models.known.laplace.local_polynomial import LocalPolynomial
    from mepenal.models.known.laplace.moments import ModifiedMoments
    from mepenal.models.known.quantile import OrthogonalQuantile
    from mepenal.models.known.simex import SIMEX
    from mepenal.report.comparison import compare

__version__ = "0.1.0"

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
    "compare",
    "criteria",
    "datasets",
    "errors",
    "exceptions",
    "load",
    "penalties",
    "simulate",
    "tweedie",
]

# These load on first use, which spares a script that needs none of them their time and memory.
_MODULES = {
    "SIMEX": "models.known.simex",
    "Calibration": "models.known.calibration",
    "CorrectedGLM": "models.known.corrected",
    "LocalPolynomial": "models.known.laplace.local_polynomial",
    "ModifiedMoments": "models.known.laplace.moments",
    "OrthogonalQuantile": "models.known.quantile",
    "compare": "report.comparison",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(import_module(f"mepenal.{_MODULES[name]}"), name)
    if name in __all__:
        return import_module(f"mepenal.{name}")
    raise AttributeError(f"module 'mepenal' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
