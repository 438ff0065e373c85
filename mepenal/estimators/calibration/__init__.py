"""Regression calibration: first the true values given the readings, then the outcome."""
