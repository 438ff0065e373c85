"""Estimators with instruments."""
