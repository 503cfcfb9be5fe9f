"""Runs a node's clients through the rounds of a block."""
