"""Modes of `auto` for sparse and heavy-tailed vectors, which skip the rotation."""
