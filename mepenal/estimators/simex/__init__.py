"""Simulation and extrapolation: refit with more error, and follow the trend back to none."""
