import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from fedgap.protocol import keys as keyed
from fedgap.protocol.errors import BudgetError, DamageError, InputError
from fedgap.protocol.tensor_payloads import lossless, running_statistics
from fedgap.protocol.tensor_payloads.link_config import validate_link_table
from fedgap.protocol.tensor_payloads.payloads import PayloadCoder
from fedgap.protocol.tensor_payloads.tensors import TensorHeader

RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.normal(size=(64, 64)).astype(np.float32)


def build_coder(tensors, direction="up", seed_label=1, **link):
    specs = [TensorHeader(name, array.dtype, array.shape) for name, array in tensors.items()]
    return PayloadCoder(specs, validate_link_table(direction, link), direction, 0, seed_label)


def run_round_trip(tensors, bases=None, **options):
    coder = build_coder(tensors, **options)
    payload = coder.encode(tensors, bases or {})
    return dict(zip(tensors, coder.decode(payload, bases or {}), strict=True)), payload


def compute_relative_error(decoded, sent):
    return np.square(decoded - sent, dtype=float).sum() / np.square(sent, dtype=float).sum()


SHAPES = arrays.array_shapes(min_dims=0, min_side=0, max_side=5)
EXACT = arrays.arrays(arrays.integer_dtypes() | arrays.boolean_dtypes(), SHAPES)
FLOATS = st.sampled_from([16, 32, 64]).flatmap(
    lambda width: arrays.arrays(
        f"f{width // 8}", SHAPES, elements=st.floats(-65504, 65504, width=width)
    )
)


@given(
    st.lists(EXACT | FLOATS, max_size=4),
    st.sampled_from(["up", "down"]),
    st.sampled_from([None, 5.5]),
)
def test_any_tensors_keep_their_types_within_the_budget(others, direction, rate):
    tensors = {"0/w": WEIGHTS} | {f"0/{index}": array for index, array in enumerate(others)}
    decoded, payload = run_round_trip(tensors, direction=direction, bits_per_parameter=rate)
    assert rate is None or len(payload) == rate * sum(x.size for x in tensors.values()) // 8
    for name, sent in tensors.items():
        assert (decoded[name].dtype, decoded[name].shape) == (sent.dtype, sent.shape)
        assert np.isfinite(decoded[name]).all()
        if rate is None or sent.dtype.kind != "f":
            assert np.array_equal(decoded[name], sent)


def test_per_tensor_scales_give_error_near_shannon_limit():
    tensors = {"0/large": 1e4 * WEIGHTS, "0/small": 1e-4 * WEIGHTS.T, "0/bias": WEIGHTS[0, :16]}
    decoded, _ = run_round_trip(tensors, bits_per_parameter=2)
    limit = 1 / (2**4 - 1)
    assert all(
        limit < compute_relative_error(decoded[name], tensors[name]) < 1.4 * limit
        for name in ("0/large", "0/small")
    )
    assert compute_relative_error(decoded["0/bias"], tensors["0/bias"]) < 0.01


def test_the_uplink_is_unbiased():
    base = {"0/w": WEIGHTS[:8], "0/gain": 1 + WEIGHTS[8, :20] / 10}
    tensors = {name: array + np.float32(0.01) * np.sin(9 * array) for name, array in base.items()}
    draws = [
        run_round_trip(tensors, base, seed_label=n, bits_per_parameter=1)[0] for n in range(400)
    ]
    for name, sent in tensors.items():
        values = np.array([array[name] for array in draws], float)
        z = (values.mean(axis=0) - sent) / (values.std(axis=0) / 20)
        assert np.mean(z**2) < 1 + 4 * np.sqrt(2 / z.size)


def test_frozen_tensors_leave_their_bits_to_the_others():
    bases = {"0/frozen": WEIGHTS, "0/w": WEIGHTS}
    tensors = bases | {"0/w": WEIGHTS + WEIGHTS.T / 100}
    decoded, _ = run_round_trip(tensors, bases, bits_per_parameter=2)
    assert np.array_equal(decoded["0/frozen"], WEIGHTS)
    assert compute_relative_error(decoded["0/w"] - WEIGHTS, WEIGHTS.T / 100) < 1.4 / (2**8 - 1)


def test_gradient_with_model_keys_is_not_delta_coded():
    gradient = WEIGHTS.T / 1000
    decoded, _ = run_round_trip({"0/w": gradient}, {"0/w": WEIGHTS}, bits_per_parameter=2)
    assert compute_relative_error(decoded["0/w"], gradient) < 0.1


@pytest.mark.parametrize("direction", ["up", "down"])
def test_running_statistics_have_bounded_relative_error(direction):
    deviations = np.geomspace(1e-2, 1e3, 64, dtype=np.float32)
    tensors = {"0/0": WEIGHTS, "0/1": deviations * WEIGHTS[0], "0/2": deviations**2}
    decoded, _ = run_round_trip(tensors, direction=direction, bits_per_parameter=2)
    for name in ("0/1", "0/2"):
        assert np.abs(decoded[name] / tensors[name] - 1).max() < 0.01


def test_variances_stay_positive_at_low_rate():
    tensors = {"0/0": WEIGHTS[0] / 10, "0/1": np.linspace(0.5, 1.5, 64, dtype=np.float32)}
    for seed_label in range(20):
        assert run_round_trip(tensors, seed_label=seed_label, bits=96)[0]["0/1"].min() >= 0.5


def test_the_code_for_statistics_is_unbiased():
    vector = np.geomspace(1e-3, 1e3, 200) * np.sign(WEIGHTS.flat[:200])
    base = vector * (1 + WEIGHTS.flat[200:400])
    bodies = (running_statistics.encode(vector, base, 8, keyed.fold_in(0, n)) for n in range(400))
    values = np.array([running_statistics.decode(memoryview(body), 200, base) for body in bodies])
    noisy = (values != values[0]).any(axis=0)
    z = (values.mean(axis=0) - vector)[noisy] / (values.std(axis=0)[noisy] / 20)
    assert noisy.sum() > 190
    assert np.mean(z**2) < 1 + 4 * np.sqrt(2 / z.size)


@given(arrays.arrays(arrays.scalar_dtypes(), st.integers(1, 300)), st.booleans())
def test_exact_tensors_keep_every_bit(tensor, has_base):
    base = np.roll(tensor, 1) if has_base else None
    stream = lossless.compress_tensor(tensor, base)
    assert lossless.measure_stream_length(memoryview(stream + b"more")) == len(stream)
    decoded = lossless.decompress_tensor(
        TensorHeader("x", tensor.dtype, tensor.shape), memoryview(stream), base
    )
    assert decoded.tobytes() == tensor.tobytes()


def test_tensor_spanning_several_chunks():
    tensor = RANDOM.normal(size=600_001).astype(np.float32)
    decoded, _ = run_round_trip({"0/w": tensor}, direction="down", bits_per_parameter=2)
    assert all(
        compute_relative_error(a, b) < 0.08
        for a, b in zip(*(np.array_split(x, 7) for x in (decoded["0/w"], tensor)), strict=True)
    )


KEEP_MASK = RANDOM.random((64, 64)) < 0.5
MASKS = {
    "pruning": KEEP_MASK.astype(np.float32),
    "half precision": KEEP_MASK.astype(np.float16),
    "boolean": KEEP_MASK,
    "integer": KEEP_MASK.astype(np.int64),
    "additive": np.where(KEEP_MASK, 0, -1e9).astype(np.float32),
    "minus infinity": np.triu(np.full((64, 64), -np.inf, np.float32)),
    "NaN and infinity": np.where(KEEP_MASK, np.nan, np.inf),
    "of many spans": np.tril(np.ones((400, 400), np.float32)),
}


@pytest.mark.parametrize("direction", ["up", "down"])
@pytest.mark.parametrize("name", MASKS)
def test_mask_is_exact_at_one_bit_per_parameter(name, direction):
    tensors = {"0/w": WEIGHTS, "0/mask": MASKS[name]}
    decoded, _ = run_round_trip(tensors, direction=direction, bits_per_parameter=1)
    assert decoded["0/mask"].tobytes() == MASKS[name].tobytes()
    assert compute_relative_error(decoded["0/w"], WEIGHTS) < 0.6


@pytest.mark.parametrize("codec", ["auto", "fast", "qsgd", "sign", "top-k", "float32"])
@pytest.mark.parametrize("others", [{}, {"0/count": np.array(0)}, {"0/mask": MASKS["pruning"]}])
def test_reported_minimum_budget_fits_later_messages(codec, others):
    first = {f"0/{n}": np.zeros(shape) for n, shape in enumerate([(3, 4), 3, 3, (5, 7)])}
    later = {name: np.abs(RANDOM.normal(size=x.shape)) for name, x in first.items()} | others
    if "0/count" in others:
        later["0/count"] = np.array(0x0123_4567_89AB_CDEF)
    with pytest.raises(BudgetError) as error_info:
        run_round_trip(first | others, codec=codec, bits=8)
    match = re.search(
        r"at least ([\d,]+)\. Set bits_per_parameter to ([\d.]+)", str(error_info.value)
    )
    for link in ({"bits": int(match[1].replace(",", ""))}, {"bits_per_parameter": float(match[2])}):
        for direction in ("up", "down"):
            run_round_trip(first | others, codec=codec, direction=direction, **link)
            decoded, _ = run_round_trip(later, first, codec=codec, direction=direction, **link)
            assert all(np.array_equal(decoded[name], later[name]) for name in others)


def test_corrupt_payload_is_rejected():
    with pytest.raises(DamageError, match="damaged"):
        next(build_coder({"0/w": WEIGHTS}, bits=800).decode(b"\x1f" * 100, {}))


def test_insufficient_or_exceeded_budget_is_rejected():
    tensors = {"0/w": WEIGHTS, "0/ids": RANDOM.integers(1 << 60, size=500)}
    with pytest.raises(BudgetError, match=r"need at least .* 'ids' is the largest"):
        run_round_trip(tensors, bits_per_parameter=2)
    _, payload = run_round_trip({"0/w": WEIGHTS}, bits=1001)
    with pytest.raises(BudgetError, match="1,008 bits"):
        next(build_coder({"0/w": WEIGHTS}, bits=1001).decode(payload + b"\1", {}))


@pytest.mark.parametrize(
    ("keys", "expected_text"),
    [
        ({"bits_per_parameter": 0}, "uplink.bits_per_parameter"),
        ({"bits": [8, 16]}, "one budget"),
        ({"bits": 8, "codec": "fats"}, "Did you mean 'fast'"),
        ({"bits": 8, "bitz": 1}, "bitz"),
        ({"bitz": 1}, "bitz"),
        ({"codec": "qsgd"}, "needs a budget"),
        ({"bits": 8, "error_feedback": True}, "error_feedback"),
    ],
)
def test_invalid_link_setting_is_named_in_error(keys, expected_text):
    with pytest.raises(InputError, match=expected_text):
        validate_link_table("uplink", keys)


@pytest.mark.parametrize("direction", ["up", "down"])
def test_the_matrices_of_a_large_network_are_coded_as_factors(direction):
    """The second is split into chunks, and the others share one across a vector."""
    tensors, random = {}, np.random.default_rng(1)
    for index, (rows, *rest) in enumerate([(20, 3, 5, 5), (700, 800), (30, 90), (90,), (40, 50)]):
        columns = int(np.prod(rest))
        factors = random.normal(size=(rows, 3)) @ random.normal(size=(3, columns))
        tensor = factors + 0.05 * random.normal(size=(rows, columns))
        tensors[f"0/{index}"] = tensor.reshape(rows, *rest).astype(np.float32)
    link = {"direction": direction, "bits_per_parameter": 0.5}
    (decoded, payload), (flat, _) = (
        run_round_trip(tensors, **link),
        run_round_trip(tensors, shapes=False, **link),
    )
    assert len(payload) == sum(array.size for array in tensors.values()) // 16
    for name, sent in tensors.items():
        # On the downlink a small matrix cannot borrow bytes from a large one, and gains less.
        gain = 20 if direction == "up" or sent.size > 10_000 else 4
        assert compute_relative_error(decoded[name], sent) <= compute_relative_error(
            flat[name], sent
        ) / (gain if sent.ndim > 1 else 0.5)
