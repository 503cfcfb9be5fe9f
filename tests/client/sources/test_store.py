"""The temporary copy of a dataset's rows does not outlive a process that a signal ends."""

import os
import signal
import subprocess
import sys

import pytest

SCRIPT = """
import os, signal, sys, tempfile
import numpy as np
from fedgap.experiments.planning.plan import make_plan

def load_rows():
    return np.arange(40.0).reshape(20, 2), np.arange(20.0)

signal.signal(signal.SIGHUP, signal.SIG_DFL)  # also if the tests run under nohup
data = {"source": "dataset", "train": load_rows}
make_plan({"clients": 2, "data": data, "model": {"kind": "linear"}})
if not (pid := os.fork()):
    signal.raise_signal(signal.SIGTERM)
os.waitpid(pid, 0)
print(*os.listdir(tempfile.gettempdir()), flush=True)
signal.raise_signal(int(sys.argv[1]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_deletes_the_rows_but_not_in_a_fork(tmp_path, signal_number):
    (temporary_directory := tmp_path / "tmp").mkdir()
    (script := tmp_path / "script.py").write_text(SCRIPT)
    process = subprocess.run(
        [sys.executable, script, str(int(signal_number))],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(temporary_directory)},
        capture_output=True,
        text=True,
    )
    assert process.returncode == -signal_number, process.stderr
    assert "fedgap-rows-" in process.stdout
    assert not list(temporary_directory.glob("fedgap-*"))
