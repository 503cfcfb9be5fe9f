"""Detection and coding of running means and variances, as in BatchNorm.

A codec spreads its error evenly over a vector, which destroys the statistics of a small-scale
column. Here an entry x, for which the receiver has b, is rounded on a logarithmic grid, so its
error is a fixed fraction of min(|x|, |x - b|).
"""

from collections.abc import Sequence

import numpy as np

from fedgap.protocol import keys
from fedgap.protocol.arrays import Array, Doubles, Keys
from fedgap.protocol.codecs.base import count_bytes
from fedgap.protocol.codecs.bit_fields import from_bits, to_bits
from fedgap.protocol.tensor_payloads.tensors import TensorHeader, is_finite

MIN_WIDTH, DEFAULT_WIDTH, MAX_WIDTH = 8, 16, 32  # bits per entry
_HEADER_BYTES = 5  # the width, and the grid's minimum and maximum exponents
_MAX_OCTAVES = 64


def has_preceding_mean(specs: Sequence[TensorHeader], index: int) -> bool:
    """Return whether tensor `index` is a vector after one of the same spec, as a variance is."""
    spec, previous = specs[index], specs[index - 1]
    return bool(index) and spec.is_float_vector and previous[1:] == spec[1:]


def find_multiscale_statistics(specs: Sequence[TensorHeader], tensors: Sequence[Array]) -> set[int]:
    """Return the indices of the statistics whose columns differ in scale.

    Detection uses values, because lists of arrays have no names. A variance is a vector with no
    negative entry. It qualifies, with its mean, if its entries differ by a factor of 4, or if a
    mean exceeds 8 times the smallest standard deviation.
    """
    indices = set()
    for index, (spec, variance) in enumerate(zip(specs, tensors, strict=True)):
        if spec.is_float_vector and spec.size > 1 and is_finite(variance) and variance.min() >= 0:
            min_variance, has_mean = float(variance.min()), has_preceding_mean(specs, index)
            has_large_mean = (
                has_mean and float(np.abs(tensors[index - 1]).max()) > 8 * min_variance**0.5
            )
            if variance.any() and (has_large_mean or float(variance.max()) > 4 * min_variance):
                indices |= {index - has_mean, index}
    return indices


def count_encoded_bytes(size: int, width: int) -> int:
    """Return the encoded length of `size` entries at `width` bits each."""
    return _HEADER_BYTES + count_bytes(size * width)


def encode(vector: Array, base: Array | None, width: int, key: Keys | None) -> bytes:
    """Encode every entry as an "add base" bit, a sign and a level. A `key` makes rounding unbiased."""
    full = vector.astype(float)
    delta = full if base is None else full - base
    uses_delta = np.abs(delta) < np.abs(full)
    magnitudes = np.abs(values := np.where(uses_delta, delta, full))
    max_exponent = min(int(np.frexp(magnitudes.max())[1]), 1023)
    min_exponent = max(
        int(np.frexp(magnitudes.min(initial=magnitudes.max(), where=magnitudes > 0))[1]) - 1, -1021
    )
    exponents = np.array(
        [max(min(min_exponent, max_exponent - 1), max_exponent - _MAX_OCTAVES), max_exponent], ">i2"
    )
    step_count = 2 ** (width - 2) - 2
    position = (
        (np.log2(np.maximum(magnitudes, 1e-308)) - exponents[0])
        / (exponents[1] - exponents[0])
        * step_count
    )
    lower_levels = np.clip(np.floor(position) + 1, 0, step_count).astype(np.int64)
    low, high = (
        _decode_magnitudes(lower_levels, exponents, width),
        _decode_magnitudes(lower_levels + 1, exponents, width),
    )
    draws = 0.5 if key is None else keys.uniform(key, len(magnitudes))[0]
    levels = lower_levels + (draws * (high - low) < magnitudes - low)
    entries = (2 * uses_delta + (values < 0)) << (width - 2) | levels
    return bytes([width]) + exponents.tobytes() + np.packbits(to_bits(entries, width)).tobytes()


def decode(body: memoryview, size: int, base: Array | None) -> Doubles:
    """Return the `size` values that `encode` encoded as `body`."""
    width, exponents = body[0], np.frombuffer(body[1:_HEADER_BYTES], ">i2")
    bits = np.unpackbits(np.frombuffer(body[_HEADER_BYTES:], np.uint8), count=size * width)
    entries = from_bits(bits.reshape(size, width)).astype(np.int64)
    flags, levels = np.divmod(entries, 1 << (width - 2))
    values = _decode_magnitudes(levels, exponents, width) * np.where(flags & 1, -1, 1)
    return values if base is None else values + np.where(flags & 2, base, 0)


def _decode_magnitudes(levels: Array, exponents: Array, width: int) -> Doubles:
    """Map level 0 to zero, and the others geometrically from 2^exponents[0] to 2^exponents[1]."""
    fractions = (levels - 1) / (2 ** (width - 2) - 2)
    return np.where(
        levels > 0, np.exp2(exponents[0] + fractions * (exponents[1] - exponents[0])), 0
    )
