"""The clients: their data, their models and their learning algorithms."""
