"""Quantile regression on orthogonal residuals."""
