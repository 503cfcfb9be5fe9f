"""Kernels for the built-in models: the mean, least squares and dense ReLU networks."""
