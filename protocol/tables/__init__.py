"""The reader of users' tables. It imports pyarrow, so import it only where a table is read."""

from fedgap.protocol.tables.table import CategoricalColumn, InputTable, read_table

__all__ = ["CategoricalColumn", "InputTable", "read_table"]
