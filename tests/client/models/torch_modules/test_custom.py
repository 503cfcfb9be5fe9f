"""Training and evaluation of custom modules."""

import random
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from custom_modules import (
    CLASSIFICATION_SPEC,
    KEYS,
    SETS,
    build_batch_norm_network,
    build_dropout_network,
    build_linear,
    build_module_model,
    make_data,
)
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fedgap.client.models import build_model
from fedgap.client.models.base import OptimizerConfig
from fedgap.client.models.torch.engines import base
from fedgap.client.sources.data import DataSpec, PackedDatasets

OPTIMIZER_CONFIG = OptimizerConfig(0.1, steps=3)


class Frozen(nn.Module):
    """Random features, drawn from all three global generators, under a trained layer."""

    def __init__(self, features, outputs):
        super().__init__()
        self.body, self.head = nn.Linear(features, 6).requires_grad_(False), nn.Linear(6, outputs)
        self.register_buffer("order", torch.tensor(random.sample(range(6), 6)))
        self.register_buffer("scale", torch.tensor(np.random.rand(6)))  # noqa: NPY002

    def forward(self, features):
        return self.head(self.scale * self.body(features)[:, self.order])


class Branching(nn.Linear):
    def forward(self, features):
        return super().forward(features if self.weight.sum() > 0 else -features)


class Noisy(nn.Linear):
    def forward(self, features):
        return super().forward(features + torch.randn_like(features))


class NumpyNoisy(nn.Linear):
    def forward(self, features):
        return super().forward(features * np.random.uniform())  # noqa: NPY002


class PythonNoisy(nn.Linear):
    def forward(self, features):
        return super().forward(features * random.random())


class Averaging(nn.Linear):
    """It replaces a buffer at each step."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.register_buffer("center", torch.zeros(sizes[0]))

    def forward(self, features):
        if self.training:
            self.center = (self.center + features.mean(0)) / 2
        return super().forward(features - self.center)


class LazyTiedNetwork(nn.Module):
    """Lazy, tied and unused parameters, and a change of its input in place."""

    def __init__(self, outputs):
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(1, 1)
        self.second.weight, self.last = self.first.weight, nn.LazyLinear(outputs)

    def forward(self, features):
        return self.last(self.second(self.first(features.relu_()).tanh()))


class ZeroInputNorm(nn.Sequential):
    """On features that are not negative, its BatchNorm sees only zeros."""

    def __init__(self, *sizes):
        super().__init__(nn.Hardtanh(-1, 0), nn.BatchNorm1d(sizes[0]), nn.Linear(*sizes))


def build_named_layer(features, outputs, name):
    return globals()[name](features, outputs)


@pytest.mark.parametrize(
    ("factory", "options", "statistics", "batched"),
    [
        (build_batch_norm_network, {}, 20, True),
        (build_batch_norm_network, {"track": False}, 4, True),
        (build_named_layer, {"name": "ZeroInputNorm"}, 32, True),
        (LazyTiedNetwork, {}, 0, True),
        (build_named_layer, {"name": "Branching"}, 0, False),
        (build_named_layer, {"name": "Averaging"}, 16, False),
    ],
)
def test_training_and_risks_match_plain_pytorch(factory, options, statistics, batched):
    model, data = build_module_model(factory, **options), make_data()
    assert model.details["statistics"] == statistics
    assert ("cannot be batched" in str(model.details.get("notes"))) != batched
    start = model.initialize_parameters(KEYS)
    trained = model.train(start, data, SETS, KEYS, OPTIMIZER_CONFIG)
    risks = model.risks(trained, data, SETS.repeat(3), np.tile(SETS, 3)).reshape(3, 3, 2)
    assert np.array_equal(data.features, make_data().features)
    features, targets = torch.tensor(data.features).split(9), torch.tensor(data.targets).split(9)
    for index in SETS:
        reference = factory(*([16, 3] if factory is build_named_layer else [3]), **options)
        reference.eval()(features[0].clone())
        vector_to_parameters(torch.tensor(start[index]), reference.train().parameters())
        optimizer = torch.optim.SGD(reference.parameters(), OPTIMIZER_CONFIG.lr)
        for _ in range(OPTIMIZER_CONFIG.steps):
            optimizer.zero_grad()
            cross_entropy(reference(features[index].clone()), targets[index].long()).backward()
            optimizer.step()
        tensors = [*reference.parameters(), *filter(torch.is_floating_point, reference.buffers())]
        np.testing.assert_allclose(trained[index], parameters_to_vector(tensors).data, 1e-4, 1e-5)
        for other in SETS:
            loss = cross_entropy(reference.eval()(features[other].clone()), targets[other].long())
            assert risks[index, other, 0] == pytest.approx(loss.item(), 1e-4)


@pytest.mark.parametrize("track", [True, False])
def test_batch_norm_handles_negative_variances_and_batch_size_one(track):
    model, data = build_module_model(build_batch_norm_network, track=track), make_data()
    start = model.initialize_parameters(KEYS)
    start[:, model.details["trainable"] :] = -0.3
    trained = model.train(start, data, SETS, KEYS, OptimizerConfig(0.05, epochs=2, batch_size=4))
    assert np.isfinite(trained).all()
    assert np.isfinite(model.risks(start, data, SETS, SETS)).all()


def test_weight_decay_skips_a_parameter_without_gradient():
    model = build_module_model(LazyTiedNetwork)
    start = model.initialize_parameters(KEYS)
    trained = model.train(
        start, make_data(), SETS, KEYS, OptimizerConfig(0.1, steps=2, weight_decay=0.5)
    )
    assert np.flatnonzero((trained == start).all(axis=0)).tolist() == [288, 289]


class Casting(nn.Linear):
    def forward(self, features):
        return super().forward(features.to(self.kind))


def build_with_dtype(features, outputs, dtype, casts):
    module = (Casting if casts else nn.Linear)(features, outputs)
    module.kind = getattr(torch, dtype)
    return module.to(module.kind)


@pytest.mark.parametrize("casts", [False, True])
@pytest.mark.parametrize(("dtype", "error"), [("float64", 1e-6), ("bfloat16", 5e-3)])
def test_other_dtypes_train(dtype, error, casts):
    model = build_module_model(build_with_dtype, dtype=dtype, casts=casts)
    float32_model = build_module_model(build_linear)
    assert (f"cast from torch.{dtype}" in str(model.details)) != casts
    arguments = model.initialize_parameters(KEYS), make_data(), SETS, KEYS, OPTIMIZER_CONFIG
    np.testing.assert_allclose(model.train(*arguments), float32_model.train(*arguments), atol=error)


def test_optimizer_does_not_change_running_statistics():
    model, data = build_module_model(build_batch_norm_network), make_data()
    start, first = model.initialize_parameters(KEYS), model.details["trainable"]
    reference = model.train(start, data, SETS, KEYS, OptimizerConfig(0.1, steps=1))
    with_corrections = model.train(
        start, data, SETS, KEYS, OptimizerConfig(0.1, True, 1), np.ones_like(start)
    )
    assert np.array_equal(reference[:, first:], with_corrections[:, first:])
    assert not np.array_equal(reference[:, first:], start[:, first:])


def test_frozen_tensors_are_not_sent_and_are_reproducible():
    first, data = build_module_model(Frozen), make_data()
    torch.rand(1), random.random(), np.random.rand()  # noqa: NPY002
    second, start = build_module_model(Frozen), first.initialize_parameters(KEYS)
    assert first.parameter_count == 6 * 3 + 3
    assert np.array_equal(start, second.initialize_parameters(KEYS))
    assert not np.array_equal(start[0], start[1])
    results = [
        model.train(start, data, SETS, KEYS, OPTIMIZER_CONFIG) for model in (first, first, second)
    ]
    assert np.array_equal(results[0], results[1])
    assert np.array_equal(results[0], results[2])


@pytest.mark.parametrize(
    ("factory", "options"),
    [(build_dropout_network, {})]
    + [(build_named_layer, {"name": name}) for name in ("Noisy", "NumpyNoisy", "PythonNoisy")],
)
def test_random_layers_are_seeded_by_each_models_key(factory, options):
    model, data = build_module_model(factory, **options), make_data()
    assert ("notes" in model.details) == (factory is build_named_layer)
    start, same_key = model.initialize_parameters(KEYS[[0, 0, 0]]), KEYS[[1, 2, 1]]
    trained = model.train(start, data, 0 * SETS, same_key, OPTIMIZER_CONFIG)
    unbatched = model.train(start[:1], data, SETS[:1], same_key[:1], OPTIMIZER_CONFIG)
    np.testing.assert_allclose(trained[[0, 2]], unbatched[[0, 0]], atol=1e-6)
    assert np.abs(trained[0] - trained[1]).max() > 1e-3
    assert np.array_equal(*(model.risks(trained, data, SETS, SETS) for _ in range(2)))


def test_dropout_resamples_its_mask_at_each_step():
    model = build_module_model(
        build_dropout_network, DataSpec(10_000), p=0.25, loss=f"{__name__}:return_outputs"
    )
    first = SETS[:1]
    data = PackedDatasets.from_arrays(np.ones((1, 10_000)), None, np.array([1]))
    start = np.zeros((1, 10_000), np.float32)
    trained = model.train(start, data, first, KEYS[:1], OptimizerConfig(0.75, steps=2))
    frequencies = np.bincount(np.rint(-trained[0]).astype(int)) / 10_000
    np.testing.assert_allclose(frequencies, [1 / 16, 6 / 16, 9 / 16], atol=4 * 0.5 / 100)
    assert model.predict(start + 1, data, first, first) == 10_000


def test_the_process_keeps_its_generators_and_threads():
    def get_global_state():
        numpy_state = np.random.get_state()  # noqa: NPY002
        torch_state = torch.get_rng_state().tolist(), torch.get_num_threads()
        return random.getstate(), numpy_state[1].tolist(), numpy_state[2], torch_state

    initial_state, data = get_global_state(), make_data()
    built_in = build_model(
        "mlp", {"loss": "torch.nn.functional:cross_entropy"}, CLASSIFICATION_SPEC, [9]
    )
    for model in (
        build_module_model(Frozen),
        build_module_model(build_named_layer, name="Noisy"),
        build_module_model(build_named_layer, name="NumpyNoisy"),
        built_in,
    ):
        model.risks(
            model.train(model.initialize_parameters(KEYS), data, SETS, KEYS, OPTIMIZER_CONFIG),
            data,
            SETS,
            SETS,
        )
    assert get_global_state() == initial_state


@pytest.mark.parametrize("factory", [LazyTiedNetwork, build_batch_norm_network])
def test_microbatching_preserves_results(factory, monkeypatch):
    data = make_data()

    def compute_results():
        model = build_module_model(factory)
        trained = model.train(model.initialize_parameters(KEYS), data, SETS, KEYS, OPTIMIZER_CONFIG)
        pairs = trained, data, 0 * SETS, SETS[::-1]
        return trained, model.risks(*pairs), model.predict(*pairs)

    expected = compute_results()
    monkeypatch.setattr(base, "MAX_VMAP_ELEMENTS", 100)
    monkeypatch.setattr(base, "MAX_MICROBATCH_ELEMENTS", 100)
    for pair in zip(expected, compute_results(), strict=True):
        np.testing.assert_allclose(*pair, 1e-4, 1e-5)


def return_outputs(outputs, targets):
    return outputs


def test_the_manuals_network_learns_the_digits(tmp_path, monkeypatch):
    page = (Path(__file__).parents[4] / "docs/models.md").read_text(encoding="utf-8")
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL))
    (tmp_path / "nets.py").write_text(blocks["python"])
    monkeypatch.syspath_prepend(tmp_path)
    options = tomllib.loads(blocks["toml"])["model"]
    model = build_model(options.pop("kind"), options, DataSpec(64, class_count=10), [450] * 3)
    features, targets = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(targets))
    data = PackedDatasets.from_arrays(
        features[order] / 16, targets[order], np.array([450, 450, 450, 447])
    )
    trained = model.train(
        model.initialize_parameters(KEYS),
        data,
        SETS,
        KEYS,
        OptimizerConfig(0.01, True, None, 5, 32),
    )
    assert model.details == {"trainable": 120 + 24 + 1930, "statistics": 24, "engine": "compiled"}
    assert model.risks(trained, data, SETS, np.full(3, 3))[:, 1].max() < 0.1
