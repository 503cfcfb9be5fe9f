"""The lossless codecs, `float32` and `index`."""

import numpy as np

from fedgap.protocol.arrays import Bytes, Floats, Keys
from fedgap.protocol.codecs.base import CodecOptionError
from fedgap.protocol.codecs.bit_fields import from_bits, to_bits
from fedgap.protocol.errors import BudgetError, InputError


class Float32Scheme:
    """Encodes every coordinate as a little-endian IEEE 754 single-precision float."""

    unbiased = True

    def __init__(self, dimension: int, bits: int, unbiased: bool) -> None:
        self.length = 32 * dimension

    def encode(self, vectors: Floats, seeds: Keys) -> Bytes:
        return vectors.astype("<f4").view(np.uint8)

    def decode(self, payloads: Bytes, seeds: Keys) -> Floats:
        return payloads.copy().view("<f4")


class IndexScheme:
    """Encodes one integer in [0, 2**bits), big-endian."""

    unbiased = True

    def __init__(self, dimension: int, bits: int, unbiased: bool) -> None:
        if dimension != 1:
            raise CodecOptionError(
                f"'index' encodes one integer, so dimension must be 1, not {dimension}."
            )
        if bits > 64:
            raise CodecOptionError(f"'index' takes at most 64 bits, not {bits}.")
        self.length = max(bits, 1)

    def encode(self, vectors: Floats, seeds: Keys) -> Bytes:
        indices = vectors[:, 0]
        if (is_invalid := (indices < 0) | (indices != np.floor(indices))).any():
            raise InputError(f"{indices[is_invalid][0]:g} is not a non-negative integer.")
        if (max_index := int(indices.max())) >> self.length:
            raise BudgetError(
                f"{max_index} needs {max_index.bit_length()} bits, over the budget of {self.length}."
            )
        return np.packbits(to_bits(indices, self.length), axis=1)

    def decode(self, payloads: Bytes, seeds: Keys) -> Floats:
        indices = from_bits(np.unpackbits(payloads, axis=1, count=self.length))
        return indices.astype(np.float32)[:, None]
