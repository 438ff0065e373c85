"""Corrected least squares, and the corrected, conditional and semiparametric scores."""

from mepenal.models.known.corrected.model import CorrectedGLM

__all__ = ["CorrectedGLM"]
