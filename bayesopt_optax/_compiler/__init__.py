"""Workarounds for XLA and JAX. Each states what it gains, and none changes an equation."""
