"""Computes results and reports from logs. This package imports no torch, flwr or ray."""
