"""The mode of `auto` that encodes a network's matrices as low-rank factors."""
