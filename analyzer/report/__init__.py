"""The report's document model and its renderers: JSON, CSV, terminal, HTML and LaTeX."""
