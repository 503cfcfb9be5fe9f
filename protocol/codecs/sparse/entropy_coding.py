"""Entropy-coded rounding without rotation: `auto`'s mode for sparse and heavy-tailed vectors.

In the unbiased code, a coordinate below one step is rounded to 0 or 1 by systematic sampling, which
fixes the number of nonzeros. A larger one is rounded with a subtractive dither, which halves its
error. The message is a header (see `step_selection`), then every level's range-coded class and
bits.
"""

import math

import numpy as np

from fedgap.protocol.arrays import Doubles, Floats, Indices, Keys
from fedgap.protocol.codecs import elias, range_coder
from fedgap.protocol.codecs.bit_stream import (
    FLOAT32_MAX,
    ROUNDING_OFFSET,
    draw_uniform,
    read_bits,
    write_bits,
)
from fedgap.protocol.codecs.dense.norm_coding import RESERVED_BITS, RESERVED_PREFIX
from fedgap.protocol.codecs.sparse import step_selection
from fedgap.protocol.codecs.sparse.step_selection import (
    CLASS_COUNT,
    MIXED,
    NEGATIVE,
    PRECISION,
    SIGN_BITS,
)
from fedgap.protocol.jit.compiler import compile_kernel

FIXED_BITS = RESERVED_BITS + elias.STEP_BITS + SIGN_BITS


@compile_kernel()
def _write_message(
    vector: Floats,
    seed: np.uint64,
    words: Keys,
    stop: int,
    unbiased: bool,
    header: tuple[int, int, int, int],
    weights: Indices,
    edges: Indices,
) -> bool:
    """Write one message, and return whether it fits in `stop` bits."""
    code, sign_mode, min_class, max_class = header
    write_bits(
        words, 0, (RESERVED_PREFIX << elias.STEP_BITS | code) << SIGN_BITS | sign_mode, FIXED_BITS
    )
    position = elias.write_gamma(words, FIXED_BITS, min_class)
    position = elias.write_gamma(words, position, max_class - min_class + 1)
    for level_class in range(min_class, max_class + 1):
        position = elias.write_gamma(words, position, weights[level_class])
    state = (0, 1 << range_coder.WINDOW, position)
    accumulator, inverse_step, zero_slots = (
        draw_uniform(seed, ROUNDING_OFFSET),
        1 / elias.decode_step(code),
        edges[min_class],
    )
    for i in range(len(vector)):
        magnitude = abs(vector[i]) * inverse_step
        if not unbiased:
            level = 0 if magnitude < step_selection.DEAD_ZONE else int(magnitude + 0.5)
        elif magnitude < 1:
            accumulator += magnitude
            level = int(accumulator >= 1)
            accumulator -= level
        else:
            level = int(magnitude + (1 - draw_uniform(seed, ROUNDING_OFFSET + 1 + i)))
        if state[2] > stop:
            return False
        if level == 0:
            state = range_coder.encode_symbol(words, state, 0, zero_slots, PRECISION)
            continue
        level_class = elias.get_bit_length(float(level))
        state = range_coder.encode_symbol(
            words, state, edges[level_class], edges[level_class + 1] - edges[level_class], PRECISION
        )
        remaining_bits, field = (
            (level_class, level << 1 | (vector[i] < 0))
            if sign_mode == MIXED
            else (level_class - 1, level)
        )
        while remaining_bits:
            width = min(remaining_bits, PRECISION)
            remaining_bits -= width
            state = range_coder.encode_symbol(
                words, state, field >> remaining_bits & (1 << width) - 1, 1, width
            )
    if state[2] + range_coder.WINDOW - math.log2(state[1]) > stop - 1e-9:
        return False
    range_coder.finish_message(words, state, stop)
    return True


@compile_kernel()
def encode(
    vectors: Floats,
    row_indices: Indices,
    seeds: Keys,
    words: Keys,
    stop: int,
    unbiased: bool,
    max_error: float,
) -> None:
    """Encode vectors[row_indices] into `words`. Leave zeros where the error reaches `max_error`."""
    counts, means = np.empty(1 << elias.STEP_BITS), np.empty(1 << elias.STEP_BITS)
    expected_counts: Doubles = np.empty(CLASS_COUNT + 2)
    weights, edges = np.empty(CLASS_COUNT + 2, np.int64), np.empty(CLASS_COUNT + 2, np.int64)
    for message in range(len(row_indices)):
        vector, seed, message_words = (
            vectors[row_indices[message]],
            seeds[row_indices[message]],
            words[message],
        )
        summary = step_selection.build_histogram(vector, counts, means)
        bin_count, min_magnitude, max_magnitude, sign_mode = summary
        l1_norm, error_limit = 0.0, 0.0
        for bin_index in range(bin_count):
            l1_norm += counts[bin_index] * means[bin_index]
            error_limit += counts[bin_index] * means[bin_index] ** 2 * max_error
        infeasible_code = elias.encode_step(
            max(min_magnitude * 2.0**-26, max_magnitude * 2.0 ** (3 - CLASS_COUNT))
        )
        code = elias.encode_step(2 * l1_norm)
        while True:
            candidate_code = max((code + infeasible_code) // 2, infeasible_code + 1)
            bits, error, min_class, max_class = step_selection.evaluate_step(
                counts,
                means,
                summary,
                len(vector),
                elias.decode_step(candidate_code),
                unbiased,
                expected_counts,
                weights,
                edges,
            )
            if bits > stop and (candidate_code == code or error >= error_limit):
                break
            if candidate_code < code:
                infeasible_code, code = (
                    (candidate_code, code) if bits > stop else (infeasible_code, candidate_code)
                )
                continue
            header = (code, sign_mode, min_class, max_class)
            if error >= error_limit or _write_message(
                vector, seed, message_words, stop, unbiased, header, weights, edges
            ):
                break
            message_words[:] = (
                0  # unlikely rounding or imprecise histogram: retry with a coarser step
            )
            infeasible_code, code = code, code + 1


@compile_kernel()
def decode(
    vectors: Floats, row_indices: Indices, seeds: Keys, words: Keys, stop: int, unbiased: bool
) -> None:
    """Decode `words` into vectors[row_indices]."""
    weights, edges = np.empty(CLASS_COUNT + 2, np.int64), np.empty(CLASS_COUNT + 2, np.int64)
    for message in range(len(row_indices)):
        vector, seed, message_words = (
            vectors[row_indices[message]],
            seeds[row_indices[message]],
            words[message],
        )
        fixed_fields = read_bits(message_words, RESERVED_BITS, FIXED_BITS - RESERVED_BITS)
        step, sign_mode = (
            elias.decode_step(fixed_fields >> SIGN_BITS),
            fixed_fields & (1 << SIGN_BITS) - 1,
        )
        min_class, position = elias.read_gamma(message_words, FIXED_BITS, stop)
        class_count, position = elias.read_gamma(message_words, position, stop)
        min_class, max_class = (
            min(min_class, CLASS_COUNT),
            min(min_class + class_count - 1, CLASS_COUNT),
        )
        for level_class in range(min_class, max_class + 1):
            weights[level_class], position = elias.read_gamma(message_words, position, stop)
        step_selection.assign_slots(weights, min_class, max_class, len(vector), edges)
        position, zero_slots = min(position, stop), edges[min_class]
        state = (
            read_bits(message_words, position, range_coder.WINDOW),
            1 << range_coder.WINDOW,
            position,
        )
        for i in range(len(vector)):
            if state[0] < (state[1] >> PRECISION) * zero_slots:
                state = range_coder.consume_symbol(
                    message_words, state, 0, zero_slots, PRECISION, stop
                )
                vector[i] = 0
                continue
            slot, level_class = range_coder.get_next_slot(state, PRECISION), min_class
            for other in range(min_class + 1, max_class + 1):
                level_class += edges[other] <= slot
            slot_count = edges[level_class + 1] - edges[level_class]
            state = range_coder.consume_symbol(
                message_words, state, edges[level_class], slot_count, PRECISION, stop
            )
            remaining_bits, field = level_class - (sign_mode != MIXED), 1
            while remaining_bits:
                width = min(remaining_bits, PRECISION)
                slot = range_coder.get_next_slot(state, width)
                state = range_coder.consume_symbol(message_words, state, slot, 1, width, stop)
                remaining_bits, field = remaining_bits - width, field << width | slot
            level, is_negative = (
                (field >> 1, field & 1) if sign_mode == MIXED else (field, sign_mode == NEGATIVE)
            )
            magnitude = level + (
                draw_uniform(seed, ROUNDING_OFFSET + 1 + i) - 0.5 if unbiased else 0.0
            )
            vector[i] = min(magnitude * step, FLOAT32_MAX) * (1 - 2 * is_negative)
