"""Penalised regression when covariates are measured with error."""

from mepenal import criteria, datasets, errors, exceptions, penalties, tweedie
from mepenal.models.known.calibration import Calibration
from mepenal.models.known.corrected import CorrectedGLM
from mepenal.models.known.laplace.local_polynomial import LocalPolynomial
from mepenal.models.known.laplace.moments import ModifiedMoments
from mepenal.models.known.quantile import OrthogonalQuantile
from mepenal.models.known.simex import SIMEX
from mepenal.models.penalized_glm import PenalizedGLM
from mepenal.models.riv import RIV
from mepenal.report.compare import compare
from mepenal.report.results import Results
from mepenal.report.storage import load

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
    "tweedie",
]
