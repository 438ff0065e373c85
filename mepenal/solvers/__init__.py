"""Minimisers and root finders."""
