"""Test risk against bits on the image job, with the same codec and budget on both links.

The learning rate is three times the job's, so that float32 stops improving within 80 rounds.
"""

import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rich.console import Console

from benchmarks.jobs import IMAGE_JOB
from benchmarks.measure import print_table
from fedgap.analyzer.estimators.gaps import GapEstimator
from fedgap.analyzer.io.logs import CellLog, RunLog
from fedgap.analyzer.report.formatting import format_percent_change
from fedgap.analyzer.stats.statistic import MEAN_INDEX
from fedgap.analyzer.sweeps.paired import estimate_relative_risk
from fedgap.experiments.execution.run import run_plan
from fedgap.experiments.planning.plan import make_plan

CHECKPOINT_ROUNDS = [20, 40, 60, 70, 80]
TRAINING = {"rounds": CHECKPOINT_ROUNDS[-1], "checkpoints": CHECKPOINT_ROUNDS, "client.lr": 0.15}
REPLICATES = {"replicates.datasets": 2, "log.payloads": 0}
FEEDBACK, FLAT = {"error_feedback": True}, {"shapes": False}
POWER = FEEDBACK | {"codec": "benchmarks.peer_codecs:PowerSgd", "shapes": True}
TOP_K, EDEN = FEEDBACK | {"codec": "top-k"}, {"codec": "fast"}
# Each method's [uplink] and [downlink], and its bits a parameter.
METHODS = {
    "`auto`": ({}, {}, (0.04, 0.06, 0.08, 0.12)),
    "flat, feedback down": (FLAT, FLAT | FEEDBACK, (0.12, 0.25, 0.5)),
    "low rank, feedback down": ({}, FEEDBACK, (0.06, 0.12, 0.25)),
    "EDEN": (EDEN, EDEN, (0.08, 0.12, 0.25)),
    "PowerSGD": (POWER, POWER, (0.5, 1.0)),
    "`top-k`": (TOP_K, TOP_K, (1.0, 2.0)),
}


def run_variant(study: dict[str, Any], directory: Path, links: dict[str, Any]) -> CellLog:
    """Run `study` with these `links` into `directory`, and return its log."""
    plan = make_plan(study, TRAINING | REPLICATES | links)
    run_plan(plan, directory, "local", 1, Console(quiet=True))
    return RunLog.open(directory).cells[0]


def iterate_rows(directory: Path) -> Iterable[list[object]]:
    study, float32_gaps = IMAGE_JOB.build_study(), None
    cases = [("float32", 32, {})] + [
        (name, rate, {"uplink": up | budget, "downlink": down | budget})
        for name, (up, down, rates) in METHODS.items()
        for rate in rates
        for budget in [{"bits_per_parameter": rate}]
    ]
    for index, (name, rate, links) in enumerate(cases):
        start, log = time.process_time(), run_variant(study, directory / str(index), links)
        seconds = (time.process_time() - start) / log.cell.datasets
        if log.missing_blocks:
            yield [name, rate, "diverged"]
            continue
        float32_gaps = float32_gaps or GapEstimator(log)
        risks = [
            GapEstimator(log, round=round_number).test[MEAN_INDEX].to_estimate()
            for round_number in CHECKPOINT_ROUNDS
        ]
        yield [
            name,
            rate,
            *risks,
            format_percent_change(estimate_relative_risk(GapEstimator(log), float32_gaps))
            * bool(links),
            seconds,
        ]


def main() -> None:
    headers = [
        "links",
        "bits a parameter",
        *(f"round {round_number}" for round_number in CHECKPOINT_ROUNDS),
    ]
    with tempfile.TemporaryDirectory() as directory:
        print_table(
            "Test risk on the image job",
            [*headers, "against float32", "s a federation"],
            iterate_rows(Path(directory)),
        )
