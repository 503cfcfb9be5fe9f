"""The contract of every built-in codec. A new key of CODECS is tested automatically."""

import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fedgap.protocol.codecs import CODECS, codec
from fedgap.protocol.errors import BudgetError, DamageError, InputError

# `index` takes only integers, and has tests of its own.
for_all_codecs = pytest.mark.parametrize("name", sorted(set(CODECS) - {"index"}))
for_both_scales = pytest.mark.parametrize("unbiased", [True, False])

SEEDS = st.integers(0, 2**64 - 1)
# Dimension and bits, over every mode of `auto` and both rotations.
SIZES = st.one_of(
    st.tuples(st.integers(1, 40), st.integers(1, 130)),
    st.tuples(st.integers(1, 300), st.floats(0.02, 3) | st.floats(3, 34)).map(
        lambda size: (size[0], max(int(size[0] * size[1]), 1))
    ),
)


def build_codec_with_min_budget(name, dimension, bits, unbiased=True):
    """Return the codec at `bits`, or at the minimum budget that its error reports."""
    try:
        return codec(name, dimension, bits, unbiased)
    except BudgetError as error:
        minimum = int(re.search(r"least that works is (\d+) bits", str(error))[1])
        return codec(name, dimension, minimum, unbiased)


@st.composite
def generate_batches(draw, vector_codec):
    """A dense, a heavy-tailed and an arbitrary vector, of any size that the budget can state."""
    largest = 2.0**122 if vector_codec.bits >= 12 else 1.0
    generator = np.random.default_rng(draw(SEEDS))
    dense = generator.uniform(-1, 1, vector_codec.dimension) * draw(st.floats(0, largest, width=32))
    any_number = st.floats(-largest, largest, width=32)
    arbitrary = draw(arrays(np.float32, vector_codec.dimension, elements=any_number))
    heavy = dense * generator.random(vector_codec.dimension) ** 9
    seeds = np.array(draw(st.lists(SEEDS, min_size=3, max_size=3)), np.uint64)
    return np.array([dense, heavy, arbitrary], np.float32), seeds


@for_all_codecs
@settings(max_examples=150)
@given(size=SIZES, unbiased=st.booleans(), data=st.data())
def test_messages_fit_and_are_the_same_alone_and_in_a_batch(name, size, unbiased, data):
    vector_codec = build_codec_with_min_budget(name, *size, unbiased)
    vectors, seeds = data.draw(generate_batches(vector_codec))
    untouched = vectors.copy()
    payloads = vector_codec.encode(vectors, seeds)
    payloads.flags.writeable = False
    decoded = vector_codec.decode(payloads, seeds)
    assert payloads.shape == (3, -(-vector_codec.bits // 8))
    assert vector_codec.length <= vector_codec.bits
    assert not np.unpackbits(payloads, axis=1)[:, vector_codec.length :].any()
    assert decoded.dtype == np.float32
    assert np.array_equal(vectors, untouched)
    for row in range(3):
        row_slice = slice(row, row + 1)
        assert np.array_equal(
            vector_codec.encode(vectors[row_slice], seeds[row_slice]), payloads[row_slice]
        )
        assert np.array_equal(
            vector_codec.decode(payloads[row_slice], seeds[row_slice]), decoded[row_slice]
        )


@for_all_codecs
@settings(max_examples=150)
@given(size=SIZES, data=st.data())
def test_the_least_squares_scale_is_a_contraction(name, size, data):
    vector_codec = build_codec_with_min_budget(name, *size, unbiased=False)
    vectors, seeds = data.draw(generate_batches(vector_codec))
    exact = vectors.astype(np.float64)
    error = vector_codec.decode(vector_codec.encode(vectors, seeds), seeds) - exact
    rounding = vector_codec.dimension * 2.0**-149
    assert (
        np.linalg.norm(error, axis=1) <= np.linalg.norm(exact, axis=1) * 1.0001 + rounding
    ).all()


@for_all_codecs
@settings(max_examples=100)
@given(size=SIZES, unbiased=st.booleans(), seed=SEEDS)
def test_any_bits_decode_to_finite_numbers_or_a_clear_error(name, size, unbiased, seed):
    vector_codec, generator = (
        build_codec_with_min_budget(name, *size, unbiased),
        np.random.default_rng(seed),
    )
    density = np.repeat([0, 0.03, 0.5, 0.5, 0.97, 1], 3)[:, None]
    bits = generator.random((len(density), vector_codec.bits)) < density
    bits[1::3, :3] = bits[2::3, :4] = True  # the escapes of `auto` and `fast`
    for payload in np.packbits(bits, axis=1):
        try:
            assert np.isfinite(vector_codec.decode(payload[None], [seed])).all()
        except DamageError:
            assert (
                name == "top-k" or vector_codec.length == 32 * vector_codec.dimension
            )  # raw floats


@for_all_codecs
@pytest.mark.parametrize("dimension", [2, 8, 33, 1921])
@pytest.mark.parametrize("rate", [1, 2, 4])
def test_bias_is_under_one_percent_where_none_is_claimed(name, dimension, rate, measure_bias):
    vector_codec = build_codec_with_min_budget(name, dimension, rate * dimension + 2)
    assert vector_codec.unbiased == (name not in ("sign", "top-k"))
    if vector_codec.unbiased:
        assert measure_bias(vector_codec, np.pad([1, 0.4], (0, dimension - 2))) < 0.01


@for_all_codecs
@for_both_scales
@pytest.mark.parametrize("size", [(1, 1), (2, 4), (10, 20), (100, 50), (100, 200), (40, 800)])
def test_zeros_stay_zeros(name, unbiased, size, round_trip):
    vector_codec = build_codec_with_min_budget(name, *size, unbiased)
    assert not round_trip(vector_codec, np.zeros((50, vector_codec.dimension), np.float32)).any()


@for_all_codecs
@for_both_scales
@pytest.mark.parametrize("distribution", ["gaussian", "lognormal"])
@pytest.mark.parametrize("bits", [200, 1200])
def test_the_error_is_the_same_from_1e_minus_38_to_1e37(
    name, unbiased, distribution, bits, sample_vectors, compute_errors
):
    vector_codec, vectors = (
        build_codec_with_min_budget(name, 400, bits, unbiased),
        sample_vectors(distribution, 40, 400),
    )
    vectors /= np.abs(vectors).max() / 3
    baseline_error = compute_errors(vector_codec, vectors).mean()
    for size in (1e-38, 1e-20, 1e-6, 1e3, 1e20, 1e37):
        assert compute_errors(vector_codec, vectors * np.float32(size)).mean() == pytest.approx(
            baseline_error, rel=0.2
        )


@for_all_codecs
@pytest.mark.parametrize("number", [np.nan, np.inf, -np.inf, 1e39])
def test_nan_and_infinity_are_rejected(name, number):
    with pytest.raises(InputError, match="vector 1 holds NaN or infinity"):
        build_codec_with_min_budget(name, 3, 40).encode([[1, 2, 3], [1, number, 3]], [0, 1])


@for_all_codecs
@pytest.mark.parametrize("dimension", [1, 5, 2000])
def test_budget_error_reports_minimum_budget(name, dimension):
    minimum = build_codec_with_min_budget(name, dimension, 0).bits
    with pytest.raises(BudgetError, match=rf"^uplink: .* is {minimum} bits"):
        codec(name, dimension, minimum - 1, section="uplink")


@for_all_codecs
def test_views_and_read_only_arrays_give_the_same_bytes(name, sample_vectors):
    vector_codec, vectors, seeds = (
        build_codec_with_min_budget(name, 50, 150),
        sample_vectors("lognormal", 4, 50),
        np.arange(4),
    )
    payloads = vector_codec.encode(vectors, seeds)
    vectors.flags.writeable = False
    for variant in (vectors, np.asfortranarray(vectors), vectors.astype(np.float64)):
        assert np.array_equal(vector_codec.encode(variant, seeds), payloads)
    strided = np.repeat(payloads, 2, axis=1)[:, ::2]
    assert np.array_equal(vector_codec.decode(strided, seeds), vector_codec.decode(payloads, seeds))
    assert vector_codec.decode(vector_codec.encode(vectors[:0], []), []).shape == (0, 50)


def test_another_process_sends_the_same_bytes_and_builds_codecs_without_numba():
    script = """
import hashlib, sys
import numpy as np
from fedgap.protocol.codecs import CODECS, codec
links = [codec(name, 90, bits) for name in sorted(set(CODECS) - {"index", "float32"})
         for bits in (110, 300)]
assert __name__ != "__main__" or "numba" not in sys.modules
vectors = np.random.default_rng(0).standard_normal((2, 90)) ** [[1], [5]]
digest = hashlib.sha256(b"".join(link.encode(vectors, [7, 8]).tobytes() for link in links))
print(digest.hexdigest())
"""
    namespace = {"__name__": "here"}
    exec(script, namespace)
    process = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True)
    assert process.stdout.strip() == namespace["digest"].hexdigest(), process.stderr
