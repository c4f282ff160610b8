"""The benchmarks that produce the results in docs/. Run each as `python -m benchmarks.<name>`."""
