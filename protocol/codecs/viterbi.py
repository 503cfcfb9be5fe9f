"""SIMD steps of a Viterbi search. The compiler does not derive these shuffles from scalar code.

With S states, a *butterfly* connects states s and s + S/2 to states 2s and 2s + 1.
"""

from typing import Any

from llvmlite import ir
from numba import types

from fedgap.protocol.jit.compiler import compile_kernel
from fedgap.protocol.jit.simd import (
    LANES,
    VECTOR_TYPE,
    Vector,
    define_intrinsic,
    emit_shuffle,
    select_if_less,
)

_INTERLEAVED_LANES = [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]


@define_intrinsic(VECTOR_TYPE)
def _broadcast_first(builder: Any, value: Vector) -> Vector:
    """Broadcast the first lane to all lanes."""
    return emit_shuffle(builder, value, value, [0] * LANES)


@define_intrinsic(VECTOR_TYPE)
def _select_minimum(builder: Any, left: Vector, right: Vector) -> Vector:
    """Return the lane-wise minimum."""
    return select_if_less(builder, left, right, left, right)


@define_intrinsic(types.uint16)
def _compare_less(builder: Any, left: Vector, right: Vector) -> Any:
    """Return a mask whose bit i is set if lane i of `left` is less than lane i of `right`."""
    return builder.bitcast(builder.fcmp_ordered("<", left, right), ir.IntType(LANES))


@define_intrinsic(VECTOR_TYPE)
def _interleave_low(builder: Any, even: Vector, odd: Vector) -> Vector:
    """Return the first half of even[0], odd[0], even[1], odd[1], ..."""
    return emit_shuffle(builder, even, odd, _INTERLEAVED_LANES[:LANES])


@define_intrinsic(VECTOR_TYPE)
def _interleave_high(builder: Any, even: Vector, odd: Vector) -> Vector:
    """Return the second half of even[0], odd[0], even[1], odd[1], ..."""
    return emit_shuffle(builder, even, odd, _INTERLEAVED_LANES[LANES:])


@compile_kernel(inline="always")
def extend_paths(
    low: Vector, high: Vector, straight: Vector, crossing: Vector
) -> tuple[int, Vector, Vector]:
    """Run one step of 16 butterflies, given the path metrics and the two kinds of branch cost.

    Return one decision bit per new state, set if its best path came from `high`, and the 32 new
    path metrics.
    """
    a, b, c, d = low + straight, high + crossing, low + crossing, high + straight
    even, odd = _select_minimum(b, a), _select_minimum(d, c)
    return (
        _compare_less(b, a) | _compare_less(d, c) << 16,
        _interleave_low(even, odd),
        _interleave_high(even, odd),
    )


@compile_kernel(inline="always")
def get_decision_bit(decisions: int, state: int) -> int:
    """Return the bit of `decisions`, the first result of `extend_paths`, for `state`."""
    return decisions >> (state >> 1 & 15 | (state & 1) << 4) & 1


@compile_kernel(inline="always")
def normalize_metrics(low: Vector, high: Vector) -> tuple[Vector, Vector]:
    """Subtract the first state's metric from all, so that float32 still resolves differences."""
    return low - _broadcast_first(low), high - _broadcast_first(low)
