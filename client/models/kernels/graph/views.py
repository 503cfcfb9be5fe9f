"""The arguments of an operation's kernel: views of activations and weights, with their gradients."""

from typing import NamedTuple

from fedgap.protocol.jit.simd import (
    LANES,
    Pointer,
    Vector,
    broadcast,
    inner_kernel,
    load,
    reduce_sum,
    store,
)


class ActivationView(NamedTuple):
    """Activations [channel, y, x, example]. The padding between channels holds arbitrary values."""

    data: Pointer
    gradient: Pointer  # each operation that reads the activations accumulates into it
    channels: int
    height: int
    width: int
    batch_size: int
    channel_stride: int
    requires_grad: bool


class WeightView(NamedTuple):
    """A weight tensor and its gradient."""

    data: Pointer
    gradient: Pointer
    requires_grad: bool


@inner_kernel
def accumulate_vector(pointer: Pointer, offset: int, value: Vector, count: int) -> None:
    """Add the first `count` lanes of `value` to the memory at `offset`."""
    store(pointer, offset, load(pointer, offset) + value, count)


@inner_kernel
def fill_zeros(pointer: Pointer, length: int) -> None:
    """Write `length` zeros, rounded up to full vectors."""
    for lane in range(0, length, LANES):
        store(pointer, lane, broadcast(0.0))


@inner_kernel
def sum_floats(pointer: Pointer, length: int) -> float:
    """Return the sum of `length` floats."""
    sums = broadcast(0.0)
    for lane in range(0, length, LANES):
        sums = sums + load(pointer, lane, length - lane)
    return float(reduce_sum(sums))
