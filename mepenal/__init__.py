"""Penalised regression when covariates are measured with error."""

from mepenal import criteria, datasets, exceptions, penalties
from mepenal.models.penalized_glm import PenalizedGLM
from mepenal.models.riv import RIV

__version__ = "0.1.0"

__all__ = ["RIV", "PenalizedGLM", "criteria", "datasets", "exceptions", "penalties"]
