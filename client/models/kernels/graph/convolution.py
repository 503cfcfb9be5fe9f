"""Convolution kernels. A dense layer is a convolution of a 1x1 image with a 1x1 kernel.

A preceding PAD operation handles padding and the stride along x, so each output row is a sum of
shifted, contiguous input rows.
"""

from typing import Any

from fedgap.client.models.kernels.graph.tiles import (
    accumulate_correlation,
    multiply_indirect,
    slice_table,
)
from fedgap.client.models.kernels.graph.views import ActivationView, WeightView, sum_floats
from fedgap.client.models.kernels.matrices import transpose_matrix
from fedgap.protocol.jit.simd import (
    LANES,
    ONE,
    ZERO,
    Pointer,
    add_offset,
    inner_kernel,
    load,
    make_nonliteral,
    store,
)

# Block sizes that keep the working set in the CPU cache.
_CORRELATION_BLOCK_VECTORS, _SCATTER_BLOCK_VECTORS = 64, 16
_BLOCK_ROWS = 24  # of a dense layer's gradient
_TRANSPOSE_BLOCK_WEIGHTS = 2**16
_STRIDE = make_nonliteral(LANES)
MAX_SHORT_SUM_TERMS = 128

# The input offset of each weight of a window; and for each vector of an output channel, its input
# offset, output offset and lane count.
OffsetTables = tuple[Pointer, Pointer, Pointer, Pointer]


@inner_kernel
def _list_vectors(tables: OffsetTables, rows: int, row_length: int, input_row_stride: int) -> int:
    """Fill `tables` with the vectors that cover `rows` rows, and return the vector count."""
    _, read_offsets, write_offsets, lane_counts = tables
    if input_row_stride == row_length:
        rows, row_length = 1, rows * row_length
    vector_count = 0
    for row in range(rows):
        for lane in range(0, row_length, LANES):
            read_offsets[vector_count] = row * input_row_stride + lane
            write_offsets[vector_count] = row * row_length + lane
            lane_counts[vector_count] = row_length - lane
            vector_count += 1
    return vector_count


@inner_kernel
def _get_tap_offset(operation: Any, source: ActivationView, y: int, x: int) -> int:
    """Return the input offset of weight (y, x) in the first window. PAD sorted columns by phase."""
    column, phase = divmod(x * operation.dilation_x, operation.stride_x)
    column += phase * (source.width // operation.stride_x)
    return int((y * operation.dilation_y * source.width + column) * source.batch_size)


@inner_kernel
def _fill_tables(
    operation: Any, source: ActivationView, result: ActivationView, tables: OffsetTables
) -> tuple[int, int]:
    """Fill `tables`, and return the weights per window and the vectors per output channel."""
    shifts, tap_count = tables[0], operation.size_y * operation.size_x
    channels = source.channels // operation.groups
    for tap in range(tap_count):
        shift = _get_tap_offset(operation, source, tap // operation.size_x, tap % operation.size_x)
        for channel in range(channels):
            shifts[channel * tap_count + tap] = channel * source.channel_stride + shift
    input_row_stride = operation.stride_y * source.width * source.batch_size
    return channels * tap_count, _list_vectors(
        tables, result.height, result.width * result.batch_size, input_row_stride
    )


@inner_kernel
def convolve_forward(
    operation: Any,
    source: ActivationView,
    result: ActivationView,
    weights: WeightView,
    biases: WeightView,
    tables: OffsetTables,
) -> None:
    """Compute `result` from `source`."""
    shifts, read_offsets, write_offsets, lane_counts = tables
    depth, vector_count = _fill_tables(operation, source, result, tables)
    inputs, rows = source.channels // operation.groups, result.channels // operation.groups
    for group in range(operation.groups):
        multiply_indirect(
            add_offset(result.data, group * rows * result.channel_stride),
            result.channel_stride,
            rows,
            add_offset(weights.data, group * rows * depth),
            depth,
            depth,
            add_offset(source.data, group * inputs * source.channel_stride),
            shifts,
            vector_count,
            read_offsets,
            write_offsets,
            lane_counts,
            add_offset(biases.data, group * rows),
            ZERO,
        )


@inner_kernel
def convolve_backward(
    operation: Any,
    source: ActivationView,
    result: ActivationView,
    weights: WeightView,
    biases: WeightView,
    tables: OffsetTables,
    workspace: Pointer,
) -> None:
    """Accumulate the gradients of `biases`, `weights` and `source`, where they are required."""
    shifts, read_offsets, write_offsets, lane_counts = tables
    inputs, rows = source.channels // operation.groups, result.channels // operation.groups
    length = result.height * result.width * result.batch_size
    for row in range(result.channels if biases.requires_grad else 0):
        biases.gradient[row] += sum_floats(
            add_offset(result.gradient, row * result.channel_stride), length
        )
    for group in range(operation.groups if weights.requires_grad else 0):
        depth, vector_count = _fill_tables(operation, source, result, tables)
        out = add_offset(weights.gradient, group * rows * depth)
        output_gradients = add_offset(result.gradient, group * rows * result.channel_stride)
        values = add_offset(source.data, group * inputs * source.channel_stride)
        if length <= MAX_SHORT_SUM_TERMS:
            _accumulate_short_sums(
                out,
                rows,
                depth,
                output_gradients,
                result.channel_stride,
                length,
                values,
                vector_count,
                tables,
                workspace,
            )
        for first in range(
            0, vector_count if length > MAX_SHORT_SUM_TERMS else 0, _CORRELATION_BLOCK_VECTORS
        ):
            accumulate_correlation(
                out,
                rows,
                output_gradients,
                result.channel_stride,
                depth,
                values,
                shifts,
                min(_CORRELATION_BLOCK_VECTORS, vector_count - first),
                slice_table(read_offsets, first),
                slice_table(write_offsets, first),
                slice_table(lane_counts, first),
            )
    if not source.requires_grad:
        return

    # Accumulate the input gradient, one tap of the window at a time.
    depth, vector_count = _fill_tables(operation, source, result, tables)
    tap_count = depth // inputs
    max_rows = max(_TRANSPOSE_BLOCK_WEIGHTS // depth // LANES, 2) * LANES
    for row in range(rows):
        shifts[row] = row * result.channel_stride
    for group in range(operation.groups):
        for row in range(group * rows, (group + 1) * rows, max_rows):
            count = min(max_rows, (group + 1) * rows - row)
            transpose_matrix(
                workspace, count, add_offset(weights.data, row * depth), depth, count, depth
            )
            for first in range(0, vector_count, _SCATTER_BLOCK_VECTORS):
                for tap in range(tap_count):
                    shift = _get_tap_offset(
                        operation, source, tap // operation.size_x, tap % operation.size_x
                    )
                    multiply_indirect(
                        add_offset(source.gradient, group * inputs * source.channel_stride + shift),
                        source.channel_stride,
                        inputs,
                        add_offset(workspace, tap * count),
                        tap_count * count,
                        count,
                        add_offset(result.gradient, row * result.channel_stride),
                        shifts,
                        min(_SCATTER_BLOCK_VECTORS, vector_count - first),
                        slice_table(write_offsets, first),
                        slice_table(read_offsets, first),
                        slice_table(lane_counts, first),
                        workspace,
                        ONE,
                    )


@inner_kernel
def _accumulate_short_sums(
    out: Pointer,
    rows: int,
    depth: int,
    output_gradients: Pointer,
    channel_stride: int,
    length: int,
    values: Pointer,
    vector_count: int,
    tables: OffsetTables,
    workspace: Pointer,
) -> None:
    """Accumulate a weight gradient whose entries are sums of few terms, as in a dense layer.

    It is vectorized over weights, on a copy of the windows as [term, weight].
    """
    shifts, read_offsets, write_offsets, lane_counts = tables
    stride = (depth + LANES - 1) // LANES * LANES | LANES
    windows = add_offset(workspace, depth * LANES)
    for vector in range(vector_count):
        for weight in range(depth):
            store(workspace, weight * LANES, load(values, shifts[weight] + read_offsets[vector]))
        count = min(lane_counts[vector], LANES)
        transpose_matrix(
            add_offset(windows, write_offsets[vector] * stride),
            stride,
            workspace,
            _STRIDE,
            depth,
            count,
        )
    for term in range(length):
        shifts[term] = term * stride
    vector_count = _list_vectors(tables, ONE, depth, depth)
    for first in range(0, rows, _BLOCK_ROWS):
        multiply_indirect(
            add_offset(out, first * depth),
            depth,
            min(_BLOCK_ROWS, rows - first),
            add_offset(output_gradients, first * channel_stride),
            channel_stride,
            length,
            windows,
            shifts,
            vector_count,
            read_offsets,
            write_offsets,
            lane_counts,
            workspace,
            ONE,
        )
