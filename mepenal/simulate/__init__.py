"""Simulation designs, metrics and the Monte Carlo runner."""

from mepenal.simulate.designs import DESIGNS, DependentError, design
from mepenal.simulate.draw import Draw
from mepenal.simulate.estimators import error_free, naive, riv
from mepenal.simulate.measurement import MeasurementError
from mepenal.simulate.metrics import Fits, table
from mepenal.simulate.runner import replicate, run

__all__ = [
    "DESIGNS",
    "DependentError",
    "Draw",
    "Fits",
    "MeasurementError",
    "design",
    "error_free",
    "naive",
    "replicate",
    "riv",
    "run",
    "table",
]
