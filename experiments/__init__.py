"""From a study to its logs: resolving, sweeps, runtimes, replay and enumeration."""
