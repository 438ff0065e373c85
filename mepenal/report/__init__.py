"""The results class, with its summaries, predictions, plots and saved files."""
