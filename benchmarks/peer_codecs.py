"""A peer that is no built-in codec."""

import numpy as np

from fedgap.protocol.arrays import Bytes, Floats, Keys
from fedgap.protocol.codecs.low_rank.matrices import Shapes, list_matrix_layouts


class PowerSgd:
    """PowerSGD (Vogels et al., 2019) at its best: its power iteration has converged.

    Every matrix gets the same rank, the highest that fits. All numbers are float16.
    """

    def __init__(self, dimension: int, bits: int, unbiased: bool, shapes: Shapes) -> None:
        self.dimension, self.parts, self.rank = dimension, list_matrix_layouts(shapes), 1
        while (
            self.rank < max(x.rank for x in self.parts) and self._count_bits(self.rank + 1) <= bits
        ):
            self.rank += 1
        self.length = self._count_bits(self.rank)

    def encode(self, vectors: Floats, seeds: Keys) -> Bytes:
        return np.array([self._factor_vector(vector) for vector in vectors], "<f2").view(np.uint8)

    def decode(self, payloads: Bytes, seeds: Keys) -> Floats:
        vectors = np.empty((len(payloads), self.dimension), np.float32)
        for vector, numbers in zip(vectors, payloads.copy().view("<f2").astype("f4"), strict=True):
            for part in self.parts:
                (short, long), rank = part.sides, min(self.rank, part.rank)
                left, right, numbers = np.split(
                    numbers, np.cumsum([rank * short, (rank or 1) * long])
                )
                right = right.reshape(-1, long)
                part.get_view(vector)[:] = left.reshape(rank, short).T @ right if rank else right
        return vectors

    def _count_bits(self, rank: int) -> int:
        return 16 * sum(min(rank, x.rank) * sum(x.sides) or x.columns for x in self.parts)

    def _factor_vector(self, vector: Floats) -> Floats:
        numbers = []
        for part in self.parts:
            matrix = part.get_view(vector)
            if part.rank:
                left = np.linalg.eigh(matrix @ matrix.T).eigenvectors.T[-self.rank :]
                numbers.append(left.ravel())
                matrix = left @ matrix
            numbers.append(matrix.ravel())
        return np.concatenate(numbers)
