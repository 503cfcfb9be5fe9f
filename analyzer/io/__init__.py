"""Reads and verifies run directories."""
