"""`auto` with `shapes`: the contract for its low-rank and pyramid modes, and what they gain."""

import hashlib
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from threadpoolctl import threadpool_limits

from fedgap.protocol.codecs import codec
from fedgap.protocol.codecs.low_rank import factor_coding, matrices
from fedgap.protocol.errors import BudgetError, InputError

SEEDS = st.integers(0, 2**64 - 1)
MATRIX = st.lists(st.integers(4, 24), min_size=2, max_size=2) | st.just([5, 1, 3, 3])
TENSOR = MATRIX | st.lists(st.integers(0, 5), max_size=3)
SHAPES = st.tuples(MATRIX, st.lists(TENSOR, max_size=3)).flatmap(
    lambda case: st.permutations([case[0], *case[1]])
)
NETWORK = [(6, 1, 5, 5), (6,), (40, 150), (40,), (60, 40), (60,)]


def count_values(shapes):
    return sum(map(math.prod, shapes))


def generate_update(shapes, seed=0, decay=1.0):
    """Each matrix has singular values 1, 2^-decay, 3^-decay, ..., and rows of unequal sizes."""
    generator, parts = np.random.default_rng(seed), []
    for shape in filter(math.prod, shapes):
        rows = shape[0] if shape else 1
        columns = math.prod(shape) // rows
        values = np.arange(1, min(rows, columns) + 1) ** -decay
        left = generator.standard_normal((rows, len(values))) * generator.random((rows, 1))
        parts.append((left * values @ generator.standard_normal((len(values), columns))).ravel())
    return np.concatenate(parts).astype(np.float32)


@st.composite
def generate_codecs(draw, unbiased=None):
    shapes = draw(SHAPES)
    bits = draw(st.integers(24, 170) | st.integers(170, 33 * count_values(shapes)))
    unbiased = draw(st.booleans()) if unbiased is None else unbiased
    return codec("auto", count_values(shapes), bits, unbiased, shapes=shapes), shapes


@st.composite
def generate_batches(draw, shapes):
    """A vector of low rank, a sparse one, an arbitrary one and zeros, of any size."""
    scale, seed = 2.0 ** draw(st.integers(-148, 116)), draw(SEEDS)
    low = generate_update(shapes, seed, draw(st.floats(0, 8))) * scale
    sparse = low * (np.random.default_rng(seed).random(len(low)) < 3 / len(low))
    any_number = st.floats(-(2.0**122), 2.0**122, width=32)
    arbitrary = draw(arrays(np.float32, len(low), elements=any_number))
    seeds = np.array(draw(st.lists(SEEDS, min_size=4, max_size=4)), np.uint64)
    return np.array([low, sparse, arbitrary, 0 * low], np.float32), seeds


@settings(max_examples=100)
@given(generate_codecs(), st.data())
def test_messages_fit_and_are_the_same_alone_and_in_a_batch(case, data):
    vector_codec, shapes = case
    vectors, seeds = data.draw(generate_batches(shapes))
    vectors.flags.writeable = False
    payloads = vector_codec.encode(vectors, seeds)
    payloads.flags.writeable = False
    decoded = vector_codec.decode(payloads, seeds)
    assert not np.unpackbits(payloads, axis=1)[:, vector_codec.length :].any()
    assert not decoded[-1].any()
    for row in range(len(vectors)):
        row_slice = slice(row, row + 1)
        assert np.array_equal(
            vector_codec.encode(vectors[row_slice], seeds[row_slice]), payloads[row_slice]
        )
        assert np.array_equal(
            vector_codec.decode(payloads[row_slice], seeds[row_slice]), decoded[row_slice]
        )


@settings(max_examples=100)
@given(generate_codecs(unbiased=False), st.data())
def test_the_error_is_never_above_the_flat_codes(case, data):
    vector_codec, shapes = case
    vectors, seeds = data.draw(generate_batches(shapes))
    flat, exact = (
        codec("auto", vector_codec.dimension, vector_codec.bits, False),
        vectors.astype(np.float64),
    )
    auto_error, flat_error = (
        np.linalg.norm(candidate.decode(candidate.encode(vectors, seeds), seeds) - exact, axis=1)
        for candidate in (vector_codec, flat)
    )
    rounding = vector_codec.dimension * 2.0**-149 + 1e-7 * np.linalg.norm(exact, axis=1)
    assert (auto_error <= np.linalg.norm(exact, axis=1) + rounding).all()
    if vector_codec.bits >= 160:  # shorter flat messages can be lucky beyond what they expect
        assert (auto_error <= flat_error + rounding).all()


@settings(max_examples=100)
@given(generate_codecs(), SEEDS)
def test_any_bits_decode_to_finite_numbers(case, seed):
    (vector_codec, _), generator = case, np.random.default_rng(seed)
    if vector_codec.length == 32 * vector_codec.dimension:
        return
    bits = (
        generator.random((10, vector_codec.bits)) < np.repeat([0, 0.03, 0.5, 0.97, 1], 2)[:, None]
    )
    bits[:, :7], bits[::2, 7] = True, True
    assert np.isfinite(
        vector_codec.decode(np.packbits(bits, axis=1), np.full(10, seed, np.uint64))
    ).all()


@settings(max_examples=100)
@given(SHAPES, st.floats(0.5, 20), st.data())
def test_decoder_reproduces_encoder_reconstruction(shapes, rate, data):
    parts, bits = matrices.list_matrix_layouts(shapes), 240 + int(rate * count_values(shapes))
    for vector in filter(np.any, data.draw(generate_batches(shapes))[0]):
        payload, expected = factor_coding.encode(vector, parts, 8, bits)
        assert np.array_equal(factor_coding.decode(payload, parts, len(vector), 8, bits), expected)


def test_the_product_of_the_factors_is_the_same_in_any_order_of_its_sums(sample_vectors):
    left, right = (
        sample_vectors("gaussian", 50, matrices.MAX_RANK),
        sample_vectors("lognormal", 384, 70),
    )
    order = np.random.default_rng(0).permutation(matrices.MAX_RANK)
    product = factor_coding._multiply_exactly(left, right)
    assert np.array_equal(factor_coding._multiply_exactly(left[:, order], right[order]), product)
    assert product == pytest.approx(left.astype(np.float64) @ right, abs=1e-3)


@pytest.mark.parametrize("rank", [2, 10])
@pytest.mark.parametrize("rate", [2, 5])
def test_a_matrix_of_low_rank_nears_the_limit_for_its_degrees_of_freedom(
    rank, rate, compute_errors
):
    """With r equal singular values it has r (m + n - r) numbers, each at best within 4^-rate."""
    generator = np.random.default_rng(rank)
    left, right = (np.linalg.qr(generator.standard_normal((n, rank))).Q for n in (200, 300))
    vector_codec = codec("auto", 60_000, rate * rank * (500 - rank), False, shapes=[(200, 300)])
    error = compute_errors(vector_codec, (left @ right.T).reshape(1, -1).astype(np.float32))[0]
    assert 4.0**-rate < error < 2 * 2 * 4.0**-rate  # errors in the two factors add up


@pytest.mark.parametrize("unbiased", [True, False])
@pytest.mark.parametrize(("rate", "max_ratio"), [(0.5, 0.5), (1, 0.25), (2, 0.25)])
def test_updates_near_low_rank_have_far_less_error(unbiased, rate, max_ratio, compute_errors):
    vectors = np.array([generate_update(NETWORK, seed, 1.5) for seed in range(8)])
    arguments = "auto", count_values(NETWORK), int(rate * count_values(NETWORK)), unbiased
    auto_error = compute_errors(codec(*arguments, shapes=NETWORK), vectors).mean()
    assert auto_error < max_ratio * compute_errors(codec(*arguments), vectors).mean()


def test_residual_beyond_max_rank_is_encoded(compute_errors):
    """Noise on a strong matrix of rank 1, at 3 bits, is left with near 4^-3 of its energy."""
    generator = np.random.default_rng(0)
    matrix = generator.standard_normal((900, 1000)) + 30 * np.outer(
        generator.standard_normal(900), generator.standard_normal(1000)
    )
    vector_codec = codec("auto", matrix.size, 3 * matrix.size, False, shapes=[matrix.shape])
    error = (
        compute_errors(vector_codec, matrix.reshape(1, -1).astype(np.float32))[0]
        * np.square(matrix).mean()
    )
    assert 4.0**-3 < error < 6 * 4.0**-3


def test_threads_do_not_change_a_message():
    shapes = [(300, 500)]
    vector_codec, vector = (
        codec("auto", 150_000, 150_000, False, shapes=shapes),
        generate_update(shapes)[None],
    )
    payloads = []
    for threads in (1, 2):
        with threadpool_limits(threads):
            payloads.append(vector_codec.encode(vector, [0]))
    assert np.array_equal(*payloads)


def test_low_rank_mode_is_unbiased_with_residual(round_trip):
    shapes = [(12, 20), (12,)]
    vector_codec, vector = (
        codec("auto", 252, 600, shapes=shapes),
        generate_update(shapes, decay=2.0),
    )
    assert vector_codec.encode([vector], [0])[0, 0] == 0xFF
    residuals = round_trip(vector_codec, np.tile(vector, (1000, 1))) - vector
    # Without bias, the squared mean of n errors is 1/n of their mean square, within √(2/d).
    ratio = 1000 * np.square(residuals.mean(axis=0)).sum() / np.square(residuals).sum(axis=1).mean()
    assert ratio == pytest.approx(1, abs=4 * math.sqrt(2 / 252))


@pytest.mark.parametrize("bits", [28, 32, 48, 64, 100])
def test_pyramid_mode_is_unbiased(bits, round_trip):
    vector = np.pad(np.float32([0.31, -1, 0.02, 0.55]), (7, 139))
    vector_codec = codec("auto", 150, bits, shapes=[(150,)])
    assert vector_codec.encode([vector], [0])[0, 0] >> 4 == 0b1111
    decoded = round_trip(vector_codec, np.tile(vector, (3000, 1))).astype(np.float64)
    assert (np.abs(decoded.mean(axis=0) - vector) <= 4 * decoded.std(axis=0) / 3000**0.5).all()


@pytest.mark.parametrize("unbiased", [True, False])
@pytest.mark.parametrize("dimension", [5, 100, 2000])
@pytest.mark.parametrize("entries", [1, 2, 4])
def test_short_messages_do_not_lose_to_qsgd_or_top_k(
    unbiased, dimension, entries, sample_vectors, compute_errors
):
    vectors = sample_vectors("gaussian", 150, dimension)
    vectors[:, entries:] = 0
    vectors = np.random.default_rng(0).permuted(vectors, axis=1)
    for bits in (27, 32, 48, 64, 96, 127):
        auto_error = compute_errors(
            codec("auto", dimension, bits, unbiased, shapes=[(dimension,)]), vectors
        )
        for name in ("qsgd", "auto") if unbiased else ("qsgd", "auto", "top-k"):
            try:
                excess = auto_error - compute_errors(
                    codec(name, dimension, bits, unbiased), vectors
                )
            except BudgetError:
                continue
            assert excess.mean() <= 3 * excess.std() / 150**0.5 + 1e-10, (name, bits)


@pytest.mark.parametrize("unbiased", [True, False])
@pytest.mark.parametrize("distribution", ["gaussian", "sparse"])
@pytest.mark.parametrize("rate", [0.25, 1, 4])
def test_shapes_do_not_increase_error_at_full_rank(
    unbiased, distribution, rate, sample_vectors, compute_errors
):
    vectors = sample_vectors(distribution, 10, count_values(NETWORK))
    arguments = "auto", count_values(NETWORK), int(rate * count_values(NETWORK)), unbiased
    auto_error = compute_errors(codec(*arguments, shapes=NETWORK), vectors)
    assert (auto_error <= compute_errors(codec(*arguments), vectors)).all()


def test_without_shapes_the_messages_are_those_of_the_first_release():
    """Integers keep the sparse mode's arithmetic exact, so this holds on any processor."""
    vectors = np.zeros((3, 200), np.float32)
    vectors[0, 7], vectors[1, [3, 150]], vectors[2, ::40] = 3, (1, -6), (1, 2, -4, 8, 16)
    digest = hashlib.sha256()
    for bits in (48, 64, 127, 400):
        digest.update(codec("auto", 200, bits, False).encode(vectors, [1, 2, 3]).tobytes())
    assert digest.hexdigest()[:16] == "a6f1a3c6117ce836"


@pytest.mark.parametrize(
    ("shapes", "expected_text"),
    [([(3, 4)], "hold 12 numbers, but dimension is 10"), ((2, 5), "like"), ([(-2, -5)], "like")],
)
def test_invalid_shapes_are_rejected(shapes, expected_text):
    for name in ("auto", "fast"):
        with pytest.raises(InputError, match=expected_text):
            codec(name, 10, 40, shapes=shapes)


def test_the_manuals_example_runs(read_code_blocks):
    names = {}
    exec(read_code_blocks("docs/codecs.md", "python")[0], names)
    assert names["heard"].shape == (1, 10_000)
