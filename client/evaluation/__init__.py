"""Evaluates the clients' models at checkpoints, for the log."""
