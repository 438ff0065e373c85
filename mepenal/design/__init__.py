"""From formulas and data to a `Design`: roles, the row mask, dtypes and re-evaluation."""
