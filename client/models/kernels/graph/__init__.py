"""Kernels that run any network of common layers, represented as a list of operations."""
