"""The source `file`: one table with a client column, one file per client, or one to partition."""

from fedgap.client.sources.base import SourceConfig
from fedgap.client.sources.file.options import FileOptions
from fedgap.client.sources.source import Source

__all__ = ["FileSource"]


class FileSource(FileOptions):
    """Each dataset draws every client's training rows from that client's rows of the table."""

    def open(self, config: SourceConfig) -> Source:
        """Read the table. The import is local because the reader loads pyarrow."""
        from fedgap.client.sources.file.source import open_table

        return open_table(self, config)
