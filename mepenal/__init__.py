"""Penalised regression when covariates are measured with error."""

from mepenal import criteria, datasets, errors, exceptions, penalties
from mepenal.models.known.corrected import CorrectedGLM
from mepenal.models.known.quantile import OrthogonalQuantile
from mepenal.models.known.simex import SIMEX
from mepenal.models.penalized_glm import PenalizedGLM
from mepenal.models.riv import RIV

__version__ = "0.1.0"

__all__ = [
    "RIV",
    "SIMEX",
    "CorrectedGLM",
    "OrthogonalQuantile",
    "PenalizedGLM",
    "criteria",
    "datasets",
    "errors",
    "exceptions",
    "penalties",
]
