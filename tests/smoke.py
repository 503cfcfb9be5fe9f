"""A short use of each dependency, through the command line. `.ci/versions` runs this file."""

import json
import re

import numpy as np
import openpyxl
import pytest

SHORT = "--set", "replicates.datasets=16", "--set", "rounds=3"
NETWORK = """
import torch

def network(features):
    return torch.nn.Sequential(torch.nn.Linear(features, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
"""
CUSTOM_MODULE_STUDY = """
clients = 3
rounds = 3
replicates = {datasets = 8}
data = {source = "linear", dimension = 20, samples = 12}
model = {kind = "mine:network"}
client = {steps = 2, lr = 0.05}
"""


@pytest.fixture
def get_output(run_command):
    """get_output(*arguments): the output of a command that must succeed."""

    def get_output(*arguments):
        process = run_command(*arguments, timeout=900)
        assert process.returncode == 0, process.stderr
        return process.stdout

    return get_output


def test_every_command_has_help_and_a_wrong_option_is_refused(get_output, run_command):
    names = re.findall(r"^  (\w+) ", get_output("--help").partition("Commands:")[2], re.MULTILINE)
    assert {"run", "analyze", "init"} <= set(names)
    for name in names:
        assert f"fedgap {name}" in get_output(name, "--help")
    assert run_command("run", "digits", "--workers", "0").returncode == 2


def test_the_first_example_gives_one_digest_on_every_runtime(
    get_output, namespace, read_digests, tmp_path
):
    digests = [
        read_digests(namespace.fedgap(runtime, "digits", runtime, *SHORT))
        for runtime in ("local", "flower", "ray")
    ]
    assert digests[0] == digests[1] == digests[2]
    assert "intact" in get_output("verify", "flower", "--replay")
    assert "4,820" in get_output("show", "ray")  # 2 bits for each of 2,410 parameters
    get_output("export", "local")
    assert "<svg" in (tmp_path / "local/report.html").read_text()
    assert list(tmp_path.rglob("*.pdf"))


def test_a_table_and_a_workbook_become_studies(get_output, tmp_path):
    age, noise = np.random.default_rng(0).normal(size=(2, 300))
    rows = [("hospital", "age", "outcome")]
    rows += [("ABC"[i % 3], round(50 + 9 * age[i], 1), int(age[i] > noise[i])) for i in range(300)]
    (tmp_path / "text.csv").write_text("\n".join(";".join(map(str, row)) for row in rows))
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(tmp_path / "book.xlsx")
    for name in ("text.csv", "book.xlsx"):
        get_output("init", name, "--target", "outcome")
    cell = json.loads(get_output("run", "book.toml", "--runtime", "local", "--json"))["cells"][0]
    assert len(cell["clients"]) == 3 and cell["mean"]["test_risk"]["value"] < np.log(2)


def test_a_torch_module_trains_with_privacy(get_output, tmp_path):
    (tmp_path / "mine.py").write_text(NETWORK)
    (tmp_path / "mine.toml").write_text(
        f"{CUSTOM_MODULE_STUDY}privacy = {{clip = 1.0, epsilon = 8.0}}"
    )
    (cell,) = json.loads(get_output("run", "mine.toml", "--runtime", "local", "--json"))["cells"]
    assert cell["status"] == "finished" and cell["privacy"]["epsilon"] == pytest.approx(8, rel=0.02)
