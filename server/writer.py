"""Writes a block's log to a staging directory, which joins the run only once it is complete."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedgap.protocol.arrays import Array
from fedgap.protocol.config.cell import ResolvedConfig
from fedgap.protocol.config.preamble import Direction
from fedgap.protocol.errors import DamageError
from fedgap.protocol.log import block_checksums, block_tables
from fedgap.protocol.log.fingerprints import compute_fingerprints
from fedgap.protocol.log.row_tables import EXAMPLE_METADATA, Columns
from fedgap.protocol.rounds.blocks import Block
from fedgap.protocol.rounds.ledger import Ledger
from fedgap.protocol.rounds.messages import BROADCAST, ClientReport, Messages
from fedgap.protocol.rounds.transcripts import TranscriptDigests

_ROW_GROUP_BYTES = 2 << 20
_MESSAGE_OVERHEAD_BYTES = 48  # the columns of a message's row other than its payload


class BlockWriter:
    """Streams one block's messages, then its report, to a new directory in `staging_directory`."""

    def __init__(self, staging_directory: Path, cell: ResolvedConfig, block: Block) -> None:
        self.directory = Path(tempfile.mkdtemp(dir=staging_directory))
        self._cell, self._block = cell, block
        self._ledger = Ledger(cell.preamble)
        self._scored_clients = cell.preamble.get_scored_clients()
        self._transcripts = TranscriptDigests(self._scored_clients, block.federation_count)
        self._buffered_tables: list[pa.Table] = []
        self._buffered_bytes = 0
        # The suffix keeps an incomplete file out of users' globs for *.parquet.
        self._temporary_path = self.directory / "messages.draft"
        schema = block_tables.build_message_table(block, 1, "up", Messages(), None).schema
        self._file = block_tables.open_table_writer(self._temporary_path, schema)

    def write_messages(self, round_number: int, direction: Direction, messages: Messages) -> None:
        """Log one round's `messages` in one `direction`."""
        self._ledger.record_messages(round_number, direction, messages)
        self._transcripts.record_messages(messages)
        self._buffered_tables.append(
            block_tables.build_message_table(
                self._block, round_number, direction, messages, self._cell.study.log.payloads
            )
        )
        self._buffered_bytes += len(messages.payloads) + _MESSAGE_OVERHEAD_BYTES * len(messages)
        if self._buffered_bytes >= _ROW_GROUP_BYTES:
            self._flush_messages()

    def finalize_block(self, report: ClientReport, server_columns: Columns) -> Path:
        """Write the remaining tables and the checksums, and return the block's directory.

        Args:
            report: The merged report of all scored clients.
            server_columns: More columns of the reports table, [scored client, federation].

        Raises:
            DamageError: A client's transcript digest differs from the server's.
        """
        for row, _ in np.argwhere(report.transcripts != self._transcripts.digests)[:1]:
            raise DamageError(
                f"client {self._scored_clients[row]} and the server disagree on the digest of "
                "their transcript."
            )
        self._flush_messages()
        self._file.close()
        for name, table in self._build_tables(report, server_columns):
            block_tables.write_table(self.directory / name, table)
        messages_path = self.directory / block_checksums.MESSAGES_FILE
        messages_path.parent.mkdir()
        self._temporary_path.rename(messages_path)
        block_checksums.write_checksums(self.directory, self._cell, self._block)
        return self.directory

    def discard_block(self) -> None:
        """Delete the block's directory."""
        try:
            self._file.close()
        finally:
            shutil.rmtree(self.directory, ignore_errors=True)

    def _build_tables(
        self, report: ClientReport, server_columns: Columns
    ) -> Iterator[tuple[str, pa.Table]]:
        """Yield the file name and the content of every table except the messages."""
        cell, block, clients = self._cell, self._block, self._scored_clients
        shape, fingerprints = report.transcripts.shape, _compute_model_fingerprints(report)
        columns: Columns = {
            "transcript": report.transcripts,
            **report.statistics,
            "member": report.population_indices,
            "progress": report.progress,
            **server_columns,
            "model_fingerprint": np.broadcast_to(fingerprints, shape),
        }
        if cell.preamble.scored:
            unscored_digests = np.broadcast_to(self._transcripts.unscored_digests, shape)
            columns[block_tables.UNSCORED_TRANSCRIPT_COLUMN] = unscored_digests
        yield block_checksums.LEDGER_FILE, block_tables.build_ledger_table(self._ledger)
        yield block_checksums.REPORTS_FILE, block_tables.build_client_table(block, columns, clients)
        risk_table = block_tables.build_risk_table(block, report.risks, cell.checkpoints, clients)
        yield block_checksums.RISKS_FILE, risk_table
        model_owners = np.array([BROADCAST]) if report.shared_model else clients
        model_table = block_tables.build_client_table(block, report.models, model_owners)
        yield block_checksums.MODELS_FILE, model_table
        if row_counts := cell.scored_rows:
            score_table = block_tables.build_score_table(block, report.tables, row_counts)
            yield block_checksums.SCORES_FILE, score_table
            metadata = report.tables[EXAMPLE_METADATA]
            yield block_checksums.ROWS_FILE, block_tables.build_example_table(metadata, row_counts)

    def _flush_messages(self) -> None:
        if self._buffered_tables:
            table = pa.concat_tables(self._buffered_tables)
            self._file.write_table(table, row_group_size=max(len(table), 1))
            self._buffered_tables, self._buffered_bytes = [], 0


def _compute_model_fingerprints(report: ClientReport) -> Array:
    """Return [1 or client, federation] the fingerprints of the final models."""
    content = np.ascontiguousarray(report.models["model"]).view(np.uint8)
    offsets = np.arange(0, content.size + 1, content.shape[-1])
    return compute_fingerprints(content.reshape(-1), offsets).reshape(content.shape[:2])
