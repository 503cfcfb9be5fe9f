"""The server: aggregators, the round loop and the log writer."""
