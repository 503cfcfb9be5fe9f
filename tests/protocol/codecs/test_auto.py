"""The error of `auto` and `fast` against known answers, and the bias of each of their modes."""

import numpy as np
import pytest

from fedgap.protocol.codecs import CODECS, codec
from fedgap.protocol.codecs.dense.rotated import RotatedScheme
from fedgap.protocol.errors import BudgetError

LLOYD_MAX = {1: 0.3634, 2: 0.1175, 3: 0.03454, 4: 0.009497}  # Max (1960): Gaussian squared error


def compute_shannon_limit(rate):
    return 1 / (4**rate - 1)


@pytest.mark.parametrize(
    ("dimension", "rate", "factor"),
    [(2000, rate, 1.2) for rate in (0.1, 0.25, 0.5, 0.9, 1, 1.25)]
    + [(dimension, rate, 1.12) for dimension in (2000, 2**20) for rate in (2, 3, 4)]
    + [(100, rate, 1.4) for rate in (2, 3, 4)]
    + [(2000, 7.3, 1.12), (2000, 16, 1.12), (30_000, 0.5, 1.2)],
)
def test_auto_is_near_the_shannon_limit(dimension, rate, factor, sample_vectors, compute_errors):
    vectors = sample_vectors("gaussian", max(400_000 // dimension, 1), dimension)
    error = compute_errors(codec("auto", dimension, round(rate * dimension)), vectors).mean()
    assert compute_shannon_limit(rate) < error < factor * compute_shannon_limit(rate)


@pytest.mark.parametrize("rate", LLOYD_MAX)
@pytest.mark.parametrize("distribution", ["gaussian", "lognormal", "sparse"])
def test_fast_has_the_lloyd_max_error_on_any_vector(
    rate, distribution, sample_vectors, compute_errors
):
    vectors, minimum = sample_vectors(distribution, 10, 50_001), LLOYD_MAX[rate]
    for unbiased, expected in ((False, minimum), (True, minimum / (1 - minimum))):
        vector_codec = codec("fast", 50_001, rate * 50_001, unbiased)
        assert compute_errors(vector_codec, vectors).mean() == pytest.approx(expected, rel=0.015)


@pytest.mark.parametrize("dimension", [33, 34, 35, 64, 255, 1921])
def test_rotation_mixes_every_coordinate(dimension, sample_vectors, compute_errors):
    vector_codec = codec("fast", dimension, 3 * dimension)
    baseline_error = compute_errors(vector_codec, sample_vectors("gaussian", 500, dimension)).mean()
    for index in (0, dimension // 2, dimension - 2, dimension - 1):
        spikes = np.zeros((500, dimension), np.float32)
        spikes[:, index] = 1
        assert compute_errors(vector_codec, spikes).mean() == pytest.approx(baseline_error, rel=0.1)


@pytest.mark.parametrize("distribution", ["gaussian", "lognormal", "sparse"])
@pytest.mark.parametrize("unbiased", [True, False])
@pytest.mark.parametrize(
    ("dimension", "rate"), [(2000, 0.1), (2000, 0.5), (2000, 2), (2000, 8), (100, 2), (100, 4)]
)
def test_no_built_in_beats_auto(
    distribution, unbiased, dimension, rate, sample_vectors, compute_errors
):
    vectors, bits = (
        sample_vectors(distribution, 100_000 // dimension, dimension),
        round(rate * dimension),
    )
    auto_error = compute_errors(codec("auto", dimension, bits, unbiased), vectors).mean()
    for name in CODECS.keys() - {"auto", "index"}:
        try:
            other_codec = codec(name, dimension, bits, unbiased)
        except BudgetError:
            continue
        if other_codec.unbiased == unbiased:
            assert auto_error <= 1.05 * compute_errors(other_codec, vectors).mean(), name


@pytest.mark.parametrize(
    ("quantizer", "dimension", "bits"),
    [
        ("lloyd", 1, 1),
        ("lloyd", 3, 1),
        ("lloyd", 5, 10),
        ("lloyd", 40, 30),
        ("bit_shift", 16, 24),
        ("bit_shift", 33, 50),
        ("trellis", 33, 66),
        ("trellis", 1921, 3842),
    ],
)
def test_each_quantizer_is_unbiased_after_the_rotation(quantizer, dimension, bits, measure_bias):
    vector_codec = RotatedScheme(quantizer, dimension, bits, unbiased=True, bound=2.0)
    assert measure_bias(vector_codec, np.pad([1, 0.4], (0, dimension))[:dimension]) < 0.01


@pytest.mark.parametrize(
    ("distribution", "dimension", "bits"),
    [("sparse", 500, 70), ("sparse", 500, 90), ("lognormal", 200, 800)],
)
def test_the_sparse_mode_is_unbiased(distribution, dimension, bits, sample_vectors, measure_bias):
    vector_codec, vector = (
        codec("auto", dimension, bits),
        sample_vectors(distribution, 1, dimension),
    )
    assert vector_codec.encode(vector, [0])[0, 0] >> 4 == 0b1111
    assert measure_bias(vector_codec, vector[0]) < 0.01


@pytest.mark.parametrize("norm", [1e-9, 0.02, 99, 101, 1e9])
def test_twelve_bits_carry_any_norm_without_bias(norm, measure_bias):
    assert measure_bias(codec("auto", 2, 12), [0.6 * norm, 0.8 * norm]) < 0.01


def test_small_budget_rejects_norm_over_bound_unless_biased(measure_bias, compute_errors):
    vector = np.float32([[300, 400]])
    with pytest.raises(BudgetError, match=r"^uplink 'auto': .* norm 500.* Raise `bound`"):
        codec("auto", 2, 8, section="uplink").encode(vector, [0])
    assert measure_bias(codec("auto", 2, 8, bound=500), vector[0]) < 0.01
    assert compute_errors(codec("auto", 2, 8, unbiased=False), vector.repeat(99, axis=0)).max() < 1


def test_tight_bound_reduces_error_at_small_budget(compute_errors):
    ones = np.ones((10_000, 1), np.float32)
    tight, loose = (
        compute_errors(codec("auto", 1, 2, **options), ones) for options in ({"bound": 2}, {})
    )
    assert tight.mean() < loose.mean() / 3


def test_auto_is_lossless_at_32_bits_and_on_sparse_vectors_well_before(sample_vectors, round_trip):
    for distribution, rate in (("gaussian", 32), ("sparse", 1)):
        vectors = sample_vectors(distribution, 20, 1000)
        assert np.array_equal(round_trip(codec("auto", 1000, rate * 1000), vectors), vectors)


@pytest.mark.parametrize(
    ("dimension", "bits", "rounds"), [(500, 50, 400), (5, 10, 60), (2, 4, 200)]
)
@pytest.mark.parametrize("name", ["auto", "fast"])
def test_repeated_residual_coding_converges(name, dimension, bits, rounds, sample_vectors):
    vector_codec, residual = (
        codec(name, dimension, bits, unbiased=False),
        sample_vectors("gaussian", 4, dimension),
    )
    for round_index in range(rounds):
        seeds = 4 * round_index + np.arange(4)
        residual -= vector_codec.decode(vector_codec.encode(residual, seeds), seeds)
    assert np.abs(residual).max() < 0.03
