"""Compiled modules match plain PyTorch, and unsupported modules are not compiled."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layers import Apply
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fedgap.client.models import build_model
from fedgap.client.models.base import OptimizerConfig
from fedgap.client.models.torch import dropout
from fedgap.client.sources.data import DataSpec, PackedDatasets
from fedgap.protocol.keys import fold_in

FEATURES, SIZES = 2 * 9 * 8, [20, 3, 300]
SETS, KEYS = np.arange(3), fold_in(0, np.arange(3))
OPTIMIZER_CONFIG = OptimizerConfig(0.05, steps=2, momentum=0.5, weight_decay=0.1)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, values: values.view_as(values))
    backward = staticmethod(lambda _, gradient: -gradient)


def build_dense_layers(*layers):
    return [nn.Linear(FEATURES, 19), *layers]


def build_image_layers(*layers):
    """On [row, 6, 9, 8]."""
    return [nn.Unflatten(1, (2, 9, 8)), nn.Conv2d(2, 6, 1), *layers]


def build_sequence_layers(*layers):
    return [nn.Unflatten(1, (4, 36)), nn.Conv1d(4, 5, 3, padding=1), *layers]


def run_residual_block(x, first, norm):
    out = norm(first(x))
    out += x
    return F.relu(out, inplace=True)


def modify_through_view(x):
    x.view(len(x), -1).relu_()
    return x


def add_gradient_hook(x):
    if x.requires_grad:
        x.register_hook(lambda gradient: 2 * gradient)
    return x


def freeze_layer(layer):
    return layer.requires_grad_(False)


ACTIVATIONS = "Tanh Sigmoid SiLU GELU ELU Softplus LeakyReLU ReLU6 Hardtanh Identity"
COMPILED = {
    **{
        name: lambda name=name: build_dense_layers(Apply(lambda x: 5 * x), getattr(nn, name)())
        for name in ACTIVATIONS.split()
    },
    "ReLU": lambda: build_dense_layers(nn.ReLU()),
    "GELU by tanh": lambda: build_dense_layers(
        Apply(lambda x: F.gelu(x * 3 - 1, approximate="tanh") / 2)
    ),
    "log_softmax": lambda: build_dense_layers(nn.LogSoftmax(1)),
    "LayerNorm": lambda: build_dense_layers(
        nn.LayerNorm(19), nn.LayerNorm(19, elementwise_affine=False)
    ),
    "BatchNorm1d": lambda: build_dense_layers(nn.BatchNorm1d(19), nn.ReLU()),
    "residual": lambda: build_dense_layers(
        Apply(lambda x, layer: x + layer(x).tanh(), nn.Linear(19, 19))
    ),
    "from the input": lambda: [Apply(lambda x, layer: x - layer(x), nn.Linear(FEATURES, FEATURES))],
    "gate": lambda: build_dense_layers(
        Apply(lambda x, layer: x * x * layer(x).sigmoid(), nn.Linear(19, 19))
    ),
    "tied, unused": lambda: build_dense_layers(
        Apply(lambda x, a, _: a(a(x)), nn.Linear(19, 19), nn.Linear(2, 2))
    ),
    "frozen between": lambda: build_dense_layers(
        freeze_layer(nn.Linear(19, 7)), nn.Linear(7, 40, bias=False)
    ),
    "frozen before": lambda: [
        Apply(lambda x: x.flip(1).sin()),
        freeze_layer(nn.Linear(FEATURES, 5)),
    ],
    "ReLU, MaxPool2d": lambda: build_image_layers(nn.ReLU(), nn.MaxPool2d(2)),
    "overlapping MaxPool2d": lambda: build_image_layers(nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2, 1)),
    "MaxPool2d to the edge": lambda: build_image_layers(nn.MaxPool2d(2, ceil_mode=True)),
    "tied maxima": lambda: build_image_layers(nn.Hardtanh(-9, 0.1), nn.MaxPool2d((3, 2))),
    "pooled twice": lambda: build_image_layers(
        Apply(lambda x: F.max_pool2d(x, 2) + F.avg_pool2d(x, 2))
    ),
    "AvgPool2d": lambda: build_image_layers(nn.AvgPool2d(3, 2, 1)),
    "adaptive pooling": lambda: build_image_layers(
        nn.AdaptiveMaxPool2d((3, 4)), nn.AdaptiveAvgPool2d(1)
    ),
    "mean": lambda: build_image_layers(nn.Tanh(), Apply(lambda x: x.mean((2, 3)))),
    "same padding": lambda: build_image_layers(nn.Conv2d(6, 3, (2, 4), padding="same")),
    "whole image": lambda: build_image_layers(nn.Conv2d(6, 3, (9, 8)), nn.Conv2d(3, 5, 1)),
    "GroupNorm block": lambda: build_image_layers(
        Apply(run_residual_block, nn.Conv2d(6, 6, 3, 1, 1), nn.GroupNorm(2, 6))
    ),
    "BatchNorm block": lambda: build_image_layers(
        Apply(run_residual_block, nn.Conv2d(6, 6, 3, 1, 1), nn.BatchNorm2d(6))
    ),
    "LayerNorm of an image": lambda: build_image_layers(
        nn.LayerNorm([6, 9, 8]), nn.Conv2d(6, 2, 3)
    ),
    "sequence": lambda: build_sequence_layers(
        nn.MaxPool1d(2), nn.Conv1d(5, 3, 4, 3), nn.AvgPool1d(2)
    ),
}
NOT_COMPILED = {
    "another activation": lambda: build_dense_layers(nn.Mish()),
    "reversed gradient": lambda: build_dense_layers(Apply(Reversed.apply)),
    "a hook on the gradient": lambda: build_dense_layers(Apply(add_gradient_hook)),
    "detached": lambda: build_dense_layers(Apply(lambda x: x + x.detach())),
    "a rare branch": lambda: [
        Apply(lambda x, a: a(x) if x.max() < 99 else -a(x), *build_dense_layers())
    ],
    "scaled by the batch": lambda: build_dense_layers(Apply(lambda x: x / len(x))),
    "centred on the batch": lambda: [Apply(lambda x: x - x.mean(0))],
    "a rare draw": lambda: build_dense_layers(Apply(lambda x: x if random.random() < 1 else -x)),
    "through a view": lambda: build_image_layers(Apply(modify_through_view)),
    "reflected padding": lambda: build_image_layers(
        nn.Conv2d(6, 2, 3, padding=1, padding_mode="reflect")
    ),
    "cumulative BatchNorm": lambda: build_dense_layers(nn.BatchNorm1d(19, momentum=None)),
}
LAYERS = COMPILED | NOT_COMPILED


def build_network(outputs, name):
    return nn.Sequential(*LAYERS[name](), nn.Flatten(), nn.LazyLinear(outputs))


def make_data(classes=3):
    generator, rows = np.random.default_rng(0), sum(SIZES)
    targets = generator.integers(classes or 2, size=rows)
    return PackedDatasets.from_arrays(
        generator.normal(size=(rows, FEATURES)), targets, np.array(SIZES)
    )


def build_named_model(name, classes=3, factory="build_network", **options):
    shape = DataSpec(FEATURES, class_count=classes, example_loader=lambda: make_data(classes))
    return build_model(f"{__name__}:{factory}", {"name": name} | options, shape, SIZES)


def check_against_pytorch(name, classes=3, loss=F.cross_entropy, options=()):
    """Compare training and outputs with PyTorch in float64, and return the model."""
    model, data = build_named_model(name, classes, **dict(options)), make_data(classes)
    start = model.initialize_parameters(KEYS)
    trained = model.train(start, data, SETS, KEYS, OPTIMIZER_CONFIG)
    outputs = np.split(model.predict(trained, data, SETS, SETS), data.offsets[1:-1])
    features, targets = torch.tensor(data.features).double(), torch.tensor(data.targets).long()
    for index, x, y in zip(SETS, features.split(SIZES), targets.split(SIZES), strict=True):
        torch.manual_seed(0)  # what is frozen comes from this seed
        reference = build_network(classes or 1, name)
        reference.eval()(x.float())
        leaves = [
            parameter
            for parameter in reference.double().train().parameters()
            if parameter.requires_grad
        ]
        vector_to_parameters(torch.tensor(start[index]).double(), leaves)
        optimizer = torch.optim.SGD(
            leaves, OPTIMIZER_CONFIG.lr, OPTIMIZER_CONFIG.momentum, 0, OPTIMIZER_CONFIG.weight_decay
        )
        for _ in range(OPTIMIZER_CONFIG.steps):
            optimizer.zero_grad()
            loss(reference(x), y).backward()
            optimizer.step()
        tensors = [*leaves, *filter(torch.is_floating_point, reference.buffers())]
        expected = parameters_to_vector(tensors).data  # any counters follow these
        np.testing.assert_allclose(trained[index, : len(expected)], expected, 1e-4, 1e-5)
        np.testing.assert_allclose(outputs[index], reference.eval()(x).data, 1e-3, 1e-4)
    return model


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
def test_module_matches_plain_pytorch(name):
    engine = check_against_pytorch(name).details["engine"]
    assert (engine == "compiled") == (name in COMPILED), engine


def generate_integer_pairs(minimum, maximum):
    return st.tuples(*[st.integers(minimum, maximum)] * 2)


@settings(max_examples=15)
@given(
    st.integers(1, 5),
    generate_integer_pairs(1, 4),
    generate_integer_pairs(1, 3),
    generate_integer_pairs(0, 3),
    generate_integer_pairs(1, 2),
    st.sampled_from([1, 2, 6]),
)
def test_any_convolution_is_compiled_and_matches_pytorch(
    channels, size, stride, padding, dilation, groups
):
    options = size, stride, padding, dilation, groups
    LAYERS["any"] = lambda: build_image_layers(nn.Conv2d(6, channels * groups, *options))
    assert check_against_pytorch("any").details["engine"] == "compiled"


def compute_squared_loss(outputs, targets):
    return F.mse_loss(outputs[:, 0], targets.double())


def compute_smoothed_loss(outputs, targets, reduction="mean"):
    return F.cross_entropy(outputs, targets, reduction=reduction, label_smoothing=0.3)


def test_squared_and_custom_losses_match_pytorch():
    assert check_against_pytorch("Tanh", 0, compute_squared_loss).details["engine"] == "compiled"
    options = {"loss": f"{__name__}:compute_smoothed_loss"}
    assert (
        check_against_pytorch(
            "BatchNorm block", loss=compute_smoothed_loss, options=options
        ).details["engine"]
        == "compiled"
    )


def test_relu_stack_equals_the_built_in_mlp():
    custom, data = build_named_model("ReLU"), make_data()
    built_in = build_model("mlp", {"hidden": [19]}, DataSpec(FEATURES, class_count=3), SIZES)
    arguments = custom.initialize_parameters(KEYS), data, SETS, KEYS, OPTIMIZER_CONFIG
    assert np.array_equal(custom.train(*arguments), built_in.train(*arguments))


def test_compiled_model_is_batch_invariant():
    model, data, same_sets = build_named_model("GroupNorm block"), make_data(), 0 * SETS
    assert model.is_batch_invariant
    start = model.initialize_parameters(KEYS)
    start[0] = np.nan
    trained = model.train(start, data, same_sets, KEYS, OPTIMIZER_CONFIG)
    assert np.isnan(trained[0]).all()
    assert np.array_equal(
        trained[2:], model.train(start[2:], data, same_sets[2:], KEYS[2:], OPTIMIZER_CONFIG)
    )
    risks = model.risks(trained, data, SETS, SETS)
    assert np.array_equal(risks[2:], model.risks(trained, data, SETS[2:], SETS[2:]))


def test_dropout_of_channels_follows_each_models_key():
    LAYERS["dropping"] = lambda: build_image_layers(nn.Dropout2d(0.5))
    model, data = build_named_model("dropping"), make_data()
    single_row = PackedDatasets.from_arrays(data.features[:1], data.targets[:1], np.array([1]))
    start = model.initialize_parameters(KEYS)
    trained = model.train(start, single_row, 0 * SETS, KEYS, OptimizerConfig(0.1, steps=1))
    is_kept = dropout.draw_masks(fold_in(KEYS, 0, 0), 0, 6, 0.5) > 0
    assert model.details["engine"] == "compiled"
    assert 0 < is_kept.sum() < is_kept.size
    assert np.array_equal((trained != start)[:, 12:18], is_kept)  # the convolution's biases


class Backbone(nn.Sequential):
    """An expensive frozen layer with data-dependent control flow, which counts its input rows."""

    rows = 0

    def __init__(self, p):
        super().__init__(
            nn.Linear(FEATURES, 2100), nn.Mish(), nn.Dropout(p), nn.Linear(2100, 2100), nn.Mish()
        )
        self.requires_grad_(False)

    def forward(self, features):
        Backbone.rows += len(features)
        return super().forward(features if features.isfinite().all() else 0 * features)


@pytest.mark.parametrize(("head", "engine"), [(nn.ReLU, "compiled"), (nn.Mish, "PyTorch")])
def test_frozen_backbone_evaluates_each_row_once(head, engine):
    LAYERS["backbone"] = lambda: [Backbone(0), nn.Linear(2100, 4), head()]
    assert (
        check_against_pytorch("backbone")
        .details["engine"]
        .startswith(f"{engine}, after a frozen part")
    )
    model, other, data = build_named_model("backbone"), build_named_model("backbone"), make_data()
    arguments = (model.initialize_parameters(KEYS), data, SETS, KEYS, OPTIMIZER_CONFIG)
    Backbone.rows = 0
    initial_row_count, trained = Backbone.rows, model.train(*arguments)
    model.risks(trained, data, SETS, SETS)
    assert Backbone.rows - initial_row_count <= sum(SIZES)
    other.risks(trained, data, SETS, SETS[::-1])
    assert np.array_equal(trained, other.train(*arguments))


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [Backbone(0.1)],
        lambda: [nn.Linear(FEATURES, FEATURES), Backbone(0)],
        lambda: [
            Apply(lambda x, layer: layer(x).detach(), nn.Linear(FEATURES, FEATURES)),
            Backbone(0),
        ],
        lambda: [Apply(lambda x: x - x.mean(0)), Backbone(0)],
    ],
)
def test_backbone_with_varying_outputs_is_not_cached(layers):
    LAYERS["backbone"] = layers
    assert "computed once" not in build_named_model("backbone").details["engine"]
