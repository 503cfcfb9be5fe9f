"""This process's registry of in-memory tables, each named `memory:<checksum>`."""

import re

from fedgap.protocol.errors import InputError

MEMORY_TABLE_PATTERN = re.compile(r"memory:[0-9a-f]{16}")
MEMORY_TABLES: dict[str, bytes] = {}  # Parquet bytes, by name


def is_memory_table(name: str) -> bool:
    """Return whether `name`, from data.path, refers to an in-memory table and not to a file."""
    return MEMORY_TABLE_PATTERN.fullmatch(name) is not None


def get_memory_table(name: str) -> bytes:
    """Return the Parquet bytes of the in-memory table `name`.

    Raises:
        InputError: The table is not registered in this process.
    """
    if name not in MEMORY_TABLES:
        raise InputError(
            f"data.path: {name} was a table in the memory of another Python process, and fedgap "
            'keeps no copy. Give it again, as in fedgap.run(study, settings={"data.path": frame}).'
        )
    return MEMORY_TABLES[name]
