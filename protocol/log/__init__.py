"""The run directory: its manifest, Parquet tables and checksums."""
