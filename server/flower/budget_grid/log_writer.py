"""The log writer of an app's run directory."""

from pathlib import Path

import pyarrow as pa

from fedgap.protocol.errors import InputError
from fedgap.protocol.log.app_log import (
    MESSAGES_DIRECTORY,
    AppLogEntry,
    AppManifest,
    build_message_row,
    extend_digest,
    get_part_path,
)
from fedgap.protocol.log.block_tables import write_table
from fedgap.protocol.log.manifest import (
    compute_file_checksum,
    create_private_directory,
    translate_directory_errors,
)

_PART_BYTES = 2 << 20


class AppLogWriter:
    """Creates `output_directory` with owner-only access. Callers may edit `client_names`."""

    def __init__(self, output_directory: Path, manifest: AppManifest, store_payloads: bool) -> None:
        with translate_directory_errors(output_directory):
            if output_directory.exists() and any(output_directory.iterdir()):
                raise InputError(
                    f"{output_directory} is not empty, and an app cannot be resumed. "
                    'Choose another directory, such as "runs/{run_id}".'
                )
            create_private_directory(output_directory)
            (output_directory / MESSAGES_DIRECTORY).mkdir()
        manifest.write(output_directory)
        self._root, self._manifest, self._store_payloads = (
            output_directory,
            manifest,
            store_payloads,
        )
        self._buffered_rows: list[pa.Table] = []
        self._buffered_bytes = 0
        self.client_names: list[str] = []

    def append_entry(self, entry: AppLogEntry, payload: bytes) -> None:
        """Buffer one message, and flush if the buffer is full."""
        self._buffered_rows.append(build_message_row(entry, payload, self._store_payloads))
        self._buffered_bytes += len(payload) + 2000  # approximate overhead of a one-row table
        if self._buffered_bytes >= _PART_BYTES:
            self.flush_part()

    def flush_part(self) -> None:
        """Write the buffered messages as a new part, and update the manifest."""
        if not self._buffered_rows:
            return
        temporary_path, part_number = self._root / ".part.draft", self._manifest.parts + 1
        write_table(temporary_path, pa.concat_tables(self._buffered_rows))
        checksum = compute_file_checksum(temporary_path)
        temporary_path.rename(get_part_path(self._root, part_number, checksum))
        digest = extend_digest(self._manifest.digest, checksum)
        changes = {"parts": part_number, "digest": digest, "clients": self.client_names}
        self._manifest = self._manifest.model_copy(update=changes)
        self._buffered_rows, self._buffered_bytes = [], 0
        self._manifest.write(self._root)
