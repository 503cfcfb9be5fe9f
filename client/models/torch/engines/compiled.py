"""The engine that runs a module's trainable part on the graph kernels."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from fedgap.client.models import optimizer_kernels
from fedgap.client.models.kernels.graph.executor import ProgramExecutor
from fedgap.client.models.kernels.graph.program import Program
from fedgap.client.models.torch.dropout import DropoutMask
from fedgap.client.models.torch.engines.base import Forward, Minibatch, Step
from fedgap.client.models.torch.engines.frozen import FrozenPart
from fedgap.client.models.torch.objective import Objective
from fedgap.protocol.arrays import Doubles, Floats, Indices, Keys

_MAX_CALL_ELEMENTS = 2**20  # per call, in optimizer states and inputs


class CompiledEngine:
    """Trains and evaluates `program` on the graph kernels.

    Args:
        program: The traced forward pass.
        input_masks: For each input of `program`, its dropout mask, or None for a data input.
        frozen_part: Computes the data inputs. If None, they are the features.
        objective: The loss.
        trainable_size: The number of trainable parameters. Running statistics follow them.
    """

    def __init__(
        self,
        program: Program,
        input_masks: Sequence[DropoutMask | None],
        frozen_part: FrozenPart | None,
        objective: Objective,
        trainable_size: int,
    ) -> None:
        self.program, self.frozen_part = program, frozen_part
        self._executor = ProgramExecutor(program)
        self._input_masks = input_masks
        self._objective = objective
        self._statistics = slice(trainable_size, program.parameter_count)
        self._unused_indices = program.find_unused_parameters(trainable_size)
        self.max_training_rows = self.max_scoring_rows = (
            max(_MAX_CALL_ELEMENTS // program.input_width // 128, 1) * 128
        )
        self.uses_default_loss = (
            objective.kind != "other"
            and objective.shape.has_target
            and objective.shape.target_pad is None
            and program.output_width == (objective.shape.class_count or 1)
        )

    def get_group_size(self, row_count: int) -> int:
        return max(
            _MAX_CALL_ELEMENTS
            // (2 * self.program.parameter_count + row_count * self.program.input_width),
            1,
        )

    @contextmanager
    def start_training(
        self, config: optimizer_kernels.KernelOptimizerConfig, states: Floats, step_counts: Doubles
    ) -> Iterator[Step]:
        vectors = states[:, optimizer_kernels.PARAMETERS]
        unused_values = vectors[:, self._unused_indices]  # torch.optim would not decay them

        def take_step(step_index: int, parts: Iterable[Minibatch]) -> None:
            for part_index, batch in enumerate(parts):
                self.compute_gradients(states, batch, accumulate=part_index > 0)
            statistics = vectors[:, self._statistics].copy()
            optimizer_kernels.update_models(config, step_index, step_counts, states)
            vectors[:, self._statistics] = statistics

        yield take_step
        if not optimizer_kernels.has_penalty(config):
            vectors[:, self._unused_indices] = unused_values

    def compute_gradients(self, states: Floats, batch: Minibatch, accumulate: bool = False) -> None:
        """Write each model's gradient into its state, and update its running statistics."""
        features, targets = batch.features.flatten(0, 1), batch.targets.flatten(0, 1)
        inputs = self._gather_inputs(features, batch.keys)
        if self.uses_default_loss:
            return self._executor.compute_loss_gradients(
                states, inputs, targets.numpy(), batch.weight, accumulate
            )
        model_indices = np.arange(len(states)).repeat(len(inputs) // len(states))
        outputs = self._executor.compute_outputs(
            states[:, optimizer_kernels.PARAMETERS], model_indices, inputs
        )
        leaf = torch.from_numpy(outputs).requires_grad_()
        losses = self._objective.compute_losses(leaf.clone(), features, targets, batch.group_sizes)
        (output_gradients,) = torch.autograd.grad(losses.sum() * batch.weight, leaf)
        return self._executor.compute_parameter_gradients(
            states, inputs, output_gradients.numpy(), accumulate
        )

    def create_forward(self, parameters: Floats) -> Forward:
        keys = np.zeros(1, np.uint64)  # no mask is drawn in evaluation

        def forward(models: Indices, features: Tensor) -> Tensor:
            return torch.from_numpy(
                self._executor.compute_outputs(
                    parameters, models, self._gather_inputs(features, keys)
                )
            )

        return forward

    def _gather_inputs(self, features: Tensor, keys: Keys) -> Floats:
        """Return the program's concatenated inputs [row, column]."""
        flat = features.reshape(len(features), -1)
        data_inputs = iter(
            self.frozen_part(features) if self.frozen_part else [flat] * len(self._input_masks)
        )
        parts = [
            mask.draw_factors(keys, len(flat) // len(keys)) if mask else next(data_inputs).numpy()
            for mask in self._input_masks
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
