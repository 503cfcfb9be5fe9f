"""The HTTP paths, headers, timeouts and framing that fedgap adds to Flower's API."""

from collections.abc import Iterable, Iterator
from enum import StrEnum

# Request headers.
SECRET_HEADER = "fedgap-secret"
CALLER_HEADER = "fedgap-caller"  # A random ID of the calling process.
OFFSET_HEADER = "fedgap-offset"  # The position of a chunk in its upload, in bytes.
LENGTH_HEADER = "fedgap-length"  # The total size of that upload, in bytes.

# Response headers.
TIME_HEADER = "fedgap-time"  # `time.time()` on the link.
SERVER_IDLE_HEADER = "fedgap-server-silence"  # Seconds since the server's heartbeat was due.
CHALLENGE_HEADER = "www-authenticate"  # Has the value `SECRET_HEADER` if the secret was rejected.

HEARTBEAT_PATH = "/fedgap/beat"
NODES_PATH = "/fedgap/nodes"
END_PATH = "/fedgap/end"
PUSH_PATH = "/fedgap/push"
PULL_PATH = "/fedgap/pull"
HEALTH_PATH = "/health"

RUN_ENDED_STATUS = 410

HEARTBEAT_SECONDS = 1.5  # The interval between heartbeats, and the timeout of a long poll.
CALLER_TIMEOUT_SECONDS = 4 * HEARTBEAT_SECONDS  # After this, a caller counts as disconnected.
_LENGTH_PREFIX_BYTES = 8


class EndReason(StrEnum):
    """The body of a response with `RUN_ENDED_STATUS`."""

    FINISHED = "ended"
    SERVER_TIMEOUT = "abandoned"


def encode_frames(frames: Iterable[bytes]) -> bytes:
    """Concatenate `frames`, each prefixed with its length."""
    return b"".join(
        part for frame in frames for part in (len(frame).to_bytes(_LENGTH_PREFIX_BYTES), frame)
    )


def decode_frames(content: bytes) -> Iterator[bytes]:
    """Yield the frames that `encode_frames` concatenated into `content`."""
    end = 0
    while end < len(content):
        start = end + _LENGTH_PREFIX_BYTES
        end = start + int.from_bytes(content[end:start])
        yield content[start:end]
