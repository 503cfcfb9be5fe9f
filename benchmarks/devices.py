"""Cross-device scale: 50 clients a round for 200 rounds, among more and more, beside pfl."""

import time

import torch
from torch import nn

from benchmarks import pfl_job
from benchmarks.measure import measure_study, print_table

PARTICIPANT_COUNT, ROUNDS, POINTS, FEATURES, DATASETS = 50, 200, 50, 30, 8
STUDY = {
    "rounds": ROUNDS,
    "replicates": {"datasets": DATASETS},
    "data": {"source": "low-dim", "dimension": FEATURES, "samples": POINTS},
    "model": {"kind": "mlp", "hidden": [64, 64]},
    "client": {"lr": 0.05, "epochs": 5},
}
TO_PARTICIPANTS = {"downlink.to": "participants"}
TWO_BITS = {"uplink.bits_per_parameter": 2, "downlink.bits_per_parameter": 2}


def main() -> None:
    """Whole commands on one core. pfl's time is that of its rounds alone."""
    pfl = _measure_pfl_rate()
    rows = [("pfl", "1,000", "", pfl, 1.0, "")]
    for name, settings, clients in (
        ("", {"rounds": 2}, 1000),  # compiles
        ("float32", {}, 1000),
        ("float32", {}, 10_000),
        ("float32", {}, 100_000),
        ("float32, to participants", TO_PARTICIPANTS, 100_000),
        ("2 bits, to participants", TO_PARTICIPANTS | TWO_BITS, 100_000),
    ):
        sizes = {"clients": clients, "server.participation": PARTICIPANT_COUNT / clients}
        with measure_study(STUDY, settings | sizes) as (measurement, _):
            rate = DATASETS * ROUNDS / measurement.seconds
            row = (
                f"fedgap, {name}",
                f"{clients:,}",
                measurement.seconds,
                rate,
                rate / pfl,
                measurement.megabytes,
            )
            rows += [row] * bool(name)
    print_table(
        f"{DATASETS} federations of {ROUNDS} rounds, with {PARTICIPANT_COUNT} clients a round",
        ["engine", "clients", "seconds", "rounds a second", "× pfl", "peak MB"],
        rows,
    )


def _measure_pfl_rate(rounds: int = 50) -> float:
    torch.set_num_threads(1)
    sets = [(torch.rand(POINTS, FEATURES), torch.rand(POINTS, 1)) for _ in range(1000)]
    network = nn.Sequential(
        nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
    )
    for count in (1, rounds):  # the first imports, and warms up
        start_time = time.process_time()
        pfl_job.run_fedavg(
            network, nn.functional.mse_loss, sets, count, STUDY["client"], PARTICIPANT_COUNT
        )
    return rounds / (time.process_time() - start_time)
