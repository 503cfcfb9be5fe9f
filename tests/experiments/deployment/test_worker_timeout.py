"""`fedgap run` replaces a process that is dead or frozen, and never one that is only slow."""

import itertools
import json
import signal
import time

import pytest

# Every child runs WORKER_CODE when it first loads the data.
PLUGIN = """
import os, signal, sys, time
from fedgap.client.sources.synthetic.linear import LinearSource

class Source(LinearSource):
    def model_post_init(self, _):
        if sys.argv[0].endswith("parent.py"):
            exec(os.environ.pop("WORKER_CODE", ""))
"""
# Sleeps, and then computes in single calls, which hold the GIL.
SLOW_CODE = """
time.sleep(2)
count, seconds = 10**6, 0
while seconds < 1.5:
    start_time = time.monotonic()
    sum(range(count := 2 * count))
    seconds = time.monotonic() - start_time
"""
BLOCKING_CODE = (
    "open(f'blocked-{os.getpid()}', 'w')\nwhile os.path.exists('hold'): time.sleep(0.05)"
)
# Removes the functions that Windows lacks, after the standard library has detected the platform.
NO_POSIX = """
import asyncio, multiprocessing, os, subprocess, sys, psutil
for name in ("fork", "getsid", "setsid", "killpg", "geteuid"):
    delattr(os, name)
if "-Pum" in sys.orig_argv:
    print("output of a child's startup script", flush=True)
"""
slow = pytest.mark.slow


@pytest.fixture
def read_result(namespace):
    """A function that returns the digests and stderr of a run that must succeed and leak nothing."""

    def read_result(process):
        output, errors = process.communicate(timeout=300)
        assert process.returncode == 0, errors
        assert not namespace.list_processes()
        return [cell["digest"] for cell in json.loads(output)["cells"]], errors

    return read_result


@pytest.fixture
def plugin_study(study, tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    study.write_text(study.read_text().replace('"linear"', '"plugin:Source"'))
    return study


def find_processes(namespace, name):
    return [member for member in namespace.list_processes() if member.cmdline()[-1:] == [name]]


def test_frozen_worker_is_replaced(namespace, plugin_study, read_result, compute_local_digests):
    freeze_once = (
        "os.path.exists('froze') or (open('froze', 'w'), os.kill(os.getpid(), signal.SIGSTOP))"
    )
    options = ["--workers", 2, "--patience", 1]
    process = namespace.fedgap(
        "local", plugin_study, "out", *options, environment={"WORKER_CODE": freeze_once}
    )
    digests, errors = read_result(process)
    assert digests == compute_local_digests(plugin_study)
    assert "which was silent for 1 s" in errors


@slow
@pytest.mark.parametrize(
    ("runtime", "names"), [("local", ["a worker"]), ("flower", ["a node", "SuperLink"])]
)
def test_every_child_is_replaced_after_freeze_or_kill(
    namespace,
    plugin_study,
    wait_until,
    read_result,
    compute_local_digests,
    tmp_path,
    runtime,
    names,
):
    (tmp_path / "hold").touch()
    options = ["--workers", 2, "--patience", 1]
    process = namespace.fedgap(
        runtime, plugin_study, "out", *options, environment={"WORKER_CODE": BLOCKING_CODE}
    )
    for name, signal_number in itertools.product(names, (signal.SIGSTOP, signal.SIGKILL)):
        waiting_processes = wait_until(
            lambda: [
                p for p in namespace.list_processes() if (tmp_path / f"blocked-{p.pid}").exists()
            ]
        )
        victim = find_processes(namespace, name)[0] if name == "SuperLink" else waiting_processes[0]
        victim.send_signal(signal_number)
        while f"Lost {name} (process {victim.pid})" not in (line := process.stderr.readline()):
            assert line
        assert not victim.is_running()
    (tmp_path / "hold").unlink()
    assert read_result(process)[0] == compute_local_digests(plugin_study)


@slow
def test_node_killed_during_concurrent_batches_is_replaced(
    namespace, long_study, count_blocks, wait_until, read_result, compute_local_digests
):
    process = namespace.fedgap("flower", long_study, "runs/study", "--workers", 2)
    wait_until(count_blocks)
    find_processes(namespace, "a node")[0].kill()
    digests, errors = read_result(process)
    assert digests == compute_local_digests(long_study)
    assert "Lost a node" in errors


@slow
@pytest.mark.parametrize("runtime", ["local", "flower"])
def test_slow_process_is_not_replaced(
    namespace, plugin_study, read_result, compute_local_digests, runtime
):
    options = ["--workers", 2, "--patience", 1]
    process = namespace.fedgap(
        runtime, plugin_study, "out", *options, environment={"WORKER_CODE": SLOW_CODE}
    )
    digests, errors = read_result(process)
    assert digests == compute_local_digests(plugin_study)
    assert "Lost" not in errors


@slow
@pytest.mark.parametrize("runtime", ["local", "flower"])
def test_suspending_all_processes_causes_no_timeout(
    namespace, plugin_study, wait_until, read_result, compute_local_digests, tmp_path, runtime
):
    (tmp_path / "hold").touch()
    options = ["--workers", 2, "--patience", 1]
    process = namespace.fedgap(
        runtime, plugin_study, "out", *options, environment={"WORKER_CODE": BLOCKING_CODE}
    )
    wait_until(lambda: list(tmp_path.glob("blocked-*")))
    processes = namespace.list_processes()
    for member in processes:
        member.suspend()
    time.sleep(3)
    for member in processes:
        member.resume()
    time.sleep(1)
    (tmp_path / "hold").unlink()
    digests, errors = read_result(process)
    assert digests == compute_local_digests(plugin_study)
    assert "Lost" not in errors


@slow
@pytest.mark.parametrize("runtime", ["local", "flower"])
def test_run_needs_no_fork_or_sessions(
    namespace, study, read_result, compute_local_digests, tmp_path, runtime
):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(NO_POSIX)
    site = {"PYTHONPATH": str(tmp_path / "site")}
    process = namespace.fedgap(runtime, study, "out", "--workers", 2, environment=site)
    assert read_result(process)[0] == compute_local_digests(study)
