"""The server side of a user's Flower app: a Grid wrapper that encodes and logs its messages."""
