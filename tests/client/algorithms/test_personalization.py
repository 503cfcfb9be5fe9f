"""Personal layers, Ditto and FedRep, against loops in plain PyTorch."""

import copy

import numpy as np
import pytest
import torch
from rich.console import Console
from torch import nn

import fedgap
from fedgap.client.runner.block_context import BlockContext
from fedgap.client.runner.client_batch import ClientBatch
from fedgap.client.runner.client_components import ClientComponents
from fedgap.experiments.execution.run import run_plan
from fedgap.experiments.planning.plan import make_plan
from fedgap.protocol.errors import InputError

ROUNDS, LR, STEPS, HEAD_STEPS, MU = 3, 0.05, 2, 3, 0.7
TRAINING_OPTIONS = {"lr": LR, "steps": STEPS, "momentum": 0.5, "weight_decay": 0.1, "clip": 1.5}


def build_batch_norm_network(features):
    return nn.Sequential(
        nn.Linear(features, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1)
    )


def build_dense_network(features):
    return nn.Sequential(nn.Linear(features, 6), nn.ReLU(), nn.Linear(6, 1))


def train_module(module, dataset, steps, is_trainable=lambda name: True, anchor=None):
    parameters = [parameter for name, parameter in module.named_parameters() if is_trainable(name)]
    optimizer = torch.optim.SGD(parameters, LR, momentum=0.5, weight_decay=0.1)
    for _ in range(steps):
        module.zero_grad()
        ((module(dataset[0])[:, 0] - dataset[1]) ** 2).mean().backward()
        nn.utils.clip_grad_norm_(parameters, 1.5)
        for parameter, anchor_parameter in zip(
            parameters, anchor.parameters() if anchor else (), strict=False
        ):
            parameter.grad += MU * (parameter - anchor_parameter).detach()
        optimizer.step()


def iterate_reference_rounds(start, sets, algorithm, private_prefixes):
    """Yield the clients' models after each round. `private_prefixes` selects private tensors."""
    clients, dittos = ([copy.deepcopy(start).train() for _ in sets] for _ in range(2))
    weights = [len(targets) / sum(len(t) for _, t in sets) for _, targets in sets]
    while True:
        for module, ditto, dataset in zip(clients, dittos, sets, strict=True):
            if algorithm == "ditto":
                train_module(ditto, dataset, STEPS, anchor=module)
            if algorithm == "fedrep":
                train_module(
                    module, dataset, HEAD_STEPS, lambda name: name.startswith(private_prefixes)
                )
                train_module(
                    module, dataset, STEPS, lambda name: not name.startswith(private_prefixes)
                )
            else:
                train_module(module, dataset, STEPS)
        for name, value in start.state_dict().items():
            if value.is_floating_point() and not name.startswith(private_prefixes):
                mean = sum(w * m.state_dict()[name] for w, m in zip(weights, clients, strict=True))
                for module in clients:
                    module.state_dict()[name].copy_(mean)
        yield dittos if algorithm == "ditto" else clients


@pytest.mark.parametrize(
    ("factory", "algorithm", "private_prefixes"),
    [
        (build_dense_network, "sgd", ("2.",)),  # FedPer
        (build_dense_network, "sgd", ("0.",)),  # LG-FedAvg
        (build_dense_network, "ditto", ()),
        (build_dense_network, "fedrep", ("2.",)),
        pytest.param(build_batch_norm_network, "sgd", ("1.",), marks=pytest.mark.slow),  # FedBN
        pytest.param(build_batch_norm_network, "ditto", (), marks=pytest.mark.slow),
        pytest.param(build_batch_norm_network, "fedrep", ("3.",), marks=pytest.mark.slow),
    ],
)
def test_personalization_matches_plain_pytorch_in_every_round(
    factory, algorithm, private_prefixes, make_small_study, tmp_path
):

    model = {"kind": "mlp", "hidden": [6]} if factory is build_dense_network else {"kind": factory}
    algorithm_options = {"ditto": {"mu": MU}, "fedrep": {"head_steps": HEAD_STEPS}}.get(
        algorithm, {}
    )
    study = make_small_study({"uplink": {}, "downlink": {}, "replicates": {"datasets": 2}}) | {
        "model": model | {"private": [f"{prefix}*" for prefix in private_prefixes]},
        "client": TRAINING_OPTIONS | algorithm_options | {"algorithm": algorithm},
        "sweep": {"rounds": [*range(1, ROUNDS + 1)]},
    }
    plan = make_plan(study)
    run_plan(plan, tmp_path / "run", "local", 1, Console(quiet=True))
    cell, logged = plan.manifest.cells[0], fedgap.open(tmp_path / "run")
    setup, block = ClientComponents.from_study(cell.study, tmp_path), cell.list_blocks()[0]
    data = ClientBatch.from_clients(BlockContext(cell, setup, block), range(3)).data
    rows = [slice(*data.offsets[2 * client : 2 * client + 2]) for client in range(3)]
    sets = [(torch.tensor(data.features[span]), torch.tensor(data.targets[span])) for span in rows]

    start, names = factory(20), [*logged.model(0).state_dict()]
    vector = torch.tensor(
        setup.model.initialize_parameters(cell.preamble.derive_keys("start", block))[0]
    )
    tensors = [start.state_dict()[name] for name in names]
    for tensor, values in zip(tensors, vector.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(values.view_as(tensor))
    for round_index, modules in zip(
        range(ROUNDS),
        iterate_reference_rounds(start, sets, algorithm, private_prefixes),
        strict=False,
    ):
        for client, module in enumerate(modules):
            for name, value in logged.model(client, cell=round_index).state_dict().items():
                np.testing.assert_allclose(value, module.state_dict()[name], atol=2e-5)
    assert not np.allclose(logged.model(0).vector, logged.model(1).vector, atol=1e-3)


def test_private_head_adds_no_bits(make_small_study, analyze_study):
    model = {"model": {"kind": "mlp", "hidden": [6], "private": "2"}, "uplink": {}}
    (cell,) = analyze_study(make_small_study(model))["cells"]
    body, messages = 21 * 6, 3 * 3
    assert cell["ledger"]["uplink"]["bits"] == messages * 32 * body
    assert cell["ledger"]["downlink"]["bits"] == messages * 4 * body
    assert cell["system"]["parameters"] == body + 7


@pytest.mark.parametrize("steps", [0, 1])
def test_new_client_starts_from_the_global_model_and_fine_tunes(
    steps, analyze_study, compute_z_score
):
    """A step of 0.5 ends at the client's own mean. The shared model is the mean of all K of them."""
    study = {
        "clients": 4,
        "rounds": 2,
        "replicates": {"datasets": 512},
        "data": {"source": "gaussian", "dimension": 1, "spread": 2, "samples": 5},
        "model": {"kind": "mean"},
        "client": {"algorithm": "ditto", "mu": 0, "lr": 0.5, "steps": 1, "personal_steps": steps},
    }
    first, *references = analyze_study(study | {"references": ["none", "pooled"]})["cells"]
    mean, personal_risk, shared = first["mean"], 1 / 5, 4 + (4 + 1 / 5) / 4
    assert compute_z_score(mean["excess_risk_participating"], personal_risk) < 4
    assert compute_z_score(mean["excess_risk_new_clients"], personal_risk if steps else shared) < 4
    assert compute_z_score(mean["test_risk"], 1 + (personal_risk if steps else shared)) < 4
    assert compute_z_score(mean["out_of_sample_gap"], 2 / 5) < 4
    # In a reference it adapts too, from the pooled model or else from the start, which is 0.
    for cell, unadapted in zip(references, (4, shared), strict=True):
        assert (
            compute_z_score(
                cell["mean"]["excess_risk_new_clients"], personal_risk if steps else unadapted
            )
            < 4
        )


def test_new_client_uses_another_clients_model_with_fine_tuning_only(
    analyze_study, compute_z_score
):
    study = {
        "data": {"source": "gaussian", "dimension": 1, "spread": 2, "samples": 5},
        "model": {"kind": "mean"},
        "client": {"lr": 0.5, "personal_steps": 1},
    }
    (cell,) = analyze_study(study, {"rounds": 1})["cells"]
    assert compute_z_score(cell["mean"]["excess_risk_new_clients"], 2 * 4 + 1 / 5) < 4
    assert any("another client fine-tuned" in note for note in cell["notes"])


@pytest.mark.parametrize("datasets", [2, 48])
def test_a_new_client_of_a_table_learns_its_own_intercept(datasets, analyze_study, tmp_path):
    generator, sites = np.random.default_rng(0), np.repeat(np.arange(8), 60)
    x = generator.normal(size=len(sites))
    y = x + 3 * (sites - 3.5) + generator.normal(size=len(sites))
    np.savetxt(
        path := tmp_path / "t.csv", np.c_[sites, x, y], "%g", ",", header="site,x,y", comments=""
    )
    study = {
        "clients": 5,
        "replicates": {"datasets": datasets},
        "data": {"source": "file", "path": str(path), "client_column": "site", "target": "y"},
        "model": {"kind": "linear", "private": ["*.bias"]},
        "client": {"algorithm": "fedrep", "lr": 0.2},
        "sweep": {"client.personal_steps": [0, 20]},
    }
    unadapted_risk, adapted_risk = (
        cell["mean"]["test_risk"]["value"] for cell in analyze_study(study)["cells"]
    )
    assert unadapted_risk > 20
    assert 0.8 < adapted_risk < 1.4


def build_tied_network(features):
    first, second = nn.Linear(features, features), nn.Linear(features, features)
    second.weight = first.weight
    return nn.Sequential(first, second, nn.Linear(features, 1))


@pytest.mark.parametrize(("private", "sent"), [("0", "1.bias"), ("1", "0.bias")])
def test_a_tied_weight_is_private_under_either_name(private, sent, make_small_study):
    study = make_small_study(
        {"model.kind": f"{__name__}:build_tied_network", "model.private": [private]}
    )
    tensors = make_plan(study).manifest.cells[0].preamble.layout.tensors
    assert [tensor.name for tensor in tensors if tensor.role == "shared"] == [
        sent,
        "2.weight",
        "2.bias",
    ]


def build_frozen_body(features):
    module = build_dense_network(features)
    module[0].requires_grad_(False)
    return module


def test_patterns_matching_only_frozen_tensors_are_rejected(make_small_study):
    with pytest.raises(InputError, match="only frozen tensors"):
        make_plan(make_small_study({"model": {"kind": build_frozen_body, "private": "0"}}))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.private": ["head.*"]}, "matches none of the model's tensors: 0.weight, 0.bias"),
        ({"model.private": ["*"]}, "leaves nothing to send"),
        ({"client.algorithm": "fedrep"}, r'model.private = \["0.\*"\]'),
    ],
)
def test_invalid_private_patterns_are_rejected(settings, message, make_small_study):
    with pytest.raises(InputError, match=message):
        make_plan(make_small_study(settings))
