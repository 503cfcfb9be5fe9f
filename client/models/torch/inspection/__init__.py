"""Inspection of a user's module and loss before training."""
