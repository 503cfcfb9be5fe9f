"""Activation functions, sums and products, accurate to float32 precision."""

import math
from typing import Any

from fedgap.client.models.kernels.graph import program
from fedgap.client.models.kernels.graph.views import ActivationView
from fedgap.client.models.kernels.losses import compute_exp, compute_log
from fedgap.protocol.jit.simd import (
    LANES,
    Vector,
    broadcast,
    fabs,
    inner_kernel,
    load,
    multiply_add,
    select_if_less,
    store,
)

_GELU_CUBIC_COEFFICIENT, _GELU_SCALE = (0.044715, 2 * math.sqrt(2 / math.pi))  # tanh approximation


@inner_kernel
def _compute_sigmoid(x: Vector) -> Vector:
    decay = compute_exp(0.0 - fabs(x))
    return select_if_less(x, 0.0, decay, 1.0) / (1.0 + decay)


@inner_kernel
def _compute_tanh(x: Vector) -> Vector:
    """Return tanh(x), by its Taylor series near 0, where 1 - exp(-2 |x|) would lose precision."""
    decay, series = compute_exp(-2.0 * fabs(x)), broadcast(62 / 2835)
    for coefficient in (-17 / 315, 2 / 15, -1 / 3, 1.0):
        series = multiply_add(series, x * x, coefficient)
    exponential_form = select_if_less(x, 0.0, decay - 1.0, 1.0 - decay) / (1.0 + decay)
    return select_if_less(fabs(x), 0.3, x * series, exponential_form)


@inner_kernel
def _evaluate_activation(kind: int, x: Vector, a: float) -> tuple[Vector, Vector]:
    """Return the value and the derivative of the smooth activation function `kind`."""
    if kind == program.ELU:
        negative_branch = a * compute_exp(select_if_less(0.0, x, 0.0, x))
        return select_if_less(0.0, x, x, negative_branch - a), select_if_less(
            0.0, x, 1.0, negative_branch
        )
    if kind == program.GELU:  # the normal CDF, by Abramowitz and Stegun 7.1.26
        t, series = 1.0 / (1.0 + (0.3275911 / math.sqrt(2)) * fabs(x)), broadcast(1.061405429)
        for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
            series = multiply_add(series, t, coefficient)
        gaussian = compute_exp(-0.5 * x * x)
        tail = 0.5 * series * t * gaussian
        gate = select_if_less(x, 0.0, tail, 1.0 - tail)
        return x * gate, gate + x * gaussian * (1 / math.sqrt(2 * math.pi))
    logit, logit_derivative = x, broadcast(1.0)
    if kind == program.TANH_GELU:
        logit = _GELU_SCALE * x * (1.0 + _GELU_CUBIC_COEFFICIENT * x * x)
        logit_derivative = _GELU_SCALE * (1.0 + (3 * _GELU_CUBIC_COEFFICIENT) * x * x)
    gate = _compute_sigmoid(logit)
    if kind == program.SIGMOID:
        return gate, gate * (1.0 - gate)
    if kind == program.SOFTPLUS:
        return select_if_less(x, 0.0, 0.0, x) + compute_log(1.0 + compute_exp(0.0 - fabs(x))), gate
    return x * gate, gate + x * gate * (1.0 - gate) * logit_derivative


@inner_kernel
def apply_forward(
    operation: Any, source: ActivationView, other: ActivationView, result: ActivationView
) -> None:
    """Compute `result` from `source`, and from `other` for a binary operation."""
    kind, a, b = operation.kind, operation.a, operation.b
    for lane in range(0, result.channels * result.channel_stride, LANES):
        x = load(source.data, lane)
        if kind == program.RELU:
            y = select_if_less(x, 0.0, a * x, x)
        elif kind == program.TANH:
            y = _compute_tanh(x)
        elif kind == program.ADD:
            y = x + a * load(other.data, lane)
        elif kind == program.MULTIPLY:
            y = x * load(other.data, lane)
        elif kind == program.AFFINE:
            y = a * x + b
        elif kind == program.CLAMP:
            y = select_if_less(x, a, a, select_if_less(b, x, b, x))
        else:
            y = _evaluate_activation(kind, x, a)[0]
        store(result.data, lane, y)


@inner_kernel
def apply_backward(
    operation: Any,
    source: ActivationView,
    other: ActivationView,
    result: ActivationView,
    in_place: bool,
) -> None:
    """Accumulate the operands' gradients. With `in_place`, overwrite that of `source`."""
    kind, a, b = operation.kind, operation.a, operation.b
    for lane in range(0, result.channels * result.channel_stride, LANES):
        x, gradient = load(source.data, lane), load(result.gradient, lane)
        if kind == program.RELU:
            gradient = select_if_less(0.0, x, gradient, a * gradient)
        elif kind == program.TANH:
            gradient = gradient * (1.0 - load(result.data, lane) * load(result.data, lane))
        elif kind == program.ADD:
            if other.requires_grad:
                store(other.gradient, lane, load(other.gradient, lane) + a * gradient)
        elif kind == program.MULTIPLY:
            if other.requires_grad:
                store(other.gradient, lane, load(other.gradient, lane) + x * gradient)
            gradient = gradient * load(other.data, lane)
        elif kind == program.AFFINE:
            gradient = a * gradient
        elif kind == program.CLAMP:
            gradient = select_if_less(a, x, select_if_less(x, b, gradient, 0.0), 0.0)
        else:
            gradient = gradient * _evaluate_activation(kind, x, a)[1]
        if in_place:
            store(source.gradient, lane, gradient)
        elif source.requires_grad:
            store(source.gradient, lane, load(source.gradient, lane) + gradient)
