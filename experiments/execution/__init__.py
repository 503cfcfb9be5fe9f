"""Running a plan into a run directory, and resuming it."""
