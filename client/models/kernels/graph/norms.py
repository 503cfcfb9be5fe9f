"""Normalization kernels: y = weight (x - mean) / √(variance + ε) + bias, and log-softmax.

With x̂ for the normalized value and g for its gradient, the gradient of x is (g - mean(g) - x̂
mean(g x̂)) / √(variance + ε).
"""

import math
from typing import Any

from fedgap.client.models.kernels.graph.views import (
    ActivationView,
    WeightView,
    accumulate_vector,
    sum_floats,
)
from fedgap.client.models.kernels.losses import compute_exp, compute_log
from fedgap.protocol.jit.simd import (
    LANES,
    Pointer,
    Vector,
    add_offset,
    broadcast,
    inner_kernel,
    load,
    mask_lanes,
    reduce_sum,
    select_if_less,
    sqrt,
    store,
)


@inner_kernel
def _compute_moments(
    source: ActivationView, first_channel: int, end_channel: int, lane: int, epsilon: float
) -> tuple[Vector, Vector]:
    """Return each example's mean and 1 / √(variance + ε) over a range of channels."""
    length = source.height * source.width * source.batch_size
    inverse_count = source.batch_size / (length * (end_channel - first_channel))
    mean = squares = broadcast(0.0)
    for channel in range(first_channel, end_channel):
        partial_sum = broadcast(0.0)
        for offset in range(lane, length, source.batch_size):
            partial_sum = partial_sum + load(source.data, channel * source.channel_stride + offset)
        mean = mean + partial_sum
    mean = inverse_count * mean
    for channel in range(first_channel, end_channel):
        partial_sum = broadcast(0.0)
        for offset in range(lane, length, source.batch_size):
            deviation = load(source.data, channel * source.channel_stride + offset) - mean
            partial_sum = partial_sum + deviation * deviation
        squares = squares + partial_sum
    return mean, 1.0 / sqrt(inverse_count * squares + epsilon)


@inner_kernel
def apply_group_norm(
    operation: Any,
    source: ActivationView,
    result: ActivationView,
    weights: WeightView,
    biases: WeightView,
    is_backward: bool,
) -> None:
    """Apply GroupNorm. With one group on a flat input, this is LayerNorm."""
    group_size, batch_size = source.channels // operation.groups, source.batch_size
    length = source.height * source.width * batch_size
    for first_channel in range(0, source.channels, group_size):
        for lane in range(0, batch_size, LANES):
            mean, scale = _compute_moments(
                source, first_channel, first_channel + group_size, lane, operation.a
            )
            count, sums, products = batch_size - lane, broadcast(0.0), broadcast(0.0)
            for channel in range(first_channel, first_channel + group_size):
                weight, base = weights.data[channel], channel * source.channel_stride
                if not is_backward:
                    factor, bias = scale * weight, biases.data[channel]
                    for offset in range(base + lane, base + length, batch_size):
                        store(
                            result.data,
                            offset,
                            (load(source.data, offset) - mean) * factor + bias,
                            count,
                        )
                    continue
                gradient_sum = product = broadcast(0.0)
                for offset in range(base + lane, base + length, batch_size):
                    gradient = load(result.gradient, offset)
                    gradient_sum = gradient_sum + gradient
                    product = product + gradient * (load(source.data, offset) - mean)
                product = product * scale
                sums, products = sums + weight * gradient_sum, products + weight * product
                if weights.requires_grad:
                    weights.gradient[channel] += reduce_sum(mask_lanes(product, count))
                if biases.requires_grad:
                    biases.gradient[channel] += reduce_sum(mask_lanes(gradient_sum, count))
            inverse_count = batch_size / (length * group_size)
            sums, products = inverse_count * sums, inverse_count * products * scale
            for channel in range(
                first_channel,
                first_channel + group_size
                if is_backward and source.requires_grad
                else first_channel,
            ):
                weight, base = weights.data[channel], channel * source.channel_stride
                for offset in range(base + lane, base + length, batch_size):
                    gradient = weight * load(result.gradient, offset) - sums
                    gradient = gradient - (load(source.data, offset) - mean) * products
                    accumulate_vector(source.gradient, offset, scale * gradient, count)


@inner_kernel
def apply_batch_norm(
    operation: Any,
    source: ActivationView,
    result: ActivationView,
    weights: WeightView,
    biases: WeightView,
    means: Pointer,
    variances: Pointer,
    is_backward: bool,
) -> None:
    """Apply BatchNorm. The backward pass also updates the running statistics.

    A channel with a single value is normalized by the running statistics.
    """
    length = source.height * source.width * source.batch_size
    training, momentum = operation.training and length > 1, operation.b
    for channel in range(source.channels):
        base, weight = channel * source.channel_stride, weights.data[channel]
        values = add_offset(source.data, base)
        mean = means[channel]
        variance = abs(variances[channel])
        if training:
            mean, squares = sum_floats(values, length) / length, broadcast(0.0)
            for lane in range(0, length, LANES):
                deviation = mask_lanes(load(values, lane) - mean, length - lane)
                squares = squares + deviation * deviation
            variance = reduce_sum(squares) / length
        scale = 1 / math.sqrt(variance + operation.a)
        if not is_backward:
            factor, bias = scale * weight, biases.data[channel]
            for lane in range(0, length, LANES):
                store(result.data, base + lane, (load(values, lane) - mean) * factor + bias)
            continue
        output_gradients, products = add_offset(result.gradient, base), broadcast(0.0)
        for lane in range(0, length, LANES):
            products = products + mask_lanes(
                load(output_gradients, lane) * (load(values, lane) - mean), length - lane
            )
        gradient_sum, product = sum_floats(output_gradients, length), reduce_sum(products) * scale
        if weights.requires_grad:
            weights.gradient[channel] += product
        if biases.requires_grad:
            biases.gradient[channel] += gradient_sum
        if training and momentum:
            means[channel] += momentum * (mean - means[channel])
            unbiased = variance * length / (length - 1)
            variances[channel] = (1 - momentum) * abs(variances[channel]) + momentum * unbiased
        mean_gradient, projection = (
            (gradient_sum / length, product * scale / length) if training else (0.0, 0.0)
        )
        for lane in range(0, length if source.requires_grad else 0, LANES):
            gradient = (
                load(output_gradients, lane)
                - mean_gradient
                - (load(values, lane) - mean) * projection
            )
            accumulate_vector(
                source.gradient, base + lane, (scale * weight) * gradient, length - lane
            )


@inner_kernel
def apply_log_softmax(source: ActivationView, result: ActivationView, is_backward: bool) -> None:
    """Apply log-softmax over the features of a flat input."""
    for lane in range(0, source.batch_size, LANES):
        offsets = range(lane, source.channels * source.channel_stride, source.channel_stride)
        max_logit, sums = load(source.data, lane), broadcast(0.0)
        if is_backward:
            for offset in offsets:
                sums = sums + load(result.gradient, offset)
            for offset in offsets:
                gradient = (
                    load(result.gradient, offset) - compute_exp(load(result.data, offset)) * sums
                )
                store(source.gradient, offset, load(source.gradient, offset) + gradient)
            continue
        for offset in offsets:
            max_logit = select_if_less(
                max_logit, load(source.data, offset), load(source.data, offset), max_logit
            )
        for offset in offsets:
            sums = sums + compute_exp(load(source.data, offset) - max_logit)
        sums = compute_log(sums)
        for offset in offsets:
            store(result.data, offset, (load(source.data, offset) - max_logit) - sums)
