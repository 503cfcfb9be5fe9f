"""`top-k`: the largest coordinates, unquantized, with their indices (Stich et al., 2018)."""

import numpy as np

from fedgap.protocol.arrays import Bytes, Floats, Keys
from fedgap.protocol.codecs.bit_fields import from_bits, to_bits
from fedgap.protocol.errors import DamageError


class TopKScheme:
    """Message layout: as many entries as fit, by index, each ceil(log2 d) index bits and a float32."""

    unbiased = False

    def __init__(self, dimension: int, bits: int, unbiased: bool) -> None:
        self.dimension, self.entry_width = dimension, (dimension - 1).bit_length() + 32
        self.entry_count = min(max(bits // self.entry_width, 1), dimension)
        self.length = self.entry_count * self.entry_width

    def encode(self, vectors: Floats, seeds: Keys) -> Bytes:
        indices = np.sort(
            np.argpartition(np.abs(vectors), -self.entry_count)[:, -self.entry_count :]
        )
        values = np.take_along_axis(vectors, indices, axis=1).view(np.uint32)
        entries = to_bits(indices.astype(np.uint64) << 32 | values, self.entry_width)
        return np.packbits(entries.reshape(len(vectors), -1), axis=1)

    def decode(self, payloads: Bytes, seeds: Keys) -> Floats:
        bits = np.unpackbits(payloads, axis=1, count=self.length)
        entries = from_bits(bits.reshape(len(payloads), self.entry_count, self.entry_width))
        indices = (entries >> 32).astype(np.int64)
        if (max_index := indices.max()) >= self.dimension:
            raise DamageError(
                f"a 'top-k' message names coordinate {max_index} of {self.dimension}."
            )
        vectors = np.zeros((len(payloads), self.dimension), np.float32)
        np.put_along_axis(vectors, indices, entries.astype(np.uint32).view(np.float32), axis=1)
        return vectors
