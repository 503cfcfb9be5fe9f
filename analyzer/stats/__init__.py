"""Estimates, confidence intervals and influence values. Independent of the log format."""
