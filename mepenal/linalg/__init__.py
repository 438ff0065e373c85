"""Linear algebra on arrays alone, dense or sparse."""
