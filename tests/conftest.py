import itertools
import json
import re
import shutil
import subprocess
import sys
import time
from functools import partial

import pytest
from hypothesis import settings

import fedgap
from fedgap.protocol.config.settings import apply_overrides

pytest_plugins = ["namespaces"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

SMALL_STUDY = {
    "clients": 3,
    "rounds": 3,
    "replicates": {"datasets": 12, "block": 4},
    "data": {"source": "linear", "dimension": 20, "samples": [8, 12, 20]},
    "model": {"kind": "linear"},
    "client": {"steps": 2, "lr": 0.05},
    "uplink": {"bits_per_parameter": 4, "codec": "fast"},
    "downlink": {"bits_per_parameter": 4, "codec": "fast"},
}


def run_without_report(output_directory, study, settings=None):
    """Replace `output_directory` by a run of `study` on `local`, and return its analysis."""
    from rich.console import Console

    from fedgap.experiments.execution.run import run_plan
    from fedgap.experiments.planning.plan import make_plan

    shutil.rmtree(output_directory, ignore_errors=True)
    run_plan(make_plan(study, settings), output_directory, "local", 1, Console(quiet=True))
    return fedgap.Analysis.from_directory(output_directory)


@pytest.fixture(autouse=True)
def keep_test_module(request):
    """A study in another directory makes fedgap unload the plug-ins' modules, the tests' among them."""
    sys.modules[request.module.__name__] = request.module


@pytest.fixture
def make_small_study():
    """make_small_study({"dotted.key": value}): the tables of a quick quantized study."""
    return lambda settings=None: apply_overrides(SMALL_STUDY, settings or {})


@pytest.fixture
def run_study(tmp_path):
    """run_study(study, settings): its analysis on `local`, in a new directory unless `out` is given."""
    numbers = itertools.count()

    def run_study(study, settings=None, out=None, runtime="local", workers=1):
        out = out or tmp_path / f"run-{next(numbers)}"
        return fedgap.run(study, out, runtime, workers, settings, quiet=True)

    return run_study


@pytest.fixture
def analyze_study(tmp_path):
    """analyze_study(study, settings): as `run_study`, with no report. It keeps only the last run."""
    return partial(run_without_report, tmp_path / "analyzed")


@pytest.fixture
def run_command(tmp_path):
    """run_command(*arguments): the finished process of `fedgap ...`, run in the test's directory."""

    def run_command(*arguments, **options):
        command = [sys.executable, "-P", "-m", "fedgap", *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)

    return run_command


@pytest.fixture
def compute_z_score():
    """compute_z_score(estimate, truth): their distance, in the estimate's standard errors."""
    return lambda estimate, truth: (
        abs(estimate["value"] - truth) / ((estimate["high"] - estimate["low"]) / 2 / 1.96)
    )


@pytest.fixture
def read_code_blocks(pytestconfig):
    """read_code_blocks("docs/page.md", "python"): the text of that page's blocks in that language."""
    return lambda page, language: re.findall(
        rf"^```{language}\n(.*?)^```", (pytestconfig.rootpath / page).read_text(), re.M | re.S
    )


@pytest.fixture(params=["vote", "dependent"])
def solved_study(request, pytestconfig):
    """A finite study's file, and its clients' terms from an independent enumeration."""
    study = pytestconfig.rootpath / "tests/fixtures" / f"{request.param}.toml"
    return study, json.loads(study.with_suffix(".json").read_text())["clients"]


@pytest.fixture
def read_digests():
    """read_digests(process): the digests of a `fedgap run` that must succeed."""

    def read_digests(process):
        output, errors = process.communicate(timeout=600)
        assert process.returncode == 0, errors
        return [cell["digest"] for cell in json.loads(output)["cells"]]

    return read_digests


@pytest.fixture
def wait_until():
    """wait_until(condition): its first true value."""

    def wait_until(condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            assert time.monotonic() < deadline, f"the condition stayed false for {seconds} s"
            time.sleep(0.05)
        return value

    return wait_until


@pytest.fixture
def compute_local_digests(tmp_path):
    """compute_local_digests(study, settings): its digests on `local`."""
    return lambda *arguments: [
        cell["digest"]
        for cell in run_without_report(tmp_path / "local-digests", *arguments)["cells"]
    ]


@pytest.fixture
def source_copy(tmp_path, pytestconfig):
    """A copy of fedgap's source that a test may edit, in a directory to put on PYTHONPATH."""
    package, ignore = tmp_path / "checkout/fedgap", shutil.ignore_patterns("__pycache__")
    shutil.copytree(pytestconfig.rootpath / "fedgap", package, ignore=ignore)
    for part in ("analyzer", "client", "experiments", "protocol", "server"):
        shutil.copytree(pytestconfig.rootpath / part, package / part, ignore=ignore)
    return package
