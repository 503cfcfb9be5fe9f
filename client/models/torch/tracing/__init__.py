"""Tracing of a module's forward pass into a program for the graph kernels."""
