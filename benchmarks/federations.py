"""The reference job through each runtime, beside the peers, and the time to a precise gap."""

import json
import math
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.measure import measure_command, measure_study, print_table
from benchmarks.reference import STUDY, TWO_BITS
from fedgap.analyzer.estimators.cross_evaluation import estimate_in_sample_risk
from fedgap.analyzer.estimators.gaps import GapEstimator
from fedgap.analyzer.io.logs import RunLog
from fedgap.analyzer.stats.statistic import MEAN_INDEX

PRECISION = 0.1
# Float32 payloads take 1.7 MB a federation, so larger runs keep fingerprints for the rest.
PAYLOAD_LIMIT = {"log.payloads": 1024}


def main() -> None:
    """Whole commands: start-up, logs, analysis and report are all in fedgap's time."""
    pfl, loop = peers.time_peer(peers.run_pfl), peers.time_peer(peers.run_plain_loop)
    rows = [("pfl", "", *pfl), ("plain PyTorch loop", "", *loop)]
    offline: list[tuple[str, float, float]] = []
    for name, settings, sizes in (
        ("float32", PAYLOAD_LIMIT, (1024, 10240)),
        ("`fast`, 2 bits", TWO_BITS | {"uplink.codec": "fast", "downlink.codec": "fast"}, (1024,)),
        ("`auto`, 2 bits", TWO_BITS, (1024,)),
    ):
        with measure_study(STUDY, settings | {"replicates.datasets": 4}):
            pass  # compiles
        for count in sizes:
            with measure_study(STUDY, settings | {"replicates.datasets": count}) as (
                measurement,
                run_directory,
            ):
                rows.append(
                    (
                        f"fedgap, {name}",
                        f"{count:,}",
                        measurement.seconds / count,
                        measurement.megabytes,
                    )
                )
                offline += _measure_offline_commands(
                    f"{name}, {count:,} federations", run_directory
                )
    print_table(
        "The reference job on one core",
        ["engine", "federations", "ms a federation", "federations a second", "× pfl", "peak MB"],
        (
            (name, count, 1e3 * seconds, 1 / seconds, pfl[0] / seconds, peak)
            for name, count, seconds, peak in rows
        ),
    )
    refusal = measure_command(["run", "digits", "--set", "client.lrr=1"], status=2)
    print_table(
        "Other commands on one core",
        ["command", "seconds", "peak MB"],
        [
            *offline,
            ("`--help`", *measure_command(["--help"])[:2]),
            ("refusing a misspelt key", *refusal[:2]),
        ],
    )
    _print_time_to_precision(pfl[0])


def _measure_offline_commands(label: str, run_directory: Path) -> list[tuple[str, float, float]]:
    size = sum(file.stat().st_size for file in run_directory.rglob("*.parquet")) / 1e6
    analyze, verify = (
        measure_command(["analyze", run_directory]),
        measure_command(["verify", run_directory]),
    )
    return [
        (f"`analyze`, {label}", *analyze[:2]),
        (f"`verify`, the same: {size:,.0f} MB at {size / verify.seconds:,.0f} MB/s", *verify[:2]),
    ]


def _print_time_to_precision(pfl_seconds: float) -> None:
    """Print the time to a precise gap. pfl's follows from the variance of "test minus train"."""
    settings = PAYLOAD_LIMIT | {"replicates.datasets": 100_000, "replicates.precision": PRECISION}
    with measure_study(STUDY, settings) as (measurement, run_directory):
        count = json.loads(measurement.output)["cells"][0]["federations"]
        gaps = GapEstimator(RunLog.open(run_directory).get_cell_log())
        shifted = [
            part._replace(risks=np.roll(part.risks, 1, -1))
            for part in gaps.get_risk_matrices("train")
        ]
        naive_gap = estimate_in_sample_risk(shifted, None) - gaps.train
    widths = 1.96 * np.sqrt((naive_gap.influence_values**2).sum(axis=1)) / gaps.gap.value
    needed = math.ceil(count * (widths[:MEAN_INDEX].max() / PRECISION) ** 2)
    print_table(
        "Every client's gap within ±10%, on one core",
        ["method", "federations", "seconds", "× faster"],
        [
            ('pfl and "test minus train"', f"{needed:,}", needed * pfl_seconds, 1.0),
            (
                "fedgap",
                f"{count:,}",
                measurement.seconds,
                needed * pfl_seconds / measurement.seconds,
            ),
        ],
    )
