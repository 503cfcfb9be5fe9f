"""`auto` with `shapes`: the flat scheme, plus one specialized mode where that has lower error.

The mode's messages start with a marker that no flat message has, so flat messages are unchanged.
"""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from fedgap.protocol.arrays import Bytes, Floats, Keys, Mask
from fedgap.protocol.codecs.base import count_bytes
from fedgap.protocol.codecs.flat import FlatScheme

FLAT_TRIAL_MARGIN = 1.5  # flat is skipped above this ratio of its expected error to the mode's


class ShapedMode(Protocol):
    """A code specialized for one class of vectors."""

    def encode_candidates(
        self, vectors: Floats, seeds: Keys, max_error: float
    ) -> Iterator[tuple[int, float, Bytes]]:
        """Yield (row index, relative squared error, payload) for rows with error below `max_error`.

        An unbiased mode reports its expected error, so that selecting by it adds no bias.
        """

    def match_marker(self, first_bytes: Bytes) -> Mask:
        """Return [message] whether the first byte has this mode's marker."""

    def decode(self, payload: Bytes, seed: Keys) -> Floats:
        """Decode one message."""


def compute_relative_error(decoded: Floats, vector: Floats) -> float:
    """Return ‖x - x̂‖² / ‖x‖² for a nonzero `vector` x."""
    float64_vector = vector.astype(np.float64)
    return float(np.square(float64_vector - decoded).sum() / np.square(float64_vector).sum())


class ShapedScheme:
    """Encodes every vector with either `mode` or `flat`."""

    def __init__(self, flat: FlatScheme, mode: ShapedMode) -> None:
        self.flat, self.mode = flat, mode
        self.length, self.unbiased, self.variance = flat.length, flat.unbiased, flat.variance

    def encode(self, vectors: Floats, seeds: Keys) -> Bytes:
        payloads = np.zeros((len(vectors), count_bytes(self.length)), np.uint8)
        margin, is_flat = 1 if self.unbiased else FLAT_TRIAL_MARGIN, np.ones(len(vectors), np.bool_)
        undecided = []
        for row, error, payload in self.mode.encode_candidates(
            vectors, seeds, self.flat.dense_error * margin
        ):
            if not self.flat.can_reach_error(vectors[row], error * margin):
                payloads[row], is_flat[row] = payload, False
            elif not self.unbiased:
                undecided.append((row, error, payload))
        if is_flat.any():
            payloads[is_flat] = self.flat.encode(
                vectors if is_flat.all() else vectors[is_flat], seeds[is_flat]
            )
        for row, error, payload in undecided:
            decoded = self.flat.decode(payloads[row : row + 1], seeds[row : row + 1])[0]
            if error < compute_relative_error(decoded, vectors[row]):
                payloads[row] = payload
        return payloads

    def decode(self, payloads: Bytes, seeds: Keys) -> Floats:
        has_marker = self.mode.match_marker(payloads[:, 0])
        if not has_marker.any():
            return self.flat.decode(payloads, seeds)
        vectors = np.empty((len(payloads), self.flat.dense.dimension), np.float32)
        if not has_marker.all():
            vectors[~has_marker] = self.flat.decode(payloads[~has_marker], seeds[~has_marker])
        for row in np.flatnonzero(has_marker):
            vectors[row] = self.mode.decode(payloads[row], seeds[row : row + 1])
        return vectors
