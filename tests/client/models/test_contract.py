"""Every model is compared with a reference that uses PyTorch's autograd and optimizers."""

import itertools
import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fedgap.client.models import build_model, optimizer_kernels
from fedgap.client.models.base import DeviceModel, OptimizerConfig
from fedgap.client.models.torch.seeding import isolate_generators
from fedgap.client.sources.data import DataSpec, PackedDatasets
from fedgap.protocol.keys import fold_in


def build_network(features, outputs, hidden=(), bias=True):
    layers = [nn.Linear(*pair, bias) for pair in itertools.pairwise([features, *hidden, outputs])]
    return nn.Sequential(*[part for layer in layers for part in (nn.ReLU(), layer)][1:])


def compute_squared_distance(outputs, targets):
    return (outputs - targets).square().sum(1)


BOUNDS = {"hidden": [9], "weight_bound": 0.3, "output_bound": 0.2}
CASES = {
    "mean": ("mean", {}, DataSpec(3, has_target=False)),
    "wide mean": ("mean", {}, DataSpec(37, has_target=False)),
    "linear": ("linear", {}, DataSpec(5)),
    "fullest vector": ("linear", {}, DataSpec(14)),
    "linear, no bias": ("linear", {"bias": False}, DataSpec(1)),
    "wide linear, no bias": ("linear", {"bias": False}, DataSpec(33)),
    "two classes": ("logistic", {}, DataSpec(1, class_count=2)),
    "many classes": ("logistic", {}, DataSpec(20, class_count=19)),
    "mlp": ("mlp", {"hidden": [30, 30]}, DataSpec(30)),
    "deep classifier": ("mlp", {"hidden": [49, 7, 16], "bias": False}, DataSpec(6, class_count=3)),
    "wide mlp": ("mlp", {"hidden": [300, 256]}, DataSpec(4)),
    "bounded": ("mlp", BOUNDS, DataSpec(4)),
    "bounded classifier": ("mlp", {"hidden": [9], "output_bound": 0.3}, DataSpec(4, class_count=3)),
    "custom module": (f"{__name__}:build_network", {"hidden": [8]}, DataSpec(5)),
    "custom classifier": (
        f"{__name__}:build_network",
        {"hidden": [8, 5]},
        DataSpec(5, class_count=4),
    ),
    "plain PyTorch": ("mlp", BOUNDS | {"engine": "pytorch"}, DataSpec(4)),
    "plain PyTorch, classes": (
        f"{__name__}:build_network",
        {"hidden": [8], "engine": "pytorch"},
        DataSpec(5, class_count=4),
    ),
    "custom loss, mean": (
        "mean",
        {"loss": f"{__name__}:compute_squared_distance"},
        DataSpec(3, has_target=False),
    ),
    "custom loss, bounded": ("mlp", BOUNDS | {"loss": "torch.nn.functional:mse_loss"}, DataSpec(4)),
    "custom loss, classes": (
        "logistic",
        {"loss": "torch.nn.functional:cross_entropy", "bias": False},
        DataSpec(4, class_count=3),
    ),
}
OPTIMIZER_CONFIGS = {
    "full batch": OptimizerConfig(0.05, steps=4),
    "minibatches": OptimizerConfig(0.02, epochs=2, batch_size=140),
    "proximal": OptimizerConfig(0.02, steps=5, batch_size=4, proximal=2.0),
    "adam": OptimizerConfig(0.003, adam=True, steps=5, batch_size=20, proximal=0.5),
    "momentum": OptimizerConfig(0.02, steps=6, batch_size=20, momentum=0.9, weight_decay=0.3),
    "clipped": OptimizerConfig(
        0.05, steps=4, proximal=0.5, momentum=0.5, weight_decay=0.1, clip=0.4
    ),
    "adam, decayed": OptimizerConfig(0.003, adam=True, steps=4, weight_decay=0.1, clip=0.4),
}
SIZES = [1, 7, 50, 300, 7]


@pytest.fixture(autouse=True)
def use_one_thread():
    with isolate_generators():
        yield


class ReferenceModel:
    """A case in plain PyTorch and float64."""

    def __init__(self, kind, options, shape):
        self.mean, self.classes, self.options = kind == "mean", shape.class_count, options
        layers = options.get("hidden", []), options.get("bias", True)
        self.module = build_network(shape.feature_count, shape.class_count or 1, *layers)
        if self.mean:
            self.module = nn.ParameterList([torch.zeros(shape.feature_count)])

    def load_parameters(self, parameters):
        vector_to_parameters(torch.tensor(parameters).double(), self.module.double().parameters())

    def evaluate_rows(self, data, rows):
        """Return the outputs and the metrics."""
        features = torch.tensor(data.features[rows]).double()
        targets = torch.tensor(data.targets[rows]).double()
        if self.mean:
            outputs = self.module[0].expand_as(features)
            return outputs, [(features - outputs).square().sum(1).mean()]
        bound = self.options.get("output_bound", np.inf)
        outputs = self.module(features).clamp(-bound, bound)
        if not self.classes:
            return outputs, [nn.functional.mse_loss(outputs[:, 0], targets)]
        loss = nn.functional.cross_entropy(outputs, targets.long())
        return outputs, [loss, (outputs.argmax(1) != targets).double().mean()]

    def train(self, parameters, data, dataset, key, config, correction):
        self.load_parameters(parameters)
        method = torch.optim.Adam if config.adam else torch.optim.SGD
        options = {"weight_decay": config.weight_decay} | (
            {} if config.adam else {"momentum": config.momentum}
        )
        optimizer = method(self.module.parameters(), config.lr, **options)
        row_count, bound = int(data.sizes[dataset]), self.options.get("weight_bound", np.inf)
        kernel_config = optimizer_kernels.create_kernel_config(config, None, None)
        order = np.empty(row_count, np.int64)
        batches = -(-row_count // (config.batch_size or row_count))
        for step in range(config.steps or config.epochs * batches):
            rows = order[
                slice(
                    *optimizer_kernels.select_minibatch(
                        kernel_config, 0, step, key, order, row_count
                    )
                )
            ]
            flat = parameters_to_vector(self.module.parameters())
            optimizer.zero_grad()
            self.evaluate_rows(data, data.offsets[dataset] + rows)[1][0].backward()
            if config.clip:
                nn.utils.clip_grad_norm_(self.module.parameters(), config.clip)
            loss = config.proximal / 2 * (flat - torch.tensor(parameters)).square().sum()
            (loss + flat @ torch.tensor(correction).double()).backward()
            optimizer.step()
            for parameter in self.module.parameters():
                parameter.data.clamp_(-bound, bound)
        return parameters_to_vector(self.module.parameters()).detach().numpy()


def prepare_case(case, sizes=SIZES):
    """Return the model, its reference, data, keys, and initial parameters for each dataset."""
    shape, generator, rows = case[2], np.random.default_rng(0), sum(sizes)
    targets = (
        generator.integers(shape.class_count, size=rows)
        if shape.class_count
        else generator.random(rows)
    )
    data = PackedDatasets.from_arrays(
        generator.normal(size=(rows, shape.feature_count)), targets, np.array(sizes)
    )
    model, keys = build_model(*case, sizes), fold_in(1, np.arange(len(sizes)))
    start = model.initialize_parameters(keys) + np.float32(0.01) * generator.random(
        model.parameter_count, np.float32
    )
    return model, ReferenceModel(*case), data, keys, start


def check_training(case, config, sizes=SIZES):
    model, reference, data, keys, start = prepare_case(case, sizes)
    sets = np.arange(len(sizes))[::-1]
    corrections = np.random.default_rng(1).normal(0, 0.1, start.shape).astype(np.float32)
    corrections *= bool(config.proximal)
    original = start.copy()
    trained = model.train(start, data, sets, keys, config, corrections if config.proximal else None)
    assert trained.dtype == np.float32
    assert np.array_equal(start, original)
    for result, initial, dataset, key, correction in zip(
        trained, start, sets, keys, corrections, strict=True
    ):
        expected = reference.train(initial, data, dataset, key, config, correction)
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=2e-5)


def check_evaluation(case, sizes=SIZES):
    model, reference, data, _, start = prepare_case(case, sizes)
    models, sets = np.divmod(np.arange(len(sizes) ** 2), len(sizes))
    outputs, risks = [], []
    for parameters, dataset in zip(start[models], sets, strict=True):
        reference.load_parameters(parameters)
        with torch.no_grad():
            output, risk = reference.evaluate_rows(
                data, slice(*data.offsets[dataset : dataset + 2])
            )
        outputs.append(output.detach().numpy())
        risks.append(np.array(risk))
    np.testing.assert_allclose(model.risks(start, data, models, sets), risks, 2e-5, 1e-6)
    predicted = model.predict(start, data, models, sets)
    np.testing.assert_allclose(predicted, np.concatenate(outputs), 2e-5, 1e-6)
    scores = model.scores(start, data, models, sets)
    first_rows = np.cumsum([0, *data.sizes[sets]])[:-1]
    means = np.add.reduceat(np.stack([scores.loss, scores.wrong], 1, dtype=float), first_rows)
    np.testing.assert_allclose(
        (means / data.sizes[sets, None])[:, : len(risks[0])], risks, 2e-5, 1e-6
    )
    if reference.classes:
        label_probabilities = (
            torch.tensor(predicted)
            .double()
            .softmax(1)[
                np.arange(len(predicted)), data.targets[data.get_row_indices(sets)].astype(int)
            ]
        )
        np.testing.assert_allclose(scores.margin, label_probabilities.logit(), 1e-4, 1e-5)
    assert len(model.metrics) == len(risks[0])


parametrize_models = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@parametrize_models
@pytest.mark.parametrize("config", OPTIMIZER_CONFIGS.values(), ids=OPTIMIZER_CONFIGS)
def test_training_matches_pytorch(case, config):
    check_training(case, config)


@parametrize_models
def test_adam_resumes_from_its_moments(case):
    model, _, data, keys, start = prepare_case(case)
    sets, moments = np.arange(5), np.zeros((5, 2 * model.parameter_count + 1), np.float32)
    resumed = start
    for steps in (2, 0, 3):
        resumed = model.train(
            resumed, data, sets, keys, OptimizerConfig(0.01, True, steps), None, moments
        )
    assert np.array_equal(
        resumed, model.train(start, data, sets, keys, OptimizerConfig(0.01, True, 5))
    )
    assert (moments[:, -1] == 5).all()


@parametrize_models
def test_risks_and_outputs_match_pytorch(case):
    check_evaluation(case)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    widths=st.lists(st.integers(1, 70), min_size=1, max_size=4),
    classes=st.sampled_from([0, 2, 7, 17]),
    bias=st.booleans(),
    sizes=st.lists(st.integers(1, 270), min_size=1, max_size=2),
)
def test_any_network_shape_matches_pytorch(widths, classes, bias, sizes):
    case = "mlp", {"hidden": widths[1:], "bias": bias}, DataSpec(widths[0], class_count=classes)
    check_training(case, OptimizerConfig(0.02, steps=2), sizes)
    check_evaluation(case, sizes)


@parametrize_models
@pytest.mark.parametrize("nonfinite_value", [np.nan, np.inf])
@pytest.mark.parametrize(
    "config", [OPTIMIZER_CONFIGS["full batch"], OPTIMIZER_CONFIGS["adam"]], ids=["sgd", "adam"]
)
def test_nonfinite_model_stays_nonfinite_and_affects_no_other(case, nonfinite_value, config):
    model, _, data, keys, start = prepare_case(case)
    sets = np.array([3, 2, 1, 0, 4])
    clean = model.train(start, data, sets, keys, config)
    clean_risks = model.risks(start, data, np.arange(5), sets)
    start[0, 0] = nonfinite_value
    trained = model.train(start, data, sets, keys, config)
    risks = model.risks(start, data, np.arange(5), sets)
    assert not np.isfinite(trained[0]).all()
    assert not np.isfinite(risks[0]).any()
    assert np.array_equal(trained[1:], clean[1:])
    assert np.array_equal(risks[1:], clean_risks[1:])


@parametrize_models
@pytest.mark.parametrize("config", OPTIMIZER_CONFIGS.values(), ids=OPTIMIZER_CONFIGS)
def test_single_model_matches_batched_models(case, config):
    model, _, data, keys, start = prepare_case(case)
    sets, assert_matches = np.arange(5), np.testing.assert_array_equal
    if not model.is_batch_invariant:
        assert_matches = lambda *pair: np.testing.assert_allclose(*pair, 1e-4, 1e-5)  # noqa: E731
    batched = model.train(start, data, sets, keys, config)
    risks = model.risks(start, data, sets, sets)
    for index in sets:
        single = slice(index, index + 1)
        assert_matches(
            model.initialize_parameters(keys[single]), model.initialize_parameters(keys)[single]
        )
        assert_matches(
            model.train(start[single], data, sets[single], keys[single], config), batched[single]
        )
        assert_matches(model.risks(start, data, sets[single], sets[single]), risks[single])


@parametrize_models
def test_noncontiguous_arrays_and_empty_calls_are_accepted(case):
    model, _, data, keys, start = prepare_case(case)
    sets, config = np.arange(5), OPTIMIZER_CONFIGS["proximal"]
    shared = np.broadcast_to(start[0], start.shape)
    strided = replace(data, features=np.asfortranarray(data.features))
    expected = model.train(shared.copy(), data, sets, keys, config)
    assert np.array_equal(model.train(shared, strided, sets.astype("i4"), keys, config), expected)
    assert np.array_equal(
        model.train(start, data, sets, keys, OptimizerConfig(0.1, steps=0)), start
    )
    assert model.train(start[:0], data, sets[:0], keys[:0], config).shape == (
        0,
        model.parameter_count,
    )
    assert model.risks(start, data, sets[:0], sets[:0]).shape == (0, len(model.metrics))


@parametrize_models
def test_invalid_indices_and_shapes_are_rejected(case):
    model, _, data, keys, start = prepare_case(case)
    sets = np.arange(5)
    with pytest.raises(IndexError):
        model.risks(start, data, sets, sets + 1)
    with pytest.raises(IndexError):
        model.risks(start, data, sets - 1, sets)
    with pytest.raises(ValueError, match="shape"):
        model.train(start[:, 1:], data, sets, keys, OPTIMIZER_CONFIGS["adam"])


@parametrize_models
def test_model_metadata_is_consistent(case):
    model, reference, *_ = prepare_case(case)
    assert model.parameter_count == sum(
        parameter.numel() for parameter in reference.module.parameters()
    )
    assert json.loads(json.dumps(model.details, allow_nan=False)) == model.details
    assert model.forward_macs > 0
    if not isinstance(model, DeviceModel):  # it holds no torch module
        assert pickle.loads(pickle.dumps(model)) == model
