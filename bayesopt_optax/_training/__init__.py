"""From a loss function to a gradient and a state with an updated Hessian estimate."""
