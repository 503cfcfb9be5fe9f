"""A dense ReLU network's forward and backward pass over one chunk of examples, in padded memory.

A hidden layer stores weights as [input, output] and activations as [example, unit], so it is
vectorized over units. The last layer is often narrow, so it stores weights as [output, input] and
activations as [output, example], and is vectorized over examples. Padding is always 0.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fedgap.client.models.kernels.losses import CHUNK_SIZE, compute_loss_gradient
from fedgap.client.models.kernels.matrices import (
    ADD,
    GATE,
    RELU,
    WRITE,
    compute_dot_products,
    multiply_matrices,
    transpose_matrix,
)
from fedgap.client.models.optimizer_kernels import pad_to_lanes
from fedgap.protocol.arrays import Array
from fedgap.protocol.jit.simd import (
    LANES,
    ONE,
    ZERO,
    Pointer,
    add_offset,
    broadcast,
    clip_vector,
    copy_padded,
    fabs,
    inner_kernel,
    load,
    mask_lanes,
    reduce_sum,
    select_if_less,
    store,
)

# A pointer to the features, their row stride, and the example count. With no hidden layer, the
# features must be in the first layer's padded input buffer.
Chunk = tuple[Pointer, int, int]
# A minibatch: its dataset's first row and size, its span in the epoch's order, and whether it
# differs from the previous step's.
BatchSpan = tuple[int, int, int, int, bool]
DENSE, MEAN, LEAST_SQUARES = range(3)  # selects the gradient kernel
LAYER_DTYPE = np.dtype(
    [
        (name, np.int64)
        for name in (
            *("inputs", "outputs", "biases"),  # counts
            *("input_stride", "output_stride"),  # the first two, padded
            *("weights_offset", "biases_offset"),  # in the padded parameters
            *("inputs_offset", "outputs_offset"),  # in the scratch memory
        )
    ]
)


class ScratchLayout(NamedTuple):
    """Offsets into the scratch memory, which has `scratch_size` floats and starts with zeros."""

    parameter_count: int  # including padding
    scratch_size: int
    one_offset: int = 0
    targets_offset: int = 0
    unclipped_offset: int = 0
    transposed_offset: int = 0
    output_bound: float = math.inf
    kind: int = DENSE


def compute_layout(
    widths: Sequence[int], bias: bool, output_bound: float
) -> tuple[Array, ScratchLayout]:
    """Return the LAYER_DTYPE records and scratch layout for `widths`, from features to outputs."""
    strides = [pad_to_lanes(width) for width in widths]
    # Strides that are a large power of two cause cache conflict misses.
    strides = [stride if stride % 256 else stride + LANES for stride in strides]
    one_offset = max(strides)
    targets_offset = one_offset + LANES
    layers: list[tuple[int, ...]] = []
    parameter_count, scratch_size = 0, targets_offset + CHUNK_SIZE
    for (inputs, outputs), (input_stride, output_stride) in zip(
        pairwise(widths), pairwise(strides), strict=True
    ):
        is_last = len(layers) == len(widths) - 2
        biases_offset = parameter_count + (
            outputs * input_stride if is_last else inputs * output_stride
        )
        offsets = (
            parameter_count,
            biases_offset,
            scratch_size,
            scratch_size + CHUNK_SIZE * input_stride,
        )
        layers.append((inputs, outputs, outputs * bias, input_stride, output_stride, *offsets))
        parameter_count, scratch_size = biases_offset + output_stride, offsets[-1]
    unclipped_offset = scratch_size + CHUNK_SIZE * widths[-1]
    transposed_offset = unclipped_offset + CHUNK_SIZE * widths[-1]
    scratch_size = transposed_offset + max((a * b for a, b in pairwise(strides[1:-1])), default=0)
    layout = ScratchLayout(
        parameter_count,
        scratch_size,
        one_offset,
        targets_offset,
        unclipped_offset,
        transposed_offset,
        output_bound,
    )
    return np.array(layers, LAYER_DTYPE), layout


@inner_kernel
def pack_parameters(layers: Array, out: Pointer, flat: Pointer, size: int) -> None:
    """Convert `size` flat parameters to the padded layout. Without `layers`, copy them."""
    if not len(layers):
        copy_padded(out, size, flat, size)
    for index in range(len(layers)):
        layer = layers[index]
        weights = add_offset(out, layer.weights_offset)
        inputs = layer.inputs
        stride = layer.input_stride
        if index < len(layers) - 1:
            transpose_matrix(weights, layer.output_stride, flat, inputs, layer.outputs, inputs)
        else:
            for row in range(layer.outputs):
                copy_padded(
                    add_offset(weights, row * stride),
                    stride,
                    add_offset(flat, row * inputs),
                    inputs,
                )
        flat = add_offset(flat, inputs * layer.outputs)
        copy_padded(add_offset(out, layer.biases_offset), layer.output_stride, flat, layer.biases)
        flat = add_offset(flat, layer.biases)


@inner_kernel
def unpack_parameters(layers: Array, flat: Pointer, parameters: Pointer, size: int) -> None:
    """Invert `pack_parameters`."""
    if not len(layers):
        copy_padded(flat, size, parameters, size)
    for index in range(len(layers)):
        layer = layers[index]
        weights, inputs = add_offset(parameters, layer.weights_offset), layer.inputs
        if index < len(layers) - 1:
            transpose_matrix(flat, inputs, weights, layer.output_stride, inputs, layer.outputs)
        else:
            for row in range(layer.outputs):
                copy_padded(
                    add_offset(flat, row * inputs),
                    inputs,
                    add_offset(weights, row * layer.input_stride),
                    inputs,
                )
        flat = add_offset(flat, inputs * layer.outputs)
        copy_padded(flat, layer.biases, add_offset(parameters, layer.biases_offset), layer.biases)
        flat = add_offset(flat, layer.biases)


@inner_kernel
def forward(
    layers: Array, layout: ScratchLayout, scratch: Pointer, parameters: Pointer, chunk: Chunk
) -> None:
    """Compute every layer's activations in `scratch`."""
    inputs, stride, example_count = chunk
    for index in range(len(layers) - 1):
        layer = layers[index]
        weights = add_offset(parameters, layer.weights_offset)
        biases = add_offset(parameters, layer.biases_offset)
        out, output_stride = add_offset(scratch, layer.outputs_offset), layer.output_stride
        multiply_matrices(
            out,
            output_stride,
            example_count,
            layer.inputs,
            inputs,
            stride,
            ONE,
            weights,
            biases,
            RELU,
        )
        inputs, stride = out, output_stride
    last_layer = layers[len(layers) - 1]
    outputs = add_offset(scratch, last_layer.outputs_offset)
    for example in range(0, example_count, LANES):
        for output in range(last_layer.outputs):
            weights = add_offset(parameters, last_layer.weights_offset + output * stride)
            value = compute_dot_products(add_offset(inputs, example * stride), stride, weights)
            value = value + parameters[last_layer.biases_offset + output]
            if layout.output_bound < math.inf:
                store(scratch, layout.unclipped_offset + output * CHUNK_SIZE + example, value)
                value = clip_vector(value, layout.output_bound)
            store(outputs, output * CHUNK_SIZE + example, value)


@inner_kernel
def backward(
    layers: Array,
    layout: ScratchLayout,
    scratch: Pointer,
    parameters: Pointer,
    chunk: Chunk,
    weight: float,
    gradient: Pointer,
    is_first_chunk: bool,
) -> None:
    """Accumulate the gradient of `weight` times each loss, or write it if `is_first_chunk`.

    Call it after `forward`. Each activation is overwritten by its gradient.
    """
    last_layer = layers[len(layers) - 1]
    example_count = chunk[2]
    epilogue = WRITE if is_first_chunk else ADD
    output_gradients = add_offset(scratch, last_layer.outputs_offset)
    for example in range(0, example_count, LANES):
        targets = load(scratch, layout.targets_offset + example)
        compute_loss_gradient(
            add_offset(output_gradients, example), last_layer.outputs, targets, weight
        )
    for output in range(last_layer.outputs):
        sums = broadcast(0.0)
        for example in range(0, example_count, LANES):
            gradient_vector = load(output_gradients, output * CHUNK_SIZE + example)
            if layout.output_bound < math.inf:
                unclipped = load(scratch, layout.unclipped_offset + output * CHUNK_SIZE + example)
                gradient_vector = select_if_less(
                    layout.output_bound, fabs(unclipped), 0.0, gradient_vector
                )
                store(output_gradients, output * CHUNK_SIZE + example, gradient_vector)
            sums = sums + mask_lanes(gradient_vector, example_count - example)
        if last_layer.biases:
            bias_offset = last_layer.biases_offset + output
            gradient[bias_offset] = reduce_sum(sums) + (
                0.0 if is_first_chunk else gradient[bias_offset]
            )
    inputs, stride = add_offset(scratch, last_layer.inputs_offset), last_layer.input_stride
    out = add_offset(gradient, last_layer.weights_offset)
    weights = add_offset(parameters, last_layer.weights_offset)
    multiply_matrices(
        out,
        stride,
        last_layer.outputs,
        example_count,
        output_gradients,
        CHUNK_SIZE,
        ONE,
        inputs,
        scratch,
        epilogue,
    )
    if len(layers) > 1:
        multiply_matrices(
            inputs,
            stride,
            example_count,
            last_layer.outputs,
            output_gradients,
            ONE,
            CHUNK_SIZE,
            weights,
            scratch,
            GATE,
        )

    ones = add_offset(scratch, layout.one_offset)
    transposed = add_offset(scratch, layout.transposed_offset)
    ones[0] = 1
    for index in range(len(layers) - 2, -1, -1):
        layer = layers[index]
        inputs, input_stride = (
            (add_offset(scratch, layer.inputs_offset), layer.input_stride) if index else chunk[:2]
        )
        output_gradients = add_offset(scratch, layer.outputs_offset)
        output_stride = layer.output_stride
        if layer.biases:
            out = add_offset(gradient, layer.biases_offset)
            multiply_matrices(
                out,
                output_stride,
                ONE,
                example_count,
                ones,
                ZERO,
                ZERO,
                output_gradients,
                scratch,
                epilogue,
            )
        out = add_offset(gradient, layer.weights_offset)
        weights = add_offset(parameters, layer.weights_offset)
        multiply_matrices(
            out,
            output_stride,
            layer.inputs,
            example_count,
            inputs,
            ONE,
            input_stride,
            output_gradients,
            scratch,
            epilogue,
        )
        if index:
            transpose_matrix(
                transposed, input_stride, weights, output_stride, layer.inputs, layer.outputs
            )
            multiply_matrices(
                inputs,
                input_stride,
                example_count,
                layer.outputs,
                output_gradients,
                output_stride,
                ONE,
                transposed,
                scratch,
                GATE,
            )
