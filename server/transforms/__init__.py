"""Server-side transforms of a round's updates and of the aggregated step."""
