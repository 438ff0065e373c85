"""Each estimator's own mathematics."""
