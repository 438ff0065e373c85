"""Validation samples, and categories that are misclassified."""
