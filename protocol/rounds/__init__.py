"""The round protocol: messages, channels, the participation schedule and bit accounting."""
