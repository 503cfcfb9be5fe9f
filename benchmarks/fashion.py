"""The example `fashion-mnist`, beside three seeds of FedAvg in plain PyTorch."""

import json
import math
import time
import tomllib
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from benchmarks.jobs import FASHION_DIRECTORY
from benchmarks.measure import bind_to_one_core, measure_study, print_table
from fedgap.analyzer.stats.estimate import Estimate
from fedgap.client.runner.client_components import ClientComponents
from fedgap.experiments import examples
from fedgap.experiments.examples import fashion_mnist
from fedgap.experiments.planning.plan import make_plan
from fedgap.protocol.arrays import Array
from fedgap.protocol.rounds.schedule import Schedule

STUDY = tomllib.loads(examples.get_path("fashion-mnist").read_text())


class Draws(NamedTuple):
    """A federation's random draws, except the order of its minibatches."""

    partitions: Sequence[Array]  # [client] its rows
    schedule: Sequence[Array]  # [round] the clients that train
    start: torch.Tensor


def draw_independently(seed: int) -> Draws:
    """Return draws that are made without fedgap."""
    torch.manual_seed(seed)
    generator, clients = np.random.default_rng(seed), STUDY["clients"]
    labels = fashion_mnist.train(str(FASHION_DIRECTORY))[1]
    owners, count = np.empty(len(labels), int), round(clients * STUDY["server"]["participation"])
    for label in range(10):
        probabilities = generator.dirichlet([STUDY["data"]["concentration"]] * clients)
        owners[labels == label] = generator.choice(
            clients, (labels == label).sum(), p=probabilities
        )
    return Draws(
        [np.flatnonzero(owners == client) for client in range(clients)],
        [generator.permutation(clients)[:count] for _ in range(STUDY["rounds"])],
        parameters_to_vector(fashion_mnist.LeNet().parameters()).detach(),
    )


def get_example_draws() -> Draws:
    """Return the draws of the example's first federation."""
    plan = make_plan("fashion-mnist", {"data.folder": str(FASHION_DIRECTORY)})
    (cell,) = plan.manifest.cells
    setup, preamble, block = (
        ClientComponents.from_study(cell.study, plan.study_directory),
        cell.preamble,
        cell.list_blocks()[0],
    )
    return Draws(
        setup.source.load_pool().member_rows,
        [
            Schedule(preamble, block).get_participants(round_index + 1)
            for round_index in range(preamble.rounds)
        ],
        torch.tensor(setup.model.initialize_parameters(preamble.derive_keys("start", block))[0]),
    )


def run_plain_fedavg(draws: Draws, seed: int) -> float:
    """Train with FedAvg in plain PyTorch, and return the test accuracy."""
    torch.set_num_threads(1)
    generator, options, rounds = np.random.default_rng(seed), STUDY["client"], STUDY["rounds"]
    images, labels = map(torch.tensor, fashion_mnist.train(str(FASHION_DIRECTORY)))
    network, shared = fashion_mnist.LeNet(), draws.start
    for round_index in range(rounds):
        lr, total, count = (
            options["lr"] * (1 + math.cos(math.pi * round_index / rounds)) / 2,
            0 * shared,
            0,
        )
        for client in draws.schedule[round_index]:
            vector_to_parameters(shared.clone(), network.parameters())
            optimizer = torch.optim.SGD(network.parameters(), lr, options["momentum"])
            rows = torch.tensor(generator.permutation(draws.partitions[client]))
            for batch in torch.split(rows, options["batch_size"]):
                optimizer.zero_grad()
                cross_entropy(network(images[batch]), labels[batch]).backward()
                optimizer.step()
            total += len(rows) * parameters_to_vector(network.parameters()).detach()
            count += len(rows)
        shared = total / count

    vector_to_parameters(shared, network.parameters())
    images, labels = map(torch.tensor, fashion_mnist.test(str(FASHION_DIRECTORY)))
    with torch.no_grad():
        predictions = torch.cat([network(part).argmax(1) for part in torch.split(images, 500)])
    return float((predictions == labels).double().mean())


def _measure_fedgap(seed: int) -> list[object]:
    with measure_study(STUDY, {"seed": seed, "data.folder": str(FASHION_DIRECTORY)}) as (
        measured,
        _,
    ):
        error = json.loads(measured.output)["cells"][0]["mean"]["test_error"]["value"]
    return ["fedgap", seed, f"{1 - error:.2%}", measured.cpu, measured.megabytes]


def _measure_pytorch(name: str, draws: Draws, seed: int) -> list[object]:
    start_time = time.process_time()
    with bind_to_one_core():
        accuracy = run_plain_fedavg(draws, seed)
    return [name, seed, f"{accuracy:.2%}", time.process_time() - start_time, ""]


def _measure_memorization() -> list[list[object]]:
    settings = {"data.samples": "half", "replicates.datasets": 16, "log.payloads": 0}
    with measure_study(STUDY, settings | {"data.folder": str(FASHION_DIRECTORY)}) as (measured, _):
        (cell,) = json.loads(measured.output)["cells"]
    keys = ("gap", "membership_bits", "effective_parameters", "attack_auc", "top_tenth_share")
    return [
        *([f"`why.{key}`", str(Estimate(**cell["why"][key]))] for key in keys),
        ["`mean.gap`", str(Estimate(**cell["mean"]["gap"]))],
        ["CPU seconds", measured.cpu],
        ["Peak MB", measured.megabytes],
    ]


def main() -> None:
    headers = ["", "Seed", "Test accuracy", "CPU seconds", "Peak MB"]
    rows = chain(
        map(_measure_fedgap, range(3)),
        (_measure_pytorch("PyTorch", draw_independently(seed), seed) for seed in range(3)),
        (
            _measure_pytorch("PyTorch, on the draws of fedgap's seed 0", get_example_draws(), seed)
            for seed in range(3)
        ),
    )
    print_table("Fashion-MNIST", headers, rows)
    print_table("Half the rows, 16 datasets", ["", "Value"], _measure_memorization())
