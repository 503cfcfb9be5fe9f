"""The simple codecs against messages worked out from their layouts."""

import struct

import numpy as np
import pytest

from fedgap.protocol.codecs import codec
from fedgap.protocol.errors import BudgetError, DamageError, InputError


def encode_to_bit_string(vector_codec, vector):
    return "".join(
        map(str, np.unpackbits(vector_codec.encode([vector], [0]))[: vector_codec.length])
    )


def test_float32_is_little_endian_and_leaves_a_larger_budget_empty():
    vector_codec, vectors = codec("float32", 2, 100), np.float32([[1.5, -1e-40]])
    payloads = vector_codec.encode(vectors, [0])
    assert vector_codec.length == 64
    assert payloads.tobytes() == struct.pack("<2f", 1.5, -1e-40) + bytes(5)
    assert np.array_equal(vector_codec.decode(payloads, [0]), vectors)


def test_float32_shares_no_memory_with_its_arguments():
    vector_codec, vectors = codec("float32", 2, 64), np.ones((1, 2), np.float32)
    payloads = vector_codec.encode(vectors, [0])
    assert not np.shares_memory(payloads, vectors)
    assert not np.shares_memory(payloads, vector_codec.decode(payloads, [0]))


@pytest.mark.parametrize("bits", [1, 3, 8, 11, 24, 64])
def test_index_is_big_endian_and_lossless(bits, round_trip):
    vector_codec, numbers = (
        codec("index", 1, bits),
        np.float32([[0], [1], [2 ** min(bits, 24) - 1]]),
    )
    assert encode_to_bit_string(vector_codec, [1]) == f"{1:0{bits}b}"
    assert np.array_equal(round_trip(vector_codec, numbers), numbers)
    with pytest.raises(BudgetError, match=f"needs {bits + 1} bits"):
        vector_codec.encode([[2.0**bits]], [0])


def test_index_rejects_anything_but_one_nonnegative_integer():
    for number in (-1, 0.5):
        with pytest.raises(InputError, match="not a non-negative integer"):
            codec("index", 1, 3).encode([[number]], [0])
    with pytest.raises(InputError, match="one integer"):
        codec("index", 2, 3)


def test_sign_sends_the_mean_magnitude_or_uses_the_fixed_scale(round_trip):
    vector = np.float32([[3, -1, 0, -2]])
    sent, fixed = codec("sign", 4, 14), codec("sign", 4, 4, scale=0.25)
    assert encode_to_bit_string(sent, vector[0]) == "1010" + "100000000" + "1"
    assert round_trip(sent, vector).tolist() == [[1.5, -1.5, 1.5, -1.5]]
    assert round_trip(fixed, vector).tolist() == [[0.25, -0.25, 0.25, -0.25]]


def test_top_k_indices_count_against_budget(round_trip):
    vector = np.float32([[1, -4, 0, 2, 3]])
    assert round_trip(codec("top-k", 5, 69), vector).tolist() == [[0, -4, 0, 0, 0]]
    assert round_trip(codec("top-k", 5, 70), vector).tolist() == [[0, -4, 0, 0, 3]]
    assert encode_to_bit_string(codec("top-k", 5, 35), vector[0]) == f"001{0xC0800000:b}"
    with pytest.raises(DamageError, match="coordinate 7 of 5"):
        codec("top-k", 5, 35).decode(np.uint8([[0xE0, 0, 0, 0, 0]]), [0])


def test_qsgd_has_the_variance_of_stochastic_rounding(sample_vectors, round_trip):
    vector = sample_vectors("gaussian", 1, 200)
    decoded = round_trip(codec("qsgd", 200, 600), vector.repeat(4000, axis=0))
    step = float(np.abs(decoded[decoded != 0]).min())
    probability = np.abs(vector[0]) / step % 1
    assert np.abs(decoded - vector).max() < step
    assert decoded.var(axis=0) == pytest.approx(
        probability * (1 - probability) * step**2, abs=0.02 * step**2
    )
