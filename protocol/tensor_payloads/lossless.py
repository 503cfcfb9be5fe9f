"""Lossless coding of a flat tensor as one deflate stream.

A tensor with few distinct values is encoded as a table of values and one index per entry. Any other
is byte-shuffled, optionally after XOR with the receiver's copy.
"""

import math
import zlib
from collections.abc import Iterator

import numpy as np

from fedgap.protocol.arrays import Array
from fedgap.protocol.tensor_payloads.tensors import TensorHeader, iter_spans

_BYTES, _DIFFERENCE, _INDEXED = range(3)  # the stream's first byte
_READ_CHUNK_BYTES = 1 << 16  # per zlib call, since zlib copies all input after the stream's end


def find_distinct_values(tensor: Array, max_count: int) -> Array | None:
    """Return the distinct values of `tensor`, or None.

    There must be at most `max_count`, and they must either repeat 4 times on average or be only 0
    and 1.
    """
    if tensor.dtype.kind not in "biuf" or tensor.itemsize > 8 or not tensor.size:
        return None
    words = _get_word_view(tensor)
    distinct_words = words[:0]
    for span in (slice(2 * max_count), *iter_spans(tensor.size)):
        if len(distinct_words := np.union1d(distinct_words, words[span])) > max_count:
            return None
    values = distinct_words.view(tensor.dtype)
    return values if 4 * len(values) <= tensor.size or np.isin(values, (0, 1)).all() else None


def compress_tensor(
    tensor: Array, base: Array | None = None, max_bytes: float = math.inf
) -> bytes | None:
    """Return the shortest encoding, or None if it exceeds `max_bytes`. The receiver has `base`."""
    if (values := find_distinct_values(tensor, 256)) is not None:
        encodings = [_iter_indexed_chunks(tensor, values)]
    else:
        encodings = [_iter_shuffled_chunks(tensor, None)]
    if base is not None and base.dtype == tensor.dtype:
        encodings.append(_iter_shuffled_chunks(tensor, base))
    streams = (_compress_chunks(encoding, tensor.size, max_bytes) for encoding in encodings)
    return min(filter(None, streams), key=len, default=None)


def measure_stream_length(payload: memoryview) -> int:
    """Return the length in bytes of the deflate stream at the start of `payload`."""
    inflater, offset = zlib.decompressobj(wbits=-15), 0
    while not inflater.eof:
        if not (chunk := payload[offset : offset + _READ_CHUNK_BYTES]):
            raise zlib.error("a tensor's deflate stream is truncated")
        inflater.decompress(chunk)
        offset += len(chunk)
    return offset - len(inflater.unused_data)


def decompress_tensor(spec: TensorHeader, stream: memoryview, base: Array | None) -> Array:
    """Return the flat tensor that `compress_tensor` encoded as `stream`."""
    data = np.frombuffer(zlib.decompress(stream, wbits=-15), np.uint8)
    tensor, width = np.empty(spec.size, spec.dtype), spec.dtype.itemsize
    if data[0] == _INDEXED:
        end = 2 + (int(data[1]) + 1) * width
        values, indices = data[2:end].view(spec.dtype), data[end:]
        if len(values) <= 2:  # a single value has no indices; unpackbits pads with zeros
            indices = np.unpackbits(np.append(indices, np.uint8(0)), count=spec.size)
        for span in iter_spans(spec.size):
            tensor[span] = values[indices[span]]
        return tensor
    for span in iter_spans(spec.size):
        _get_byte_view(tensor)[span] = (
            data[1:][span.start * width : span.stop * width].reshape(width, -1).T
        )
        if data[0] == _DIFFERENCE and base is not None:
            _get_byte_view(tensor)[span] ^= _get_byte_view(base)[span]
    return tensor


def _iter_indexed_chunks(tensor: Array, values: Array) -> Iterator[tuple[int, bytes]]:
    yield 0, bytes([_INDEXED, len(values) - 1]) + values.tobytes()
    for span in iter_spans(tensor.size if len(values) > 1 else 0):
        indices = np.searchsorted(_get_word_view(values), _get_word_view(tensor)[span]).astype(
            np.uint8
        )
        yield span.stop, (np.packbits(indices) if len(values) == 2 else indices).tobytes()


def _iter_shuffled_chunks(tensor: Array, base: Array | None) -> Iterator[tuple[int, bytes]]:
    yield 0, bytes([_BYTES if base is None else _DIFFERENCE])
    for span in iter_spans(tensor.size):
        rows = _get_byte_view(tensor)[span]
        yield span.stop, (rows if base is None else rows ^ _get_byte_view(base)[span]).T.tobytes()


def _compress_chunks(
    chunks: Iterator[tuple[int, bytes]], size: int, max_bytes: float
) -> bytes | None:
    """Deflate (cumulative value count, bytes) chunks. Return None early if `max_bytes` is too low."""
    deflater, stream = zlib.compressobj(wbits=-15), bytearray()
    for value_count, chunk in chunks:
        stream += deflater.compress(chunk)
        if value_count and len(stream) > max_bytes * min(1, 2 * value_count / size):
            return None
    stream += deflater.flush()
    return bytes(stream) if len(stream) <= max_bytes else None


def _get_word_view(tensor: Array) -> Array:
    return tensor.view(f"u{tensor.itemsize}")


def _get_byte_view(tensor: Array) -> Array:
    return tensor.view(np.uint8).reshape(-1, tensor.itemsize)
