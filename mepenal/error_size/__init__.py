"""The covariance of the measurement error, from what the user knows of it."""
