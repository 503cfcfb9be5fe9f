"""Householder reflections, which remove one more coordinate from each successive orthogonal vector.

The reflection that maps a vector onto its largest axis zeroes that coordinate of every vector
orthogonal to it. Vectors are laid out as [group, coordinate, lane], so that every sum runs in
coordinate order.
"""

import math

import numpy as np

from fedgap.protocol.arrays import Floats
from fedgap.protocol.jit.compiler import compile_kernel
from fedgap.protocol.jit.simd import LANES, broadcast, load, store


def pack_lanes(vectors: Floats) -> Floats:
    """Lay out [vector, coordinate] as [group, coordinate, SIMD lane], padded with zeros."""
    padded = np.zeros((-(-len(vectors) // LANES), LANES, vectors.shape[1]), np.float32)
    padded.reshape(-1, vectors.shape[1])[: len(vectors)] = vectors
    return np.ascontiguousarray(padded.transpose(0, 2, 1))


@compile_kernel()
def find_pivot(vector: Floats) -> int:
    """Return the first index of the largest magnitude."""
    pivot_index, max_magnitude = 0, np.float32(0)
    for i in range(len(vector)):
        if abs(vector[i]) > max_magnitude:
            pivot_index, max_magnitude = i, abs(vector[i])
    return pivot_index


@compile_kernel()
def apply_reflection(groups: Floats, index: int, vector: Floats) -> float:
    """Reflect the vectors after `index` as `vector` maps to its pivot axis. Return its norm."""
    energy = 0.0
    for i in range(len(vector)):
        energy += np.float64(vector[i]) * vector[i]
    norm, axis = math.sqrt(energy), find_pivot(vector)
    pivot_value = vector[axis]
    vector[axis] += math.copysign(norm, pivot_value)
    factor = broadcast(np.float32(1 / max(energy + norm * abs(pivot_value), 1.0)))
    for group in range((index + 1) // LANES, len(groups)):
        lanes, inner_product = groups[group], broadcast(np.float32(0))
        for i in range(len(vector)):
            inner_product = inner_product + broadcast(vector[i]) * load(lanes, i * LANES)
        inner_product = inner_product * factor
        for i in range(len(vector)):
            store(lanes, i * LANES, load(lanes, i * LANES) - broadcast(vector[i]) * inner_product)
    vector[axis] = pivot_value
    return norm


@compile_kernel()
def invert_reflections(points: Floats, normalize: bool) -> Floats:
    """Invert the reflections of [vector, coordinate] integers in place; optionally normalize rows."""
    vector_count, size = points.shape
    groups = np.zeros(((vector_count + LANES - 1) // LANES, size, LANES), np.float32)
    for index in range(vector_count - 1, -1, -1):
        norm = apply_reflection(groups, index, points[index])
        factor = 1 / max(norm, 1.0) if normalize else 1.0
        for i in range(size):
            groups[index // LANES, i, index % LANES] = points[index, i] * factor
    for index in range(vector_count):
        for i in range(size):
            points[index, i] = groups[index // LANES, i, index % LANES]
    return points
