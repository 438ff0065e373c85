"""The public model classes, which check their arguments and choose an estimator."""
