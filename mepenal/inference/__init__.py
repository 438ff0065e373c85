"""What follows a fit: diagnostics, Anderson-Rubin, the bootstrap, debiasing, sensitivity."""
