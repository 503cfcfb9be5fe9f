"""Squared loss and softmax cross-entropy, for LANES examples at a time.

`outputs` points to the examples' first output, and successive outputs are CHUNK_SIZE floats apart.
A model with one output has the squared loss; a classifier has one output per class.
"""

import math

from fedgap.protocol.jit.simd import (
    Pointer,
    Vector,
    broadcast,
    compute_power_of_two,
    extract_exponent,
    inner_kernel,
    load,
    make_nonliteral,
    multiply_add,
    select_if_equal,
    select_if_less,
    store,
)

CHUNK_SIZE = make_nonliteral(128)  # the maximum number of examples in one pass through a network
ROUNDING_CONSTANT = 1.5 * 2**23  # adding and subtracting it rounds a float32 to an integer
LOG_2_HIGH = 355 / 512  # few enough bits to be multiplied exactly
LOG_2_LOW = math.log(2) - LOG_2_HIGH
MIN_EXPONENT = -40.0  # exp of smaller values is flushed to 0, to avoid denormal gradients


@inner_kernel
def compute_exp(value: Vector) -> Vector:
    """Return exp(value) for value <= 0 in float32 precision: a power of 2 times a Taylor series."""
    exponent = (value * (1 / math.log(2)) + ROUNDING_CONSTANT) - ROUNDING_CONSTANT
    remainder = (value - exponent * LOG_2_HIGH) - exponent * LOG_2_LOW
    series = broadcast(1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = multiply_add(series, remainder, coefficient)
    return select_if_less(value, MIN_EXPONENT, 0.0, series * compute_power_of_two(exponent))


@inner_kernel
def compute_log(value: Vector) -> Vector:
    """Return log(value) for value >= 1: a multiple of log 2 plus the series of 2 artanh."""
    exponent = extract_exponent(value * math.sqrt(2))
    remainder = value * compute_power_of_two(0.0 - exponent)
    ratio = (remainder - 1.0) / (remainder + 1.0)
    series = broadcast(2 / 9)
    for coefficient in (2 / 7, 2 / 5, 2 / 3, 2.0):
        series = multiply_add(series, ratio * ratio, coefficient)
    return series * ratio + exponent * math.log(2)


@inner_kernel
def _exponentiate_logits(
    outputs: Pointer, class_count: int, targets: Vector
) -> tuple[Vector, Vector, Vector]:
    """Replace each logit by exp(logit - max_logit).

    Returns their sum, the target's logit minus max_logit, and the first class with max_logit.
    """
    max_logit, prediction = load(outputs, 0), broadcast(0.0)
    for label in range(1, class_count):
        logit = load(outputs, label * CHUNK_SIZE)
        prediction = select_if_less(max_logit, logit, float(label), prediction)
        max_logit = select_if_less(max_logit, logit, logit, max_logit)
    normalizer, target_logit = broadcast(0.0), broadcast(math.nan)
    for label in range(class_count):
        logit = load(outputs, label * CHUNK_SIZE) - max_logit
        target_logit = select_if_equal(targets, float(label), logit, target_logit)
        weight = compute_exp(logit)
        store(outputs, label * CHUNK_SIZE, weight)
        normalizer = normalizer + weight
    return normalizer, target_logit, prediction


@inner_kernel
def compute_metrics(outputs: Pointer, output_count: int, targets: Vector) -> tuple[Vector, Vector]:
    """Return the examples' losses and errors. It may overwrite `outputs`."""
    if output_count == 1:
        residual = load(outputs, 0) - targets
        return residual * residual, broadcast(0.0)
    normalizer, target_logit, prediction = _exponentiate_logits(outputs, output_count, targets)
    loss = compute_log(normalizer) - target_logit
    return loss, select_if_equal(prediction, targets, 0.0, 1.0) + (loss - loss)


@inner_kernel
def compute_loss_gradient(
    outputs: Pointer, output_count: int, targets: Vector, weight: float
) -> None:
    """Replace `outputs` by the gradient of `weight` times the loss with respect to them."""
    if output_count == 1:
        store(outputs, 0, (load(outputs, 0) - targets) * (2 * weight))
        return
    inverse_normalizer = 1.0 / _exponentiate_logits(outputs, output_count, targets)[0]
    for label in range(output_count):
        one_hot = select_if_equal(targets, float(label), 1.0, 0.0)
        store(
            outputs,
            label * CHUNK_SIZE,
            (load(outputs, label * CHUNK_SIZE) * inverse_normalizer - one_hot) * weight,
        )
