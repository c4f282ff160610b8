"""Predictions from a posterior, by sampling or through the linearized model."""
