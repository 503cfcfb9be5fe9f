"""Killing or freezing any process at any time leaves the run's digest unchanged."""

import random
import re
import signal
import time
from contextlib import suppress

import psutil
import pytest

pytestmark = pytest.mark.slow

COMMAND_PATTERNS = {  # Matched against the start of a command line.
    "worker": r"ray::(?!\w*Agent)",
    "agent": r"ray::\w*Agent",  # A raylet exits when its agent does.
    "watchdog": r"\S* -Puc \W*The watchdog process",
    "raylet": r"\S*/raylet ",
    "head": r"\S*/gcs_server ",
    "driver": r"\S* -Pum \S*supervision\.parent ",
}


def find_processes(namespace, victim):
    for member in namespace.list_processes():
        with suppress(psutil.Error):
            if re.match(COMMAND_PATTERNS[victim], " ".join(member.cmdline())):
                yield member


def test_run_survives_kill_or_freeze_of_any_process(
    namespace,
    create_instrumented_study,
    shared_directory,
    compute_local_digests,
    read_digests,
    wait_until,
    tmp_path,
):
    study, out, rng = create_instrumented_study(), tmp_path / "ray", random.Random(0)
    faults = [
        (victim, signal_number)
        for victim in COMMAND_PATTERNS
        for signal_number in (signal.SIGKILL, signal.SIGSTOP)
    ]
    faults += [("worker", signal.SIGKILL)] * 8
    rng.shuffle(faults)
    (shared_directory / "delay").touch()
    options = "--workers", 2, "--patience", 2, "--set", "replicates.datasets=2000"
    process = namespace.fedgap("ray", study, out, *options)

    def count_blocks():
        return len(list(out.glob("cells/*/*")))

    for victim, signal_number in faults:
        finished_count = count_blocks()
        wait_until(lambda: count_blocks() > finished_count + 1 or process.poll() is not None)  # noqa: B023
        assert process.poll() is None, process.communicate()[1]
        time.sleep(rng.uniform(0, 0.3))
        target = rng.choice(wait_until(lambda: list(find_processes(namespace, victim)), seconds=60))  # noqa: B023
        with suppress(psutil.NoSuchProcess):
            target.send_signal(signal_number)
        wait_until(lambda: target not in namespace.list_processes())  # noqa: B023
    (shared_directory / "delay").unlink()
    assert read_digests(process) == compute_local_digests(study, {"replicates.datasets": 2000})
    assert not namespace.list_processes()


FREEZE_SCRIPT = """
import os, signal, sys

def freeze_first_worker(event, arguments):
    if event == "os.mkdir" and os.path.basename(str(arguments[0])).startswith("fedgap-"):
        try:
            os.remove(os.path.dirname(__file__) + "/freeze")
        except FileNotFoundError:
            return
        os.kill(os.getpid(), signal.SIGSTOP)

sys.addaudithook(freeze_first_worker)
"""


def test_worker_frozen_before_its_watchdog_stalls_no_block(
    create_cluster,
    create_instrumented_study,
    shared_directory,
    compute_local_digests,
    read_digests,
    tmp_path,
):
    (shared_directory / "sitecustomize.py").write_text(FREEZE_SCRIPT)
    (shared_directory / "freeze").touch()
    cluster = create_cluster({"PYTHONPATH": str(shared_directory)})
    study = create_instrumented_study(cluster.hidden)
    assert read_digests(
        cluster.fedgap(study, tmp_path / "ray", "--patience", 2)
    ) == compute_local_digests(study)
    assert not (shared_directory / "freeze").exists()


@pytest.fixture
def blocked_run(create_cluster, create_instrumented_study, shared_directory, wait_until, tmp_path):
    """A cluster, a study and its run, which blocks on both nodes while the file "hold" exists."""
    cluster = create_cluster()
    study = create_instrumented_study(cluster.hidden)
    (shared_directory / "hold").touch()
    process = cluster.fedgap(study, tmp_path / "ray")
    wait_until(lambda: len(list(shared_directory.glob("node-*"))) == 2)
    return cluster, study, process


def test_blocks_of_a_lost_node_are_retried(
    blocked_run, shared_directory, compute_local_digests, read_digests
):
    cluster, study, process = blocked_run
    cluster.get_second_raylet("replace")
    (shared_directory / "hold").unlink()
    assert read_digests(process) == compute_local_digests(study)


def test_run_survives_a_node_suspended_for_30_seconds(
    blocked_run, shared_directory, compute_local_digests, read_digests
):
    cluster, study, process = blocked_run
    raylet = cluster.get_second_raylet()
    node_processes = [raylet, *raylet.children(recursive=True)]
    for member in node_processes:
        member.suspend()
    (shared_directory / "hold").unlink()
    time.sleep(30)
    for member in node_processes:
        member.resume()
    assert read_digests(process) == compute_local_digests(study)


def test_run_on_a_busy_cluster_reports_waiting(
    blocked_run, shared_directory, compute_local_digests, read_digests, tmp_path
):
    cluster, study, first = blocked_run
    second = cluster.fedgap(study, tmp_path / "second", "--patience", 2)
    assert any("Waiting for a free CPU" in line for line in second.stderr)
    (shared_directory / "hold").unlink()
    assert read_digests(second) == read_digests(first) == compute_local_digests(study)
