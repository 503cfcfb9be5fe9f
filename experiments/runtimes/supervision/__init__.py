"""Starts, monitors, replaces and stops the child processes of every runtime."""
