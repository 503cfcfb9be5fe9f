"""Kernels shared by all codecs: bit fields in rows of 64-bit words, and seeded random draws."""

import numpy as np

from fedgap.protocol.arrays import Keys
from fedgap.protocol.jit.compiler import compile_kernel, mix_bits
from fedgap.protocol.keys import GOLDEN_GAMMA

# Each use of a message's seed reads a disjoint range of the random stream.
ROTATION_OFFSET, NORM_DITHER_OFFSET, ROUNDING_OFFSET = 0, 1 << 60, 1 << 61
FLOAT32_MAX = float(np.finfo(np.float32).max)

# With no signature, numba would compile these again for every constant that a caller passes.


@compile_kernel(signature_or_function="void(uint64[::1], int64, int64, int64)")
def write_bits(words: Keys, position: int, value: int, width: int) -> None:
    """Write `value` to the `width` (1 to 63) bits starting at `position`, which must be zero."""
    word, offset = np.uint64(position >> 6), np.uint64(position & 63)
    field = np.uint64(value) << np.uint64(64 - width)
    words[word] |= field >> offset
    words[word + np.uint64(1)] |= field << np.uint64(1) << (np.uint64(63) - offset)


@compile_kernel(signature_or_function="int64(uint64[::1], int64, int64)")
def read_bits(words: Keys, position: int, width: int) -> int:
    """Return the `width` (0 to 63) bits starting at `position`."""
    word, offset = np.uint64(position >> 6), np.uint64(position & 63)
    next_bits = words[word + np.uint64(1)] >> np.uint64(1) >> (np.uint64(63) - offset)
    field: int = (words[word] << offset | next_bits) >> np.uint64(1) >> np.uint64(63 - width)
    return field


@compile_kernel(signature_or_function="uint64(uint64, int64)")
def draw_word(seed: np.uint64, position: int) -> np.uint64:
    """Return the uniform 64-bit word at `position` of the random stream of `seed`."""
    word: np.uint64 = mix_bits(mix_bits(seed) + np.uint64(position + 1) * GOLDEN_GAMMA)
    return word


@compile_kernel(signature_or_function="float64(uint64, int64)")
def draw_uniform(seed: np.uint64, position: int) -> np.float64:
    """Return `draw_word(seed, position)` mapped to (0, 1)."""
    return (np.int64(draw_word(seed, position) >> np.uint64(12)) + 0.5) * 2.0**-52
