"""Allocation of a payload's remaining bytes among the tensors that the codec quantizes."""

import json
import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from fedgap.protocol.codecs import Codec, codec
from fedgap.protocol.codecs.low_rank.matrices import Shapes, list_matrix_layouts, should_pass_shapes
from fedgap.protocol.config.preamble import Direction
from fedgap.protocol.config.study import LinkTable
from fedgap.protocol.errors import BudgetError

_MAX_CHUNK_SIZE = 1 << 18  # values per chunk, which bounds the codec's memory
_MIN_CHUNK_BYTES = 2  # with at least 12 bits, a codec accepts any norm


class CodecChunk(NamedTuple):
    """One input vector of the codec: the concatenation of (tensor index, slice) `segments`."""

    codec: Codec
    segments: list[tuple[int, slice]]


class ChunkPlanner:
    """Splits tensors into chunks. Tensors are coded separately, since their scales differ widely.

    If the budget cannot hold one scale per tensor, all are coded as one vector. `auto` receives the
    matrices of a large network with their shapes. On the uplink it receives them together, and
    allocates bytes among them itself. On the downlink each has a fixed allocation: otherwise a
    frozen matrix would get no more bytes once its error matched the others', and would never arrive
    exactly.
    """

    def __init__(self, link: LinkTable, direction: Direction, shapes: Shapes) -> None:
        self._codec_key = (link.codec, direction, json.dumps(link.options))
        self._link, self._shapes, self._unbiased = link, shapes, direction == "up"

    def count_min_bytes(self, size: int) -> int:
        """Return the minimum number of bytes in which the codec can encode `size` values."""
        chunk_count = -(-size // _MAX_CHUNK_SIZE)
        return chunk_count and chunk_count * _find_min_bytes(
            *self._codec_key, -(-size // chunk_count)
        )

    def plan_chunks(self, sizes: Mapping[int, int], byte_count: int) -> Iterator[CodecChunk]:
        """Yield the chunks for `sizes`, which is keyed by tensor index, within `byte_count` bytes."""
        if byte_count < sum(
            self.count_min_bytes(size) + _MIN_CHUNK_BYTES for size in sizes.values()
        ):
            yield from self._split_into_chunks(sizes, byte_count)
        else:
            byte_counts, widths = (
                self._allocate_bytes(sizes, byte_count),
                self._get_row_widths(sizes, byte_count),
            )
            for index in sorted(byte_counts.keys() - widths.keys()):
                yield from self._split_into_chunks({index: sizes[index]}, byte_counts[index])
            matrix_bytes, matrix_size = (
                sum(mapping[index] for index in widths) for mapping in (byte_counts, sizes)
            )
            width_groups = (
                [widths]
                if self._unbiased
                else [{tensor_index: widths[tensor_index]} for tensor_index in widths]
            )
            groups = [
                segments
                for mapping in width_groups
                for segments in _group_matrix_segments(sizes, mapping)
            ]
            min_bytes = min(_MIN_CHUNK_BYTES, matrix_bytes // max(len(groups), 1))
            for segments in groups:
                shapes = tuple(
                    ((span.stop - span.start) // widths[tensor_index], widths[tensor_index])
                    for tensor_index, span in segments
                )
                size = sum(map(math.prod, shapes))
                length = min_bytes + (matrix_bytes - min_bytes * len(groups)) * size // matrix_size
                yield CodecChunk(_get_codec(*self._codec_key, size, length, shapes), segments)

    def _get_row_widths(self, sizes: Mapping[int, int], byte_count: int) -> dict[int, int]:
        """Return the row length of every matrix that is coded with its shape, by tensor index."""
        shapes, uses_shapes = (
            {index: self._shapes[index] for index in sorted(sizes)},
            self._link.shapes,
        )
        if uses_shapes is None:
            uses_shapes = should_pass_shapes([*shapes.values()], 8 * byte_count, self._unbiased)
        if not uses_shapes or self._link.codec != "auto":
            return {}
        layouts = {
            index: layout
            for index, shape in shapes.items()
            for layout in list_matrix_layouts([shape])
        }
        return {
            tensor_index: matrix.columns
            for tensor_index, matrix in layouts.items()
            if matrix.rank and matrix.columns <= _MAX_CHUNK_SIZE // 16
        }

    def _allocate_bytes(self, sizes: Mapping[int, int], byte_count: int) -> dict[int, int]:
        """Return every tensor's byte count. Small tensors get a higher rate, which costs little."""
        weights = {index: size + 16 * math.isqrt(size) for index, size in sizes.items()}
        byte_count, total, byte_counts = (
            byte_count - sum(map(self.count_min_bytes, sizes.values())),
            sum(weights.values()),
            {},
        )
        for index in sorted(sizes, key=sizes.__getitem__):
            min_bytes = self.count_min_bytes(sizes[index])
            extra_bytes = min(
                byte_count * weights[index] // total, max(4 * sizes[index] - min_bytes, 0)
            )
            byte_counts[index], byte_count, total = (
                min_bytes + extra_bytes,
                byte_count - extra_bytes,
                total - weights[index],
            )
        return byte_counts

    def _split_into_chunks(self, sizes: Mapping[int, int], byte_count: int) -> Iterator[CodecChunk]:
        total = sum(sizes.values())
        chunk_count = -(-total // _MAX_CHUNK_SIZE)
        for chunk_index in range(chunk_count):
            start, stop = (
                total * chunk_index // chunk_count,
                total * (chunk_index + 1) // chunk_count,
            )
            chunk_codec, segments = (
                _get_codec(*self._codec_key, stop - start, byte_count // chunk_count),
                [],
            )
            for index, size in sizes.items():
                if max(start, 0) < min(stop, size):
                    segments.append((index, slice(max(start, 0), min(stop, size))))
                start, stop = start - size, stop - size
            yield CodecChunk(chunk_codec, segments)


def _group_matrix_segments(
    sizes: Mapping[int, int], widths: Mapping[int, int]
) -> Iterator[list[tuple[int, slice]]]:
    """Yield every chunk's segments. A matrix is split, between rows, only if it exceeds a chunk."""
    segments: list[tuple[int, slice]] = []
    chunk_size = 0
    for index, width in widths.items():
        row_count = sizes[index] // width
        chunk_count = -(-row_count // (_MAX_CHUNK_SIZE // width))
        for chunk_index in range(chunk_count):
            start, stop = (
                row_count * boundary // chunk_count * width
                for boundary in (chunk_index, chunk_index + 1)
            )
            if chunk_size + stop - start > _MAX_CHUNK_SIZE:
                yield segments
                segments, chunk_size = [], 0
            segments.append((index, slice(start, stop)))
            chunk_size += stop - start
    if segments:
        yield segments


@lru_cache(1024)
def _get_codec(
    name: str,
    direction: Direction,
    options: str,
    size: int,
    length: int,
    shapes: Shapes | None = None,
) -> Codec:
    unbiased, section = direction == "up", f"{direction}link"
    return codec(
        name, size, 8 * length, unbiased, shapes=shapes, section=section, **json.loads(options)
    )


@lru_cache(1024)
def _find_min_bytes(name: str, direction: Direction, options: str, size: int) -> int:
    def is_sufficient(length: int) -> bool:
        try:
            _get_codec(name, direction, options, size, length)
        except BudgetError:
            return False
        return True

    if is_sufficient(_MIN_CHUNK_BYTES):
        return _MIN_CHUNK_BYTES
    return bisect_left(range(8 * size + 64), True, _MIN_CHUNK_BYTES, key=is_sufficient)
