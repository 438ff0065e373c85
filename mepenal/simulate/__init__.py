"""Simulation designs, metrics and the Monte Carlo runner."""
