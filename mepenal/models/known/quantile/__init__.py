"""Quantile regression on orthogonal residuals."""

from mepenal.models.known.quantile.model import OrthogonalQuantile

__all__ = ["OrthogonalQuantile"]
