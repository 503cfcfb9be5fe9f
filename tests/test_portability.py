"""The commands work in real processes that lack the modules and calls that Windows lacks."""

import json
import os
import subprocess
import sys

import pytest

STUDY = """
rounds = 2
replicates = {datasets = 8, block = 4}
data = {source = "file", path = "données.csv", client_column = "site", target = "y"}
model.kind = "linear"
uplink = {codec = "fast", bits = 64}
"""


@pytest.fixture
def non_unix_environment(pytestconfig):
    directory = str(pytestconfig.rootpath / "tests/fixtures/no-unix")
    legacy_text = {"PYTHONIOENCODING": "cp1252:replace", "PYTHONWARNDEFAULTENCODING": "1"}
    return os.environ | legacy_text | {"PYTHONPATH": directory}


@pytest.mark.parametrize(
    "code",
    [
        "import fcntl",
        "import os; os.getuid()",
        "from signal import SIGKILL",
        "import multiprocessing; multiprocessing.get_context('fork')",
        "import subprocess; subprocess.Popen('true', pass_fds=[0])",
        "import pathlib; (path := pathlib.Path('a')).write_text('é')",
        "import pathlib; file = open('a', 'wb'); pathlib.Path('a').rename('b')",
    ],
)
def test_the_windows_emulation_restricts_only_fedgap(non_unix_environment, tmp_path, code):
    for name, status in (("fedgap.part", 1), ("library", 0)):
        names = f"__name__ = {name!r}; __spec__ = type('Spec', (), {{'name': __name__}})"
        command = [sys.executable, "-c", f"{names}; {code}"]
        assert (
            subprocess.run(command, env=non_unix_environment, cwd=tmp_path, check=False).returncode
            == status
        )


@pytest.mark.slow
@pytest.mark.parametrize(("runtime", "workers"), [("local", 1), ("local", 2), ("flower", 1)])
def test_a_study_runs_and_is_read_again(
    non_unix_environment, run_command, tmp_path, compute_local_digests, runtime, workers
):
    rows = (f"{('Zürich', 'Łódź')[row % 2]},{row % 7},{row * 0.37 % 3}" for row in range(60))
    (tmp_path / "données.csv").write_text("\n".join(["site,x,y", *rows]), encoding="utf-8")
    (tmp_path / "s.toml").write_text(STUDY, encoding="utf-8")

    def get_output(*arguments):
        process = run_command(*arguments, env=non_unix_environment, encoding="cp1252", timeout=600)
        assert process.returncode == 0 and "Traceback" not in process.stderr, process.stderr
        return process.stdout

    assert "Zürich" in get_output("run", "s.toml", "--runtime", runtime, "--workers", workers)
    (cell,) = json.loads(get_output("analyze", "runs/s", "--json"))["cells"]
    assert [cell["digest"]] == compute_local_digests(tmp_path / "s.toml")
    assert "Łódź" in (tmp_path / "runs/s/report.html").read_text(encoding="utf-8")
    assert "2 blocks are intact" in get_output("verify", "runs/s", "--replay")
    if workers == 1 and runtime == "local":
        assert "Zürich" in get_output("show", "runs/s")
        assert "[data]" in get_output("examples", "digits")
        get_output("init", "données.csv", "--target", "y")
