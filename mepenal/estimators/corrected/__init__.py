"""Corrected least squares, and the corrected, conditional and semiparametric scores."""
