"""The post-hoc Laplace approximation of a trained model, and its evidence."""
