"""Execution of a program from Python, with the bounds checks that the kernels omit."""

from functools import lru_cache

import numpy as np

from fedgap.client.models import arguments, optimizer_kernels
from fedgap.client.models.kernels.graph import passes
from fedgap.client.models.kernels.graph.convolution import MAX_SHORT_SUM_TERMS
from fedgap.client.models.kernels.graph.program import BATCH_NORM, Program
from fedgap.protocol.arrays import Array, Floats, Indices
from fedgap.protocol.jit.simd import LANES

_CHUNK_FLOATS = 2**17  # the activations of one chunk should fit in the CPU cache
_MAX_CHUNK_SIZE = 128


class ProgramExecutor:
    """Runs a `Program`. A model's results are bitwise independent of the other models in a call."""

    def __init__(self, program: Program) -> None:
        self._program, self._widths = program, (program.input_width, program.output_width)
        self._constants = np.concatenate([*program.constants, np.zeros(LANES)], dtype=np.float32)
        self._uses_batch_statistics = any(
            operation["kind"] == BATCH_NORM and operation["training"]
            for operation in program.operations
        )
        self._chunk_size = min(
            max(_CHUNK_FLOATS // program.activation_count // LANES, 1) * LANES, _MAX_CHUNK_SIZE
        )
        self._get_workspace = lru_cache(1)(self._allocate_workspace)

    def compute_outputs(self, parameters: Floats, models: Indices, inputs: Floats) -> Floats:
        """Return [row, output] from each row's model index and inputs. A model's rows are a batch."""
        starts = np.flatnonzero(np.diff(models, prepend=-1, append=-1))
        outputs = np.empty((len(inputs), self._widths[1]), np.float32)
        vectors = np.require(parameters, np.float32, ["C", "W"])
        self._run_task(passes.OUTPUTS, vectors, models[starts[:-1]], starts, inputs, outputs)
        return outputs

    def compute_loss_gradients(
        self, states: Floats, inputs: Floats, targets: Array, weight: float, accumulate: bool
    ) -> None:
        """Write the gradient of `weight` times the default loss into each state.

        The rows are divided equally among `states`. With `accumulate`, it adds to their gradients.
        """
        targets = np.require(targets, np.float32, ["C", "W"]).reshape(len(inputs))
        self._run_backward(passes.DEFAULT_LOSS, states, inputs, targets, weight, accumulate)

    def compute_parameter_gradients(
        self, states: Floats, inputs: Floats, output_gradients: Floats, accumulate: bool
    ) -> None:
        """Backpropagate `output_gradients` [row, output] into `states`, for a custom loss."""
        output_gradients = np.require(output_gradients, np.float32, ["C", "W"]).reshape(
            len(inputs), self._widths[1]
        )
        self._run_backward(passes.OUTPUT_GRADIENTS, states, inputs, output_gradients, 1, accumulate)

    def _run_backward(
        self,
        task: int,
        states: Floats,
        inputs: Floats,
        task_data: Floats,
        weight: float,
        accumulate: bool,
    ) -> None:
        model_count, state_width = len(states), states.shape[2]
        offsets = np.arange(model_count + 1) * (len(inputs) // model_count)
        vectors = states.reshape(model_count, -1)
        self._run_task(
            task,
            vectors,
            np.arange(model_count),
            offsets,
            inputs,
            task_data,
            state_width,
            weight,
            accumulate,
        )

    def _run_task(
        self,
        task: int,
        vectors: Floats,
        models: Indices,
        offsets: Indices,
        inputs: Floats,
        task_data: Floats,
        state_width: int = 0,
        weight: float = 0,
        accumulate: bool = False,
    ) -> None:
        """Run `task`. `state_width` is the length of a state's row, if `vectors` holds states."""
        parameter_count = self._program.parameter_count
        if (state_width or vectors.shape[1]) < parameter_count or offsets[-1] != len(inputs):
            raise ValueError(
                f"Expected {parameter_count} parameters and {offsets[-1]} rows, but received vectors of "
                f"shape {vectors.shape} and inputs of shape {inputs.shape}."
            )
        # A batch smaller than two chunks is not split, since a short remainder would waste lanes.
        max_batch_size = int(np.diff(offsets).max(initial=1))
        is_single_chunk = self._uses_batch_statistics or (
            task != passes.OUTPUTS and max_batch_size < 2 * self._chunk_size
        )
        chunk_size = max_batch_size if is_single_chunk else self._chunk_size
        operations, workspace_offset, memory, table = self._get_workspace(
            max(chunk_size, 2 * self._chunk_size)
        )
        gradient_offset = (optimizer_kernels.GRADIENT - optimizer_kernels.PARAMETERS) * state_width
        passes.run_program(
            operations,
            passes.PassConfig(
                task,
                chunk_size,
                workspace_offset,
                parameter_count,
                vectors.shape[1],
                gradient_offset,
                accumulate,
                float(weight),
            ),
            memory,
            table,
            self._constants,
            vectors.reshape(-1)[optimizer_kernels.PARAMETERS * state_width :],
            arguments.prepare_indices(models, models.shape, len(vectors)),
            offsets,
            arguments.prepare_array(inputs, np.float32, (len(inputs), self._widths[0])),
            task_data.reshape(-1),
        )

    def _allocate_workspace(self, batch_size: int) -> tuple[Array, int, Floats, Indices]:
        """Return the operation records, workspace offset, memory and tables for `batch_size`."""
        program = self._program
        operations, workspace_offset = program.compute_layout(batch_size)
        weights = np.array([program.count_weights(operation) for operation in program.operations])
        depth = int((weights // operations["channels"]).max())
        workspace_size = max(
            weights.max(),
            (depth + 2 * LANES) * (MAX_SHORT_SUM_TERMS + LANES),
            self._widths[1] * _MAX_CHUNK_SIZE,
        )
        vectors = operations["height"] * (operations["width"] * batch_size // LANES + 1)
        table_size = max(depth, MAX_SHORT_SUM_TERMS, operations["channels"].max(), vectors.max())
        return (
            operations,
            workspace_offset,
            optimizer_kernels.allocate_aligned(workspace_offset + workspace_size + LANES),
            np.zeros(4 * table_size, np.int64),
        )
