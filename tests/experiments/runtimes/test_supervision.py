"""Behavior common to every runtime's child processes, tested on the workers of `local`."""

import json
import os

import psutil
import pytest

PLUGIN = """
import os, signal, subprocess
from pathlib import Path
from fedgap.client.sources.synthetic.linear import LinearSource

class Source(LinearSource):
    def model_post_init(self, _):
        if os.getpid() != os.getsid(0):
            return  # This is not a worker.
        print("plug-in output")
        Path(f"child-{subprocess.Popen(['sleep', '600']).pid}").touch()
        exec(os.environ["WORKER_CODE"])
"""
STUDY = """
clients = 2
rounds = 2
replicates = {datasets = 8, block = 2}
data = {source = "mine:Source"}
model = {kind = "linear"}
"""


@pytest.fixture
def run_with_worker_code(run_command, tmp_path):
    """A function that completes a run whose workers execute `code`, and checks for leaked children."""
    (tmp_path / "mine.py").write_text(PLUGIN)
    (tmp_path / "s.toml").write_text(STUDY)

    def run_with_worker_code(code):
        environment = os.environ | {"WORKER_CODE": code}
        completed = run_command(
            "run", "s.toml", "--runtime=local", "--workers=2", "--json", env=environment
        )
        started_pids = [int(path.name.partition("-")[2]) for path in tmp_path.glob("child-*")]
        assert started_pids, completed.stderr
        remaining = [
            process for process in psutil.process_iter(["status"]) if process.pid in started_pids
        ]
        assert all(process.info["status"] == "zombie" for process in remaining)
        return completed

    return run_with_worker_code


def test_worker_output_goes_to_stderr(run_with_worker_code):
    completed = run_with_worker_code("")
    assert json.loads(completed.stdout)["finished"]
    assert "plug-in output" in completed.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "status", "expected_text"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", 1, "The same blocks were lost 5 times."),
        ("raise SystemExit", 1, "fedgap: Lost a worker (process "),
        ("import fedgap; raise fedgap.InputError('data: no.')", 2, "fedgap: data: no."),
        ("{}['plug-in bug']", 1, "KeyError: 'plug-in bug'"),
    ],
)
def test_worker_failure_is_reported(run_with_worker_code, code, status, expected_text):
    completed = run_with_worker_code(code)
    assert completed.returncode == status
    assert expected_text in completed.stderr
    assert ("Traceback" in completed.stderr) == ("KeyError" in expected_text)
