"""FedAvg in pfl. As a program it times one job, and imports only what a user of pfl would."""

import asyncio
import itertools
import os
import pickle
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

ClientDatasets = Sequence[tuple[Tensor, Tensor]]  # each client's features and targets
SCORING_BATCH_SIZE = 64  # rows
asyncio.set_event_loop(asyncio.new_event_loop())  # pfl expects Python to have made one


def run_fedavg(
    network: nn.Module,
    loss: Callable[[Tensor, Tensor], Tensor],
    sets: ClientDatasets,
    rounds: int,
    client: Mapping[str, Any],
    cohort: int | None = None,
) -> None:
    """Trains the network in place, on `cohort` clients a round or all. `client` is a study's table."""
    os.environ["PFL_PYTORCH_DEVICE"] = "cpu"  # or it would take any GPU
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.data import FederatedDataset
    from pfl.data.dataset import Dataset
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.model.pytorch import PyTorchModel

    network.loss = lambda features, targets: loss(network.train()(features), targets)
    network.metrics = lambda features, targets: {}
    client_cycle = itertools.cycle(range(len(sets)))
    data = FederatedDataset(
        lambda client_index: Dataset(sets[client_index]), lambda: next(client_cycle)
    )
    FederatedAveraging().run(
        NNAlgorithmParams(
            central_num_iterations=rounds,
            evaluation_frequency=rounds,
            train_cohort_size=cohort or len(sets),
            val_cohort_size=None,
        ),
        SimulatedBackend(data, None),
        PyTorchModel(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), 1.0)),
        NNTrainHyperParams(
            local_num_epochs=client["epochs"],
            local_learning_rate=client["lr"],
            local_batch_size=client.get("batch_size"),
        ),
        NNEvalHyperParams(local_batch_size=None),
        send_metrics_to_platform=False,
    )


def _time_job(
    create_network: Callable[[], nn.Module],
    sets: ClientDatasets,
    rounds: int,
    client: Any,
    scored_row_count: int,
    repeats: int,
) -> None:
    """Prints CPU seconds to start, to train a federation and to score its rows, and peak megabytes."""
    torch.set_num_threads(1)
    features, targets = (torch.cat(column) for column in zip(*sets, strict=True))
    loss = nn.functional.mse_loss if targets.is_floating_point() else nn.functional.cross_entropy
    run_fedavg(
        create_network(), loss, [(features[:2], targets[:2])], 1, client
    )  # imports, and warms up
    started = time.process_time()
    for _ in range(repeats):
        run_fedavg(network := create_network(), loss, sets, rounds, client)
    trained = time.process_time()
    with torch.no_grad():
        network.eval()
        for rows in (
            (torch.arange(scored_row_count) % len(targets)).split(SCORING_BATCH_SIZE)
            if scored_row_count
            else ()
        ):
            loss(network(features[rows]), targets[rows], reduction="none")
    peak = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    print(
        started,
        (trained - started) / repeats,
        time.process_time() - trained,
        int(peak[0]) * 1.024e-3,
    )


if __name__ == "__main__":
    _time_job(*pickle.load(sys.stdin.buffer))
