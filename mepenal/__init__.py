"""Penalised regression when covariates are measured with error."""

__version__ = "0.1.0"
