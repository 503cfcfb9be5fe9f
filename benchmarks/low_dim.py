"""The whole example `low-dim` against a plain PyTorch loop, on one core.

The loop is timed on one run at each of a few sizes, and extrapolated by its number of steps.
"""

import math
import tempfile
import time

import torch

from benchmarks.measure import measure_command, print_table
from benchmarks.reference import build_network
from fedgap.experiments.planning.plan import make_plan
from fedgap.protocol.config.cell import ResolvedConfig

TIMED_SIZES = (40, 80, 120)  # m = n


def count_steps(cell: ResolvedConfig) -> int:
    """How many Adam steps one replicate takes."""
    options = cell.study.client.options
    batches = math.ceil(sum(cell.preamble.samples) / options["batch_size"])
    return int(batches * options["epochs"] * cell.study.rounds)


def time_plain_loop(cell: ResolvedConfig) -> float:
    """Seconds to train one replicate. Drawing its data and scoring it are left out."""
    options, points = cell.study.client.options, sum(cell.preamble.samples)
    features, targets, model = torch.rand(points, 30), torch.rand(points, 1), build_network()
    optimizer = torch.optim.Adam(model.parameters(), options["lr"])
    start = time.perf_counter()
    for _ in range(options["epochs"] * cell.study.rounds):
        for batch in torch.randperm(points).split(options["batch_size"]):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(features[batch]), targets[batch]).backward()
            optimizer.step()
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as out:
        ours = measure_command(["run", "low-dim", "--runtime", "local", "--out", out]).seconds
    torch.set_num_threads(1)
    cells = make_plan("low-dim").manifest.cells
    by_size = {cell.preamble.clients: cell for cell in cells}
    step = min(time_plain_loop(by_size[size]) / count_steps(by_size[size]) for size in TIMED_SIZES)
    loop = step * sum(count_steps(cell) * cell.datasets for cell in cells)
    print_table(
        "The example `low-dim` on one core",
        ["engine", "seconds", "× faster"],
        [("plain PyTorch loop, extrapolated", loop, 1.0), ("fedgap", ours, loop / ours)],
    )
