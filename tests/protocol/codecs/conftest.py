import runpy

import numpy as np
import pytest


def _run_round_trip(vector_codec, vectors):
    seeds = np.arange(len(vectors), dtype=np.uint64)
    return vector_codec.decode(vector_codec.encode(vectors, seeds), seeds)


@pytest.fixture
def sample_vectors(pytestconfig):
    """sample_vectors(distribution, count, dimension): seeded "gaussian", "lognormal" or "sparse" vectors."""
    benchmark = runpy.run_path(pytestconfig.rootpath / "benchmarks/vectors.py")
    return lambda *arguments: benchmark["sample"](*arguments)[0]


@pytest.fixture
def round_trip():
    """round_trip(codec, vectors): the vectors, encoded and decoded with the seeds 0, 1, ..."""
    return _run_round_trip


@pytest.fixture
def compute_errors():
    """compute_errors(codec, vectors): [message] squared errors, relative to the squared norms."""

    def compute_errors(vector_codec, vectors):
        exact = vectors.astype(np.float64)
        return ((_run_round_trip(vector_codec, vectors) - exact) ** 2).sum(axis=1) / (exact**2).sum(
            axis=1
        )

    return compute_errors


@pytest.fixture
def measure_bias():
    """measure_bias(codec, vector): ‖mean decoded - vector‖ / ‖vector‖, with a standard error of 0.3%."""

    def measure_bias(vector_codec, vector):
        vector = np.asarray(vector, np.float32)
        batch = np.tile(vector, (max(2**20 // len(vector), 200), 1))
        total, squares, count, energy = 0.0, 0.0, 0, float(vector @ vector)
        while not count or squares / count**2 > 0.003**2 * energy:
            seeds = np.arange(count, count + len(batch), dtype=np.uint64)
            error = vector_codec.decode(vector_codec.encode(batch, seeds), seeds) - vector
            total += error.sum(axis=0, dtype=np.float64)
            squares, count = squares + float(np.vdot(error, error)), count + len(batch)
        return np.linalg.norm(total / count) / np.sqrt(energy)

    return measure_bias
