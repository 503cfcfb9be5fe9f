"""Elias's gamma code and a logarithmic grid of step sizes, for the codecs that do not rotate."""

import numpy as np

from fedgap.protocol.arrays import Keys
from fedgap.protocol.codecs.bit_stream import read_bits, write_bits
from fedgap.protocol.jit.compiler import compile_kernel

# A step code is the high bits of a float64: 9 bits of exponent (2^-256 to 2^256) and 4 of mantissa.
STEP_BITS, STEPS_PER_OCTAVE = 13, 16
STEP_CODE_OFFSET = (1023 - 256) * STEPS_PER_OCTAVE
MAX_GAMMA_BITS = 31  # maximum bit length of a gamma-coded integer


@compile_kernel()
def encode_step(size: float) -> int:
    """Return the code of the largest step that is at most `size`."""
    return int(np.float64(size).view(np.int64) >> 48) - STEP_CODE_OFFSET


@compile_kernel()
def decode_step(code: int) -> float:
    """Return the step size of `code`."""
    return float(np.int64(code + STEP_CODE_OFFSET << 48).view(np.float64))


@compile_kernel()
def get_bit_length(number: float) -> int:
    """Return the bit length of the integer part of `number`, which is in [0, 2^53]."""
    return max(int(np.float64(number).view(np.int64) >> 52) - 1022, 0)


@compile_kernel()
def write_gamma(words: Keys, position: int, number: int) -> int:
    """Write `number` >= 1 in 2 · bit_length - 1 bits, and return the next bit position."""
    width = get_bit_length(float(number))
    write_bits(words, position + width - 1, number, width)
    return position + 2 * width - 1


@compile_kernel()
def read_gamma(words: Keys, position: int, stop: int) -> tuple[int, int]:
    """Return (number, next bit position). Never read beyond the word after that of bit `stop`."""
    leading_bits = read_bits(words, min(position, stop), MAX_GAMMA_BITS) | 1
    zero_count = MAX_GAMMA_BITS - get_bit_length(float(leading_bits))
    number = max(read_bits(words, min(position + zero_count, stop), zero_count + 1), 1)
    return number, position + 2 * zero_count + 1
