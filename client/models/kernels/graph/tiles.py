"""The two register-blocked products that implement every convolution and dense layer.

Both index through offset tables, so shifts, strides and dilations need no copy of the image. Each
entry of a result is summed in a fixed order, independent of its position in a tile.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from fedgap.client.models.kernels.matrices import (
    HAS_AVX512,
    TILE_HEIGHTS,
    emit_horizontal_sums,
    emit_row_pointers,
    emit_strip_loop,
)
from fedgap.protocol.jit.simd import (
    FLOAT_VECTOR,
    LANES,
    Pointer,
    add_offset,
    define_intrinsic,
    emit_shuffle,
    emit_splat,
    inner_kernel,
    load,
    multiply_add,
    store,
)

_TILE_WIDTHS = (4, 2, 1) if HAS_AVX512 else (1,)
_intp = cgutils.intp_t


@define_intrinsic(types.CPointer(types.int64))
def slice_table(builder: Any, table: Pointer, first: Any) -> Pointer:
    """Return a pointer to entry `first` of an int64 table."""
    return builder.gep(table, [first])


def _load_entries(builder: Any, table: Pointer, first: Any, count: int) -> list[Any]:
    return [builder.load(builder.gep(table, [builder.add(first, _intp(i))])) for i in range(count)]


def _emit_strips(
    builder: Any, end: Any, sizes: tuple[int, ...], emit: Callable[[Any, int], None]
) -> None:
    """Emit loops that cover 0 to `end` with strips of `sizes`, the largest first."""
    counter = cgutils.alloca_once_value(builder, _intp(0))
    for size in sizes:
        with emit_strip_loop(builder, counter, end, size) as first:
            emit(first, size)


def _accumulate_outer_product(
    builder: Any, accumulators: list[Any], lefts: Any, rights: list[Any]
) -> None:
    accumulator_iterator = iter(accumulators)
    for left in lefts:
        for right, accumulator in zip(rights, accumulator_iterator, strict=False):
            builder.store(
                multiply_add(builder, left, right, builder.load(accumulator)), accumulator
            )


@define_intrinsic(types.none)
def _emit_indirect_product(builder: Any, *arguments: Any) -> None:
    out, out_stride, rows, left, left_stride, depth, right, shifts = arguments[:8]
    vector_count, read_offsets, write_offsets, lane_counts, biases, accumulate = arguments[8:]
    builder.function.attributes.update(["noinline", "optsize"])  # one copy compiles faster

    def emit_tile(first: Any, width: int, row: Any, height: int) -> None:
        sources = [
            add_offset(builder, right, offset)
            for offset in _load_entries(builder, read_offsets, first, width)
        ]
        accumulators = [cgutils.alloca_once(builder, FLOAT_VECTOR) for _ in range(height * width)]

        def emit_output_addresses() -> list[tuple[Pointer, Any]]:
            offsets = _load_entries(builder, write_offsets, first, width)
            return [
                (line, column_offset)
                for line in emit_row_pointers(builder, out, out_stride, row, height)
                for column_offset in offsets
            ]

        with builder.if_else(builder.icmp_signed("!=", accumulate, _intp(0))) as (add, write):
            with add:
                for cell, accumulator in zip(emit_output_addresses(), accumulators, strict=True):
                    builder.store(load(builder, *cell), accumulator)
            with write:
                starts = [
                    emit_splat(builder, bias)
                    for bias in _load_entries(builder, biases, row, height)
                ]
                for index, accumulator in enumerate(accumulators):
                    builder.store(starts[index // width], accumulator)
        row_pointers = emit_row_pointers(builder, left, left_stride, row, height)
        with cgutils.for_range(builder, depth) as loop:
            (shift,) = _load_entries(builder, shifts, loop.index, 1)
            rights = [load(builder, source, shift) for source in sources]
            lefts = (
                emit_splat(builder, builder.load(add_offset(builder, line, loop.index)))
                for line in row_pointers
            )
            _accumulate_outer_product(builder, accumulators, lefts, rights)
        lanes = _load_entries(builder, lane_counts, first, width) * height
        for cell, accumulator, count in zip(
            emit_output_addresses(), accumulators, lanes, strict=True
        ):
            store(builder, *cell, builder.load(accumulator), count)

    def emit_strip(first: Any, width: int) -> None:
        _emit_strips(
            builder, rows, TILE_HEIGHTS, lambda row, height: emit_tile(first, width, row, height)
        )

    _emit_strips(builder, vector_count, _TILE_WIDTHS, emit_strip)


@inner_kernel
def multiply_indirect(
    out: Pointer,
    out_stride: int,
    rows: int,
    left: Pointer,
    left_stride: int,
    depth: int,
    right: Pointer,
    shifts: Pointer,
    vector_count: int,
    read_offsets: Pointer,
    write_offsets: Pointer,
    lane_counts: Pointer,
    biases: Pointer,
    accumulate: int,
) -> None:
    """Compute a matrix product whose right operand is indexed through offset tables.

    For the first lane_counts[v] lanes of each vector v:

        out[r out_stride + write_offsets[v]:] = initial + Σ_k left[r left_stride + k]
            right[shifts[k] + read_offsets[v]:]

    `initial` is biases[r], or the existing value with `accumulate`.
    """
    _emit_indirect_product(
        out, out_stride, rows, left, left_stride, depth, right, shifts,
        vector_count, read_offsets, write_offsets, lane_counts, biases, accumulate,
    )  # fmt: skip


@define_intrinsic(types.none)
def _emit_correlation(builder: Any, *arguments: Any) -> None:
    (
        out,
        rows,
        left,
        left_stride,
        depth,
        right,
        shifts,
        vector_count,
        read_offsets,
        write_offsets,
        lane_counts,
    ) = arguments
    builder.function.attributes.update(["noinline", "optsize"])

    def emit_tile(row: Any, height: int, first: Any, width: int) -> None:
        row_pointers = emit_row_pointers(builder, left, left_stride, row, height)
        sources = [
            add_offset(builder, right, offset)
            for offset in _load_entries(builder, shifts, first, width)
        ]
        accumulators = [
            cgutils.alloca_once_value(builder, FLOAT_VECTOR(None)) for _ in range(height * width)
        ]
        with cgutils.for_range(builder, vector_count) as loop:
            read, write, count = (
                _load_entries(builder, table, loop.index, 1)[0]
                for table in (read_offsets, write_offsets, lane_counts)
            )
            with builder.if_else(builder.icmp_signed(">=", count, _intp(LANES))) as branches:
                for branch, lanes in zip(branches, (None, count), strict=True):
                    with branch:
                        rights = [load(builder, source, read, lanes) for source in sources]
                        lefts = (load(builder, line, write, lanes) for line in row_pointers)
                        _accumulate_outer_product(builder, accumulators, lefts, rights)
        values = [builder.load(accumulator) for accumulator in accumulators] + [
            FLOAT_VECTOR(None)
        ] * (-len(accumulators) % LANES)
        totals = [
            emit_horizontal_sums(builder, values[i : i + LANES])
            for i in range(0, len(values), LANES)
        ]
        vector_type = ir.VectorType(ir.FloatType(), width)
        for line, pointer in enumerate(emit_row_pointers(builder, out, depth, row, height)):
            part, lane = divmod(line * width, LANES)
            row_sums = emit_shuffle(builder, totals[part], totals[part], range(lane, lane + width))
            address = builder.bitcast(add_offset(builder, pointer, first), vector_type.as_pointer())
            builder.store(builder.fadd(builder.load(address, align=4), row_sums), address, align=4)

    def emit_strip(row: Any, height: int) -> None:
        _emit_strips(
            builder, depth, _TILE_WIDTHS, lambda first, width: emit_tile(row, height, first, width)
        )

    _emit_strips(builder, rows, TILE_HEIGHTS, emit_strip)


@inner_kernel
def accumulate_correlation(
    out: Pointer,
    rows: int,
    left: Pointer,
    left_stride: int,
    depth: int,
    right: Pointer,
    shifts: Pointer,
    vector_count: int,
    read_offsets: Pointer,
    write_offsets: Pointer,
    lane_counts: Pointer,
) -> None:
    """Accumulate the gradient of the weights of `multiply_indirect`.

    Over the first lane_counts[v] lanes of each vector v:

        out[r depth + k] += Σ_v left[r left_stride + write_offsets[v]:] · right[shifts[k] +
            read_offsets[v]:]
    """
    _emit_correlation(
        out,
        rows,
        left,
        left_stride,
        depth,
        right,
        shifts,
        vector_count,
        read_offsets,
        write_offsets,
        lane_counts,
    )
