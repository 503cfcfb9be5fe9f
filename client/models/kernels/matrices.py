"""Register-blocked products and transposes of small float32 matrices.

Each entry of a result is summed in a fixed order, independent of its position in a tile.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from fedgap.protocol.jit.simd import (
    FLOAT_VECTOR,
    LANES,
    VECTOR_TYPE,
    Pointer,
    Vector,
    add_offset,
    define_intrinsic,
    emit_shuffle,
    emit_splat,
    inner_kernel,
    load,
    make_nonliteral,
    multiply_add,
    select_if_less,
    store,
)

# Epilogues: how a product is stored. GATE keeps it only where the existing entry is nonzero.
WRITE, ADD, RELU, GATE = map(make_nonliteral, range(4))

# A tile's sums must fit in registers, of which only AVX-512 has enough for two vectors a row.
HAS_AVX512 = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]
_TILE_WIDTHS = (2, 1) if HAS_AVX512 else (1,)
TILE_HEIGHTS = (6, 4, 2, 1)
_intp = cgutils.intp_t


@contextmanager
def emit_strip_loop(builder: Any, counter: Any, end: Any, size: int) -> Iterator[Any]:
    """Emit a loop over the strips of `size` that fit before `end`, advancing `counter`."""
    last = builder.sub(end, _intp(size - 1))
    with cgutils.for_range_slice(builder, builder.load(counter), last, _intp(size)) as (start, _):
        yield start
        builder.store(builder.add(start, _intp(size)), counter)


def emit_row_pointers(
    builder: Any, pointer: Pointer, stride: Any, first_row: Any, count: int
) -> list[Pointer]:
    """Emit pointers to `count` consecutive rows of a matrix, starting at `first_row`."""
    pointers = [add_offset(builder, pointer, builder.mul(first_row, stride))]
    while len(pointers) < count:
        pointers.append(add_offset(builder, pointers[-1], stride))
    return pointers


@define_intrinsic(types.none)
def _emit_matrix_product(builder: Any, *arguments: Any) -> None:
    out, stride, rows, depth, left, left_row_stride, left_column_stride, right, start, epilogue = (
        arguments
    )
    builder.function.attributes.update(["noinline", "optsize"])  # one copy compiles faster

    def emit_tile(row: Any, height: int, offsets: list[Any]) -> None:
        outs, lefts = (
            emit_row_pointers(builder, *operand, row, height)
            for operand in [(out, stride), (left, left_row_stride)]
        )
        cells = [(line, offset) for line in outs for offset in offsets]
        initial_values = [load(builder, start, offset) for offset in offsets]
        accumulators = [
            cgutils.alloca_once_value(builder, initial_value)
            for initial_value in initial_values * height
        ]
        with cgutils.for_range(builder, depth) as loop:
            line = add_offset(builder, right, builder.mul(loop.index, stride))
            rights = [load(builder, line, offset) for offset in offsets]
            step = builder.mul(loop.index, left_column_stride)
            accumulator_iterator = iter(accumulators)
            for operand in lefts:
                factor = emit_splat(builder, builder.load(add_offset(builder, operand, step)))
                for other, accumulator in zip(rights, accumulator_iterator, strict=False):
                    value = multiply_add(builder, factor, other, builder.load(accumulator))
                    builder.store(value, accumulator)
        zero = FLOAT_VECTOR(None)
        epilogues = {
            WRITE: lambda new, old: new,
            ADD: builder.fadd,
            RELU: lambda new, old: select_if_less(builder, new, zero, zero, new),
            GATE: lambda new, old: builder.select(builder.fcmp_ordered("==", old, zero), zero, new),
        }
        for code, apply_epilogue in epilogues.items():
            with builder.if_then(builder.icmp_signed("==", epilogue, _intp(int(code)))):
                for cell, accumulator in zip(cells, accumulators, strict=True):
                    store(
                        builder,
                        *cell,
                        apply_epilogue(builder.load(accumulator), load(builder, *cell)),
                    )

    column_counter = cgutils.alloca_once_value(builder, _intp(0))
    for width in _TILE_WIDTHS:
        with emit_strip_loop(builder, column_counter, stride, width * LANES) as column:
            offsets = [builder.add(column, _intp(index * LANES)) for index in range(width)]
            row_counter = cgutils.alloca_once_value(builder, _intp(0))
            for height in TILE_HEIGHTS:
                with emit_strip_loop(builder, row_counter, rows, height) as row:
                    emit_tile(row, height, offsets)


@inner_kernel
def multiply_matrices(
    out: Pointer,
    stride: int,
    rows: int,
    depth: int,
    left: Pointer,
    left_row_stride: int,
    left_column_stride: int,
    right: Pointer,
    start: Pointer,
    epilogue: int,
) -> None:
    """Compute start[:] + Σ_k left[r, k] right[k, :], and store it in out[r, :] by `epilogue`.

    The rows of `out` and `right` have length `stride`, a multiple of LANES.
    """
    _emit_matrix_product(
        out, stride, rows, depth, left, left_row_stride, left_column_stride, right, start, epilogue
    )


def _emit_deinterleave(builder: Any, vectors: list[Vector], parity: int) -> list[Vector]:
    """Emit the even or odd lanes of each pair of vectors."""
    lanes = range(parity, 2 * LANES, 2)
    return [
        emit_shuffle(builder, *pair, lanes)
        for pair in zip(vectors[::2], vectors[1::2], strict=True)
    ]


@define_intrinsic(VECTOR_TYPE)
def compute_dot_products(builder: Any, matrix: Pointer, stride: Any, weights: Pointer) -> Vector:
    """Return the dot products of LANES rows with `weights`. `stride` is a multiple of LANES."""
    row_pointers = emit_row_pointers(builder, matrix, stride, _intp(0), LANES)
    accumulators = [cgutils.alloca_once_value(builder, FLOAT_VECTOR(None)) for _ in row_pointers]
    with cgutils.for_range_slice(builder, _intp(0), stride, _intp(LANES)) as (column, _):
        factor = load(builder, weights, column)
        for row_pointer, accumulator in zip(row_pointers, accumulators, strict=True):
            value = multiply_add(
                builder, load(builder, row_pointer, column), factor, builder.load(accumulator)
            )
            builder.store(value, accumulator)
    return emit_horizontal_sums(
        builder, [builder.load(accumulator) for accumulator in accumulators]
    )


def emit_horizontal_sums(builder: Any, sums: list[Vector]) -> Vector:
    """Emit one vector whose lane i is the sum of the lanes of `sums[i]`."""
    while len(sums) > 1:
        sums = list(
            map(
                builder.fadd,
                _emit_deinterleave(builder, sums, 0),
                _emit_deinterleave(builder, sums, 1),
                strict=True,
            )
        )
    return sums[0]


@define_intrinsic(types.none)
def _transpose_tile(builder: Any, *arguments: Any) -> None:
    out, out_stride, out_length, matrix, stride, rows, columns = arguments

    def emit_lane_count(line: int, line_count: Any, length: Any) -> Any:
        return builder.select(builder.icmp_signed("<", _intp(line), line_count), length, _intp(0))

    vectors = [
        load(builder, line, _intp(0), emit_lane_count(row, rows, columns))
        for row, line in enumerate(emit_row_pointers(builder, matrix, stride, _intp(0), LANES))
    ]
    for _ in range(LANES.bit_length() - 1):
        vectors = _emit_deinterleave(builder, vectors, 0) + _emit_deinterleave(builder, vectors, 1)
    for row, line in enumerate(emit_row_pointers(builder, out, out_stride, _intp(0), LANES)):
        store(builder, line, _intp(0), vectors[row], emit_lane_count(row, columns, out_length))


@inner_kernel
def transpose_matrix(
    out: Pointer, out_stride: int, matrix: Pointer, stride: int, rows: int, columns: int
) -> None:
    """Set out[c, r] = matrix[r, c], and 0 for r from `rows` to `out_stride`."""
    for column in range(0, columns, LANES):
        for row in range(0, out_stride, LANES):
            _transpose_tile(
                add_offset(out, column * out_stride + row),
                out_stride,
                out_stride - row,
                add_offset(matrix, row * stride + column),
                stride,
                rows - row,
                columns - column,
            )
