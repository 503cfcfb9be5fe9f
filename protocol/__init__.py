"""What both ends agree on: the study, the preamble, budgets, codecs, keys and the log format."""
