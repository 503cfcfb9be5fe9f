"""Codes for dense vectors: a random rotation, a norm quantizer and Gaussian quantizers."""
