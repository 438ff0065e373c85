"""Least squares from cross-products, with the rows read one tile at a time."""
