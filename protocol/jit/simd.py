"""numba intrinsics for vectors of 16 float32 lanes and raw pointers, without bounds checks.

LLVM keeps a vector in one AVX-512 register, and splits it on AVX2 and NEON. Fast-math flags are
off, so results are reproducible and NaN propagates.
"""

import operator
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from fedgap.protocol.jit.compiler import compile_kernel

LANES = 16
# Annotations for the types that exist only in compiled code.
type Pointer = Any
type Vector = Any

FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANES)
INT32 = ir.IntType(32)
INT32_VECTOR = ir.VectorType(INT32, LANES)

# These kernels allocate nothing, so they need no reference counting. An inner kernel is called only
# by other kernels, so it needs no Python wrapper.
entry_kernel = compile_kernel(_nrt=False)
inner_kernel = compile_kernel(
    _nrt=False, cache=False, no_cpython_wrapper=True, no_cfunc_wrapper=True
)


def make_nonliteral(value: int) -> int:
    """Return `value` as an int64. numba would compile a callee again for each literal argument."""
    return cast(int, np.int64(value))


ZERO, ONE = make_nonliteral(0), make_nonliteral(1)


class VectorType(types.Type):  # type: ignore[misc]
    """The numba type of a vector."""


VECTOR_TYPE = VectorType("fedgap.vector")
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOAT_VECTOR))


def define_intrinsic(return_type: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that registers `emit(builder, ...)` as an intrinsic of `return_type`.

    Kernels call it without `builder`. `emit` receives an array as a pointer to its data, and a
    float as a broadcast vector.
    """

    def register_intrinsic(emit: Callable[..., Any]) -> Callable[..., Any]:
        _declare_signature(emit, lambda arguments: return_type(*arguments))
        lower_builtin(emit, types.VarArg(types.Any))(_create_lowering(emit))
        return emit

    return register_intrinsic


def _declare_signature(function: Any, signature: Callable[[Any], Any]) -> None:
    members = {"key": function, "generic": lambda self, arguments, keywords: signature(arguments)}
    infer_global(function, types.Function(type("Template", (AbstractTemplate,), members)))


def _create_lowering(emit: Callable[..., Any]) -> Callable[..., Any]:
    def lower_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def convert_argument(value_type: Any, value: Any) -> Any:
            if isinstance(value_type, types.Array):
                return context.make_array(value_type)(context, builder, value).data
            if isinstance(value_type, types.Float):
                return emit_splat(builder, context.cast(builder, value, value_type, types.float32))
            return value

        result = emit(builder, *map(convert_argument, signature.args, arguments, strict=True))
        return context.get_dummy_value() if result is None else result

    return lower_call


def _register_operator(operator_function: Any, instruction: str) -> None:
    _declare_signature(
        operator_function,
        lambda arguments: VECTOR_TYPE(*arguments) if VECTOR_TYPE in arguments else None,
    )
    lower_call = _create_lowering(getattr(ir.IRBuilder, instruction))
    for pair in (VECTOR_TYPE, VECTOR_TYPE), (VECTOR_TYPE, types.Float), (types.Float, VECTOR_TYPE):
        lower_builtin(operator_function, *pair)(lower_call)


_register_operator(operator.add, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")
_register_operator(operator.truediv, "fdiv")


def emit_shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    """Emit a selection of `lanes` from the concatenation of `first` and `second`."""
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(lanes))(list(lanes)))


def emit_splat(builder: Any, scalar: Any) -> Any:
    """Emit a vector with `scalar` in every lane."""
    empty = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    return emit_shuffle(
        builder, builder.insert_element(empty, scalar, INT32(0)), empty, [0] * LANES
    )


def _call_llvm_intrinsic(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    value_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, value_type, f"llvm.{name}")
    return builder.call(function, arguments)


def _emit_lane_mask(builder: Any, count: Any) -> Any:
    limit = emit_splat(builder, builder.trunc(count, INT32))
    return builder.icmp_signed("<", INT32_VECTOR(list(range(LANES))), limit)


def _emit_vector_address(builder: Any, pointer: Pointer, offset: Any) -> Any:
    return builder.bitcast(add_offset(builder, pointer, offset), FLOAT_VECTOR.as_pointer())


@define_intrinsic(types.CPointer(types.float32))
def add_offset(builder: Any, pointer: Pointer, offset: Any) -> Pointer:
    """Return `pointer` advanced by `offset` floats."""
    return builder.gep(pointer, [offset])


@define_intrinsic(VECTOR_TYPE)
def load(builder: Any, pointer: Pointer, offset: Any, count: Any = None) -> Vector:
    """Load a vector. With `count`, the remaining lanes are 0 and their memory is not accessed."""
    address = _emit_vector_address(builder, pointer, offset)
    if count is None:
        return builder.load(address, align=4)
    mask = _emit_lane_mask(builder, count)
    return _call_llvm_intrinsic(
        builder, "masked.load.v16f32.p0", FLOAT_VECTOR, address, INT32(4), mask, FLOAT_VECTOR(None)
    )


@define_intrinsic(types.none)
def store(builder: Any, pointer: Pointer, offset: Any, value: Vector, count: Any = None) -> None:
    """Store a vector, or its first `count` lanes."""
    address = _emit_vector_address(builder, pointer, offset)
    if count is None:
        builder.store(value, address, align=4)
    else:
        mask = _emit_lane_mask(builder, count)
        _call_llvm_intrinsic(
            builder, "masked.store.v16f32.p0", ir.VoidType(), value, address, INT32(4), mask
        )


@define_intrinsic(types.none)
def prefetch(builder: Any, pointer: Pointer, offset: Any) -> None:
    """Prefetch an address into the L2 cache. The address may be outside any array."""
    _call_llvm_intrinsic(
        builder,
        "prefetch.p0",
        ir.VoidType(),
        add_offset(builder, pointer, offset),
        *map(INT32, (0, 2, 1)),
    )


@define_intrinsic(VECTOR_TYPE)
def broadcast(builder: Any, value: Vector) -> Vector:
    """Return a vector with the float `value` in every lane."""
    return value


@define_intrinsic(VECTOR_TYPE)
def mask_lanes(builder: Any, value: Vector, count: Any) -> Vector:
    """Return `value` with all but the first `count` lanes set to 0."""
    return builder.select(_emit_lane_mask(builder, count), value, FLOAT_VECTOR(None))


@define_intrinsic(VECTOR_TYPE)
def select_if_less(
    builder: Any, left: Vector, right: Vector, then: Vector, otherwise: Vector
) -> Vector:
    """Select `then` where left < right, and `otherwise` elsewhere, including for NaN."""
    return builder.select(builder.fcmp_ordered("<", left, right), then, otherwise)


@define_intrinsic(VECTOR_TYPE)
def select_if_equal(
    builder: Any, left: Vector, right: Vector, then: Vector, otherwise: Vector
) -> Vector:
    """Select `then` where left == right, and `otherwise` elsewhere."""
    return builder.select(builder.fcmp_ordered("==", left, right), then, otherwise)


@define_intrinsic(VECTOR_TYPE)
def multiply_add(builder: Any, left: Vector, right: Vector, addend: Vector) -> Vector:
    """Return left * right + addend, fused if the processor supports it."""
    return _call_llvm_intrinsic(builder, "fmuladd.v16f32", FLOAT_VECTOR, left, right, addend)


@define_intrinsic(VECTOR_TYPE)
def fabs(builder: Any, value: Vector) -> Vector:
    """Return the absolute value of each lane."""
    return _call_llvm_intrinsic(builder, "fabs.v16f32", FLOAT_VECTOR, value)


@define_intrinsic(VECTOR_TYPE)
def sqrt(builder: Any, value: Vector) -> Vector:
    """Return the square root of each lane."""
    return _call_llvm_intrinsic(builder, "sqrt.v16f32", FLOAT_VECTOR, value)


@define_intrinsic(VECTOR_TYPE)
def extract_exponent(builder: Any, value: Vector) -> Vector:
    """Return floor(log2(value)) for positive, normal numbers."""
    biased = builder.lshr(builder.bitcast(value, INT32_VECTOR), INT32_VECTOR(23))
    return builder.sitofp(builder.sub(biased, INT32_VECTOR(127)), FLOAT_VECTOR)


@define_intrinsic(VECTOR_TYPE)
def compute_power_of_two(builder: Any, exponent: Vector) -> Vector:
    """Return 2 ** exponent for integer exponents from -126 to 127."""
    biased = builder.bitcast(builder.fadd(exponent, FLOAT_VECTOR(2.0**23 + 127)), INT32_VECTOR)
    return builder.bitcast(builder.shl(biased, INT32_VECTOR(23)), FLOAT_VECTOR)


@define_intrinsic(types.float64)
def reduce_sum(builder: Any, value: Vector) -> Any:
    """Return the sum of the lanes, in float64."""
    value = builder.fpext(value, ir.VectorType(ir.DoubleType(), LANES))
    while half := value.type.count // 2:
        halves = (
            emit_shuffle(builder, value, value, range(start, start + half)) for start in (0, half)
        )
        value = builder.fadd(*halves)
    return builder.extract_element(value, INT32(0))


@inner_kernel
def clip_vector(value: Vector, bound: float) -> Vector:
    """Clip to [-bound, bound]. An infinity becomes NaN, so that overflow remains detectable."""
    return select_if_less(bound, value, bound, select_if_less(value, -bound, -bound, value)) + (
        value - value
    )


@inner_kernel
def copy_padded(out: Pointer, length: int, source: Pointer, count: int) -> None:
    """Copy `count` floats from `source` to `out`, and pad with zeros up to `length`."""
    for lane in range(0, length, LANES):
        store(out, lane, load(source, lane, count - lane), length - lane)
