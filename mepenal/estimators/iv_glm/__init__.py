"""Instruments for binary, count and gamma outcomes."""
