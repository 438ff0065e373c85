"""From estimating equations and a sampling design to a covariance."""
