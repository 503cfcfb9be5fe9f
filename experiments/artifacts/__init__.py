"""Reads a finished run: its models and messages, exports and replay."""
