"""Measures the time of train steps, training interfaces, prediction and `laplace`."""
