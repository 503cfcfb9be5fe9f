"""The run directory of a Flower app: one federation, with rounds and clients not known in advance.

The messages table is appended in parts, each named by its number and checksum. The manifest counts
the parts and chains their checksums, so the directory is consistent after every exchange.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from fedgap.protocol.config.preamble import Direction
from fedgap.protocol.config.study import LinkTable
from fedgap.protocol.log.block_tables import build_message_table
from fedgap.protocol.log.manifest import ManifestFile
from fedgap.protocol.rounds.blocks import Block
from fedgap.protocol.rounds.messages import Messages

MESSAGES_DIRECTORY = "messages"
INEXACT_PREFIX = (
    "fedgap.inexact/"  # in `AppLogEntry.numbers`, prefixes the key of an inexact constant
)
MAX_LISTED_NAMES = 5  # maximum number of names in a log entry or a warning
# Key in `AppLogEntry.numbers`: the number of quantized values, if not all were quantized.
QUANTIZED_COUNT = "fedgap.quantized"
_METADATA_ALLOWANCE_BITS = 8 * 4096  # enough for any app's header, metrics and configs

MessageStatus = Literal["ok", "error", "lost state"]


class AppManifest(ManifestFile):
    """An app's link settings, and the number and digest of its log's parts."""

    app: Literal["flower"] = "flower"
    name: str
    seed: int
    uplink: LinkTable
    downlink: LinkTable
    versions: dict[str, str]
    clients: list[str] = []  # [client] the name of each node; see `NodeNameTracker`
    parts: int = 0
    digest: str = ""  # see `extend_digest`

    def get_link(self, direction: Direction) -> LinkTable:
        """Return the settings of the link in `direction`."""
        return self.uplink if direction == "up" else self.downlink

    def has_oversized_metadata(self, entry: AppLogEntry, parameter_count: int) -> bool:
        """Return whether the metadata of `entry` exceeds the budget of `parameter_count` values."""
        budget = self.get_link(entry.direction).compute_uniform_budget(parameter_count)
        return budget is not None and entry.beside_bits > max(budget, _METADATA_ALLOWANCE_BITS)


class AppLogEntry(NamedTuple):
    """A row of the messages table, without its payload. The fields are column names."""

    round: int
    direction: Direction
    client: int
    message: int  # the server's messages are numbered from 1, and a reply has its message's number
    kind: str  # Flower's message type
    status: MessageStatus
    parameters: int  # number of values in its arrays
    beside_bits: int  # bits outside the payload: header, metrics and configs
    numbers: dict[str, float]  # its scalar metrics and configs
    bits: int = 0  # of its payload; these three are filled in when the log is read
    fingerprint: int = 0
    name: str = ""  # the client's name

    @property
    def action(self) -> str:
        """The first component of `kind`: "train" for "train.finetune"."""
        return self.kind.partition(".")[0]


_APP_COLUMNS = {
    "message": pa.int64(),
    "kind": pa.string(),
    "status": pa.string(),
    "parameters": pa.int64(),
    "beside_bits": pa.int64(),
    "numbers": pa.map_(pa.string(), pa.float64()),
}


def to_messages(entry: AppLogEntry, payload: bytes) -> Messages:
    """Return the message as a batch of one, in a study's representation."""
    client, federation, bits = np.array([[entry.client], [0], [8 * len(payload)]])
    return Messages(client, federation, bits, np.frombuffer(payload, np.uint8))


def build_message_row(entry: AppLogEntry, payload: bytes, store_payload: bool) -> pa.Table:
    """Return a one-row table: the columns of a study's messages table, then the app's columns."""
    messages = to_messages(entry, payload)
    table = build_message_table(
        Block(0, 1, 1), entry.round, entry.direction, messages, int(store_payload)
    )
    for name, column_type in _APP_COLUMNS.items():
        table = table.append_column(name, pa.array([getattr(entry, name)], column_type))
    return table


def describe_inexact_tensors(keys: Iterable[str]) -> str:
    """Return a warning that the tensors with these `keys` reached clients inexactly."""
    return (
        "Some constants or running statistics did not fit the budget, so clients had only an "
        f"approximation of them: {', '.join(map(repr, list(keys)[:MAX_LISTED_NAMES]))}."
    )


def get_part_path(run_directory: Path, part_number: int, checksum: str) -> Path:
    """Return the path of one part of the messages table."""
    return run_directory / MESSAGES_DIRECTORY / f"{part_number:08d}-{checksum}.parquet"


def extend_digest(digest: str, checksum: str) -> str:
    """Return the log's digest after appending a part with `checksum`."""
    return hashlib.sha256(f"{digest}/{checksum}".encode()).hexdigest()
