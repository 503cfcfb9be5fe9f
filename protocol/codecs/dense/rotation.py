"""A seeded random rotation of any dimension, which makes any vector approximately Gaussian.

Short vectors get a uniform (Haar) rotation. Longer ones pass through stages of signed four-point
Hadamard butterflies: enough to spread any coordinate over all others, plus extra stages to make the
result Gaussian. Without those, the quantizer that follows is biased.
"""

import math
from statistics import NormalDist

import numpy as np

from fedgap.protocol.arrays import Doubles, Floats, Keys
from fedgap.protocol.codecs.bit_stream import FLOAT32_MAX, ROTATION_OFFSET, draw_word
from fedgap.protocol.jit.compiler import compile_kernel

HAAR_LIMIT, NORMAL_BITS = 32, 12
# Equiprobable Gaussian quantiles: a table lookup is many times faster than a logarithm.
NORMAL_QUANTILES = np.array(
    [NormalDist().inv_cdf((i + 0.5) / 2**NORMAL_BITS) for i in range(2**NORMAL_BITS)]
)


def allocate_workspace(message_count: int, dimension: int) -> tuple[Floats, Floats]:
    """Return a [message, coordinate] buffer and one scratch row for `rotate_rows`.

    They share one allocation, which malloc reuses. Two large allocations would page-fault on every
    call.
    """
    buffer = np.empty((message_count + 1, dimension), np.float32)
    return buffer[:-1], buffer[-1]


def rotate_rows(vectors: Floats, scratch: Floats, seeds: Keys, inverse: bool = False) -> None:
    """Rotate [message, coordinate] in place, each row by its seed."""
    dimension = vectors.shape[1]
    if dimension <= HAAR_LIMIT:
        _apply_haar_rotation(vectors, seeds, inverse)
    else:
        stage_count = math.ceil(math.log(dimension, 4)) + (5 if dimension > 512 else 7)
        _apply_butterfly_stages(vectors, scratch, seeds, stage_count + stage_count % 2, inverse)


@compile_kernel()
def _apply_haar_rotation(vectors: Floats, seeds: Keys, inverse: bool) -> None:
    """Apply a Haar rotation as Householder reflections of increasing size (Stewart, 1980)."""
    dimension = vectors.shape[1]
    normal = np.empty(dimension)
    for row in range(len(vectors)):
        vector = vectors[row]
        for step in range(dimension):
            size = dimension - step if inverse else step + 1
            word, energy = np.uint64(0), 0.0
            for i in range(size):
                if i % (64 // NORMAL_BITS) == 0:
                    word = draw_word(seeds[row], ROTATION_OFFSET + size * HAAR_LIMIT + i)
                normal[i] = NORMAL_QUANTILES[word & np.uint64(len(NORMAL_QUANTILES) - 1)]
                word, energy = word >> np.uint64(NORMAL_BITS), energy + normal[i] * normal[i]
            # The reflection swaps the last axis with a uniform direction, up to `sign`.
            last, norm = size - 1, math.sqrt(energy)
            sign = np.float32(-1.0 if normal[last] > 0 else 1.0)
            half_energy = energy + norm * abs(normal[last])
            normal[last] -= sign * norm
            if not inverse:
                vector[last] *= sign
            inner_product = 0.0
            for i in range(size):
                inner_product += normal[i] * vector[i]
            inner_product /= half_energy
            for i in range(size):
                vector[i] -= inner_product * normal[i]
            if inverse:
                vector[last] *= sign


@compile_kernel()
def _apply_butterfly_stages(
    vectors: Floats, scratch: Floats, seeds: Keys, stage_count: int, inverse: bool
) -> None:
    """Apply an even number of stages. Each moves the `dimension % 4` unmixed coordinates first."""
    dimension = vectors.shape[1]
    remainder, aligned_size = dimension % 4, dimension // 4 * 4
    for row in range(len(vectors)):
        source, target = vectors[row], scratch
        for stage in range(stage_count):
            key = draw_word(
                seeds[row], ROTATION_OFFSET + (stage_count - 1 - stage if inverse else stage)
            )
            if inverse:
                _invert_butterflies(source[remainder:], target, key)
                for i in range(remainder):
                    target[aligned_size + i] = source[i]
            else:
                _apply_butterflies(source, target[remainder:], key)
                for i in range(remainder):
                    target[i] = source[aligned_size + i]
            source, target = target, source


@compile_kernel(inline="always")
def _draw_signed_halves(key: np.uint64, index: int) -> tuple[np.float32, ...]:
    """Return four random values of ±1/2, from a hash that needs only 32-bit SIMD instructions."""
    word = np.uint32(np.uint32(index) * np.uint32(0x9E3779B1) + np.uint32(key))
    word = np.uint32(word ^ (word >> np.uint32(15)) ^ np.uint32(key >> np.uint64(32)))
    word = np.uint32(word * np.uint32(0x85EBCA6B))
    half = np.float32(0.5)
    return (
        -half if word & np.uint32(1 << 31) else half,
        -half if word & np.uint32(1 << 30) else half,
        -half if word & np.uint32(1 << 29) else half,
        -half if word & np.uint32(1 << 28) else half,
    )


@compile_kernel()
def _apply_butterflies(source: Floats, target: Floats, key: np.uint64) -> None:
    """Mix coordinate i of the four quarters of `source` into target[4i : 4i + 4]."""
    size = len(target) // 4
    first, second, third, fourth = source, source[size:], source[2 * size :], source[3 * size :]
    for i in range(size):
        p, q, r, s = _draw_signed_halves(key, i)
        a, b, c, d = p * first[i], q * second[i], r * third[i], s * fourth[i]
        a, b, c, d = a + b, a - b, c + d, c - d
        target[4 * i], target[4 * i + 1] = a + c, b + d
        target[4 * i + 2], target[4 * i + 3] = a - c, b - d


@compile_kernel()
def _invert_butterflies(source: Floats, target: Floats, key: np.uint64) -> None:
    """Apply the inverse of `_apply_butterflies`."""
    size = len(source) // 4
    first, second, third, fourth = target, target[size:], target[2 * size :], target[3 * size :]
    for i in range(size):
        p, q, r, s = _draw_signed_halves(key, i)
        a, b, c, d = source[4 * i], source[4 * i + 1], source[4 * i + 2], source[4 * i + 3]
        a, b, c, d = a + b, a - b, c + d, c - d
        first[i], second[i], third[i], fourth[i] = (
            p * (a + c),
            q * (b + d),
            r * (a - c),
            s * (b - d),
        )


@compile_kernel(fastmath={"reassoc"})
def compute_norms(vectors: Floats) -> Doubles:
    """Return [message] Euclidean norms, in float64 to avoid overflow and underflow."""
    norms = np.empty(len(vectors))
    for row in range(len(vectors)):
        energy = 0.0
        for i in range(vectors.shape[1]):
            energy += np.float64(vectors[row, i]) * np.float64(vectors[row, i])
        norms[row] = math.sqrt(energy)
    return norms


@compile_kernel()
def rescale_rows(vectors: Floats, old_norms: Doubles, new_norms: Doubles) -> None:
    """Rescale rows from `old_norms` to `new_norms` in place, saturating at the largest float32."""
    for row in range(len(vectors)):
        factor = new_norms[row] / old_norms[row] if old_norms[row] > 0 else 0.0
        for i in range(vectors.shape[1]):
            vectors[row, i] = min(max(vectors[row, i] * factor, -FLOAT32_MAX), FLOAT32_MAX)


@compile_kernel(fastmath={"reassoc"})
def compute_evenness(vectors: Floats) -> Doubles:
    """Return [message] (mean |x|)² / mean x², divided by 4 if all coordinates have one sign.

    This bounds the gain of a code without rotation. It is 1 for a zero vector.
    """
    evenness = np.empty(len(vectors))
    for row in range(len(vectors)):
        l1_norm, energy, has_positive, has_negative = 0.0, 0.0, False, False
        for i in range(vectors.shape[1]):
            value: float = np.float64(vectors[row, i])
            l1_norm, energy = l1_norm + abs(value), energy + value * value
            has_positive, has_negative = has_positive | (value > 0), has_negative | (value < 0)
        ratio = (
            l1_norm
            * l1_norm
            / (energy * vectors.shape[1])
            / (1 if has_positive and has_negative else 4)
        )
        evenness[row] = ratio if energy > 0 else 1.0
    return evenness
