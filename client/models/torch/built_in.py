"""The built-in models as torch modules, for a custom loss, several targets or non-flat features.

Their parameter layouts and initializations equal those of the kernels.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from fedgap.client.models.base import EngineName, Model
from fedgap.client.models.kernels.dense.model import DenseNetwork
from fedgap.client.models.torch.batches import convert_to_float
from fedgap.client.models.torch.model import ModuleModel
from fedgap.client.models.torch.objective import Objective
from fedgap.client.models.torch.seeding import isolate_generators
from fedgap.client.sources.data import DataSpec


def build_dense_module(widths: Sequence[int], bias: bool, bound: float, flat: bool) -> nn.Module:
    """Build a ReLU network whose outputs are clipped to ±`bound`.

    Args:
        widths: The layer widths, from features to outputs.
        bias: Whether the layers have biases.
        bound: The output bound R, possibly infinite.
        flat: If False, the module converts features of any shape and dtype to float vectors.
    """
    with isolate_generators():
        layers = [nn.Linear(*pair, bias) for pair in pairwise(widths)]
    module = nn.Sequential(*[part for layer in layers for part in (nn.ReLU(), layer)][1:])
    if not flat:
        module.register_forward_pre_hook(convert_to_float)
        module.register_forward_pre_hook(_flatten_features)
    if bound < torch.inf:
        module.append(_OutputClip(bound))
    return module


def build_network_model(
    network: DenseNetwork, shape: DataSpec, loss: str | None, engine: EngineName
) -> Model:
    """Return `network` on the torch back end, with `loss` or else the data's default loss."""
    return ModuleModel(
        partial(
            build_dense_module, network.widths, network.bias, network.output_bound, shape.is_flat
        ),
        Objective(shape, loss),
        lambda keys, _: network.initialize_parameters(keys),
        network.details,
        shape.load_examples(),
        "the network",
        engine,
        network.weight_bound,
    )


def build_mean_model(mean: Model, shape: DataSpec, loss: str | None, engine: EngineName) -> Model:
    """Return `mean` on the torch back end, with a `loss` whose targets are the features."""
    objective = Objective(DataSpec(mean.parameter_count, has_target=False), loss)
    return ModuleModel(
        partial(LocationModule, mean.parameter_count),
        objective,
        lambda keys, _: mean.initialize_parameters(keys),
        {},
        shape.load_examples(),
        "the mean",
        engine,
    )


def _flatten_features(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].flatten(1)


class _OutputClip(nn.Module):
    def __init__(self, bound: float) -> None:
        super().__init__()
        self.bound = bound

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs.clamp(-self.bound, self.bound) + 0 * outputs  # an overflow becomes NaN


class LocationModule(nn.Module):
    """The model `mean`: its only parameter is its output for every example."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.location = nn.Parameter(torch.zeros(features))

    def forward(self, features: Tensor) -> Tensor:
        return self.location.expand_as(features)
