"""The sender's selection of a coding mode for every tensor of a message.

In order of priority: integers, masks and tensors with infinities are sent exactly, or the budget is
rejected. Constants and tensors with few distinct values are sent exactly if they fit. Running
statistics use a dedicated code. The link's codec encodes the rest.
"""

import math
from collections.abc import Collection, Sequence
from enum import IntEnum

import numpy as np

from fedgap.protocol.arrays import Array, Keys
from fedgap.protocol.tensor_payloads import lossless, running_statistics
from fedgap.protocol.tensor_payloads.chunking import ChunkPlanner
from fedgap.protocol.tensor_payloads.tensors import (
    TensorHeader,
    Tensors,
    has_equal_values,
    is_finite,
    iter_spans,
)

FLOOR_BYTES = 2  # the leading half of a float32, which rounds a positive number down
_MAX_DISTINCT_VALUES = 16  # as in an average of the clients' masks
_MAX_COUNTER_SIZE = 64  # values


class TensorMode(IntEnum):
    """How a tensor is encoded. Its *base* is the receiver's tensor of the same name."""

    UNCHANGED = 0  # not sent: equals its base, or is zero and has no base
    EXACT = 1
    STATISTIC = 2
    FULL = 3  # the values, quantized by the codec
    DELTA = 4  # the difference from its base, quantized by the codec


class BitAllocation:
    """The division of a payload of `length` bytes among its tensors.

    Attributes:
        modes: [tensor] coding modes.
        bodies: Encoded tensors that bypass the codec, by tensor index.
        floor_indices: Vectors that the receiver must keep non-negative.
        degraded_indices: Tensors that needed more precision than the budget allowed.
    """

    def __init__(
        self,
        specs: Sequence[TensorHeader],
        tensors: Tensors,
        bases: Tensors,
        planner: ChunkPlanner,
        length: int,
    ) -> None:
        self._specs, self._bases, self._planner = specs, bases, planner
        self.flat_tensors = [tensors[spec.name].reshape(-1) for spec in specs]
        self.modes = [
            select_mode(tensor, spec.find_match(bases))
            for spec, tensor in zip(specs, self.flat_tensors, strict=True)
        ]
        self.bodies = {
            index: lossless.compress_tensor(self.flat_tensors[index]) or b""
            for index, mode in enumerate(self.modes)
            if mode == TensorMode.EXACT
        }
        self.floor_indices = {
            vector_index
            for vector_index in self._find_nonnegative_vectors()
            if running_statistics.has_preceding_mean(specs, vector_index)
        }
        self.degraded_indices: set[int] = set()
        self._length = length - count_header_bytes(specs)

    @property
    def codec_bytes(self) -> int:
        """Number of bytes left for the codec."""
        return (
            self._length
            - sum(map(len, self.bodies.values()))
            - FLOOR_BYTES * len(self.floor_indices)
        )

    @property
    def free_bytes(self) -> int:
        """Number of bytes left beyond the codec's minimum."""
        return self.codec_bytes - self._planner.count_min_bytes(
            sum(get_quantized_sizes(self._specs, self.modes).values())
        )

    def count_min_bytes(self) -> int:
        """Return a length that also fits later messages, where every float and counter has changed."""
        total, float_count = count_header_bytes(self._specs), 0
        for index, (spec, tensor) in enumerate(zip(self._specs, self.flat_tensors, strict=True)):
            if _must_be_exact(tensor):
                worst_case_bytes = spec.nbytes + 8 if spec.size <= _MAX_COUNTER_SIZE else 0
                total += max(len(lossless.compress_tensor(tensor) or b""), worst_case_bytes)
            total += FLOOR_BYTES * running_statistics.has_preceding_mean(self._specs, index)
            float_count += spec.size * (spec.dtype.kind == "f")
        return total + self._planner.count_min_bytes(float_count)

    def refine_modes(self, constants: Collection[str] | None, key: Keys | None) -> None:
        """Spend part of `free_bytes` on the tensors that quantization error would harm.

        Args:
            constants: Names of constant tensors, or None before any training has identified them.
                With None, regular and small tensors are sent exactly as a precaution.
            key: Random key for unbiased rounding on the uplink; None on the downlink.
        """
        quantized_sizes = get_quantized_sizes(self._specs, self.modes)
        order = sorted(quantized_sizes, key=quantized_sizes.__getitem__)
        low_cardinality = [
            index
            for index in order
            if lossless.find_distinct_values(self.flat_tensors[index], _MAX_DISTINCT_VALUES)
            is not None
        ]
        constant_indices = [
            index for index in order if constants is None or self._specs[index].name in constants
        ]
        free_bytes, rate = self.free_bytes, self.codec_bytes / max(sum(quantized_sizes.values()), 1)
        # Frozen layers too large to arrive in a few messages are better refined all together.
        constants_fit = (
            constants is not None
            and sum(self._specs[index].nbytes for index in constant_indices) <= 3 * free_bytes
        )
        reserved_bytes = (
            0
            if len({*low_cardinality, *constant_indices}) == len(order) and constants_fit
            else free_bytes // 4
        )
        self._assign_exact_mode(low_cardinality, reserved_bytes, math.inf, False)
        self._assign_exact_mode(
            constant_indices,
            reserved_bytes,
            math.inf if constants_fit else max(1, rate),
            key is None,
        )
        self._assign_statistic_mode(key)
        self._assign_exact_mode(constant_indices, self.free_bytes * 7 // 8, math.inf, key is None)
        self.degraded_indices |= {index for index in low_cardinality if index not in self.bodies}
        if self.free_bytes >= 8 * FLOOR_BYTES * len(
            nonnegative := self._find_nonnegative_vectors()
        ):
            self.floor_indices = nonnegative

    def _assign_exact_mode(
        self, indices: list[int], reserved_bytes: int, max_rate: float, uses_base: bool
    ) -> None:
        """Use EXACT up to `max_rate` bytes per value, as long as `reserved_bytes` stay free."""
        free_bytes = self.free_bytes
        for index in indices:
            spec = self._specs[index]
            if (
                index not in self.bodies
                and (max_bytes := min(free_bytes - reserved_bytes, max_rate * spec.size)) > 0
            ):
                base = spec.find_match(self._bases) if uses_base else None
                if body := lossless.compress_tensor(self.flat_tensors[index], base, max_bytes):
                    self._set_body(index, TensorMode.EXACT, body)
                    free_bytes -= len(body)

    def _assign_statistic_mode(self, key: Keys | None) -> None:
        """Give running statistics 25% of `free_bytes` if that is precise enough, and at most 70%."""
        quantized_sizes = get_quantized_sizes(self._specs, self.modes)
        indices = (
            running_statistics.find_multiscale_statistics(self._specs, self.flat_tensors)
            & quantized_sizes.keys()
        )
        variance_indices = {
            index for index in indices if running_statistics.has_preceding_mean(self._specs, index)
        }
        for selected in (
            indices,
            indices & (variance_indices | {index - 1 for index in variance_indices}),
        ):
            size, free_bytes = (
                max(sum(quantized_sizes[index] for index in selected), 1),
                self.free_bytes,
            )
            width = max(
                running_statistics.MIN_WIDTH,
                min(2 * free_bytes // size, running_statistics.DEFAULT_WIDTH),
            )
            width = min(
                max(width, 8 * free_bytes // max(sum(quantized_sizes.values()), 1)),
                running_statistics.MAX_WIDTH,
            )
            if (
                sum(
                    running_statistics.count_encoded_bytes(quantized_sizes[index], width)
                    for index in selected
                )
                <= 0.7 * free_bytes
            ):
                for index in selected:
                    base = get_finite_base(self._specs[index], self._bases)
                    tensor_key = None if key is None else key + np.uint64(index)
                    self._set_body(
                        index,
                        TensorMode.STATISTIC,
                        running_statistics.encode(
                            self.flat_tensors[index], base, width, tensor_key
                        ),
                    )
                return
        if width < running_statistics.DEFAULT_WIDTH:
            self.degraded_indices |= selected

    def _set_body(self, index: int, mode: TensorMode, body: bytes) -> None:
        self.modes[index], self.bodies[index] = mode, body
        self.floor_indices.discard(index)

    def _find_nonnegative_vectors(self) -> set[int]:
        quantized_sizes = get_quantized_sizes(self._specs, self.modes)
        return {
            index
            for index in quantized_sizes
            if self._specs[index].is_float_vector and self.flat_tensors[index].min() >= 0
        }


def count_header_bytes(specs: Sequence[TensorHeader]) -> int:
    """Return the header's length: four bits per tensor, for its mode and its floor flag."""
    return (len(specs) + 1) // 2


def get_quantized_sizes(
    specs: Sequence[TensorHeader], modes: Sequence[TensorMode]
) -> dict[int, int]:
    """Return the sizes of the tensors that the codec encodes, by tensor index."""
    return {index: specs[index].size for index, mode in enumerate(modes) if mode >= TensorMode.FULL}


def get_finite_base(spec: TensorHeader, bases: Tensors) -> Array | None:
    """Return the tensor's flat base, or None if it is missing or not finite."""
    base = spec.find_match(bases)
    return base if base is not None and is_finite(base) else None


def select_mode(tensor: Array, base: Array | None) -> TensorMode:
    """Return the initial mode of a flat tensor, before `BitAllocation.refine_modes`."""
    zeros = np.broadcast_to(np.zeros((), tensor.dtype), tensor.size)
    if has_equal_values(tensor, zeros if base is None else base):
        return TensorMode.UNCHANGED
    if _must_be_exact(tensor):
        return TensorMode.EXACT
    if base is None or not is_finite(base):
        return TensorMode.FULL
    full_energy, delta_energy = (
        sum(
            np.square(np.subtract(tensor[span], reference[span], dtype=float)).sum()
            for span in iter_spans(len(reference))
        )
        for reference in (zeros, base)
    )
    return TensorMode.DELTA if delta_energy <= full_energy else TensorMode.FULL


def _must_be_exact(tensor: Array) -> bool:
    """Detect non-floats, non-finite tensors, and masks: 16+ floats, zero or one other value."""
    if tensor.dtype.kind != "f" or not is_finite(tensor):
        return True
    values = (
        lossless.find_distinct_values(tensor, 3) if tensor.size >= 16 else None
    )  # zero has two signs
    return values is not None and np.count_nonzero(values) == 1 < len(values)
