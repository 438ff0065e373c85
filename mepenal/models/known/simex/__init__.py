"""Simulation and extrapolation: refit with more error, and follow the trend back to none."""

from mepenal.models.known.simex.model import SIMEX

__all__ = ["SIMEX"]
