"""fedgap's federations against Flower's own strategies, with clients written in plain PyTorch."""

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy
from flwr.supercore.task_identity import TaskIdentity

from fedgap.client.runner.block_context import BlockContext
from fedgap.client.runner.client_batch import ClientBatch
from fedgap.client.runner.client_components import ClientComponents
from fedgap.client.runner.client_state import ClientState
from fedgap.server.aggregators import (
    AGGREGATORS,
    REFERENCE_ALGORITHMS,
    RoundUpdates,
    build_aggregator,
)

ROUNDS, STEPS, LR = 5, 3, 0.05
FLOWER_STRATEGIES = {
    "fedavg": ({}, strategy.FedAvg),
    "fedprox": (
        {"client.algorithm": "fedprox", "client.mu": 2.0},
        lambda: strategy.FedProx(proximal_mu=2.0),
    ),
    "fedavgm": (
        {"server.algorithm": "fedavgm", "server.lr": 0.7},
        lambda: strategy.FedAvgM(server_learning_rate=0.7, server_momentum=0.9),
    ),
    "fedadam": ({"server.algorithm": "fedadam"}, strategy.FedAdam),
    "fedyogi": ({"server.algorithm": "fedyogi"}, strategy.FedYogi),
    "median": ({"server.algorithm": "median"}, strategy.FedMedian),
    "trimmed-mean": (
        {"server.algorithm": "trimmed-mean", "server.beta": 0.25},
        lambda: strategy.FedTrimmedAvg(beta=0.25),
    ),
    "krum": ({"server.algorithm": "krum"}, strategy.Krum),
    "multi-krum": (
        {"server.algorithm": "krum", "server.selected": 2, "server.malicious": 1},
        lambda: strategy.MultiKrum(num_malicious_nodes=1, num_nodes_to_select=2),
    ),
}


class FourNodeGrid:
    def get_node_ids(self):
        return [10, 11, 12, 13]


def train_client(message, features, targets):
    (global_parameters,) = (
        torch.tensor(item) for item in message.content["arrays"].to_numpy_ndarrays()
    )
    theta, mu = (
        global_parameters.clone().requires_grad_(),
        message.content["config"].get("proximal-mu", 0),
    )
    for _ in range(STEPS):
        loss = ((features @ theta - targets) ** 2).mean() + mu / 2 * (
            (theta - global_parameters) ** 2
        ).sum()
        theta = theta - LR * torch.autograd.grad(loss, theta)[0]
    content = {
        "arrays": ArrayRecord([theta.detach().numpy()]),
        "metrics": MetricRecord({"num-examples": len(targets)}),
    }
    return Message(RecordDict(content), reply_to=message)


@pytest.mark.parametrize("name", FLOWER_STRATEGIES)
def test_the_aggregator_matches_flower_in_every_round(
    name, analyze_study, make_small_study, tmp_path, monkeypatch
):
    for key in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, key, 1)
    settings, build_strategy = FLOWER_STRATEGIES[name]
    study = make_small_study(
        {
            "clients": 4,
            "data.samples": [8, 12, 20, 30],
            "model.bias": False,
            "uplink": {},
            "downlink": {},
        }
    )
    settings |= {
        "client.steps": STEPS,
        "client.lr": LR,
        "sweep": {"rounds": [*range(1, ROUNDS + 1)]},
    }
    logs = analyze_study(study, settings | {"replicates.datasets": 2}).run.cells
    cell, (block,) = logs[0].cell, logs[0].blocks
    batch = ClientBatch.from_clients(
        BlockContext(cell, ClientComponents.from_study(cell.study, tmp_path), block), range(4)
    )
    data, offsets = batch.data, batch.data.offsets
    rows = [
        slice(offsets[index], offsets[index + 1])
        for index in batch.dataset_indices[:: block.federation_count]
    ]
    datasets = [
        (torch.tensor(data.features[item]), torch.tensor(data.targets[item])) for item in rows
    ]

    flower_strategy, arrays = (
        build_strategy(),
        ArrayRecord([ClientState(batch).global_parameters[0]]),
    )
    for round_number, log in enumerate(logs, 1):
        requests = flower_strategy.configure_train(
            round_number, arrays, ConfigRecord(), FourNodeGrid()
        )
        replies = [
            train_client(request, *datasets[request.metadata.dst_node_id - 10])
            for request in requests
        ]
        (expected,) = flower_strategy.aggregate_train(round_number, replies)[0].to_numpy_ndarrays()
        arrays = ArrayRecord([expected.astype(np.float32)])
        np.testing.assert_allclose(log.read_models(block)["model"][0, 0, 0], expected, atol=2e-5)


@pytest.mark.parametrize("name", sorted(AGGREGATORS.keys() - set(REFERENCE_ALGORITHMS)))
def test_federations_are_independent_and_nonparticipants_are_ignored(name):
    generator, aggregator = np.random.default_rng(0), build_aggregator(name, {})
    updates = generator.integers(4, size=(5, 40, 1)).astype(np.float32)
    weights = np.float32(generator.permuted(np.tile([0, 0, 0.2, 0.3, 0.5], (40, 1)), axis=1).T)
    keys = np.arange(40, dtype=np.uint64)
    step = aggregator.step(
        None, RoundUpdates(1, updates * (weights > 0)[..., None], weights, keys)
    ).step
    perturbed = np.where((weights > 0)[..., None], updates, np.float32(3))
    assert np.array_equal(
        aggregator.step(None, RoundUpdates(1, perturbed[:, 30:], weights[:, 30:], keys[30:])).step,
        step[30:],
    )
