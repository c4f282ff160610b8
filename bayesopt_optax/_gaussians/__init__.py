"""Covariance structures and priors. No other package depends on which structure is in use."""
