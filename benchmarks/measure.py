"""Timing whole commands, as a user runs them."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import tomli_w

from fedgap.protocol.config.settings import apply_overrides

# Studies name the networks of this package.
_ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parent.parent)}


class Measurement(NamedTuple):
    seconds: float  # wall time, from starting the process
    megabytes: float  # the peak of the resident memory of all its processes together
    output: str
    cpu: float  # seconds, of all its processes


def measure_command(
    arguments: Sequence[Any], one_core: bool = True, status: int = 0
) -> Measurement:
    """Runs `fedgap ARGUMENTS`."""
    command = [sys.executable, "-P", "-m", "fedgap", *map(str, arguments)]
    before = _get_child_cpu_seconds()
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        with bind_to_one_core() if one_core else contextlib.nullcontext():
            start_time = time.perf_counter()
            process = psutil.Popen(command, stdout=out, stderr=errors, env=_ENVIRONMENT)
        peak, last_poll_time = 0, 0.0
        while process.poll() is None:
            peak = max(peak, _read_peak_memory(process.pid))
            time.sleep(0.005)
            if not one_core and time.perf_counter() - last_poll_time > 0.25:
                last_poll_time = time.perf_counter()
                with contextlib.suppress(psutil.Error):
                    processes = [process, *process.children(recursive=True)]
                    peak = max(peak, sum(member.memory_info().rss for member in processes))
        seconds = time.perf_counter() - start_time
        out.seek(0), errors.seek(0)
        if process.returncode != status:
            raise subprocess.SubprocessError(f"{command}: {errors.read()}")
        return Measurement(seconds, peak / 1e6, out.read(), _get_child_cpu_seconds() - before)


def _get_child_cpu_seconds() -> float:
    return os.times().children_user + os.times().children_system


def _read_peak_memory(pid: int) -> int:
    """A process's peak bytes so far. `ru_maxrss` would count its parent's memory at the fork."""
    match = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return 1024 * int(match[1]) if match else 0


@contextlib.contextmanager
def bind_to_one_core() -> Iterator[None]:
    """Restrict this process, and those that it starts meanwhile, to one core."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


@contextlib.contextmanager
def measure_study(
    study: Mapping[str, Any],
    settings: Mapping[str, Any],
    runtime: str = "local",
    one_core: bool = True,
) -> Iterator[tuple[Measurement, Path]]:
    """Measure a `fedgap run --json`, and yield that with its run directory, which is then deleted."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        file, out = Path(temporary_directory, "study.toml"), Path(temporary_directory, "run")
        file.write_text(tomli_w.dumps(apply_overrides(dict(study), settings)))
        yield (
            measure_command(["run", file, "--out", out, "--runtime", runtime, "--json"], one_core),
            out,
        )


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Markdown, a row as soon as it is measured."""
    print(f"\n### {title}\n\n| {' | '.join(headers)} |\n|{'---|' * len(headers)}", flush=True)
    for row in rows:
        cells = (
            f"{float(f'{value:.3g}'):,.10g}" if isinstance(value, float) else str(value)
            for value in row
        )
        print(f"| {' | '.join(cells)} |", flush=True)
