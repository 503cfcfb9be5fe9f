"""Encoding of a model's tensors, of any dtypes and shapes, as one payload within a budget.

Layout: every tensor's mode (see `bit_allocation`), then the bodies of the tensors that bypass the
codec and the floors of those that must stay non-negative, then the codec's chunks. Zero padding
makes the length independent of the data. With no budget, or a large enough one, tensors are sent
raw.
"""

import math
import zlib
from collections.abc import Collection, Generator, Iterator, Sequence

import numpy as np

from fedgap.protocol import keys
from fedgap.protocol.arrays import Array
from fedgap.protocol.config.preamble import Direction
from fedgap.protocol.config.study import LinkTable
from fedgap.protocol.errors import BudgetError, DamageError
from fedgap.protocol.tensor_payloads import lossless, running_statistics
from fedgap.protocol.tensor_payloads.bit_allocation import (
    FLOOR_BYTES,
    BitAllocation,
    TensorMode,
    count_header_bytes,
    get_finite_base,
    get_quantized_sizes,
    select_mode,
)
from fedgap.protocol.tensor_payloads.chunking import ChunkPlanner
from fedgap.protocol.tensor_payloads.tensors import (
    TensorHeader,
    Tensors,
    get_tensor_key,
    has_equal_values,
)

_HAS_FLOOR = 8  # added to a tensor's mode


class PayloadCoder:
    """Encodes and decodes one message. A tensor's *base* is the receiver's tensor of that name.

    The codec's random draws are derived from `seed` and `seed_label`, which identifies the message.
    """

    def __init__(
        self,
        specs: Sequence[TensorHeader],
        link: LinkTable,
        direction: Direction,
        seed: int,
        seed_label: str,
    ) -> None:
        self.specs, self._direction = specs, direction
        self._planner = ChunkPlanner(link, direction, [spec.shape for spec in specs])
        self._key = keys.derive_root_key(seed, f"{direction}link/{seed_label}")
        self.parameter_count = sum(spec.size for spec in specs)
        self._budget, self._raw_length = (
            link.compute_uniform_budget(self.parameter_count),
            sum(tensor_spec.nbytes for tensor_spec in specs),
        )
        self._length = (
            self._raw_length if self._budget is None else min(self._budget // 8, self._raw_length)
        )
        self.is_lossless = self._length == self._raw_length
        self.degraded_tensors: list[str] = []  # set by `encode`: the budget was too low for them
        self.quantized_tensors: list[str] = []  # set by `decode`: they have quantization error

    def encode(
        self, tensors: Tensors, bases: Tensors, constants: Collection[str] | None = ()
    ) -> bytes:
        """Encode `tensors` against `bases` as a payload whose length depends only on the budget.

        For `constants`, see `BitAllocation.refine_modes`.

        Raises:
            BudgetError: The budget is too small for these tensors.
        """
        specs = self.specs
        if self.is_lossless:
            return b"".join(tensors[spec.name].reshape(-1).view(np.uint8).data for spec in specs)
        allocation = BitAllocation(specs, tensors, bases, self._planner, self._length)
        if allocation.free_bytes < 0:
            raise BudgetError(self._describe_insufficient_budget(allocation))
        allocation.refine_modes(
            constants, keys.fold_in(self._key, 0) if self._direction == "up" else None
        )
        self.degraded_tensors = [specs[index].name for index in allocation.degraded_indices]

        nibbles = [
            mode + _HAS_FLOOR * (tensor_index in allocation.floor_indices)
            for tensor_index, mode in enumerate(allocation.modes)
        ]
        parts = [
            bytes(
                16 * high + low
                for high, low in zip(nibbles[::2], [*nibbles[1::2], 0], strict=False)
            )
        ]
        for index, tensor in enumerate(allocation.flat_tensors):
            parts.append(allocation.bodies.get(index, b""))
            if index in allocation.floor_indices:
                parts.append(np.array(tensor.min(), ">f4").tobytes()[:FLOOR_BYTES])
        base_index, base = -1, None  # a base may be on disk, so read it once per tensor
        chunks = self._planner.plan_chunks(
            get_quantized_sizes(specs, allocation.modes), allocation.codec_bytes
        )
        for chunk_number, (chunk_codec, segments) in enumerate(chunks, 1):
            vector = []
            for index, span in segments:
                if index != base_index:
                    is_delta = allocation.modes[index] == TensorMode.DELTA
                    base_index, base = index, specs[index].find_match(bases) if is_delta else None
                values = _cast_to_float32_or_wider(allocation.flat_tensors[index][span])
                vector.append(values if base is None else values - base[span])
            seed = keys.fold_in(self._key, chunk_number)
            parts.append(chunk_codec.encode(np.concatenate(vector)[None], seed).tobytes())
        return b"".join([*parts, bytes(self._length - sum(map(len, parts)))])

    def decode(self, payload: bytes, bases: Tensors) -> Generator[Array]:
        """Yield the decoded tensors one at a time, in the order of `specs`.

        Raises:
            BudgetError: The length of `payload` does not match the budget.
            DamageError: The payload is corrupt.
        """
        if len(payload) != self._length:
            raise BudgetError(
                f"{self._direction}link: a message has {8 * len(payload):,} bits, "
                f"not the {8 * self._length:,} that its budget gives."
            )
        remaining = memoryview(payload)
        if self.is_lossless:
            for spec in self.specs:
                yield np.frombuffer(remaining, spec.dtype, spec.size).reshape(spec.shape)
                remaining = remaining[spec.nbytes :]
            return
        modes, bodies, remaining = self._parse_payload(remaining)
        self.quantized_tensors = [
            tensor_spec.name
            for tensor_spec, tensor_mode in zip(self.specs, modes, strict=True)
            if tensor_mode > TensorMode.EXACT
        ]
        segments = self._decode_segments(modes, remaining)
        for spec, mode, body in zip(self.specs, modes, bodies, strict=True):
            yield _decode_tensor(spec, mode, body, bases, segments).reshape(spec.shape)

    def _parse_payload(
        self, payload: memoryview
    ) -> tuple[list[TensorMode], list[memoryview], memoryview]:
        """Split `payload` into the tensors' modes, their bodies or floors, and the codec's chunks."""
        start, modes, bodies = count_header_bytes(self.specs), [], []
        nibbles = [nibble for byte in payload[:start] for nibble in divmod(byte, 16)]
        try:
            for spec, nibble in zip(self.specs, nibbles, strict=False):
                modes.append(mode := TensorMode(nibble % _HAS_FLOOR))
                length = FLOOR_BYTES * (nibble >= _HAS_FLOOR)
                if mode == TensorMode.EXACT:
                    length = lossless.measure_stream_length(payload[start:])
                elif mode == TensorMode.STATISTIC:
                    length = running_statistics.count_encoded_bytes(spec.size, payload[start])
                bodies.append(payload[start : (start := start + length)])
        except (zlib.error, ValueError, IndexError) as error:
            raise DamageError(f"{self._direction}link: a message is damaged: {error}.") from error
        return modes, bodies, payload[start:]

    def _decode_segments(
        self, modes: Sequence[TensorMode], remaining: memoryview
    ) -> Iterator[tuple[slice, Array]]:
        """Decode the codec's chunks, and yield (slice, values) in tensor order."""
        chunks = self._planner.plan_chunks(get_quantized_sizes(self.specs, modes), len(remaining))
        decoded: dict[int, Array] = {}  # unread values of partially read chunks, by chunk number
        all_segments = []
        for chunk_number, (chunk_codec, segments) in enumerate(chunks, 1):
            chunk_payload, remaining = (
                np.frombuffer(remaining, np.uint8, chunk_codec.bits // 8),
                remaining[chunk_codec.bits // 8 :],
            )
            all_segments += [
                (index, span, chunk_number, chunk_codec, chunk_payload) for index, span in segments
            ]
        for _, span, chunk_number, chunk_codec, chunk_payload in sorted(
            all_segments, key=lambda segment: segment[0]
        ):
            if chunk_number not in decoded:
                (decoded[chunk_number],) = chunk_codec.decode(
                    chunk_payload[None], keys.fold_in(self._key, chunk_number)
                )
            values, unread = np.split(decoded.pop(chunk_number), [span.stop - span.start])
            decoded |= {chunk_number: unread} if len(unread) else {}
            yield span, values

    def _describe_insufficient_budget(self, allocation: BitAllocation) -> str:
        min_bits = 8 * min(allocation.count_min_bytes(), self._raw_length)
        text = (
            f"{self._direction}link: a budget of {self._budget:,} bits is too small for these "
            f"{len(self.specs):,} tensors, which need at least {min_bits:,}. Set bits_per_parameter "
            f"to {math.ceil(100 * min_bits / self.parameter_count) / 100:g} or more."
        )
        if allocation.bodies:
            largest_index = max(allocation.bodies, key=lambda index: len(allocation.bodies[index]))
            text += (
                f" The tensor {get_tensor_key(self.specs[largest_index].name)!r} is the largest that must be "
                f"exact: it takes {8 * len(allocation.bodies[largest_index]):,} bits as it is now."
            )
        return text


def apply_client_delta(
    client_copy: Tensors, model: Tensors, spec: TensorHeader, reply: Array
) -> Array:
    """Return `model` plus the difference between a lossless `reply` and `client_copy`."""
    flat, client_values, server_values = (
        reply.reshape(-1),
        spec.find_match(client_copy),
        spec.find_match(model),
    )
    if (
        client_values is None
        or server_values is None
        or has_equal_values(client_values, server_values)
    ):
        return reply
    if (mode := select_mode(flat, client_values)) not in (TensorMode.UNCHANGED, TensorMode.DELTA):
        return reply
    if mode == TensorMode.DELTA:
        floor = flat.min() if spec.is_float_vector and flat.min() >= 0 else -np.inf
        server_values = _clip_to_dtype(
            spec, _cast_to_float32_or_wider(flat) - client_values + server_values, floor
        )
    return server_values.astype(spec.dtype, copy=False).reshape(spec.shape)


def _decode_tensor(
    spec: TensorHeader,
    mode: TensorMode,
    body: memoryview,
    bases: Tensors,
    segments: Iterator[tuple[slice, Array]],
) -> Array:
    if mode == TensorMode.EXACT:
        return lossless.decompress_tensor(spec, body, spec.find_match(bases))
    if mode == TensorMode.STATISTIC:
        return _clip_to_dtype(
            spec, running_statistics.decode(body, spec.size, get_finite_base(spec, bases))
        )
    base = None if mode == TensorMode.FULL else spec.find_match(bases)
    if mode == TensorMode.UNCHANGED:
        return (
            np.zeros(spec.size, spec.dtype) if base is None else base.astype(spec.dtype, copy=False)
        )
    floor = np.frombuffer(bytes(body) + b"\0\0", ">f4").item() if body else -np.inf
    tensor = np.empty(spec.size, spec.dtype)
    for span, values in segments:
        tensor[span] = _clip_to_dtype(spec, values if base is None else values + base[span], floor)
        if span.stop == spec.size:
            break
    return tensor


def _cast_to_float32_or_wider(values: Array) -> Array:
    """Promote float16, whose differences can overflow."""
    return values.astype(np.promote_types(values.dtype, np.float32), copy=False)


def _clip_to_dtype(spec: TensorHeader, values: Array, floor: float = -np.inf) -> Array:
    """Cast `values` to `spec.dtype`, clipped to at least `floor` and to the finite range."""
    max_value = float(np.finfo(min(spec.dtype, values.dtype, key=lambda dtype: dtype.itemsize)).max)
    clipped: Array = np.clip(values, max(floor, -max_value), max_value)
    return clipped.astype(spec.dtype, copy=False)
