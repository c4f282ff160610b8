"""Posteriors to save and serve, and the diagnostics of a run."""
