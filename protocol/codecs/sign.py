"""`sign`: one bit a coordinate (Bernstein et al., 2018; scaled as in Karimireddy et al., 2019)."""

import numpy as np

from fedgap.protocol.arrays import Bytes, Floats, Keys
from fedgap.protocol.codecs.base import validate_positive
from fedgap.protocol.codecs.bit_fields import from_bits, to_bits

EXPONENT_BITS, MAX_SCALE_BITS = 9, 32
MIN_SCALE_PATTERN = (1023 - 256) << 52  # bit pattern of the float64 2^-256, which has code 0


class SignScheme:
    """Message layout: one bit per coordinate (1 for +scale or zero, 0 for -scale), then the scale.

    Unless the option `scale` fixes it, the scale is the mean magnitude, which minimizes the squared
    error. It is encoded as 9 exponent bits and as many mantissa bits (up to 23) as the budget
    allows.
    """

    unbiased = False

    def __init__(
        self, dimension: int, bits: int, unbiased: bool, scale: float | None = None
    ) -> None:
        self.dimension = dimension
        self.scale = None if scale is None else validate_positive("scale", scale)
        self.scale_width = (
            0 if self.scale else min(max(bits - dimension, EXPONENT_BITS), MAX_SCALE_BITS)
        )
        self.length, self.dropped_bits = (
            dimension + self.scale_width,
            52 + EXPONENT_BITS - self.scale_width,
        )

    def encode(self, vectors: Floats, seeds: Keys) -> Bytes:
        signs = (vectors >= 0).view(np.uint8)
        if self.scale:
            return np.packbits(signs, axis=1)
        scales = np.abs(vectors).mean(axis=1, dtype=np.float64).view(np.int64)
        rounded = (
            np.maximum(scales - MIN_SCALE_PATTERN + (1 << self.dropped_bits - 1), 0)
            >> self.dropped_bits
        )
        return np.packbits(np.hstack([signs, to_bits(rounded, self.scale_width)]), axis=1)

    def decode(self, payloads: Bytes, seeds: Keys) -> Floats:
        bits = np.unpackbits(payloads, axis=1, count=self.length)
        signs = bits[:, : self.dimension] * np.float32(2) - np.float32(1)
        if self.scale:
            return signs * np.float32(self.scale)
        scales = (
            (from_bits(bits[:, self.dimension :]) << self.dropped_bits) + MIN_SCALE_PATTERN
        ).view(np.float64)
        return signs * np.minimum(scales, np.finfo(np.float32).max).astype(np.float32)[:, None]
