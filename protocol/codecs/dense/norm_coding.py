"""Unbiased coding of the decoded vector's norm in a few bits.

A `NormQuantizer` is a logarithmic grid, shifted by a dither that both ends draw from the seed.
Norms up to a bound use a short, bounded quantizer. Others use the escape prefix 111 and a
full-range quantizer that covers all of float32, which costs a few more bits. Budgets too small for
the escape reject a norm above the bound.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fedgap.protocol.arrays import Doubles, Indices, Keys, Mask
from fedgap.protocol.errors import BudgetError

DEFAULT_BOUND = 100.0
ESCAPE_BITS = 3
RESERVED_PREFIX, RESERVED_BITS = 0b1111, 4  # a prefix that can be reserved for another mode
MIN_ESCAPE_BITS = 12
FULL_RANGE_MAX, FULL_RANGE_OCTAVES = 2.0**150, 310.0


class NormQuantizer(NamedTuple):
    """Thresholds at unit · (exp(log_step · (i + dither)) - 1), for i < `threshold_count`."""

    width: int  # in bits, including the prefix
    prefix: int  # the code of a norm of zero
    threshold_count: int
    unit: float
    log_step: float

    @classmethod
    def from_range(
        cls, width: int, prefix: int, threshold_count: int, max_norm: float, octaves: float
    ) -> NormQuantizer:
        """Build a quantizer that covers `octaves` powers of two below `max_norm`."""
        return cls(
            width,
            prefix,
            threshold_count,
            max_norm / (2**octaves - 1),
            octaves * math.log(2) / threshold_count,
        )

    @property
    def variance(self) -> float:
        """Relative variance of a decoded norm that is well above `unit`."""
        half_step = self.log_step / 2
        return (
            half_step / math.tanh(half_step) - 1 if half_step > 1e-3 else half_step * half_step / 3
        )


class NormCoder:
    """Encodes the norm at the start of a message of `bits` bits.

    `estimate_direction_error(n)` is the relative squared error of the direction at n bits. The
    quantizers' widths minimize the total error.
    """

    def __init__(
        self,
        dimension: int,
        bits: int,
        unbiased: bool,
        bound: float | None,
        reserves_prefix: bool,
        estimate_direction_error: Callable[[int], float],
    ) -> None:
        self.bits, self.unbiased, self.bound = bits, unbiased, bound or DEFAULT_BOUND
        self.has_escape = bits >= MIN_ESCAPE_BITS

        def estimate_total_error(quantizer: NormQuantizer) -> float:
            direction_error = estimate_direction_error(bits - quantizer.width)
            return direction_error + (1 + direction_error) * quantizer.variance

        def compute_gain(width: int) -> float:
            """Return ‖x̂‖ / ‖x‖, which differs from 1 below one bit per coordinate."""
            return math.pow(max(1, dimension / max(bits - width, 1)), 0.5 if unbiased else -0.5)

        def build_bounded(width: int) -> NormQuantizer:
            threshold_count = 2**width - 1 - (2 ** (width - ESCAPE_BITS) if self.has_escape else 0)
            octaves = min(max(1.25 * threshold_count, 2 if bound else 14), 26)
            headroom = min(math.sqrt(dimension), 8) * (2 if bits == 1 else 1) if unbiased else 1
            return NormQuantizer.from_range(
                width, 0, threshold_count, self.bound * compute_gain(width) * headroom, octaves
            )

        def build_full_range(width: int) -> NormQuantizer:
            escape, threshold_count = (
                7 << (width - ESCAPE_BITS),
                2 ** (width - ESCAPE_BITS - reserves_prefix) - 1,
            )
            return NormQuantizer.from_range(
                width, escape, threshold_count, FULL_RANGE_MAX, FULL_RANGE_OCTAVES
            )

        max_width = min(max(bits - 1, 1), 40)
        self.bounded = min(
            map(build_bounded, range(ESCAPE_BITS if self.has_escape else 1, max_width + 1)),
            key=estimate_total_error,
        )
        self.full_range = self.bounded
        if self.has_escape:
            self.full_range = min(
                map(build_full_range, range(RESERVED_BITS + 1, max_width + 1)),
                key=estimate_total_error,
            )
        # Below `min_bounded_norm`, the bounded quantizer's variance, times (1 + unit / norm)²,
        # costs more than the escape.
        direction_error = estimate_direction_error(bits - self.bounded.width)
        excess = max(estimate_total_error(self.full_range) - direction_error, 0) / (
            (1 + direction_error) * self.bounded.variance
        )
        units = max(1 / max(math.sqrt(excess) - 1, 0.05), 1.5 * self.bounded.log_step)
        self.min_bounded_norm = units * self.bounded.unit / compute_gain(self.bounded.width)

    def needs_full_range(self, norms: Doubles) -> Mask:
        """Return [message] whether the norm needs the full-range quantizer."""
        if self.has_escape:
            return (norms > self.bound) | ((norms < self.min_bounded_norm) & (norms > 0))
        if self.unbiased and norms.max() > self.bound * (1 + 1e-6):
            raise BudgetError(
                f"a vector has norm {norms.max():.3g}, but {self.bits} bits carry norms only up to "
                f"`bound` = {self.bound:g}. Raise `bound`, or allow {MIN_ESCAPE_BITS} bits."
            )
        return np.zeros(len(norms), np.bool_)

    def get_widths(self, is_full_range: Mask) -> Indices:
        """Return [message] the number of bits of the encoded norm."""
        return np.where(is_full_range, self.full_range.width, self.bounded.width)

    def write_norms(self, words: Keys, norms: Doubles, is_full_range: Mask, seeds: Keys) -> None:
        """Write [message] norms at the start of [message, word]."""
        from fedgap.protocol.codecs.dense import norm_kernels

        norm_kernels.write_norms(
            words, norms, is_full_range, seeds, (*self.bounded,), (*self.full_range,), self.unbiased
        )

    def read_norms(self, words: Keys, seeds: Keys) -> tuple[Doubles, Mask]:
        """Return the [message] norms, and [message] whether each used the full-range quantizer."""
        from fedgap.protocol.codecs.dense import norm_kernels

        return norm_kernels.read_norms(words, seeds, (*self.bounded,), (*self.full_range,))
