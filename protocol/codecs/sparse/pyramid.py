"""`auto`'s mode for sparse vectors in messages too short for the header of `entropy_coding`.

The vector is encoded as its L1 norm, divided into K equal pulses on at most k coordinates. The
message is one integer that enumerates k, the norm and the pulse placement (Fischer's pyramid code,
1986). Fewer coordinates allow more pulses. The least-squares code keeps the k largest coordinates.
The unbiased code samples k with probabilities proportional to their magnitudes, and scales them up.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from fedgap.protocol import keys
from fedgap.protocol.arrays import Bytes, Doubles, Floats, Keys, Mask
from fedgap.protocol.codecs.base import count_bytes
from fedgap.protocol.codecs.dense.norm_coding import RESERVED_BITS
from fedgap.protocol.codecs.flat import MIN_SPARSE_BITS, find_sparse_candidates

MIN_BITS, MAX_BITS = 20, 160  # MIN_BITS excludes the bits of one index
MIN_EXPONENT, OCTAVES = -150, 300  # range of the norm's exponent
MAX_MANTISSA_BITS, MAX_PULSES = 30, 2**30
_BINOMIAL_TABLE_SIZE = 1024  # binomial coefficients are looked up for sets up to this size
FLOAT32_MAX = float(np.finfo(np.float32).max)


class PulseAllocation(NamedTuple):
    """A norm with `width` mantissa bits, divided into `pulses` on at most `entries` coordinates."""

    entries: int
    pulses: int
    width: int


class PyramidMode:
    """Message layout: a marker of ones, then the codeword."""

    def __init__(self, dimension: int, bits: int, unbiased: bool) -> None:
        self.dimension, self.bits, self.unbiased = dimension, bits, unbiased
        # The sparse mode would read this marker as a step above 2^192, which it never uses.
        self.marker_bits = RESERVED_BITS + 3 * (bits >= MIN_SPARSE_BITS)
        self.codeword_count = 1 << bits - self.marker_bits

    @staticmethod
    def supports_budget(dimension: int, bits: int) -> bool:
        """Return whether `bits` is below `MAX_BITS`, yet enough for one entry."""
        return dimension > 1 and MIN_BITS + (dimension - 1).bit_length() <= bits < MAX_BITS

    @cached_property
    def allocations(self) -> list[PulseAllocation]:
        """One allocation per entry count. All have the same number of codewords."""
        count = 1
        while count < self.dimension and (
            _count_placements(self.dimension, count + 1, count + 1) * 2 * OCTAVES
            <= self.codeword_count // (count + 1)
        ):
            count += 1
        return [
            self._select_allocation(k + 1, self.codeword_count // count // OCTAVES)
            for k in range(count)
        ]

    def encode_candidates(
        self, vectors: Floats, seeds: Keys, max_error: float
    ) -> Iterator[tuple[int, float, Bytes]]:
        row_indices = find_sparse_candidates(vectors)
        if not len(row_indices):
            return
        order = np.argsort(-np.abs(vectors[row_indices]), axis=1, kind="stable")
        magnitudes = np.abs(
            np.take_along_axis(vectors[row_indices], order, axis=1), dtype=np.float64
        )
        draws = keys.uniform(seeds[row_indices], 3)
        quantized = [
            self._quantize_magnitudes(magnitudes, allocation, draws)
            for allocation in self.allocations
        ]
        errors = np.array([result[0] for result in quantized]) / np.square(magnitudes).sum(axis=1)
        for index in np.flatnonzero(errors.min(axis=0) < max_error):
            allocation_index = int(errors[:, index].argmin())
            _, levels, norms = quantized[allocation_index]
            indices, signed = np.arange(levels.shape[1]), np.zeros(self.dimension)
            if self.unbiased and (
                threshold := _compute_sampling_threshold(
                    magnitudes[index : index + 1], len(indices)
                )[0]
            ):
                cumulative_probabilities = np.minimum(magnitudes[index] / threshold, 1).cumsum()
                indices = np.searchsorted(cumulative_probabilities[:-1], indices + draws[index, 2])
            np.add.at(signed, order[index, indices], levels[index])
            signed = np.copysign(signed, vectors[row_indices[index]])
            yield (
                int(row_indices[index]),
                errors[allocation_index, index],
                self._build_payload(allocation_index, signed, int(norms[index])),
            )

    def match_marker(self, first_bytes: Bytes) -> Mask:
        return first_bytes >= 256 - (256 >> self.marker_bits)

    def decode(self, payload: Bytes, seed: Keys) -> Floats:
        codeword = (int.from_bytes(payload.tobytes()) >> -self.bits % 8) % self.codeword_count
        codeword, allocation_index = divmod(codeword, len(self.allocations))
        entries, pulses, width = self.allocations[allocation_index]
        codeword, norm = divmod(codeword, OCTAVES << width)
        codeword, count = codeword % _count_placements(self.dimension, entries, pulses), 1
        while codeword >= _count_placements(self.dimension, count, pulses):
            count += 1
        codeword, signs = divmod(
            codeword - _count_placements(self.dimension, count - 1, pulses), 1 << count
        )
        boundaries, indices = divmod(codeword, math.comb(self.dimension, count))
        levels = np.diff([-1, *_decode_subset(boundaries, count - 1, pulses - 1), pulses - 1])
        magnitudes = np.minimum(levels * _decode_norms(np.array(norm), width) / pulses, FLOAT32_MAX)
        vector = np.zeros(self.dimension, np.float32)
        vector[_decode_subset(indices, count, self.dimension)] = magnitudes * [
            1 - 2 * (signs >> i & 1) for i in range(count)
        ]
        return vector

    def _select_allocation(self, entries: int, codeword_count: int) -> PulseAllocation:
        """Split `codeword_count` between the norm and the pulses to minimize the estimated error."""

        def build_allocation(width: int) -> PulseAllocation:
            counts = range(1, (MAX_PULSES if entries > 1 else 1) + 1)
            pulse_count = bisect_right(
                counts,
                codeword_count >> width,
                key=lambda n: _count_placements(self.dimension, entries, n),
            )
            return PulseAllocation(entries, pulse_count, width)

        def estimate_error(allocation: PulseAllocation) -> float:
            return 4.0**-allocation.width + entries * (entries - 1) / allocation.pulses**2

        return min(
            (
                candidate
                for candidate in map(build_allocation, range(MAX_MANTISSA_BITS + 1))
                if candidate.pulses
            ),
            key=estimate_error,
        )

    def _quantize_magnitudes(
        self, magnitudes: Doubles, allocation: PulseAllocation, draws: Doubles
    ) -> tuple[Doubles, Doubles, Doubles]:
        """Return (squared errors, levels, norm codes) of descending [vector, coordinate] values."""
        entries, pulses, width = allocation
        kept = magnitudes[:, :entries]
        if self.unbiased:
            kept = np.maximum(kept, _compute_sampling_threshold(magnitudes, entries)[:, None])
        edges = kept.cumsum(axis=1)
        total = edges[:, -1]
        # Systematic sampling: the pulses are evenly spaced along the cumulative magnitudes.
        offset = draws[:, :1] if self.unbiased else 0.5
        cumulative_pulses = np.minimum(np.floor(edges / total[:, None] * pulses + offset), pulses)
        levels = np.diff(cumulative_pulses, axis=1, prepend=0)
        dropped_energy = np.square(magnitudes[:, entries:]).sum(axis=1)
        if not self.unbiased:
            optimal_norms = (levels * kept).sum(axis=1) / np.square(levels).sum(axis=1) * pulses
            norms = np.rint(_encode_norms(optimal_norms, width))
            residuals = kept - levels * _decode_norms(norms, width)[:, None] / pulses
            return np.square(residuals).sum(axis=1) + dropped_energy, levels, norms
        # The variance has three sources: coordinate sampling, pulse rounding and norm rounding.
        sampling_variance = (np.square(kept) - np.square(magnitudes[:, :entries])).sum(
            axis=1
        ) - dropped_energy
        fractions, code = kept / total[:, None] * pulses % 1, _encode_norms(total, width)
        pulse_variance, low = (
            (fractions * (1 - fractions)).sum(axis=1) * (total / pulses) ** 2,
            np.floor(code),
        )
        norm_variance = (_decode_norms(low + 1, width) / total - 1) * (
            1 - _decode_norms(low, width) / total
        )
        variance = (
            sampling_variance
            + pulse_variance
            + norm_variance * (pulse_variance + np.square(kept).sum(axis=1))
        )
        return variance, levels, low + (draws[:, 1] < code - low)

    def _build_payload(self, allocation_index: int, levels: Doubles, norm: int) -> Bytes:
        _, pulses, width = self.allocations[allocation_index]
        indices = np.flatnonzero(levels).tolist()
        boundaries = (np.abs(levels[indices]).cumsum()[:-1].astype(np.int64) - 1).tolist()
        signs = sum(1 << i for i, index in enumerate(indices) if levels[index] < 0)
        codeword = _encode_subset(boundaries) * math.comb(
            self.dimension, len(indices)
        ) + _encode_subset(indices)
        codeword = (codeword << len(indices) | signs) + _count_placements(
            self.dimension, len(indices) - 1, pulses
        )
        codeword = (codeword * (OCTAVES << width) + norm) * len(self.allocations) + allocation_index
        marked = (1 << self.bits) - self.codeword_count + codeword
        return np.frombuffer((marked << -self.bits % 8).to_bytes(count_bytes(self.bits)), np.uint8)


def _compute_sampling_threshold(magnitudes: Doubles, entries: int) -> Doubles:
    """Return [vector] t such that Σ min(1, magnitude / t) = `entries`. Magnitudes must descend."""
    tail_sums = magnitudes[:, ::-1].cumsum(axis=1)[:, : -entries - 1 : -1]
    thresholds: Doubles = (tail_sums / np.arange(entries, 0, -1)).min(axis=1)
    return thresholds


def _encode_norms(norms: Doubles, width: int) -> Doubles:
    """Return the fractional positions of `norms` among the floats with `width` mantissa bits."""
    fractions, exponents = np.frexp(norms)
    positions = (exponents - MIN_EXPONENT + 2 * fractions - 1) * 2**width
    return np.asarray(np.clip(positions, 0, (OCTAVES << width) - 1))


def _decode_norms(codes: Doubles, width: int) -> Doubles:
    octaves, fractions = np.divmod(codes / 2**width, 1)
    return np.asarray(np.ldexp((1 + fractions) / 2, octaves.astype(np.int64) + MIN_EXPONENT))


def _encode_subset(elements: Sequence[int]) -> int:
    """Return the rank of an ascending list among all such lists of its length."""
    return sum(math.comb(element, i + 1) for i, element in enumerate(elements))


def _decode_subset(rank: int, count: int, limit: int) -> list[int]:
    """Return `count` integers below `limit`: the inverse of `_encode_subset`."""
    elements = []
    for remaining_count in range(count, 0, -1):
        if limit <= _BINOMIAL_TABLE_SIZE:
            last = bisect_right(_tabulate_binomials(remaining_count), rank, hi=limit) - 1
        else:
            last = _search_binomial(rank, remaining_count, limit)
        elements.append(limit := last)
        rank -= math.comb(last, remaining_count)
    return elements[::-1]


def _search_binomial(rank: int, count: int, limit: int) -> int:
    """Return the largest n below `limit` with C(n, `count`) <= `rank`."""
    return bisect_right(range(limit), rank, key=lambda n: math.comb(n, count)) - 1


@cache
def _tabulate_binomials(count: int) -> list[int]:
    return [math.comb(element, count) for element in range(_BINOMIAL_TABLE_SIZE)]


@lru_cache(1 << 14)
def _count_placements(dimension: int, entries: int, pulses: int) -> int:
    """Count the placements of `pulses` signed pulses on at most `entries` coordinates."""
    return sum(
        math.comb(dimension, count) * math.comb(pulses - 1, count - 1) << count
        for count in range(1, entries + 1)
    )
