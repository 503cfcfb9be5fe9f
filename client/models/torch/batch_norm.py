"""BatchNorm on a batch with a single value for each channel, on which PyTorch raises an error."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def get_batch_norms(module: nn.Module) -> list[_BatchNorm]:
    """Return the BatchNorm layers of `module`."""
    return [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]


def patch_batch_norms(module: nn.Module) -> None:
    """Make each BatchNorm layer normalize a single value by its running statistics, if it has any."""
    for layer in get_batch_norms(module):
        layer.forward = partial(_normalize_batch, layer, layer.forward)  # type: ignore[method-assign]


def _normalize_batch(
    layer: _BatchNorm, forward: Callable[[Tensor], Tensor], values: Tensor
) -> Tensor:
    if values.numel() > values.shape[1]:
        return forward(values)
    if layer.running_var is None:
        return forward(torch.cat([values, values]))[:1]
    was_training, layer.training = layer.training, False
    try:
        return forward(values)
    finally:
        layer.training = was_training
