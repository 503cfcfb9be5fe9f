"""Kernels for reshaping, padding and pooling."""

import math
from typing import Any

from fedgap.client.models.kernels.graph.program import MAX_POOL
from fedgap.client.models.kernels.graph.views import ActivationView, accumulate_vector, fill_zeros
from fedgap.protocol.jit.simd import (
    LANES,
    ZERO,
    Pointer,
    add_offset,
    broadcast,
    inner_kernel,
    load,
    select_if_equal,
    select_if_less,
    store,
)


@inner_kernel
def _copy_span(source: Pointer, result: Pointer, length: int, is_backward: bool) -> None:
    """Copy `length` activations to `result`, or in backward add their gradients to `source`."""
    for lane in range(0, length, LANES):
        if is_backward:
            accumulate_vector(source, lane, load(result, lane), length - lane)
        else:
            store(result, lane, load(source, lane), length - lane)


@inner_kernel
def apply_reshape(source: ActivationView, result: ActivationView, is_backward: bool) -> None:
    """Copy activations between the layouts of two shapes."""
    source_area, result_area = source.height * source.width, result.height * result.width
    span, batch_size = math.gcd(source_area, result_area), source.batch_size
    if not is_backward and source_area == 1:
        # In ascending order, so the next feature overwrites the lanes past the last example.
        for channel in range(result.channels):
            for offset in range(result_area):
                read_offset = (channel * result_area + offset) * source.channel_stride
                write_offset = channel * result.channel_stride + offset * batch_size
                for lane in range(0, batch_size, LANES):
                    store(result.data, write_offset + lane, load(source.data, read_offset + lane))
        return
    source_pointer, result_pointer = (
        (source.gradient, result.gradient) if is_backward else (source.data, result.data)
    )
    channel = offset = result_channel = result_offset = 0
    while channel < source.channels:
        read_offset = channel * source.channel_stride + offset * batch_size
        write_offset = result_channel * result.channel_stride + result_offset * batch_size
        _copy_span(
            add_offset(source_pointer, read_offset),
            add_offset(result_pointer, write_offset),
            span * batch_size,
            is_backward,
        )
        offset, result_offset = offset + span, result_offset + span
        if offset == source_area:
            channel, offset = channel + 1, 0
        if result_offset == result_area:
            result_channel, result_offset = result_channel + 1, 0


@inner_kernel
def apply_padding(
    operation: Any, source: ActivationView, result: ActivationView, is_backward: bool
) -> None:
    """Zero-pad an image, and sort its columns by their index modulo the stride."""
    batch_size, stride = source.batch_size, operation.stride_x
    height = min(source.height, result.height - operation.padding_y)
    width = min(source.width, result.width - operation.padding_x)
    span = max(width, 1) if stride == 1 else 1
    source_pointer, result_pointer = (
        (source.gradient, result.gradient) if is_backward else (source.data, result.data)
    )
    for channel in range(source.channels):
        if not is_backward:
            fill_zeros(
                add_offset(result_pointer, channel * result.channel_stride), result.channel_stride
            )
        for first_column in range(min(stride, width)):
            column, phase = divmod(first_column + operation.padding_x, stride)
            column += phase * (result.width // stride)
            for y in range(height):
                read_offset = channel * source.channel_stride + y * source.width * batch_size
                write_offset = (
                    channel * result.channel_stride
                    + ((y + operation.padding_y) * result.width + column) * batch_size
                )
                for x in range(first_column, width, stride * span):
                    _copy_span(
                        add_offset(source_pointer, read_offset + x * batch_size),
                        add_offset(result_pointer, write_offset),
                        span * batch_size,
                        is_backward,
                    )
                    write_offset += batch_size


@inner_kernel
def apply_pooling(
    operation: Any,
    source: ActivationView,
    result: ActivationView,
    is_backward: bool,
    is_last_reader: bool,
) -> None:
    """Apply max or mean pooling. The first of equal maxima gets the gradient, as in PyTorch.

    `is_last_reader` means that nothing has been accumulated into the gradient of `source` yet.
    """
    batch_size, is_max = source.batch_size, operation.kind == MAX_POOL
    size_y = operation.size_y
    size_x = operation.size_x
    stride_y = operation.stride_y
    stride_x = operation.stride_x
    padding_y = operation.padding_y
    padding_x = operation.padding_x
    row_stride = source.width * batch_size
    inverse_area = 1 / (size_y * size_x)
    is_in_bounds = 2 * result.height <= source.height and 2 * result.width <= source.width
    is_2x2 = size_y == size_x == stride_y == stride_x == 2 and padding_y == padding_x == 0
    if is_max and is_2x2 and is_in_bounds and (is_last_reader or not is_backward):
        _apply_max_pool_2x2(source, result, is_backward)
        return
    for channel in range(source.channels):
        for y in range(result.height):
            top = y * stride_y - padding_y
            top, bottom = max(top, 0), min(top + size_y, source.height)
            for x in range(result.width):
                left = x * stride_x - padding_x
                left, right = max(left, 0), min(left + size_x, source.width)
                corner = channel * source.channel_stride + top * row_stride + left * batch_size
                offset = channel * result.channel_stride + (y * result.width + x) * batch_size
                for lane in range(0, batch_size, LANES):
                    count = batch_size - lane
                    value = gradient = broadcast(-math.inf if is_max else 0.0)
                    if is_backward:
                        value = load(result.data, offset + lane)
                        gradient = load(result.gradient, offset + lane)
                    for row in range(bottom - top):
                        for column in range(right - left):
                            read_offset = corner + row * row_stride + column * batch_size + lane
                            candidate = load(source.data, read_offset)
                            if not is_backward and is_max:
                                value = select_if_less(candidate, value, value, candidate) + (
                                    candidate - candidate
                                )
                            elif not is_backward:
                                value = value + candidate
                            elif is_max:
                                accumulate_vector(
                                    source.gradient,
                                    read_offset,
                                    select_if_equal(candidate, value, gradient, 0.0),
                                    count,
                                )
                                gradient = select_if_equal(candidate, value, 0.0, gradient)
                            else:
                                accumulate_vector(
                                    source.gradient, read_offset, inverse_area * gradient, count
                                )
                    if not is_backward:
                        store(
                            result.data,
                            offset + lane,
                            value if is_max else inverse_area * value,
                            count,
                        )


@inner_kernel
def _apply_max_pool_2x2(source: ActivationView, result: ActivationView, is_backward: bool) -> None:
    """Apply unrolled 2x2 max-pooling with stride 2. It overwrites the gradient of `source`."""
    batch_size, row_stride = source.batch_size, source.width * source.batch_size
    for channel in range(source.channels):
        for y in range(result.height):
            corner = channel * source.channel_stride + 2 * y * row_stride
            row = channel * result.channel_stride + y * result.width * batch_size
            for x in range(0, result.width * batch_size, batch_size):
                for lane in range(0, batch_size, LANES):
                    window_offset = corner + 2 * x + lane
                    offset = row + x + lane
                    count = batch_size - lane
                    a = load(source.data, window_offset)
                    b = load(source.data, window_offset + batch_size)
                    c = load(source.data, window_offset + row_stride)
                    d = load(source.data, window_offset + row_stride + batch_size)
                    # The next window overwrites the lanes past the last example.
                    if not is_backward:
                        upper, lower = select_if_less(a, b, b, a), select_if_less(c, d, d, c)
                        store(
                            result.data,
                            offset,
                            select_if_less(upper, lower, lower, upper) + 0.0 * ((a + b) + (c + d)),
                        )
                        continue
                    value, gradient = load(result.data, offset), load(result.gradient, offset)
                    for shift, candidate in (
                        (ZERO, a),
                        (batch_size, b),
                        (row_stride, c),
                        (row_stride + batch_size, d),
                    ):
                        store(
                            source.gradient,
                            window_offset + shift,
                            select_if_equal(candidate, value, gradient, 0.0),
                            count,
                        )
                        gradient = select_if_equal(candidate, value, 0.0, gradient)
