"""Estimators of risks and generalization gaps from a cell's logs."""
