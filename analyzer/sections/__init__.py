"""The sections of an analysis: typed results that render themselves as document blocks."""
