"""Estimators that undo a Laplace error exactly, by a differential operator."""
