"""Device-resident storage: the data arrays, and the optimizer state during training."""

import weakref
from functools import cache

import numpy as np
import torch
from torch import Tensor

from fedgap.client.models import optimizer_kernels
from fedgap.client.models.optimizer_kernels import (
    ANCHOR,
    CORRECTION,
    GRADIENT,
    MOMENTUM,
    PARAMETERS,
    SECOND_MOMENT,
)
from fedgap.protocol.arrays import Array, Doubles, Floats
from fedgap.protocol.errors import InputError

CPU = torch.device("cpu")
MAX_RESIDENT_BYTES = 4e9  # a larger array stays in host memory


def resolve_device(name: str) -> torch.device:
    """Return the device `name`, after checking that it can allocate a tensor.

    Raises:
        InputError: torch cannot use that device.
    """
    try:
        return torch.zeros(1, device=name).device
    except (AssertionError, RuntimeError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise InputError(
            f"--device: torch {torch.__version__} cannot use {name} here: {cause}."
        ) from error


@cache
def _get_device_cache(device: torch.device) -> dict[int, Tensor]:
    return {}


def get_device_copy(table: Array, device: torch.device) -> Tensor:
    """Return the cached copy of `table` on `device`, which lives as long as `table`."""
    copies = _get_device_cache(device)
    if id(table) not in copies:
        dtype = torch.float32 if table.dtype.kind == "f" else None
        copies[id(table)] = torch.tensor(table, dtype=dtype).to(device)
        weakref.finalize(table, copies.pop, id(table))
    return copies[id(table)]


class HostOptimizer:
    """Updates `states` in place on the CPU, with the shared optimizer kernel."""

    def __init__(
        self, config: optimizer_kernels.KernelOptimizerConfig, states: Floats, step_counts: Doubles
    ) -> None:
        self._config, self._step_counts, self._states = config, step_counts, states
        self.memory = torch.from_numpy(states)  # [model, row, padded parameter]

    def update_parameters(self, step: int) -> None:
        optimizer_kernels.update_models(self._config, step, self._step_counts, self._states)

    def write_states(self) -> None:
        """Do nothing, since the updates were in place."""


class DeviceOptimizer:
    """Applies the same updates in PyTorch to a device copy of `states`, without synchronizing."""

    def __init__(
        self,
        config: optimizer_kernels.KernelOptimizerConfig,
        states: Floats,
        step_counts: Doubles,
        device: torch.device,
    ) -> None:
        self._config = config
        self._states = torch.from_numpy(states)
        self._step_counts = step_counts
        self._result_rows = [PARAMETERS, *[MOMENTUM, SECOND_MOMENT] * config.resumes_moments]
        self.memory = torch.zeros(states.shape, device=device)
        for row in self._result_rows + [CORRECTION] * config.has_corrections:
            self.memory[:, row].copy_(self._states[:, row])
        self.memory[:, ANCHOR].copy_(self.memory[:, PARAMETERS])

    def update_parameters(self, step: int) -> None:
        config, rows = self._config, self.memory.unbind(1)
        value, gradient, first_moment, second_moment = (
            rows[i] for i in (PARAMETERS, GRADIENT, MOMENTUM, SECOND_MOMENT)
        )
        # No step rewrites the gradient entries of running statistics, so they must stay 0.
        gradient = gradient.clone()
        if config.masked:
            gradient *= rows[CORRECTION]
        if config.clip < np.inf:
            gradient *= (
                config.clip / (gradient.norm(dim=1, keepdim=True) + optimizer_kernels.CLIP_EPSILON)
            ).clamp(max=1)
        if config.proximal:
            gradient.add_(value - rows[ANCHOR], alpha=config.proximal)
        if config.has_corrections and not config.masked:
            gradient += rows[CORRECTION]
        if config.weight_decay:
            gradient.add_(value, alpha=config.weight_decay)
        if config.masked:
            gradient *= rows[CORRECTION]
        if config.adam:
            betas = np.array([optimizer_kernels.BETA_1, optimizer_kernels.BETA_2])[:, None, None]
            biases = torch.from_numpy(1 - betas ** (self._step_counts[:, None] + step + 1)).float()
            first_bias, second_bias = biases.to(value.device, non_blocking=True).unbind()
            first_moment.lerp_(gradient, 1 - optimizer_kernels.BETA_1)
            second_moment.lerp_(gradient.square(), 1 - optimizer_kernels.BETA_2)
            gradient = (
                first_moment
                / first_bias
                / ((second_moment / second_bias).sqrt() + optimizer_kernels.EPSILON)
            )
        elif config.momentum:
            gradient = first_moment.mul_(config.momentum).add_(gradient)
        value.sub_(gradient, alpha=config.lr)
        if config.weight_bound < np.inf:
            # An overflow becomes NaN.
            value.copy_(value.clamp(-config.weight_bound, config.weight_bound) + 0 * value)

    def write_states(self) -> None:
        """Copy the results back to the host's states."""
        for row in self._result_rows:
            self._states[:, row].copy_(self.memory[:, row])
