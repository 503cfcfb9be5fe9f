"""The wire format of an app's Flower records: arrays form one payload; other records are unchanged."""

import io
import json
import zlib
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import metadata
from typing import Any, NamedTuple, Self

import numpy as np
from flwr.app import Array as FlowerArray
from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from numpy.lib import format as npy

from fedgap.protocol.arrays import Array
from fedgap.protocol.config.components import Options
from fedgap.protocol.config.study import LinkTable
from fedgap.protocol.errors import InputError
from fedgap.protocol.jit.source import compute_source_checksum
from fedgap.protocol.tensor_payloads.payloads import PayloadCoder
from fedgap.protocol.tensor_payloads.tensors import TensorHeader

HEADER_RECORD, PAYLOAD_RECORD = ("fedgap", "fedgap.payload")  # record names
_NUMPY_STYPE = "numpy.ndarray"

RecordLayout = dict[str, dict[str, list[Any]]]  # by record and key: [dtype, shape]


class Envelope(NamedTuple):
    """The content that is transmitted in place of an app's message content."""

    header: dict[str, Any]
    payload: bytes = b""
    metadata_records: dict[str, Any] = {}  # the app's metric and config records

    def to_record_dict(self) -> RecordDict:
        """Serialize for Flower. The payload is an array, which Flower chunks and stores once."""
        header = zlib.compress(json.dumps(self.header, separators=(",", ":")).encode(), wbits=-15)
        content = RecordDict(self.metadata_records | {HEADER_RECORD: ConfigRecord({"h": header})})
        if self.payload:
            array = FlowerArray("uint8", (len(self.payload),), "bytes", self.payload)
            content[PAYLOAD_RECORD] = ArrayRecord({"p": array})
        return content

    @classmethod
    def from_record_dict(cls, content: RecordDict) -> Self | None:
        """Deserialize the result of `to_record_dict`. Return None for any other content."""
        header_record: Any = content.config_records.get(HEADER_RECORD)
        if header_record is None or set(content.array_records) - {PAYLOAD_RECORD}:
            return None
        payload = (
            content.array_records[PAYLOAD_RECORD]["p"].data if PAYLOAD_RECORD in content else b""
        )
        return cls(
            json.loads(zlib.decompress(header_record["h"], wbits=-15)),
            payload,
            _filter_metadata_records(content),
        )


def count_metadata_bits(content: RecordDict) -> int:
    """Return the bits of a serialized envelope outside its payload: header and metadata records."""
    header_record: Any = content[HEADER_RECORD]
    record_sizes = (
        len(name.encode()) + len(record.deflate())
        for name, record in _filter_metadata_records(content).items()
    )
    return 8 * (len(header_record["h"]) + sum(record_sizes))


@cache
def get_software_version() -> str:
    """Return the version string that must match at both ends for payloads to decode identically."""
    return f"fedgap {metadata.version('fedgap')} (source {compute_source_checksum()})"


class AppCodecConfig(Options):
    """The settings that a node must receive once before it can decode the server's messages."""

    software: str
    seed: int
    uplink: LinkTable
    downlink: LinkTable
    layout: RecordLayout

    def build_downlink_coder(self, seed_label: str) -> PayloadCoder:
        """Build a message's coder. `seed_label` is "ROUND/TYPE/COUNT", unique for each node."""
        return PayloadCoder(
            list_tensor_specs(self.layout), self.downlink, "down", self.seed, f"{seed_label}/"
        )

    def build_uplink_coder(self, seed_label: str, header: Mapping[str, Any]) -> PayloadCoder:
        """Build a reply's coder. `header` has the client's name, and the layout if it differs."""
        reply_specs = list_tensor_specs(header.get("layout", self.layout))
        return PayloadCoder(
            reply_specs, self.uplink, "up", self.seed, f"{seed_label}/{header['name']}"
        )


def get_tensors(content: RecordDict) -> dict[str, Array]:
    """Return read-only views of the tensors in `content`, named "RECORD_INDEX/KEY".

    Names use the record's index because replies often rename the record.
    """
    # `content.array_records` would make a cycle, keeping the model alive until the next GC.
    records = (value for value in content.values() if isinstance(value, ArrayRecord))
    return {
        f"{record_index}/{key}": get_numpy_view(key, array)
        for record_index, record in enumerate(records)
        for key, array in record.items()
    }


def get_metadata_records(content: RecordDict) -> dict[str, Any]:
    """Return the metric and config records of `content`. Raise InputError if it is an envelope."""
    if HEADER_RECORD in content or PAYLOAD_RECORD in content:
        raise InputError(
            f"A message has a record named {HEADER_RECORD!r} already. Is it wrapped twice?"
        )
    return _filter_metadata_records(content)


def _filter_metadata_records(content: RecordDict) -> dict[str, Any]:
    return {
        name: record
        for name, record in content.items()
        if name != HEADER_RECORD and not isinstance(record, ArrayRecord)
    }


def build_layout(content: RecordDict, tensors: Mapping[str, Array]) -> RecordLayout:
    """Return the dtypes and shapes of `tensors`, under their record names and keys in `content`."""
    return {
        name: {
            key: [(tensor := tensors[f"{record_index}/{key}"]).dtype.str, list(tensor.shape)]
            for key in record
        }
        for record_index, (name, record) in enumerate(content.array_records.items())
    }


def list_tensor_specs(layout: RecordLayout) -> list[TensorHeader]:
    """Return the specs of the tensors in `layout`, in order."""
    return [
        TensorHeader(f"{record_index}/{key}", np.dtype(dtype), tuple(shape))
        for record_index, record in enumerate(layout.values())
        for key, (dtype, shape) in record.items()
    ]


def build_record_dict(
    layout: RecordLayout, arrays: Iterable[FlowerArray], metadata_records: dict[str, Any]
) -> RecordDict:
    """Build a message's content from `arrays`, in the order of `layout`, and `metadata_records`."""
    array_iterator = iter(arrays)
    records = {
        name: ArrayRecord({key: next(array_iterator) for key in keys})
        for name, keys in layout.items()
    }
    return RecordDict(records | metadata_records)


def get_numpy_view(key: str, array: FlowerArray) -> Array:
    """Return the values of `array`, without the copy that `Array.numpy` makes.

    Raises:
        InputError: The array is empty, is not stored as NumPy data, or has an unsupported dtype.
            The message names `key`.
    """
    if array.stype != _NUMPY_STYPE:
        raise InputError(f"The array {key!r} is stored as {array.stype!r}, not as NumPy values.")
    if not array.data:  # Flower's placeholder for an empty list of parameters
        raise InputError(
            f"The array {key!r} has no content. Give the strategy a model to start from."
        )
    file = io.BytesIO(array.data)
    read_header = (
        npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    )
    shape, is_fortran_order, dtype = read_header(file)
    if dtype.kind not in "biufcSU":
        raise InputError(f"The array {key!r} has the type {dtype}, which fedgap cannot send.")
    return np.ndarray(shape, dtype, array.data, file.tell(), order="F" if is_fortran_order else "C")


def to_flower_array(tensor: Array) -> FlowerArray:
    """Convert a contiguous tensor to a Flower array, with one copy."""
    header = io.BytesIO()
    npy.write_array_header_1_0(header, npy.header_data_from_array_1_0(tensor))
    data = b"".join([header.getvalue(), tensor.reshape(-1).view(np.uint8).data])
    return FlowerArray(str(tensor.dtype), tensor.shape, _NUMPY_STYPE, data)
