"""`qsgd`: stochastic rounding with Elias-coded levels (Alistarh et al., 2017), on a hard budget.

The paper fixes the number of levels and bounds the expected length. Here each message takes the
finest step whose worst case fits, and rounds its small coordinates by systematic sampling, which
fixes how many are sent and changes neither their means nor their variances.
"""

from fedgap.protocol.arrays import Bytes, Floats, Keys
from fedgap.protocol.codecs.bit_fields import QSGD_HEADER_BITS, allocate_words, from_words, to_words

MAX_BITS_PER_COORDINATE = 64  # always fits the finest step, 2^-29 of the largest magnitude


class QsgdScheme:
    """Message layout: step, Rice parameter, then gap, sign and level of every nonzero coordinate."""

    def __init__(self, dimension: int, bits: int, unbiased: bool) -> None:
        self.dimension, self.unbiased = dimension, unbiased
        entry_bits = min(rice + (dimension - 1 >> rice) for rice in range(32)) + 3
        max_length = QSGD_HEADER_BITS + MAX_BITS_PER_COORDINATE * dimension
        self.length = min(max(bits, QSGD_HEADER_BITS + entry_bits), max_length)
        # On Gaussian vectors, about ten times the Shannon limit.
        self.variance = 10 / (4 ** min(self.length / dimension, 32) - 1)

    def encode(self, vectors: Floats, seeds: Keys) -> Bytes:
        from fedgap.protocol.codecs import qsgd_kernels

        words = allocate_words(len(vectors), self.length)
        qsgd_kernels.encode(vectors.copy(), seeds, words, self.length, self.unbiased)
        return from_words(words, self.length)

    def decode(self, payloads: Bytes, seeds: Keys) -> Floats:
        from fedgap.protocol.codecs import qsgd_kernels

        return qsgd_kernels.decode(to_words(payloads), self.length, self.dimension)
