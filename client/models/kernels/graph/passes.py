"""A program's forward and backward pass. Models run one at a time, so each stays in the CPU cache."""

from typing import NamedTuple

from fedgap.client.models.kernels.graph import convolution, elementwise, norms, program, spatial
from fedgap.client.models.kernels.graph.tiles import slice_table
from fedgap.client.models.kernels.graph.views import ActivationView, WeightView, fill_zeros
from fedgap.client.models.kernels.losses import CHUNK_SIZE, compute_loss_gradient
from fedgap.client.models.kernels.matrices import transpose_matrix
from fedgap.protocol.arrays import Array, Floats, Indices
from fedgap.protocol.jit.simd import LANES, add_offset, entry_kernel, inner_kernel, load, store

# The task after the forward pass: write the outputs, backpropagate the default loss, or
# backpropagate output gradients that the caller supplies.
OUTPUTS, DEFAULT_LOSS, OUTPUT_GRADIENTS = range(3)


class PassConfig(NamedTuple):
    """The scalar arguments of `run_program`."""

    task: int
    chunk_size: int  # the maximum number of examples in one pass
    workspace_offset: int  # in the memory, after the activations and their gradients
    parameter_count: int  # the length of a model's vector
    stride: int  # between the vectors of successive models
    gradient_offset: int  # from a model's vector to its gradient
    accumulate: bool  # add to the existing gradient
    weight: float  # of each example's default loss


@inner_kernel
def _get_activation(
    operations: Array, operation_index: int, memory: Floats, batch_size: int
) -> ActivationView:
    operation = operations[operation_index]
    channel_stride = (operation.height * operation.width * batch_size + LANES - 1) // LANES * LANES
    channel_stride += 0 if channel_stride % 256 else LANES  # avoids cache conflict misses
    data = add_offset(memory, operation.offset)
    gradient = add_offset(memory, operation.gradient_offset)
    return ActivationView(
        data,
        gradient,
        operation.channels,
        operation.height,
        operation.width,
        batch_size,
        channel_stride,
        operation.requires_grad != 0,
    )


@inner_kernel
def _get_weights(
    offset: int, config: PassConfig, vectors: Floats, model: int, constants: Floats
) -> WeightView:
    if offset >= config.parameter_count:
        constant = add_offset(constants, offset - config.parameter_count)
        return WeightView(constant, constant, offset < 0)
    offset += model * config.stride
    return WeightView(
        add_offset(vectors, offset),
        add_offset(vectors, offset + config.gradient_offset),
        offset >= 0,
    )


@inner_kernel
def _write_loss_gradient(
    config: PassConfig, outputs: ActivationView, memory: Floats, targets: Floats, row: int
) -> None:
    """Write the default loss's gradient with respect to `outputs`."""
    workspace = add_offset(memory, config.workspace_offset)
    for lane in range(0, outputs.batch_size, LANES):
        for output in range(outputs.channels):
            store(
                workspace,
                output * CHUNK_SIZE,
                load(outputs.data, output * outputs.channel_stride + lane),
            )
        compute_loss_gradient(
            workspace,
            outputs.channels,
            load(targets, row + lane, outputs.batch_size - lane),
            config.weight,
        )
        for output in range(outputs.channels):
            store(
                outputs.gradient,
                output * outputs.channel_stride + lane,
                load(workspace, output * CHUNK_SIZE),
            )


@entry_kernel
def run_program(
    operations: Array,
    config: PassConfig,
    memory: Floats,
    table: Indices,
    constants: Floats,
    vectors: Floats,
    models: Indices,
    offsets: Indices,
    inputs: Floats,
    task_data: Floats,
) -> None:
    """Run `models[i]` on rows offsets[i]:offsets[i + 1] of `inputs` and `task_data`.

    Depending on `config.task`, `task_data` holds the outputs, the targets or the output gradients.
    """
    table_size = len(table) // 4
    operation_count = len(operations)
    workspace = add_offset(memory, config.workspace_offset)
    tables = (
        slice_table(table, 0),
        slice_table(table, table_size),
        slice_table(table, 2 * table_size),
        slice_table(table, 3 * table_size),
    )
    for index in range(len(models)):
        model = models[index]
        if config.task != OUTPUTS and not config.accumulate:
            fill_zeros(
                add_offset(vectors, model * config.stride + config.gradient_offset),
                config.parameter_count,
            )
        for row in range(offsets[index], offsets[index + 1], config.chunk_size):
            batch_size = min(config.chunk_size, offsets[index + 1] - row)
            for position in range(
                operation_count if config.task == OUTPUTS else 2 * operation_count
            ):
                is_backward = position >= operation_count
                operation_index = 2 * operation_count - 1 - position if is_backward else position
                operation = operations[operation_index]
                kind, source_index = operation.kind, max(operation.source, 0)
                result = _get_activation(operations, operation_index, memory, batch_size)
                source = _get_activation(operations, source_index, memory, batch_size)
                other = _get_activation(operations, max(operation.other, 0), memory, batch_size)
                weights = _get_weights(operation.weights, config, vectors, model, constants)
                biases = _get_weights(operation.biases, config, vectors, model, constants)
                is_last_reader = operations[source_index].last_reader == operation_index
                if is_backward and not result.requires_grad:
                    continue
                in_place = operations[source_index].offset == operation.offset
                if is_backward and source.requires_grad and is_last_reader and not in_place:
                    fill_zeros(source.gradient, source.channels * source.channel_stride)
                if (
                    is_backward
                    and operation.other >= 0
                    and operations[operation.other].last_reader == operation_index
                ):
                    fill_zeros(
                        other.gradient,
                        other.channels * other.channel_stride if other.requires_grad else 0,
                    )

                if kind == program.INPUT:
                    row_pointer = add_offset(inputs, row * inputs.shape[1] + operation.column)
                    transpose_matrix(
                        result.data,
                        result.channel_stride,
                        row_pointer,
                        inputs.shape[1],
                        batch_size,
                        result.channels,
                    )
                elif kind == program.RESHAPE:
                    spatial.apply_reshape(source, result, is_backward)
                elif kind == program.PAD:
                    spatial.apply_padding(operation, source, result, is_backward)
                elif kind == program.CONVOLVE and is_backward:
                    convolution.convolve_backward(
                        operation, source, result, weights, biases, tables, workspace
                    )
                elif kind == program.CONVOLVE:
                    convolution.convolve_forward(operation, source, result, weights, biases, tables)
                elif kind <= program.MEAN_POOL:
                    spatial.apply_pooling(operation, source, result, is_backward, is_last_reader)
                elif kind == program.GROUP_NORM:
                    norms.apply_group_norm(operation, source, result, weights, biases, is_backward)
                elif kind == program.BATCH_NORM:
                    means = _get_weights(operation.means, config, vectors, model, constants).data
                    variances = _get_weights(
                        operation.variances, config, vectors, model, constants
                    ).data
                    norms.apply_batch_norm(
                        operation, source, result, weights, biases, means, variances, is_backward
                    )
                elif kind == program.LOG_SOFTMAX:
                    norms.apply_log_softmax(source, result, is_backward)
                elif is_backward:
                    elementwise.apply_backward(operation, source, other, result, in_place)
                else:
                    elementwise.apply_forward(operation, source, other, result)

                if position == operation_count - 1:
                    width = result.channels
                    row_pointer = add_offset(task_data, row * result.channels)
                    if config.task == OUTPUTS:
                        transpose_matrix(
                            row_pointer,
                            width,
                            result.data,
                            result.channel_stride,
                            width,
                            batch_size,
                        )
                    elif config.task == OUTPUT_GRADIENTS:
                        transpose_matrix(
                            result.gradient,
                            result.channel_stride,
                            row_pointer,
                            width,
                            batch_size,
                            width,
                        )
                    else:
                        _write_loss_gradient(config, result, memory, task_data, row)
