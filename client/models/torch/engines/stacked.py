"""The stacked engine: PyTorch trains several models at once, under `torch.func.vmap`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fedgap.client.models import optimizer_kernels
from fedgap.client.models.torch.device import CPU, DeviceOptimizer, HostOptimizer
from fedgap.client.models.torch.engines import base
from fedgap.client.models.torch.functional import FunctionalModule
from fedgap.client.models.torch.inspection.dry_run import ModuleProfile
from fedgap.client.models.torch.objective import Objective
from fedgap.client.models.torch.vector import NamedTensors
from fedgap.protocol.arrays import Doubles, Floats

# On a CPU, stacking saves only Python's time, and slows the arithmetic. So it is kept for steps
# and rows whose forward pass has fewer multiply-adds than these.
MAX_STEP_MACS, MAX_ROW_MACS = 1e7, 1e6


class StackedEngine:
    """Trains on the CPU until `move_to`. `capacity_factor` scales its limits for that device."""

    def __init__(
        self,
        function: FunctionalModule,
        objective: Objective,
        profile: ModuleProfile,
        capacity_factor: int,
    ) -> None:
        self._function, self._objective, self._profile = function, objective, profile
        self._device, self._capacity_factor = CPU, capacity_factor
        max_values = capacity_factor * base.MAX_MICROBATCH_ELEMENTS
        self.max_training_rows = max(max_values // profile.activation_count, 1)
        function.module.train()

    def move_to(self, device: torch.device) -> None:
        """Train on `device` from now on."""
        self._function.move_to(device)
        self._device = device

    def get_group_size(self, row_count: int) -> int:
        profile, factor = self._profile, self._capacity_factor
        if row_count * profile.forward_macs > factor * MAX_STEP_MACS:
            return 1
        model_values = row_count * profile.activation_count + 2 * self._function.layout.size
        return max(factor * base.MAX_VMAP_ELEMENTS // model_values, 1)

    @contextmanager
    def start_training(
        self, config: optimizer_kernels.KernelOptimizerConfig, states: Floats, step_counts: Doubles
    ) -> Iterator[base.Step]:
        layout = self._function.layout
        optimizer = (
            HostOptimizer(config, states, step_counts)
            if self._device == CPU
            else DeviceOptimizer(config, states, step_counts, self._device)
        )
        rows = optimizer.memory.squeeze(0).unbind(-2)
        tensors = self._function.bind_vectors(rows[optimizer_kernels.PARAMETERS])
        totals = layout.split_vectors(rows[optimizer_kernels.GRADIENT])
        leaves = [tensors[name].requires_grad_() for name in layout.trainable]
        # torch.optim leaves a parameter with no gradient alone, where weight decay would shrink it.
        decayed = (
            layout.trainable
            if config.weight_decay and not optimizer_kernels.has_penalty(config)
            else ()
        )
        unused = {name: tensors[name].detach().clone() for name in decayed}

        def take_step(step_index: int, parts: Iterable[base.Minibatch]) -> None:
            for part_index, batch in enumerate(parts):
                loss = self._compute_loss(tensors, batch)
                gradients = torch.autograd.grad(loss, leaves, allow_unused=True)
                for name, gradient in zip(layout.trainable, gradients, strict=True):
                    is_added = part_index or gradient is None or gradient.is_sparse
                    if is_added and not part_index:
                        totals[name].zero_()
                    if gradient is not None:
                        unused.pop(name, None)
                        (Tensor.add_ if is_added else Tensor.copy_)(totals[name], gradient)
            optimizer.update_parameters(step_index)

        yield take_step
        views = layout.split_vectors(rows[optimizer_kernels.PARAMETERS])
        for name, value in (unused | {name: tensors[name] for name in layout.statistics}).items():
            views[name].copy_(value.detach())
        optimizer.write_states()

    def _compute_loss(self, tensors: NamedTensors, batch: base.Minibatch) -> Tensor:
        features, targets, keys, weight = batch
        outputs = self._function(tensors, features.squeeze(0).clone(), keys)
        losses = self._objective.compute_losses(
            outputs, features.flatten(0, 1), targets.flatten(0, 1), batch.group_sizes
        )
        return losses.sum() * weight
