"""The reader of an app's run directory. All checksums are verified before any part is used."""

import re
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path

import numpy as np

from fedgap.protocol.arrays import Array
from fedgap.protocol.errors import DamageError
from fedgap.protocol.log.app_log import (
    MESSAGES_DIRECTORY,
    AppLogEntry,
    AppManifest,
    extend_digest,
    get_part_path,
)
from fedgap.protocol.log.block_tables import DIRECTIONS, read_table
from fedgap.protocol.log.manifest import (
    MANIFEST_FILE,
    compute_file_checksum,
    translate_directory_errors,
)
from fedgap.protocol.tensor_payloads.node_names import NodeNameTracker


def get_natural_sort_key(label: str | int) -> tuple[int, str]:
    """Return a sort key that orders "9" before "10"."""
    return len(str(label)), str(label)


def is_app_directory(run_directory: str | PathLike[str]) -> bool:
    """Return whether `run_directory` is an app's. A study stores its messages in subdirectories."""
    with translate_directory_errors(root := Path(run_directory)):
        is_study = any((root / name).exists() for name in ("seal.json", "cells"))
        return (root / MESSAGES_DIRECTORY).is_dir() and not is_study


class AppRun:
    """A snapshot of an app's run directory. The app may still be running.

    Raises:
        DamageError: A part of the messages table is missing, or does not match its checksum.
    """

    def __init__(self, run_directory: str | PathLike[str]) -> None:
        self.root = Path(run_directory)
        self.manifest = AppManifest.read(self.root)
        self.part_paths = self._verify_parts()
        self._names_by_node = list(self.manifest.clients)  # by node index
        entries = [entry for _, entry, _ in self.read_messages(load_payloads=False)]
        self.node_names = self._rename_duplicates(entries)
        self.entries = [entry._replace(name=self._names_by_node[entry.client]) for entry in entries]
        self.client_names = sorted(set(self._names_by_node), key=get_natural_sort_key)
        self.round_count = max((entry.round for entry in self.entries), default=0)
        self.parameter_count = max((entry.parameters for entry in self.entries), default=0)

    def read_messages(
        self, load_payloads: bool = True
    ) -> Iterator[tuple[Path, AppLogEntry, bytes | None]]:
        """Yield (part path, entry, stored payload or None) in the server's processing order."""
        columns = [name for name in AppLogEntry._fields if name != "name"] + [
            "payload"
        ] * load_payloads
        for part in self.part_paths:
            for row in read_table(part, columns).to_pylist(maps_as_pydicts="strict"):
                payload = row.pop("payload", None)
                yield part, AppLogEntry(**row, name=self._names_by_node[row["client"]]), payload

    def sum_bits(self, entries: Sequence[AppLogEntry], names: Sequence[str]) -> Array:
        """Return the bits of `entries` as [payload or metadata, direction, round, client]."""
        sums = np.zeros((2, 2, self.round_count, len(names)), np.int64)
        client_indices = {name: index for index, name in enumerate(names)}
        for entry in entries:
            direction_index, client = DIRECTIONS.index(entry.direction), client_indices[entry.name]
            sums[:, direction_index, entry.round - 1, client] += entry.bits, entry.beside_bits
        return sums

    def describe_oversized_metadata(self) -> str:
        """Return a note on messages whose metadata exceeds the model's budget, or "" if none does."""
        oversized_bits = [
            entry.beside_bits
            for entry in self.entries
            if self.manifest.has_oversized_metadata(entry, self.parameter_count)
        ]
        return (
            f"Messages with more bits beside the model than its whole budget: {len(oversized_bits):,}, with "
            f"up to {max(oversized_bits, default=0):,}. Metrics and configs are counted, but not capped."
        ) * bool(oversized_bits)

    def _rename_duplicates(self, entries: Sequence[AppLogEntry]) -> NodeNameTracker:
        """Append "#1", "#2" and so on to the client names of distinct nodes that share one."""
        node_names, message_count = NodeNameTracker(), 0
        for entry in entries:
            if entry.direction == "down":
                message_count = entry.message
            elif entry.status == "ok":
                node_names.add_reply(entry, entry.name, message_count)
        for name in node_names.duplicates:
            for number, index in enumerate(sorted(node_names.last_replies[name]), 1):
                self._names_by_node[index] = f"{name}#{number}"
        return node_names

    def _verify_parts(self) -> list[Path]:
        file_names = " ".join(path.name for path in (self.root / MESSAGES_DIRECTORY).iterdir())
        checksums = {
            int(digits): checksum
            for digits, checksum in re.findall(r"\b(\d{8})-(\w{32})\.parquet", file_names)
        }
        parts, digest = [], ""
        for part_number in range(1, self.manifest.parts + 1):
            if part_number not in checksums:
                raise DamageError(f"{get_part_path(self.root, part_number, '*')} is missing.")
            parts.append(get_part_path(self.root, part_number, checksums[part_number]))
            if (
                not parts[-1].is_file()
                or compute_file_checksum(parts[-1]) != checksums[part_number]
            ):
                raise DamageError(f"{parts[-1]} is damaged: it does not match its checksum.")
            digest = extend_digest(digest, checksums[part_number])
        if digest != self.manifest.digest:
            raise DamageError(
                f"{self.root / MESSAGES_DIRECTORY} holds other parts than {MANIFEST_FILE} recorded."
            )
        return parts
