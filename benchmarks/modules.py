"""Users' own modules beside pfl. Every time is CPU time on one thread.

fedgap's is that of the whole command: start-up, training, scoring, logs, analysis and report.
"""

import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import nn

from benchmarks import jobs, networks, reference
from benchmarks.jobs import Job
from benchmarks.measure import Measurement, bind_to_one_core, measure_study, print_table
from benchmarks.pfl_job import ClientDatasets
from fedgap.analyzer.io.logs import RunLog
from fedgap.protocol.config.cell import ResolvedConfig

REPLICATES = "replicates.datasets"
IMAGE_FEDERATIONS, DENSE_FEDERATIONS = 32, 2048
IMAGES = {
    "LeNet-5": jobs.IMAGE_JOB,
    "second convnet": jobs.SECOND_IMAGE_JOB,
    "third convnet": jobs.THIRD_IMAGE_JOB,
}
DENSE = {
    "`nn.Sequential`": (networks.build_dense_network, {}),
    "with tanh": (networks.build_dense_network, {"activation": "Tanh"}),
    "with LayerNorm": (networks.build_dense_network, {"norm": True}),
    "with a residual connection": (networks.Residual, {}),
}


class PflTiming(NamedTuple):
    """pfl's CPU seconds."""

    start: float
    training: float  # of one federation, once warm
    scoring: float
    megabytes: float


def main(word: str = "") -> None:
    """The rows whose name holds `word`."""
    headers = ["network", "pfl, ms a federation", "fedgap, ms a federation", "× pfl"]
    print_table(
        f"The image job, {IMAGE_FEDERATIONS} federations",
        [*headers, "peak MB"],
        _measure_image_jobs(word),
    )
    title = f"The reference job, {DENSE_FEDERATIONS:,} federations"
    print_table(title, [*headers, "time ÷ the built-in's"], _measure_dense_jobs(word))


def print_larger(word: str = "") -> None:
    """The wide benchmark's larger networks, beside a pfl that scores as many rows as fedgap does."""
    headers = ["network", "replicates", "fedgap, s", "pfl, s", "× pfl", "× pfl once warm"]
    print_table(
        "Larger networks", [*headers, "peak MB", "pfl's peak MB"], _measure_larger_jobs(word)
    )


def _measure_image_jobs(word: str) -> Iterator[list[Any]]:
    for name, job in IMAGES.items():
        if word in name:
            before = _time_job_in_pfl(
                job, 0, 2
            ).training  # and again after, as a shared machine's speed drifts
            measurement, _ = _run_job(job, IMAGE_FEDERATIONS)
            pfl_seconds, fedgap_seconds = (
                (before + _time_job_in_pfl(job, 0, 2).training) / 2,
                measurement.cpu / IMAGE_FEDERATIONS,
            )
            yield [
                name,
                1e3 * pfl_seconds,
                1e3 * fedgap_seconds,
                pfl_seconds / fedgap_seconds,
                measurement.megabytes,
            ]


def _measure_dense_jobs(word: str) -> Iterator[list[Any]]:
    def time_federation(model: dict[str, Any]) -> float:
        for count in (4, DENSE_FEDERATIONS):  # the first compiles
            settings = {"model": model, REPLICATES: count, "log.payloads": 1024}
            with measure_study(reference.STUDY, settings) as (measurement, _):
                pass
        return measurement.cpu / DENSE_FEDERATIONS

    if rows := {name: specification for name, specification in DENSE.items() if word in name}:
        built_in, sets = (
            time_federation(reference.STUDY["model"]),
            reference.Federation.from_study(1).sets,
        )
        client = {"lr": reference.LR, "epochs": reference.STEPS}
    for name, (network, options) in rows.items():
        fedgap_seconds = time_federation(
            {"kind": f"{networks.__name__}:{network.__name__}"} | options
        )
        pfl_seconds = _time_pfl(
            partial(network, **options), sets, reference.ROUNDS, client, 0, 5
        ).training
        yield [
            name,
            1e3 * pfl_seconds,
            1e3 * fedgap_seconds,
            pfl_seconds / fedgap_seconds,
            fedgap_seconds / built_in,
        ]


def _measure_larger_jobs(word: str) -> Iterator[list[Any]]:
    for name, by_count in jobs.LARGER.items():
        for count, job in by_count.items() if word in name else ():
            measurement, cell = _run_job(job, count)
            peer = _time_job_in_pfl(job, _count_scored_rows(cell) // count, 1)
            warm = count * (peer.training + peer.scoring)
            ratios = (peer.start + warm) / measurement.cpu, warm / measurement.cpu
            yield [
                name,
                count,
                measurement.cpu,
                peer.start + warm,
                *ratios,
                measurement.megabytes,
                peer.megabytes,
            ]


@cache
def _compile_kernels() -> None:
    """fedgap compiles its kernels once after it is installed, which no row should pay for."""
    with measure_study(jobs.SECOND_IMAGE_JOB.build_study(), {REPLICATES: 2, "rounds": 1}):
        pass


def _run_job(job: Job, count: int) -> tuple[Measurement, ResolvedConfig]:
    _compile_kernels()
    with measure_study(job.build_study(), {REPLICATES: count}) as (measurement, out):
        return measurement, RunLog.open(out).get_cell_log().cell


def _count_scored_rows(cell: ResolvedConfig) -> int:
    """Return the rows scored in the whole run. The last round also scores the uplink's models."""
    assert cell.scored_rows
    rounds = [*cell.checkpoints, cell.preamble.rounds]
    models = sum(
        cell.get_scored_dataset_mask(block, round_number).sum()
        for block in cell.list_blocks()
        for round_number in rounds
    )
    return int(models) * sum(cell.scored_rows)


def _time_job_in_pfl(job: Job, scored: int, repeats: int) -> PflTiming:
    rows = (
        torch.tensor(column).split(job.samples) for column in job.rows(job.clients * job.samples)
    )
    return _time_pfl(
        job.network, list(zip(*rows, strict=True)), job.rounds, job.client, scored, repeats
    )


def _time_pfl(
    create_network: Callable[[], nn.Module], sets: ClientDatasets, *settings: Any
) -> PflTiming:
    job_pickle = pickle.dumps(
        (create_network, [(x.clone(), y.clone()) for x, y in sets], *settings)
    )
    with bind_to_one_core():
        command = [sys.executable, "-m", "benchmarks.pfl_job"]
        output = subprocess.run(
            command, input=job_pickle, stdout=subprocess.PIPE, check=True
        ).stdout
    return PflTiming(*map(float, output.split()[-4:]))


if __name__ == "__main__":
    main(*sys.argv[1:])
