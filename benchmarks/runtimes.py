"""fedgap's runtimes on all cores, beside plain FedAvg on Flower's own."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.measure import measure_study, print_table
from benchmarks.reference import CLIENTS, LR, ROUNDS, STEPS, STUDY, TWO_BITS, Federation
from fedgap.experiments.runtimes.ray import create_private_environment

APP = Path(__file__).with_name("flower-app")
FEDERATIONS = 2048
# Stock Flower lets anyone in, so it gets a network of its own. Its processes end with the script.
ISOLATED = "unshare --map-root-user --net --pid --fork --mount-proc --kill-child".split()  # noqa: SIM905
LINK = "flower-superlink --insecure --host 127.0.0.1 --port 8000"
SIMULATION = f"""{LINK} --simulation &
ENGINE='--federation-config=num-supernodes={CLIENTS} client-resources-num-cpus=1'"""
DEPLOYMENT = f"""{LINK} &
for node in $(seq 0 {CLIENTS - 1}); do
  flower-supernode --insecure --superlink 127.0.0.1:8000 --port $((8001 + node)) \\
    --node-config partition-id=$node &
done"""
SUBMIT = """until ss -ltn | grep -q :8000; do sleep 0.2; done
flwr run "$0" here --stream --run-config "directory='$HOME'" ${ENGINE:+"$ENGINE"}"""


def main() -> None:
    """fedgap's time is that of the whole command; Flower's leaves its start-up out."""
    simulation, deployment = (
        _time_stock_flower(SIMULATION, ROUNDS, 2),
        _time_stock_flower(DEPLOYMENT, 2, 1),
    )
    rows = [
        ("plain FedAvg, Flower's simulation engine", "", simulation, ""),
        ("plain FedAvg, stock SuperNodes (from 2 rounds)", "", deployment, ""),
    ]
    for runtime in ("local", "flower", "ray"):
        times = []
        for count in (4, FEDERATIONS // 10, FEDERATIONS):
            with measure_study(
                STUDY, TWO_BITS | {"replicates.datasets": count}, runtime, False
            ) as (measurement, _):
                times.append(f"{measurement.seconds:.1f}")
        rows.append(
            (
                f"fedgap, `{runtime}`",
                ", ".join(times),
                measurement.seconds / count,
                measurement.megabytes,
            )
        )
    print_table(
        f"The reference job on {os.cpu_count()} cores, with fedgap at 2 bits",
        [
            "engine",
            "seconds for 4, 204, 2,048",
            "ms a federation",
            "× simulation",
            "× stock",
            "peak MB",
        ],
        (
            (name, times, 1e3 * seconds, simulation / seconds, deployment / seconds, peak)
            for name, times, seconds, peak in rows
        ),
    )


def _time_stock_flower(setup: str, rounds: int, repeats: int) -> float:
    """Seconds a federation of all the rounds."""
    federation = Federation.from_study(rounds)
    network = federation.build_initial_network()
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # a short path, for Ray's sockets
        home = Path(scratch)
        job = {"network": network, "sets": federation.sets, "lr": LR, "steps": STEPS}
        torch.save(job | {"rounds": rounds, "repeats": repeats}, home / "job.pt")
        (home / "config.toml").write_text(
            'superlink.here = {address = "127.0.0.1:8000", insecure = true}'
        )
        environment = create_private_environment(home) | {
            "FLWR_HOME": scratch,
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "RAY_TMPDIR": scratch,
        }
        script = "\n".join(["ip link set lo up", setup, SUBMIT])
        process = subprocess.run(
            [*ISOLATED, "sh", "-c", script, APP], env=environment, capture_output=True, text=True
        )
        if not (home / "result.pt").exists():
            raise subprocess.SubprocessError(process.stdout + process.stderr)
        seconds, final = torch.load(home / "result.pt")
    network.load_state_dict(final)
    federation.check_final_model(network)
    return seconds * ROUNDS / rounds
