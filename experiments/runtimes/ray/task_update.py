"""The updates that a Ray task streams to the driver, and the chunking of files for transfer."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fedgap.protocol.rounds.messages import BlockFailure

CHUNK_BYTES = 8 << 20

FileChunk = tuple[str, bytes]  # A file's relative path, and its next bytes.


def read_file_chunks(name: str, path: Path) -> Iterator[FileChunk]:
    """Yield the file at `path` as one or more chunks of at most `CHUNK_BYTES`, labeled `name`."""
    with path.open("rb") as file:
        yield name, file.read(CHUNK_BYTES)
        while content := file.read(CHUNK_BYTES):
            yield name, content


@dataclass
class TaskUpdate:
    """What a task has produced since its previous update.

    Attributes:
        chunks: Log data, if the node cannot write to the staging directory.
        finished: For each finished job, its index in the task, and its block directory's name or
            its failure.
        seconds: The durations of finished jobs, by index.
        progress: The work done in the unfinished block, in federations.
        is_last: Whether the task has ended.
    """

    chunks: list[FileChunk] = field(default_factory=list)
    finished: list[tuple[int, str | BlockFailure]] = field(default_factory=list)
    seconds: dict[int, float] = field(default_factory=dict)
    progress: float = 0
    is_last: bool = False
