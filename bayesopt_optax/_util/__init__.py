"""Argument checks, and helpers for pytrees, dtypes and devices."""
