"""From a study to a plan: its cells, their preambles and their costs."""
