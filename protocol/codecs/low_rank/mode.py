"""The low-rank mode of `auto`: a marker byte, then the code of `factor_coding`.

That code drops weak components, so it is biased. The unbiased mode gives it two thirds of the bits,
and encodes the residual with the unbiased flat scheme.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from fedgap.protocol.arrays import Bytes, Doubles, Floats, Keys, Mask
from fedgap.protocol.codecs.flat import FlatScheme
from fedgap.protocol.codecs.low_rank.matrices import Shapes, list_matrix_layouts
from fedgap.protocol.codecs.shaped import compute_relative_error

MARKER, MARKER_BITS = 0xFF, 8  # in the sparse mode, an unused step above 2^224
MIN_BITS, MIN_BITS_PER_TENSOR = 128, 24
FLOAT32_MAX = np.finfo(np.float32).max


class LowRankMode:
    """Encodes low-rank factors. `build_flat(bits)` builds the residual's scheme; None omits it."""

    def __init__(
        self, shapes: Shapes, bits: int, build_flat: Callable[[int], FlatScheme] | None
    ) -> None:
        self.layouts, self.dimension = list_matrix_layouts(shapes), sum(map(math.prod, shapes))
        self.stop = bits // 12 * 8 if build_flat else bits
        self.residual_scheme = build_flat(bits - self.stop) if build_flat else None

    @staticmethod
    def supports_budget(shapes: Shapes, bits: int) -> bool:
        """Return whether `shapes` includes a matrix and `bits` covers the minimum for every tensor."""
        layouts = list_matrix_layouts(shapes)
        return any(
            layout.rank for layout in layouts
        ) and bits >= MIN_BITS + MIN_BITS_PER_TENSOR * len(layouts)

    def encode_candidates(
        self, vectors: Floats, seeds: Keys, max_error: float
    ) -> Iterator[tuple[int, float, Bytes]]:
        from fedgap.protocol.codecs.low_rank import factor_coding

        for row in np.flatnonzero(vectors.any(axis=1)).tolist():
            payload, decoded = factor_coding.encode(
                vectors[row], self.layouts, MARKER_BITS, self.stop
            )
            payload[0] = MARKER
            error = compute_relative_error(decoded, vectors[row])
            error *= self.residual_scheme.dense_error if self.residual_scheme else 1
            if error >= max_error:
                continue
            if self.residual_scheme:
                residual = _clip_to_float32(vectors[row].astype(np.float64) - decoded)
                residual_payload = self.residual_scheme.encode(
                    residual[None], seeds[row : row + 1]
                )[0]
                payload = np.concatenate([payload, residual_payload])
            yield row, error, payload

    def match_marker(self, first_bytes: Bytes) -> Mask:
        return np.equal(first_bytes, MARKER)

    def decode(self, payload: Bytes, seed: Keys) -> Floats:
        from fedgap.protocol.codecs.low_rank import factor_coding

        factor_payload, residual_payload = (
            np.split(payload, [self.stop // 8]) if self.residual_scheme else (payload, payload)
        )
        vector = factor_coding.decode(
            factor_payload, self.layouts, self.dimension, MARKER_BITS, self.stop
        )
        if self.residual_scheme:
            return _clip_to_float32(
                vector.astype(np.float64)
                + self.residual_scheme.decode(residual_payload[None], seed)[0]
            )
        return vector


def _clip_to_float32(vector: Doubles) -> Floats:
    return np.asarray(np.clip(vector, -FLOAT32_MAX, FLOAT32_MAX), np.float32)
