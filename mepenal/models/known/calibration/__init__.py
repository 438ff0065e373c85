"""Regression calibration: first the true values given the readings, then the outcome."""

from mepenal.models.known.calibration.model import Calibration

__all__ = ["Calibration"]
