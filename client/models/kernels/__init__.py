"""The numba engines, and the loss and matrix kernels that they share."""
