"""The reference job in pfl and in a plain PyTorch loop. Neither logs, codes or scores anything."""

import pickle
import subprocess
import sys
import time
from collections.abc import Callable

import psutil
import torch
from torch import nn

from benchmarks.measure import bind_to_one_core
from benchmarks.pfl_job import run_fedavg
from benchmarks.reference import CLIENTS, LR, ROUNDS, STEPS, Federation

Peer = Callable[[Federation], nn.Module]


def run_plain_loop(federation: Federation) -> nn.Module:
    network = federation.build_initial_network()
    optimizer = torch.optim.SGD(network.parameters(), LR)
    for _ in range(ROUNDS):
        global_parameters, total = nn.utils.parameters_to_vector(network.parameters()).detach(), 0
        for features, targets in federation.sets:
            nn.utils.vector_to_parameters(global_parameters.clone(), network.parameters())
            for _ in range(STEPS):
                optimizer.zero_grad()
                nn.functional.mse_loss(network(features), targets).backward()
                optimizer.step()
            total += nn.utils.parameters_to_vector(network.parameters()).detach()
        nn.utils.vector_to_parameters(total / CLIENTS, network.parameters())
    return network


def run_pfl(federation: Federation) -> nn.Module:
    network, client = federation.build_initial_network(), {"lr": LR, "epochs": STEPS}
    run_fedavg(network, nn.functional.mse_loss, federation.sets, ROUNDS, client)
    return network


def time_peer(peer: Peer) -> tuple[float, float]:
    """Return the warm seconds a federation and the resident megabytes, in a new process on one core."""
    command = [sys.executable, "-m", "benchmarks.peers", peer.__name__]
    with bind_to_one_core():
        process = subprocess.run(
            command, input=pickle.dumps(Federation.from_study()), stdout=subprocess.PIPE, check=True
        )
    seconds, megabytes = map(float, process.stdout.split()[-2:])
    return seconds, megabytes


def _time_in_process(peer: Peer, federation: Federation, repeats: int = 15) -> None:
    torch.set_num_threads(1)
    federation.check_final_model(peer(federation))
    start_time = time.perf_counter()
    for _ in range(repeats):
        peer(federation)
    print((time.perf_counter() - start_time) / repeats, psutil.Process().memory_info().rss / 1e6)


if __name__ == "__main__":
    _time_in_process(globals()[sys.argv[1]], pickle.load(sys.stdin.buffer))
