"""What follows a fit. Each module computes one analysis and holds its result."""
