"""The instrumental-variable estimator for binary, count and gamma outcomes."""

from mepenal.models.nonlinear.fit import estimate

__all__ = ["estimate"]
