"""The numba kernels of `qsgd`."""

import numpy as np

from fedgap.protocol.arrays import Floats, Keys
from fedgap.protocol.codecs import elias
from fedgap.protocol.codecs.bit_fields import QSGD_HEADER_BITS as HEADER_BITS
from fedgap.protocol.codecs.bit_stream import (
    FLOAT32_MAX,
    ROUNDING_OFFSET,
    draw_uniform,
    read_bits,
    write_bits,
)
from fedgap.protocol.jit.compiler import compile_kernel

RICE_BITS = HEADER_BITS - elias.STEP_BITS


@compile_kernel(fastmath={"reassoc"})
def _compute_max_length(vector: Floats, step: float) -> tuple[int, int]:
    """Return the worst-case bit length over all roundings at `step`, and its Rice parameter."""
    small_mass, nonzero_count, bits = 0.0, 0, HEADER_BITS
    for i in range(len(vector)):
        magnitude = abs(vector[i]) * (1 / step)
        small_mass += magnitude if magnitude < 1 else 0.0
        nonzero_count += magnitude >= 1
        bits += 2 * max(elias.get_bit_length(np.ceil(magnitude)) - 1, 0)
    nonzero_count += int(small_mass * (1 + 1e-9)) + (small_mass > 0)
    rice = 0
    while (len(vector) - 1 >> rice) - (len(vector) - 1 >> rice + 1) > nonzero_count:
        rice += 1
    return bits + nonzero_count * (rice + 3) + (
        max(len(vector) - max(nonzero_count - 1, 1), 0) >> rice
    ), rice


@compile_kernel()
def encode(vectors: Floats, seeds: Keys, words: Keys, stop: int, unbiased: bool) -> None:
    """Encode [message, coordinate] `vectors` into the first `stop` bits of zeroed `words`."""
    for message in range(len(vectors)):
        vector, message_words, seed = vectors[message], words[message], seeds[message]
        l1_norm, max_magnitude = 0.0, 0.0
        for value in vector:
            l1_norm, max_magnitude = l1_norm + abs(value), max(max_magnitude, abs(value))
        if l1_norm == 0:
            continue
        infeasible_code, code = (
            elias.encode_step(max_magnitude * 2.0**-29),
            elias.encode_step(l1_norm) + 2,
        )
        while code - infeasible_code > 1:
            middle = (code + infeasible_code) // 2
            if _compute_max_length(vector, elias.decode_step(middle))[0] <= stop:
                code = middle
            else:
                infeasible_code = middle
        step = elias.decode_step(code)
        rice, position, gap = _compute_max_length(vector, step)[1], HEADER_BITS, 0
        accumulator, inner_product, energy = draw_uniform(seed, ROUNDING_OFFSET), 0.0, 0.0
        for i in range(len(vector)):
            magnitude = abs(vector[i]) * (1 / step)
            if magnitude >= 1:
                level = int(magnitude) + (
                    draw_uniform(seed, ROUNDING_OFFSET + 1 + i) < magnitude - int(magnitude)
                )
            else:
                level = int(accumulator + magnitude)
                accumulator += magnitude - level
            if level == 0:
                gap += 1
                continue
            position += gap >> rice  # unary, terminated by the leading 1 of the next field
            write_bits(
                message_words,
                position,
                (1 << rice | gap & (1 << rice) - 1) << 1 | (vector[i] < 0),
                rice + 2,
            )
            position, gap = elias.write_gamma(message_words, position + rice + 2, level), 0
            inner_product, energy = inner_product + level * magnitude, energy + float(level) * level
        if not unbiased and energy > 0:
            code = elias.encode_step(
                step * inner_product / energy * (1 + 0.25 / elias.STEPS_PER_OCTAVE)
            )
        write_bits(message_words, 0, max(code, 0) << RICE_BITS | rice, HEADER_BITS)


@compile_kernel()
def decode(words: Keys, stop: int, dimension: int) -> Floats:
    """Decode the first `stop` bits of [message, word] to [message, coordinate]."""
    vectors = np.zeros((len(words), dimension), np.float32)
    for message in range(len(words)):
        message_words, position, i = words[message], HEADER_BITS, 0
        header = read_bits(message_words, 0, HEADER_BITS)
        step, rice = elias.decode_step(header >> RICE_BITS), header & (1 << RICE_BITS) - 1
        while position < stop and i < dimension:
            if not read_bits(message_words, position, 1):
                position, i = position + 1, i + (1 << rice)
                continue
            field = read_bits(message_words, position + 1, rice + 1)
            level, position = elias.read_gamma(message_words, position + rice + 2, stop)
            i += field >> 1
            if i < dimension:
                vectors[message, i] = min(level * step, FLOAT32_MAX) * (1 - 2 * (field & 1))
            i += 1
    return vectors
