"""The flat scheme: `auto` on a vector with no known tensor structure."""

import numpy as np

from fedgap.protocol.arrays import Bytes, Floats, Indices, Keys
from fedgap.protocol.codecs.base import count_bytes
from fedgap.protocol.codecs.bit_fields import allocate_words, from_words, to_words
from fedgap.protocol.codecs.dense.norm_coding import RESERVED_BITS, RESERVED_PREFIX
from fedgap.protocol.codecs.dense.rotated import RotatedScheme

MIN_SPARSE_BITS = 28  # a header and one entry
EVENNESS_THRESHOLD = (
    0.5  # mean |x| squared over mean x²: 0.64 if Gaussian, 0.5 if Laplace, less if sparser
)


def find_sparse_candidates(vectors: Floats) -> Indices:
    """Return the indices of the rows for which a code without rotation may have lower error."""
    from fedgap.protocol.codecs.dense import rotation

    return np.flatnonzero(
        rotation.compute_evenness(np.require(vectors, requirements="W")) < EVENNESS_THRESHOLD
    )


class FlatScheme:
    """Selects, per vector, the dense or the sparse code, whichever has the lower expected error.

    Expected errors do not depend on the seed, so the selection keeps both codes unbiased.
    """

    def __init__(self, dense: RotatedScheme, bits: int) -> None:
        self.dense, self.length, self.unbiased = dense, bits, dense.unbiased
        self.variance = dense.variance
        error = dense.estimate_error(dense.length - dense.norm_coder.bounded.width)
        self.dense_error = error if self.unbiased else error / (1 + error)

    def can_reach_error(self, vector: Floats, max_error: float) -> bool:
        """Return whether the expected relative squared error on `vector` is below `max_error`."""
        if self.dense_error < max_error:
            return True
        return bool(self._encode_sparse(vector[None], np.zeros(1, np.uint64), max_error).any())

    def encode(self, vectors: Floats, seeds: Keys) -> Bytes:
        payloads = self._encode_sparse(vectors, seeds, self.dense_error)
        is_dense = payloads[:, 0] == 0
        if is_dense.any():
            dense_payloads = self.dense.encode(
                vectors if is_dense.all() else vectors[is_dense], seeds[is_dense]
            )
            payloads[is_dense, : dense_payloads.shape[1]] = dense_payloads
        return payloads

    def decode(self, payloads: Bytes, seeds: Keys) -> Floats:
        is_dense = payloads[:, 0] >> (8 - RESERVED_BITS) != RESERVED_PREFIX
        if is_dense.all():
            return self.dense.decode(payloads, seeds)
        from fedgap.protocol.codecs.sparse import entropy_coding

        vectors = np.empty((len(payloads), self.dense.dimension), np.float32)
        row_indices = np.flatnonzero(~is_dense)
        entropy_coding.decode(
            vectors, row_indices, seeds, to_words(payloads[row_indices]), self.length, self.unbiased
        )
        if is_dense.any():
            vectors[is_dense] = self.dense.decode(payloads[is_dense], seeds[is_dense])
        return vectors

    def _encode_sparse(self, vectors: Floats, seeds: Keys, max_error: float) -> Bytes:
        """Return sparse messages, with zeros for vectors whose error would reach `max_error`."""
        vectors = np.require(vectors, requirements="W")
        payloads = np.zeros((len(vectors), count_bytes(self.length)), np.uint8)
        if self.length >= MIN_SPARSE_BITS and len(row_indices := find_sparse_candidates(vectors)):
            from fedgap.protocol.codecs.sparse import entropy_coding

            words = allocate_words(len(row_indices), self.length)
            entropy_coding.encode(
                vectors, row_indices, seeds, words, self.length, self.unbiased, max_error
            )
            payloads[row_indices] = from_words(words, self.length)
        return payloads
