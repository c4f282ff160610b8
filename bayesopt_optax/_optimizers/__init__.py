"""The optimizers: their states, Hessian estimators and updates of the mean."""
