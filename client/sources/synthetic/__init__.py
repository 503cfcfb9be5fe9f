"""Sources that generate examples from a known distribution."""
