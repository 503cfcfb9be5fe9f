"""`analyze`, `verify` and `show` for the run directory of a user's Flower app."""
