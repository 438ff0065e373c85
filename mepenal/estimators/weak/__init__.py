"""Estimates and intervals that hold with weak, many or selected instruments."""
