"""How a client reports an overflowed update within its bit budget.

Codecs take only finite vectors, so the client encodes a constant `SENTINEL` vector instead. That is
so far above `LIMIT` that it still decodes to an overflow after quantization.
"""

import numpy as np

from fedgap.protocol.arrays import Floats, Indices

LIMIT = np.float32(1e18)  # its square, a loss, is about to overflow float32
SENTINEL = np.float32(1e27)


def find_overflowed_rows(vectors: Floats) -> Indices:
    """Return the indices of the rows that hold NaN or a magnitude of at least `LIMIT`."""
    if -LIMIT < vectors.min(initial=0) <= vectors.max(initial=0) < LIMIT:
        return np.zeros(0, np.int64)
    return np.flatnonzero(~(np.abs(vectors) < LIMIT).all(axis=1))


def fill_rows(vectors: Floats, row_indices: Indices, value: Floats | np.float32 | float) -> Floats:
    """Return `vectors` with the rows `row_indices` set to `value`. The argument is not modified."""
    if len(row_indices):
        vectors = vectors.copy()
        vectors[row_indices] = value
    return vectors
