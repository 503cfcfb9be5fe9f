"""The server's side of a study on Flower: the ServerApp, its node pool and its pipeline."""
