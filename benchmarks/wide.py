"""Every model, algorithm, codec and size, each at one size and at ten times that size.

A row's growth is the time of a warm `fedgap.run` at the larger size, over ten times that at the
smaller one. Above 1 it grows faster than its work. The other columns are whole commands at the
larger size.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import fedgap
from benchmarks.measure import bind_to_one_core, measure_command, measure_study, print_table
from benchmarks.modules import print_larger
from benchmarks.reference import STUDY, TWO_BITS

OFFLINE = ("analyze", "verify", "show")
REPLICATES = "replicates.datasets"
MEAN = {"data": {"source": "gaussian", "dimension": 10}, "model": {"kind": "mean"}, "rounds": 5}
LINEAR = {"data": {"source": "linear", "dimension": 9}, "model": {"kind": "linear"}, "rounds": 5}
DIGITS = {"data": {"source": "digits"}, "model": {"kind": "logistic"}}
VOTE = {
    "data": {"source": "finite", "samples": 3, "probabilities": [[0.6, 0.4], [0.3, 0.7]]},
    "model": {"kind": "table", "losses": [[0, 1, 0.4], [1, 0, 0.4]]},
    "client": {"algorithm": "gibbs", "temperature": 0.5, "trust": 1},
    "server": {"algorithm": "plurality"},
    "rounds": 3,
}
FEW = {REPLICATES: 4, "rounds": 5}

# A name, a study, its settings, and the key that grows with its two values.
ROWS: list[tuple[str, dict[str, Any], dict[str, Any], str, Any, Any]] = [
    ("mean, 10 parameters", MEAN, {}, REPLICATES, 10_000, 100_000),
    ("linear, 10 parameters, 2 clients", LINEAR, {"clients": 2}, REPLICATES, 10_000, 100_000),
    ("linear, 10 parameters, 2 bits", LINEAR, TWO_BITS, REPLICATES, 1000, 10_000),
    ("table, gibbs, plurality", VOTE, {}, REPLICATES, 10_000, 100_000),
    ("table, 16 datasets", VOTE, {REPLICATES: 16}, "replicates.runs", 500, 5000),
    ("logistic, digits", DIGITS, {}, REPLICATES, 64, 640),
    ("mlp", STUDY, {}, REPLICATES, 10, 100),
    ("mlp, 16 datasets", STUDY, {REPLICATES: 16}, "clients", 100, 1000),
    ("mlp, 16 datasets", STUDY, {REPLICATES: 16}, "rounds", 100, 1000),
    ("mlp, 16 datasets", STUDY, {REPLICATES: 16}, "data.samples", 500, 5000),
    ("mlp, 1e5 to 1e6 parameters", STUDY, FEW, "model.hidden", [300, 300], [985, 985]),
    ("the same at 2 bits", STUDY, FEW | TWO_BITS, "model.hidden", [300, 300], [985, 985]),
    *(
        (f"mlp, {name}", STUDY, settings, REPLICATES, 32, 320)
        for name, settings in {
            "unequal n_k": {"data.samples": [5, 10, 15, 20, 30, 40, 50, 80, 100, 150]},
            "minibatches of 10": {"client.epochs": 5, "client.batch_size": 10},
            "half participate": {"server.participation": 0.5},
            "personal steps, noise": {"client.personal_steps": 5, "client.noise": 0.01},
            "adam": {"client.algorithm": "adam", "client.lr": 0.001},
            "fedprox": {"client.algorithm": "fedprox"},
            "scaffold": {"client.algorithm": "scaffold", "client.lr": 0.01},
            "fedadam": {"server.algorithm": "fedadam", "server.lr": 0.01},
            **{
                name: {"server.algorithm": name}
                for name in ("fedavgm", "fedyogi", "median", "none", "pooled")
            },
            **{
                f"{name} uplink, 2 bits": {"uplink": {"bits_per_parameter": 2, "codec": name}}
                for name in ("auto", "fast", "qsgd", "top-k", "sign")
            },
            "auto, 0.5 bits, error feedback": {
                "uplink": {"bits_per_parameter": 0.5, "error_feedback": True}
            },
            "a downlink budget each": {"downlink.bits_per_parameter": [2, 4] * 5},
        }.items()
    ),
]


def main(word: str = "") -> None:
    """The rows whose name or growing key holds `word`."""
    headers = ["study", "grows", "small, s", "large, s", "growth", "`run`, s", "peak MB"]
    headers += [f"`{command}`, s" for command in OFFLINE]
    print_table("The wide table, `local` on one core", headers, _measure_rows(word))
    print_larger(word)


def _measure_rows(word: str) -> Iterator[list[Any]]:
    for name, study, settings, key, small, large in ROWS:
        if word not in name + key:
            continue
        before = statistics.median(_time_run(study, settings | {key: small}) for _ in range(3))
        after = _time_run(study, settings | {key: large})
        with measure_study(study, settings | {key: large}) as (measurement, run_directory):
            offline = [measure_command([command, run_directory]).seconds for command in OFFLINE]
        grows = f"{key.rpartition('.')[2]} {small} → {large}"
        yield [name, grows, before, after, after / (10 * before), *measurement[:2], *offline]


def _time_run(study: dict[str, Any], settings: dict[str, Any]) -> float:
    with tempfile.TemporaryDirectory() as out, bind_to_one_core():
        start_time = time.perf_counter()
        fedgap.run(study, out, "local", 1, settings, quiet=True)
        return time.perf_counter() - start_time


if __name__ == "__main__":
    main(*sys.argv[1:])
