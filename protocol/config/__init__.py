"""Study configuration: its schema, overrides and plug-ins, and the resolved protocol parameters."""
