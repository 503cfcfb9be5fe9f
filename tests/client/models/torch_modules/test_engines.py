"""Complete studies on every engine, compared with FedAvg as an ordinary PyTorch script."""

from functools import cache, partial

import numpy as np
import pytest
import torch
from rich.console import Console
from torch.nn.functional import cross_entropy
from unusual_modules import MODULES

import fedgap
from fedgap.client.models.torch.engines import selection
from fedgap.client.models.torch.tracing.translation import UnsupportedError
from fedgap.experiments.execution.run import run_plan
from fedgap.experiments.planning.plan import make_plan

ROUND_COUNT, STEP_COUNT, DATASET_COUNT = 2, 3, 2
OPTIMIZER_OPTIONS = {"lr": 0.3, "momentum": 0.5, "weight_decay": 0.05}
CLIENT_ROWS = [np.arange(12), np.arange(12, 30)]
COMPILED = {
    "ReLU network",
    "LayerNorm",
    "BatchNorm",
    "BatchNorm that train() freezes",
    "convolution",
    "tied weights",
    "unused layer",
    "closure over self",
}
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


def generate_rows(seed=1):
    features = torch.randn(30, 6, generator=torch.Generator().manual_seed(seed))
    return features, (features[:, 0] + features[:, 1] ** 2 > 0.5).long()


def generate_test_rows():
    return generate_rows(2)


def assign_rows(targets, clients, generator):
    return CLIENT_ROWS


def get_tensors(module):
    return dict(module.named_parameters()) | dict(module.named_buffers())


@cache
def run_script(name, seed):
    """Return each client's final module in evaluation mode, and a copy of its tensors before that.

    Each client keeps its own instance.
    """
    (features, labels), modules = generate_rows(), []
    for _ in CLIENT_ROWS:
        torch.manual_seed(seed)
        modules.append(MODULES[name]().train())
    for _ in range(ROUND_COUNT):
        for module, rows in zip(modules, CLIENT_ROWS, strict=True):
            optimizer = torch.optim.SGD(module.parameters(), **OPTIMIZER_OPTIONS)
            for _ in range(STEP_COUNT):
                optimizer.zero_grad()
                cross_entropy(module(features[rows]), labels[rows]).backward()
                optimizer.step()
        first, second = map(get_tensors, modules)
        with torch.no_grad():
            for key, tensor in first.items():
                if tensor.is_floating_point():
                    second[key].copy_(tensor.lerp_(second[key], len(CLIENT_ROWS[1]) / len(labels)))
    states = [
        {key: tensor.detach().float().clone() for key, tensor in get_tensors(module).items()}
        for module in modules
    ]
    return [module.eval() for module in modules], states


def reject_compilation(*arguments):
    raise UnsupportedError("the test asks for the next engine")


@pytest.mark.parametrize(
    ("name", "engine"),
    [(name, engine) for name in MODULES for engine in ("pytorch", "auto")]
    + [(name, "vmap") for name in sorted(COMPILED)],
)
def test_parameters_risks_and_export_match_a_pytorch_script(name, engine, tmp_path, monkeypatch):
    if engine == "vmap":
        monkeypatch.setattr(selection, "compile_module", reject_compilation)
    study = {
        "clients": 2,
        "rounds": ROUND_COUNT,
        "replicates": {"datasets": DATASET_COUNT},
        "data": {
            "source": "dataset",
            "train": f"{__name__}:generate_rows",
            "test": f"{__name__}:generate_test_rows",
            "partition": f"{__name__}:assign_rows",
            "samples": "all",
        },
        "model": {
            "kind": "unusual_modules:build_module",
            "name": name,
            "engine": "pytorch" if engine == "pytorch" else "auto",
        },
        "client": {"steps": STEP_COUNT, **OPTIMIZER_OPTIONS},
    }
    run_plan(make_plan(study), tmp_path / "run", "local", 1, Console(quiet=True))
    analysis = fedgap.Analysis.from_directory(tmp_path / "run")
    opened_run = fedgap.open(tmp_path / "run", study)
    (log,) = analysis.run.cells
    description = log.cell.description.model_details["engine"]
    if engine == "auto":
        assert (description == "compiled") == (name in {*COMPILED, "checkpointing"}), description
    else:
        assert description.partition(",")[0] == "PyTorch" + " under vmap" * (engine == "vmap")

    features, labels = generate_rows()
    seeds = log.cell.preamble.derive_keys("start", next(iter(log.blocks))).tolist()
    modules, states = zip(*(run_script(name, seed) for seed in seeds), strict=True)
    for client, rows in enumerate(CLIENT_ROWS):
        logged_model = opened_run.model(client, dataset=client)
        for key, tensor in logged_model.state_dict().items():
            assert_close(tensor.float(), states[client][client][key])
        with torch.no_grad():
            assert_close(logged_model.module()(features), modules[client][client](features))
            risks = [cross_entropy(pair[client](features[rows]), labels[rows]) for pair in modules]
        reported_risk = analysis["cells"][0]["clients"][client]["train_risk"]["value"]
        assert reported_risk == pytest.approx(np.mean(risks), rel=1e-5)


def build_random_features():
    return torch.nn.Sequential(torch.nn.Linear(6, 8).requires_grad_(False), torch.nn.Linear(8, 2))


def test_an_exported_state_dict_holds_the_frozen_tensors_that_were_drawn(
    analyze_study, tmp_path, caplog
):
    study = {
        "clients": 2,
        "rounds": 2,
        "replicates": {"datasets": 1},
        "data": {
            "source": "dataset",
            "train": f"{__name__}:generate_rows",
            "test": f"{__name__}:generate_test_rows",
            "samples": "all",
        },
        "model": {"kind": f"{__name__}:build_random_features"},
    }
    reported_risk = analyze_study(study)["cells"][0]["mean"]["test_risk"]["value"]
    fedgap.export(tmp_path / "analyzed", tmp_path / "export")
    assert "model.pt lacks frozen tensors" in caplog.text
    fedgap.export(tmp_path / "analyzed", tmp_path / "export", study=study)
    module, (features, labels) = build_random_features(), generate_test_rows()
    module.load_state_dict(torch.load(tmp_path / "export/model.pt"))
    assert cross_entropy(module(features), labels).item() == pytest.approx(reported_risk, rel=1e-5)
