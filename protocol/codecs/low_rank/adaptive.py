"""Quantization of several vectors at one step, under a distribution that both ends adapt.

Coordinate i of vector j has variance s_j · a_i. The code of s_j is sent. The profile a tracks the
squared points of earlier vectors, so a dead or low-variance unit soon costs almost no bits. Each
`orthogonal` vector omits one more coordinate than the last (see `householder`).
"""

import math

import numpy as np

from fedgap.protocol.arrays import Doubles, Floats, Indices, Keys
from fedgap.protocol.codecs import range_coder
from fedgap.protocol.codecs.low_rank import householder, rdo_trellis
from fedgap.protocol.codecs.low_rank.symbol_tables import (
    ESCAPE,
    VARIANCE_CODE_COUNT,
    VARIANCE_CODE_OFFSET,
    VARIANCE_SHIFT,
    StudentSymbolTables,
)
from fedgap.protocol.codecs.range_coder import CoderState
from fedgap.protocol.jit.compiler import compile_kernel
from fedgap.protocol.jit.simd import LANES

END_BITS = 4  # length of the terminator after the last vector
CONTINUE_SLOTS = (1 << END_BITS) - 1
INITIAL_VARIANCE_CODE, DELTA_DISTRIBUTION = (14, 2 * 20)  # variance codes are delta-coded
# Tuned on the updates of LeNet and of a dense network. Halving or doubling one costs under 2%.
FORGETTING, SHRINKAGE, FLOOR = 0.07, 2.5, 0.1


@compile_kernel()
def count_used_bits(state: CoderState) -> float:
    """Return the number of bits written so far."""
    return state[2] + range_coder.WINDOW - math.log2(state[1])


@compile_kernel(inline="always")
def _encode_variance(variance: float) -> int:
    variance_code = (np.float64(variance).view(np.int64) >> VARIANCE_SHIFT) - VARIANCE_CODE_OFFSET
    return min(max(variance_code, 0), VARIANCE_CODE_COUNT - 1)  # type: ignore[return-value]


@compile_kernel()
def _predict_distributions(variance_code: int, profile: Doubles, distributions: Indices) -> None:
    """Fill `distributions` with every coordinate's table index in the even quantizer."""
    variance = np.int64(2 * (variance_code + VARIANCE_CODE_OFFSET) + 1 << VARIANCE_SHIFT - 1).view(
        np.float64
    )
    for i in range(len(profile)):
        distributions[i] = 2 * _encode_variance(variance * profile[i])


@compile_kernel()
def _update_profile(
    points: Floats,
    orthogonal: bool,
    total_weight: float,
    indices: Indices,
    sums: Doubles,
    profile: Doubles,
) -> float:
    """Add a vector to the profile, remove its pivot if `orthogonal`, and return the total weight.

    Let m_i be the weighted mean of the squared points, each divided by its vector's mean square.
    The profile is (m_i + c √m_i) / (1 + c), with c = SHRINKAGE / total_weight, so it is closer to 1
    for the first vectors.
    """
    energy = 0.0
    for i in range(len(points)):
        energy += np.float64(points[i]) * points[i]
    weight, total_weight = 1 / (energy / len(points) + FLOOR), (1 - FORGETTING) * total_weight + 1
    inverse_weight, shrinkage, scale = (
        1 / total_weight,
        SHRINKAGE / total_weight,
        total_weight / (total_weight + SHRINKAGE),
    )
    for i in range(len(points)):
        sums[i] = (1 - FORGETTING) * sums[i] + weight * (np.float64(points[i]) * points[i] + FLOOR)
        profile[i] = (
            sums[i] * inverse_weight + shrinkage * math.sqrt(sums[i] * inverse_weight)
        ) * scale
    if orthogonal:
        for i in range(householder.find_pivot(points), len(points) - 1):
            indices[i], sums[i], profile[i] = indices[i + 1], sums[i + 1], profile[i + 1]
    return total_weight


@compile_kernel()
def write_vectors(
    groups: Floats,
    points: Floats,
    orthogonal: bool,
    tables: StudentSymbolTables,
    words: Keys,
    state: CoderState,
    capacity: int,
) -> tuple[int, CoderState, float]:
    """Quantize and write as many vectors as fit in `capacity` bits.

    `groups` holds the vectors in units of the step, laid out by `pack_lanes`. `points` is a zeroed
    [vector, coordinate] output. Return (number written, coder state, bits that the rest would
    take).
    """
    size = points.shape[1]
    indices, sums, profile = np.arange(size), np.zeros(size), np.ones(size)
    targets, quantized = np.empty(size, np.float32), np.empty(size, np.float32)
    distributions, symbols = np.empty(size, np.int64), np.empty(size, np.int32)
    delta, delta_distribution = np.empty(1, np.int32), np.full(1, DELTA_DISTRIBUTION)
    previous_code, total_weight, written_count, dropped_bits = INITIAL_VARIANCE_CODE, 0.0, 0, 0.0
    for index in range(len(points)):
        energy = 0.0
        for i in range(size):
            targets[i] = groups[index // LANES, indices[i], index % LANES]
            energy += np.float64(targets[i]) * targets[i]
        variance_code = _encode_variance(energy / size)
        if orthogonal and not variance_code:
            break
        delta[0], previous_code = variance_code - previous_code, variance_code
        bits = 0.1 + tables.costs[DELTA_DISTRIBUTION, min(abs(delta[0]), ESCAPE)]
        if variance_code:
            _predict_distributions(variance_code, profile[:size], distributions)
            bits += rdo_trellis.search_path(targets[:size], distributions, tables, symbols)
        if dropped_bits or count_used_bits(state) + bits > capacity:
            dropped_bits += bits
        else:
            state = range_coder.encode_symbol(words, state, 1, CONTINUE_SLOTS, END_BITS)
            state = rdo_trellis.write_symbols(delta, delta_distribution, tables, words, state)
            state = rdo_trellis.write_symbols(
                symbols[: size if variance_code else 0], distributions, tables, words, state
            )
            written_count += 1
        if variance_code:
            rdo_trellis.reconstruct_points(symbols, quantized[:size])
            for i in range(size):
                points[index, indices[i]] = quantized[i]
            total_weight = _update_profile(
                quantized[:size], orthogonal, total_weight, indices, sums, profile
            )
            if orthogonal:
                householder.apply_reflection(groups, index, points[index])
                size -= 1
    return written_count, range_coder.encode_symbol(words, state, 0, 1, END_BITS), dropped_bits


@compile_kernel()
def read_vectors(
    points: Floats,
    orthogonal: bool,
    tables: StudentSymbolTables,
    words: Keys,
    state: CoderState,
    stop: int,
) -> tuple[int, CoderState]:
    """Decode any bits into zeroed [vector, coordinate] `points`. Return (vector count, state)."""
    size = points.shape[1]
    indices, sums, profile = np.arange(size), np.zeros(size), np.ones(size)
    quantized, distributions = np.empty(size, np.float32), np.empty(size, np.int64)
    delta_distribution, variance_code, total_weight, vector_count = (
        np.full(1, DELTA_DISTRIBUTION),
        INITIAL_VARIANCE_CODE,
        0.0,
        0,
    )
    while vector_count < len(points) and range_coder.get_next_slot(state, END_BITS):
        state = range_coder.consume_symbol(words, state, 1, CONTINUE_SLOTS, END_BITS, stop)
        state = rdo_trellis.read_points(
            quantized[:1], delta_distribution, tables, words, state, stop
        )
        variance_code = min(max(variance_code + int(quantized[0]) // 2, 0), VARIANCE_CODE_COUNT - 1)
        if variance_code:
            _predict_distributions(variance_code, profile[:size], distributions)
            state = rdo_trellis.read_points(
                quantized[:size], distributions, tables, words, state, stop
            )
            for i in range(size):
                points[vector_count, indices[i]] = quantized[i]
            total_weight = _update_profile(
                quantized[:size], orthogonal, total_weight, indices, sums, profile
            )
            size -= orthogonal
        vector_count += 1
    return vector_count, range_coder.consume_symbol(words, state, 0, 1, END_BITS, stop)
