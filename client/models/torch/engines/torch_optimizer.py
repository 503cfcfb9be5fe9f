"""Local training's update on a real module's parameters, by `torch.optim`."""

import math

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fedgap.client.models import optimizer_kernels
from fedgap.client.models.torch.vector import NamedTensors, VectorLayout
from fedgap.protocol.arrays import Floats


class TorchOptimizer:
    """`torch.optim.SGD` or `Adam`, with the other terms of a `OptimizerConfig`.

    It calls the functions behind those classes, because constructing one imports torch's compiler,
    which takes longer than many studies. A parameter in another dtype has a float32 master copy.

    Args:
        config: The optimizer settings.
        tensors: The module's tensors, loaded from `state`.
        layout: The layout of a row of `state`.
        state: [row, parameter] One model's optimizer state, in the layout of `optimizer_kernels`.
        step_count: The number of steps that the moments in `state` hold.
    """

    def __init__(
        self,
        config: optimizer_kernels.KernelOptimizerConfig,
        tensors: NamedTensors,
        layout: VectorLayout,
        state: Floats,
        step_count: float,
    ) -> None:
        self._config, self._layout, self._state = config, layout, torch.from_numpy(state)
        self._parameters = {name: tensors[name] for name in layout.trainable}
        self._device = tensors[layout.trainable[0]].device
        self._masters = {
            name: self._read_row(optimizer_kernels.PARAMETERS)[name].clone()
            for name, parameter in self._parameters.items()
            if parameter.dtype != torch.float32
        }
        self._anchors = self._read_row(optimizer_kernels.PARAMETERS) if config.proximal else {}
        self._corrections = (
            self._read_row(optimizer_kernels.CORRECTION) if config.has_corrections else {}
        )
        moment_rows = [optimizer_kernels.MOMENTUM, optimizer_kernels.SECOND_MOMENT][
            : 2 if config.adam else config.momentum > 0
        ]
        if not config.resumes_moments:
            state[moment_rows] = 0
        self._moments = {row: self._read_row(row) for row in moment_rows}
        self._step_counts = {
            name: torch.tensor(step_count) for name in layout.trainable * config.adam
        }

    @torch.no_grad()
    def step(self) -> None:
        """Update each parameter that has a gradient, and clear the gradients."""
        config = self._config
        for name, master in self._masters.items():  # the forward pass may have changed it
            master += self._parameters[name] - master.to(self._parameters[name].dtype)
        values = self._parameters | self._masters
        gradients = self._collect_gradients(values)
        updated = [values[name] for name in gradients], list(gradients.values())
        moments = [[row[name] for name in gradients] for row in self._moments.values()]
        if config.adam:
            adam(
                *updated,
                moments[0],
                moments[1],
                [],
                [self._step_counts[name] for name in gradients],
                amsgrad=False,
                beta1=optimizer_kernels.BETA_1,
                beta2=optimizer_kernels.BETA_2,
                lr=config.lr,
                weight_decay=0,
                eps=optimizer_kernels.EPSILON,
                maximize=False,
            )
        else:
            sgd(
                *updated,
                [*moments[0]] if moments else [None] * len(gradients),
                weight_decay=0,
                momentum=config.momentum,
                lr=config.lr,
                dampening=0,
                nesterov=False,
                maximize=False,
            )
        for name, value in values.items():
            if config.weight_bound < math.inf:  # an overflow becomes NaN
                value.copy_(value.clamp(-config.weight_bound, config.weight_bound) + 0 * value)
            if name in self._masters:
                self._parameters[name].copy_(value)
            self._parameters[name].grad = None

    def write_state(self) -> None:
        """Write the master copies and the moments back to the state."""
        for row, tensors in ({optimizer_kernels.PARAMETERS: self._masters} | self._moments).items():
            views = self._layout.split_vectors(self._state[row])
            for name, tensor in tensors.items():
                views[name].copy_(tensor)

    def _collect_gradients(self, values: NamedTensors) -> NamedTensors:
        """Return what `OptimizerConfig` gives the optimizer, for the parameters that have a gradient."""
        config = self._config
        gradients = {
            name: parameter.grad.to_dense().float()
            for name, parameter in self._parameters.items()
            if parameter.grad is not None
        }
        if config.masked:
            gradients = {name: gradients[name] * self._corrections[name] for name in gradients}
        if config.clip < math.inf:
            norm = torch.nn.utils.get_total_norm(gradients.values())
            factor = (config.clip / (norm + optimizer_kernels.CLIP_EPSILON)).clamp(max=1)
            gradients = {name: gradient * factor for name, gradient in gradients.items()}
        if optimizer_kernels.has_penalty(config):
            for name in values.keys() - gradients.keys():
                gradients[name] = torch.zeros_like(values[name])
        for name, gradient in gradients.items():
            if config.proximal:
                gradient.add_(values[name] - self._anchors[name], alpha=config.proximal)
            if config.weight_decay:
                gradient.add_(values[name], alpha=config.weight_decay)
            if config.has_corrections:
                (Tensor.mul_ if config.masked else Tensor.add_)(gradient, self._corrections[name])
        return gradients

    def _read_row(self, row: int) -> NamedTensors:
        """Return a row of the state by tensor name: views on the CPU, and copies on a device."""
        return self._layout.split_vectors(self._state[row].to(self._device))
