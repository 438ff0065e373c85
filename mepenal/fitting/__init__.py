"""The one route from a design and an estimator to an estimate."""
