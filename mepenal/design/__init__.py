"""A model's data as clean numbers, built from a formula, arrays or Dask."""
