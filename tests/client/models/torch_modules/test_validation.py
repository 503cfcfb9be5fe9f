"""Validation errors for custom modules and losses."""

import random

import numpy as np
import pytest
import torch
from custom_modules import (
    KEYS,
    SETS,
    build_batch_norm_network,
    build_dropout_network,
    build_linear,
    build_module_model,
    make_data,
)
from torch import nn
from torch.nn.functional import cross_entropy
from unusual_modules import ClosureAdapter, build_with_parameter_hook

from fedgap.client.models.base import OptimizerConfig
from fedgap.client.sources.data import DataSpec
from fedgap.protocol.errors import InputError


def build_named_layer(features, outputs, name):
    return getattr(nn, name)(features, outputs)


def compute_mean_loss(outputs, targets):
    return cross_entropy(outputs, targets)


def compute_zero_one_loss(outputs, targets):
    return (outputs.argmax(1) != targets).float()


def return_none():
    return None


def build_lstm_cell(features):
    return nn.LSTMCell(features, 3)


def build_parameterless():
    return nn.ReLU()


@pytest.mark.parametrize(
    ("factory", "options", "message"),
    [
        (return_none, {}, "returned a NoneType, not a torch module"),
        (build_parameterless, {}, "no parameter to train"),
        (build_lstm_cell, {}, "one row for each point.*a tuple"),
        (
            build_dropout_network,
            {"p": 2},
            "making the module fails: ValueError: dropout probability",
        ),
        (build_batch_norm_network, {"trak": True}, "model.trak.*Did you mean 'track'"),
        (build_named_layer, {}, "missing.*'name'"),
        (build_linear, {"outputs": 5}, "gives 5 outputs for a point, and this data needs 3"),
        (build_linear, {"features": 5}, r"fails on features of shape \[row, 16\]: RuntimeError"),
        (build_linear, {"loss": f"{__name__}:compute_mean_loss"}, "one loss for each point"),
        (build_linear, {"loss": f"{__name__}:compute_zero_one_loss"}, "no gradient"),
        (
            build_linear,
            {"engine": "fast"},
            "model.engine: expected 'auto' or 'pytorch', not 'fast'",
        ),
        (build_linear, {"loss": "torch.nn:L1Loss"}, "not a function"),
        (build_linear, {"loss": f"{__name__}:absent"}, "model.loss: cannot load"),
    ],
)
def test_invalid_factory_or_loss_is_rejected_at_build_time(factory, options, message):
    with pytest.raises(InputError, match=message):
        build_module_model(factory, **options)


class Stateful(nn.Linear):
    """`update(self, features)` returns the features, and may keep state on the module."""

    def __init__(self, update, **attributes):
        super().__init__(6, 2)
        vars(self).update(attributes, update=update)

    def forward(self, features):
        return super().forward(self.update(self, features) if self.training else features)


def count_steps(module, features):
    module.step_count += 1
    return features * (2 if module.step_count > 1000 else 1)


def average_in_place(module, features):
    return features - module.average.lerp_(features.mean(0), 0.1)


def subtract_history(module, features):
    module.history.append(features.mean(0))
    return features - sum(module.history)


def create_closure_counter():
    counter = iter(range(1, 10**6))
    return Stateful(lambda _, features: features / next(counter))


def create_unseeded_constant():
    offset = torch.tensor(np.random.default_rng().normal(size=6), dtype=torch.float32)
    network = nn.Linear(6, 2)
    network.register_forward_pre_hook(lambda _, inputs: inputs[0] + offset)
    return network


def create_unbounded_statistic():
    module = Stateful(lambda self, rows: rows - self.minimum.clamp_(max=rows.min()))
    module.register_buffer("minimum", torch.tensor(torch.inf))
    return module


SHARED_MODULES = {"closure": ClosureAdapter(), "hook": build_with_parameter_hook(torch.triu)}
INVALID_MODULES = {
    "in 'step_count'": lambda: Stateful(count_steps, step_count=0),
    "in 'average'": lambda: Stateful(average_in_place, average=torch.zeros(6)),
    "in 'generator'": lambda: Stateful(
        lambda self, rows: rows * (self.generator.random() < 2), generator=random.Random(0)
    ),
    "in a list": lambda: Stateful(subtract_history, history=[]),
    "a closure or a global": create_closure_counter,
    "two instances of the module give different outputs": create_unseeded_constant,
    "'minimum', which starts with NaN or infinity": create_unbounded_statistic,
    "still uses the original's 'adapter.weight'": lambda: SHARED_MODULES["closure"],
    "loses the hook on '0.weight'": lambda: SHARED_MODULES["hook"],
    "expects a logit": lambda: nn.Sequential(nn.Linear(6, 1), nn.Sigmoid()),
}


def build_invalid_module(message):
    return INVALID_MODULES[message]()


@pytest.mark.parametrize("engine", ["auto", "pytorch"])
@pytest.mark.parametrize("message", INVALID_MODULES)
def test_module_with_unsupported_state_is_rejected(message, engine):
    with pytest.raises(InputError, match=message):
        build_module_model(
            build_invalid_module, DataSpec(6, class_count=2), message=message, engine=engine
        )


class LateTarget(nn.Module):
    """Every tenth step copies the trained layer to a frozen one."""

    def __init__(self):
        super().__init__()
        self.online, self.target = nn.Linear(16, 3), nn.Linear(16, 3).requires_grad_(False)
        self.register_buffer("step_count", torch.tensor(0))

    def forward(self, features):
        self.step_count += self.training
        if self.step_count % 10 == 9:
            self.target.weight.data.copy_(self.online.weight.data)
        return self.online(features) + self.target(features)


def test_frozen_tensor_change_after_the_dry_run_is_rejected():
    model = build_module_model(LateTarget)
    model.train(
        model.initialize_parameters(KEYS), make_data(), SETS, KEYS, OptimizerConfig(0.1, steps=8)
    )
    with pytest.raises(InputError, match=r"training changed the frozen tensor 'target\.weight'"):
        model.train(
            model.initialize_parameters(KEYS),
            make_data(),
            SETS,
            KEYS,
            OptimizerConfig(0.1, steps=9),
        )
