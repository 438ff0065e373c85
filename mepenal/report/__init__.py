"""Results and their presentation: summaries, tables, plots and saved files."""
