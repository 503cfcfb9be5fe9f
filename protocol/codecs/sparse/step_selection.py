"""Selection of the sparse mode's step from a histogram of the vector, independently of the seed.

A level's class is its bit length. The header holds the step, and a weight for every class that any
rounding can reach: the square root of its expected count. Zeros get the remaining probability.
"""

import math

import numpy as np

from fedgap.protocol.arrays import Doubles, Floats, Indices
from fedgap.protocol.codecs import elias, range_coder
from fedgap.protocol.codecs.dense.norm_coding import RESERVED_BITS
from fedgap.protocol.jit.compiler import compile_kernel

CLASS_COUNT, PRECISION, SIGN_BITS = 50, range_coder.MAX_PRECISION, 2
MIXED, POSITIVE, NEGATIVE = 0, 1, 2
DEAD_ZONE = 0.6  # in steps: with the least-squares scale, smaller coordinates are dropped
MARGIN = 6.0  # bits for each standard deviation of the number of levels that change class


@compile_kernel()
def build_histogram(
    vector: Floats, counts: Doubles, means: Doubles
) -> tuple[int, float, float, int]:
    """Bin the nonzero magnitudes between adjacent step sizes, in ascending order.

    Fill `counts` and `means`, and return (bin count, min magnitude, max magnitude, sign mode).
    """
    bit_patterns, min_pattern, max_pattern = (
        vector.view(np.uint32),
        np.uint32(0xFFFFFFFF),
        np.uint32(0),
    )
    has_positive, has_negative = False, False
    for i in range(len(vector)):
        pattern = np.uint32(bit_patterns[i] & np.uint32(0x7FFFFFFF))
        min_pattern, max_pattern = (
            min(min_pattern, np.uint32(pattern - np.uint32(1))),
            max(max_pattern, pattern),
        )
        has_positive, has_negative = has_positive | (vector[i] > 0), has_negative | (vector[i] < 0)
    min_magnitude = float(np.uint32(min_pattern + 1).view(np.float32))
    max_magnitude = float(np.uint32(max_pattern).view(np.float32))
    first_code, last_code = elias.encode_step(min_magnitude) - 1, elias.encode_step(max_magnitude)
    for code in range(first_code, last_code + 1):
        counts[code] = means[code] = 0
    for i in range(len(vector)):
        bin_index = np.uint64(
            max(elias.encode_step(abs(np.float64(vector[i]))), first_code - (i & 7))
        )
        counts[bin_index] += 1
        means[bin_index] += abs(vector[i])
    bin_count = 0
    for code in range(first_code + 1, last_code + 1):
        if counts[code]:
            counts[bin_count], means[bin_count] = counts[code], means[code] / counts[code]
            bin_count += 1
    return (
        bin_count,
        min_magnitude,
        max_magnitude,
        NEGATIVE if not has_positive else MIXED if has_negative else POSITIVE,
    )


@compile_kernel()
def assign_slots(
    weights: Indices, min_class: int, max_class: int, dimension: int, edges: Indices
) -> None:
    """Assign range coder slots: up to edges[min_class] to zero, and up to edges[c + 1] to class c."""
    total = 0.0
    for level_class in range(min_class, max_class + 1):
        total += float(weights[level_class]) * weights[level_class]
    total += max(dimension - total, math.sqrt(dimension) / 2)
    edges[max_class + 1] = 1 << PRECISION
    for level_class in range(max_class, min_class - 1, -1):
        probability = float(weights[level_class]) * weights[level_class] / total
        edges[level_class] = (
            edges[level_class + 1] - 1 - int(probability * ((1 << PRECISION) - 2 * CLASS_COUNT))
        )


@compile_kernel()
def evaluate_step(
    counts: Doubles,
    means: Doubles,
    summary: tuple[int, float, float, int],
    dimension: int,
    step: float,
    unbiased: bool,
    expected_counts: Doubles,
    weights: Indices,
    edges: Indices,
) -> tuple[float, float, int, int]:
    """Fill `weights` and `edges` for `step`. Return (bits, squared error, min class, max class)."""
    bin_count, min_magnitude, max_magnitude, sign_mode = summary
    # The arithmetic matches the encoder's exactly, so no level falls outside these classes.
    min_class = max(elias.get_bit_length(min_magnitude * (1 / step)), 1)
    max_class = max(elias.get_bit_length(max_magnitude * (1 / step) + 1), min_class)
    for level_class in range(max_class + 2):
        expected_counts[level_class] = 0
    error, count_variance, small_mass = 0.0, 0.0, 0.0
    for bin_index in range(bin_count):
        count, magnitude = counts[bin_index], means[bin_index] * (1 / step)
        if not unbiased:
            level = 0.0 if magnitude < DEAD_ZONE else np.floor(magnitude + 0.5)
            expected_counts[elias.get_bit_length(level)] += count
            error += count * ((magnitude - level) ** 2 if level < 4 else 1 / 12)
        elif magnitude < 1:
            small_mass += count * magnitude
            error += count * magnitude * (1 + 1 / 12 - magnitude)
        else:
            level_class = elias.get_bit_length(magnitude)
            carry_probability = max(magnitude + 1 - (1 << level_class), 0.0)
            expected_counts[level_class] += count * (1 - carry_probability)
            expected_counts[level_class + 1] += count * carry_probability
            error, count_variance = (
                error + count / 12,
                count_variance + count * carry_probability * (1 - carry_probability),
            )
    expected_counts[1] += np.ceil(small_mass)
    expected_counts[0] = dimension
    bits = RESERVED_BITS + elias.STEP_BITS + SIGN_BITS + MARGIN * math.sqrt(count_variance)
    bits += 2 * (
        elias.get_bit_length(float(min_class))
        + elias.get_bit_length(max_class - min_class + 1.0)
        - 1
    )
    for level_class in range(min_class, max_class + 1):
        expected_counts[0] -= expected_counts[level_class]
        weights[level_class] = max(int(math.sqrt(expected_counts[level_class]) + 0.5), 1)
        bits += 2 * elias.get_bit_length(float(weights[level_class])) - 1
    assign_slots(weights, min_class, max_class, dimension, edges)
    bits += expected_counts[0] * (PRECISION - math.log2(edges[min_class]))
    for level_class in range(min_class, max_class + 1):
        cost = (
            PRECISION
            - math.log2(edges[level_class + 1] - edges[level_class])
            + level_class
            - (sign_mode != MIXED)
        )
        bits += expected_counts[level_class] * cost
    return (
        bits + 4 * range_coder.ROUNDING_LOSS * dimension,
        error * step * step,
        min_class,
        max_class,
    )
