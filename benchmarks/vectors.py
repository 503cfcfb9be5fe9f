"""The vectors on which codecs are measured and tested."""

import numpy as np

from fedgap.protocol.arrays import Floats, Keys


def sample(distribution: str, count: int, dimension: int) -> tuple[Floats, Keys]:
    """Return [count, dimension] vectors and their seeds. An unknown `distribution` is Gaussian."""
    generator = np.random.default_rng([count, dimension])
    vectors = generator.standard_normal((count, dimension), np.float32)
    if distribution == "lognormal":
        vectors = np.exp(vectors)
    if distribution.endswith("sparse"):
        vectors[:, max(dimension // 100, 1) :] = 0
        vectors = generator.permuted(vectors, axis=1)
    return vectors, generator.integers(2**31, size=count).astype(np.uint64)
