"""Outcome distributions and their losses."""
