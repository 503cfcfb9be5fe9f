"""Serializes requests, responses and errors without pickle: a JSON header, then raw arrays."""

# Arrow IPC is not used because its round trip is slower at a typical round's size: 196 µs against
# 54 µs for 1 kB of payloads, and 388 µs against 70 µs for 300 kB. It is 10% faster at 5 MB.

import json
import math
import re
import traceback
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedgap.protocol import errors
from fedgap.protocol.arrays import Array
from fedgap.protocol.log.row_tables import Columns
from fedgap.protocol.rounds.blocks import Block
from fedgap.protocol.rounds.messages import (
    BlockFailure,
    ClientReport,
    Messages,
    RiskKey,
    RoundRequest,
    RoundResponse,
)

RECORD_NAME = "fedgap"  # the only record of a Flower message

_WORD_BYTES = 8  # the size of the header's length prefix, and the alignment of every array
_ERROR_SUBJECT = "A message between two processes"
_ERROR_CLASSES = {
    name: value
    for name, value in vars(errors).items()
    if isinstance(value, type) and issubclass(value, errors.FedgapError)
}


class RemoteError(RuntimeError):
    """An unexpected exception in another process. The message holds that process's traceback."""


def pack_requests(requests: Sequence[RoundRequest], shards: Sequence[range]) -> bytes:
    """Serialize `requests`, keeping in each only the messages for the clients of its shard."""
    packer = _Packer()
    header = [
        [
            request.cell_index,
            [request.block.start, request.block.stop, request.block.runs],
            request.round_number,
            packer.add_messages(request.downlink.filter_by_recipient(shard)),
        ]
        for request, shard in zip(requests, shards, strict=True)
    ]
    return packer.to_bytes(header)


@errors.wrap_parse_errors(_ERROR_SUBJECT)
def unpack_requests(content: bytes) -> list[RoundRequest]:
    """Invert `pack_requests`. Raise DamageError if `content` is malformed."""
    unpacker = _Unpacker(content)
    return [
        RoundRequest(
            _validate_count(cell_index),
            Block(*map(_validate_count, block)),
            _validate_count(round_number),
            unpacker.read_messages(downlink),
        )
        for cell_index, block, round_number, downlink in unpacker.header
    ]


def pack_responses(responses: Sequence[RoundResponse]) -> bytes:
    """Serialize `responses`."""
    packer = _Packer()
    return packer.to_bytes([packer.add_response(response) for response in responses])


@errors.wrap_parse_errors(_ERROR_SUBJECT)
def unpack_responses(content: bytes) -> list[RoundResponse]:
    """Invert `pack_responses`. Raise DamageError if `content` is malformed."""
    unpacker = _Unpacker(content)
    return [unpacker.read_response(entry) for entry in unpacker.header]


def pack_error(error: Exception, process_name: str) -> bytes:
    """Serialize `error` for `unpack_error`. `process_name` labels the traceback."""
    error = errors.detect_resource_error(error) or error
    class_names = [base.__name__ for base in type(error).__mro__ if base in _ERROR_CLASSES.values()]
    trace = f"In {process_name}:\n\n{''.join(traceback.format_exception(error)).rstrip()}"
    fields: list[str | int]
    if class_names:
        fields = [class_names[0], str(error)]
    elif isinstance(error, RemoteError):
        fields = ["crash", str(error)]
    elif isinstance(error, OSError) and isinstance(error.errno, int):
        fields = ["os", error.errno, str(error.strerror), *getattr(error, "__notes__", [trace])]
    else:
        fields = ["crash", trace]
    return json.dumps(fields).encode()


@errors.wrap_parse_errors(_ERROR_SUBJECT)
def unpack_error(content: bytes) -> Exception:
    """Return a FedgapError in its class, an OSError with its errno, or else a `RemoteError`."""
    kind, *fields = json.loads(content)
    if kind != "os":
        return _ERROR_CLASSES.get(kind, RemoteError)(*fields)
    error = OSError(*fields[:2])
    error.__notes__ = [*map(str, fields[2:])]
    return error


def _validate_count(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"expected a non-negative integer, but got {value!r:.40}")
    return value


class _Packer:
    """Each `add_` method appends arrays to the body, and returns their entry for the header."""

    def __init__(self) -> None:
        self._buffers: list[Any] = []
        self._body_size = 0

    def to_bytes(self, header: Any) -> bytes:
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % _WORD_BYTES)
        return b"".join([len(text).to_bytes(_WORD_BYTES, "little"), text, *self._buffers])

    def add_response(self, response: RoundResponse) -> Any:
        if isinstance(response, BlockFailure):
            return {"failure": response.reason}
        if isinstance(response, Messages):
            return {"messages": self.add_messages(response)}
        return {
            "population_indices": self._add_array(response.population_indices),
            "progress": self._add_array(response.progress),
            "models": self._add_columns(response.models),
            "risks": [[key, self._add_array(risks)] for key, risks in response.risks.items()],
            "statistics": self._add_columns(response.statistics),
            "tables": {name: self._add_columns(table) for name, table in response.tables.items()},
            "transcripts": self._add_array(response.transcripts),
            "shared_model": response.shared_model,
        }

    def add_messages(self, messages: Messages) -> Any:
        arrays: list[Array | None] = [messages.clients, messages.federations, messages.bits]
        arrays += [messages.payloads, messages.probabilities]
        return [self._add_array(array) for array in arrays if array is not None]

    def _add_columns(self, columns: Columns) -> Any:
        return {name: self._add_array(array) for name, array in columns.items()}

    def _add_array(self, array: Array) -> Any:
        offset, padding = self._body_size, -array.nbytes % _WORD_BYTES
        self._buffers += [np.ascontiguousarray(array).reshape(-1).view(np.uint8), bytes(padding)]
        self._body_size += array.nbytes + padding
        return [array.dtype.str, array.shape, offset]


class _Unpacker:
    """Each `read_` method takes an entry of `header`, and inverts its `_Packer` method."""

    def __init__(self, content: bytes) -> None:
        header_end = _WORD_BYTES + int.from_bytes(content[:_WORD_BYTES], "little")
        self.header = json.loads(content[_WORD_BYTES:header_end])
        # A writable copy, because numba would compile its kernels again for read-only arrays.
        self._body = bytearray(memoryview(content)[header_end:])

    def read_response(self, entry: Any) -> RoundResponse:
        if "failure" in entry:
            return BlockFailure(str(entry["failure"]))
        if "messages" in entry:
            return self.read_messages(entry["messages"])
        return ClientReport(
            population_indices=self._read_array(*entry["population_indices"]),
            progress=self._read_array(*entry["progress"]),
            models=self._read_columns(entry["models"]),
            risks={RiskKey(*key): self._read_array(*risks) for key, risks in entry["risks"]},
            statistics=self._read_columns(entry["statistics"]),
            tables={name: self._read_columns(table) for name, table in entry["tables"].items()},
            transcripts=self._read_array(*entry["transcripts"]),
            shared_model=bool(entry["shared_model"]),
        )

    def read_messages(self, entry: Any) -> Messages:
        arrays = [self._read_array(*array) for array in entry]
        messages = Messages(*arrays)
        kinds = "".join(array.dtype.kind * (array.ndim == 1) for array in arrays)
        lengths = {len(array) for array in arrays[:3] + arrays[4:]}
        if kinds != "iiiuf"[: max(len(arrays), 4)] or len(lengths) > 1 or arrays[3].itemsize > 1:
            raise ValueError("the dtypes or shapes of its arrays do not match those of Messages")
        return messages

    def _read_columns(self, entry: Any) -> Columns:
        return {name: self._read_array(*array) for name, array in entry.items()}

    def _read_array(self, dtype: str, shape: list[int], offset: int) -> Any:
        if not re.fullmatch("[<>|][biuf][1248]", dtype):
            raise ValueError(f"expected a numeric dtype, but got {dtype!r:.40}")
        size = math.prod(map(_validate_count, shape))
        return np.frombuffer(self._body, dtype, size, _validate_count(offset)).reshape(shape)
