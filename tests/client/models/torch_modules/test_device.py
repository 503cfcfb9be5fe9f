"""Training on a device other than the CPU. Real GPUs are used where there are any.

Elsewhere `cpu:0`, which is not `cpu` to fedgap, checks the arithmetic of the same code, and fake
tensors check its placement. PyTorch without CUDA cannot run a backward pass on a fake `cuda`, so
they lie on the device `meta`.
"""

import numpy as np
import pytest
import torch
from custom_modules import build_module_model, make_data
from gpus import GPUS
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from unusual_modules import MODULES, build_module

import fedgap
from fedgap.client.models import build_model
from fedgap.client.models.base import OptimizerConfig
from fedgap.client.models.torch.batches import fetch_batch
from fedgap.client.sources.data import DataSpec, PackedDatasets
from fedgap.protocol.keys import fold_in

SETS, KEYS = np.arange(3), fold_in(0, np.arange(3))
OPTIMIZER_CONFIGS = [
    OptimizerConfig(
        0.05, steps=4, batch_size=4, momentum=0.9, weight_decay=0.1, clip=0.5, proximal=1
    ),
    OptimizerConfig(0.01, adam=True, steps=3),
]


def build_network(p=0.0):
    frozen = nn.Linear(8, 8).requires_grad_(False)
    return nn.Sequential(
        *(
            nn.Unflatten(1, (1, 4, 4)),
            nn.Conv2d(1, 2, 3, bias=False),
            nn.BatchNorm2d(2),
            nn.Flatten(),
        ),
        *(frozen, nn.Tanh(), nn.Dropout(p), nn.Linear(8, 3)),
    )


def prepare_model(**options):
    generator = np.random.default_rng(0)
    data = PackedDatasets.from_arrays(
        generator.normal(size=(23, 16)), generator.integers(3, size=23), np.array([8, 8, 7])
    )
    model = build_model(
        f"{__name__}:build_network", options, DataSpec(16, class_count=3), [8, 8, 7]
    )
    return model, data, model.initialize_parameters(KEYS)


@pytest.mark.parametrize("device", ["cpu:0", *GPUS])
@pytest.mark.parametrize("config", OPTIMIZER_CONFIGS)
def test_device_results_match_the_cpu(device, config):
    model, data, start = prepare_model()

    def compute_results():
        trained, moments = start, np.zeros((3, 2 * model.parameter_count + 1), np.float32)
        for _ in range(2):
            trained = model.train(trained, data, SETS, KEYS, config, start / 9, moments)
        return (
            trained,
            model.risks(trained, data, SETS, SETS),
            *model.scores(trained, data, SETS, SETS),
        )

    expected = compute_results()
    model.move_to(torch.device(device))
    assert not model.is_batch_invariant
    for pair in zip(compute_results(), expected, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-4 if device == "cpu:0" else 1e-2)


@pytest.mark.parametrize("device", ["cpu:0", *GPUS])
@pytest.mark.parametrize("name", MODULES)
def test_unusual_modules_give_the_cpus_results_on_a_device(name, device):
    shape = DataSpec(6, class_count=2)
    config = OptimizerConfig(0.1, steps=3, momentum=0.5, weight_decay=0.1)
    model, data = build_module_model(build_module, shape, name=name), make_data(shape)
    start, results = model.initialize_parameters(KEYS), []
    for is_on_device in (False, True):
        if is_on_device:
            model.move_to(torch.device(device))
        trained = model.train(start, data, SETS, KEYS, config)
        results.append((trained, model.risks(trained, data, SETS, SETS)))
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


class TransferCounter(TorchDispatchMode):
    """Counts the elements copied to and from the device."""

    uploaded = downloaded = 0

    def __torch_dispatch__(self, call, _, arguments=(), options=None):
        result = call(*arguments, **options or {})
        if call in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default):
            is_on_device = [tensor.device.type != "cpu" for tensor in (arguments[-1], result)]
            self.uploaded += result.numel() * (is_on_device == [False, True])
            self.downloaded += result.numel() * (is_on_device == [True, False])
        return result


@pytest.mark.parametrize("adam", [False, True])
def test_data_and_moments_stay_on_the_device(adam):
    """A fake tensor raises an error if it is mixed with another device's, or if its value is read."""
    model, data, start = prepare_model(p=0.5)
    model.move_to(device := torch.device("meta"))
    transfers = {}
    with FakeTensorMode(allow_non_fake_inputs=True):
        for steps in (1, 2, 3):
            config = OptimizerConfig(
                0.1, adam, steps, momentum=0.9 * (not adam), clip=1, weight_decay=0.1
            )
            with TransferCounter() as transfers[steps]:
                model.train(start, data, SETS, KEYS, config)
        features = fetch_batch(data, SETS[None], None, device)[0][0]
        assert model._engines.scorer.create_forward(start)(SETS, features).device == device
    # A step sends the rows' numbers for features and targets, a batch's masks, and Adam's counts.
    step = 2 * 23 + 23 * 8 + 3 * 2 * adam
    assert transfers[3].uploaded - transfers[2].uploaded == step
    assert (
        transfers[1].uploaded - transfers[2].uploaded + step
        == data.features.size + data.targets.size
    )
    assert transfers[1].downloaded == transfers[3].downloaded < 2 * start.size


@pytest.mark.parametrize(
    ("kind", "device", "runtime", "message"),
    [
        ("mlp", "gpu", "local", "should be cpu, cuda"),
        ("mlp", "cuda", "local", "this study has none"),
        (f"{__name__}:build_linear", "cuda:99", "local", "cannot use cuda:99 here"),
        (f"{__name__}:build_linear", "cuda:99", "flower", "cannot use cuda:99 here"),
        (f"{__name__}:build_linear", "cuda:99", "ray", "Ray deals out the GPUs"),
    ],
)
def test_unusable_device_is_rejected(make_small_study, tmp_path, kind, device, runtime, message):
    with pytest.raises(fedgap.InputError, match=message):
        fedgap.run(
            make_small_study({"model.kind": kind}),
            tmp_path / "run",
            runtime,
            quiet=True,
            device=device,
        )


def build_linear(features):
    return nn.Linear(features, 1)
