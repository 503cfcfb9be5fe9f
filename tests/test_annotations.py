"""Annotations may name types that only a type checker imports, in users' code and in fedgap's."""

import inspect
from typing import TYPE_CHECKING

import pytest
import torch

import fedgap
from fedgap.client.models import build_model
from fedgap.client.sources.data import DataSpec

if TYPE_CHECKING:
    from torch import Tensor, nn


def build_network(features: int) -> nn.Module:
    return torch.nn.Linear(features, 1)


def compute_absolute_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    return (outputs - targets).abs()


def test_a_module_and_a_loss_are_built():
    model = build_model(
        f"{__name__}:build_network", {"loss": f"{__name__}:compute_absolute_loss"}, DataSpec(4), [9]
    )
    assert (model.parameter_count, model.loss) == (5, "other")


@pytest.mark.parametrize("name", ["run", "analyze", "open", "verify"])
def test_the_public_functions_show_their_signatures(name):
    assert {"study", "folder"} & set(inspect.signature(getattr(fedgap, name)).parameters)
