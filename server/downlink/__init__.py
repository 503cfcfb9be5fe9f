"""The server's downlink encoders: broadcast and unicast."""
