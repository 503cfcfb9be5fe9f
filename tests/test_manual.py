"""The manual's examples run, and what it points to exists."""

import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fedgap
import fedgap.flower

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted(ROOT.glob("docs/*.md")))]


@pytest.fixture
def run_script(tmp_path):
    """run_script(script): its output, in a directory that holds patients.csv."""
    age, chol, noise = np.random.default_rng(0).normal(size=(3, 300))
    rows = [
        f"{'ABC'[row % 3]},{50 + 9 * age[row]:.1f},{200 + 30 * chol[row]:.1f},{int(age[row] > noise[row])}"
        for row in range(300)
    ]
    (tmp_path / "patients.csv").write_text("\n".join(["hospital,age,chol,outcome", *rows]))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def run_script(script, program="sh"):
        command = [program, "-ec" if program == "sh" else "-c", script]
        process = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr
        return process.stdout

    return run_script


@pytest.mark.slow
def test_the_first_screen(run_script, read_code_blocks):
    output = run_script("fedgap run digits")
    shown = [command.split() for command in read_code_blocks("README.md", "text")[0].splitlines()]
    assert output.splitlines()[0].split() == shown[0]
    (cell,) = json.loads(run_script("fedgap analyze runs/digits --json"))["cells"]
    for gap in (client["over_replicates"]["gap"] for client in cell["clients"]):
        assert gap["high"] - gap["low"] < 2 * 0.15 * gap["value"]
    (mean,) = (command for command in shown if command[:1] == ["mean"])
    assert float(mean[7]) == pytest.approx(cell["mean"]["gap"]["value"], abs=0.005)
    assert "Of the 96,400 bits that a client sends, about 6" in output.splitlines()[-1]
    assert "bits_sum" in run_script(read_code_blocks("docs/logs.md", "python")[0], "python")


@pytest.mark.parametrize(
    ("page", "phrases"),
    [
        ("docs/dimension.md", ["300"]),
        *(
            pytest.param(page, phrases, marks=pytest.mark.slow)
            for page, *phrases in [
                ("README.md", "follow from the uplinks"),
                ("docs/own-data.md", "AUC"),
                ("docs/why.md", "The meta-algorithm on row 1660"),
                (
                    "docs/information.md",
                    "Meta-algorithm of client 1 on dataset 3",
                    "scaled_gap=0.2",
                ),
                ("docs/export.md", "1 up 2 "),
            ]
        ),
    ],
)
def test_a_page_runs_from_top_to_bottom(run_script, read_code_blocks, page, phrases):
    commands = [block for block in read_code_blocks(page, "sh") if not block.startswith("make")]
    output = [
        *map(run_script, commands),
        *(run_script(code, "python") for code in read_code_blocks(page, "python")),
    ]
    for phrase in phrases:
        assert phrase in "".join(output)


@pytest.mark.slow
def test_the_tutorial_gives_what_it_shows(run_script, tmp_path):
    """As a reader follows it: a block that starts with a file's name is added to that file."""
    page, output = (ROOT / "docs/tutorial.md").read_text(), ""
    for language, code in re.findall(r"^```(sh|python|toml)\n(.*?)^```", page, re.M | re.S):
        if name := re.match(r"# (mine\.\w+)", code):
            with (tmp_path / name[1]).open("a") as file:
                file.write(code)
        elif not code.startswith("make"):
            output += run_script(code, language)
    assert "[1 2 3 4] tensor([1, 2, 3, 4])" in output
    assert all(words in output for words in re.findall(r'"([A-Z][a-z]+ [^"]+)"', page))
    listed = json.loads(re.search(r"^\[\d+, .*\]$", output, re.M)[0])
    assert sum(row % 50 == 0 for row in listed) >= 9  # another processor may swap the last one
    cells = json.loads(run_script("fedgap analyze runs/bits --json"))["cells"]
    table = re.findall(r"^\| [\d.]+ \| (\S+) ± .*? (\S+) ± .*? (\S+) ± ", page, re.M)
    for cell, shown in zip(cells[:4], table, strict=True):
        estimates = cell["mean"]["test_risk"], cell["mean"]["gap"], cell["why"]["membership_bits"]
        assert all(e["low"] < float(s) < e["high"] for e, s in zip(estimates, shown, strict=True))


@pytest.mark.slow
def test_the_sweep_has_twelve_cells(read_code_blocks, analyze_study, tmp_path):
    tables = 'data.source = "linear"\nmodel.kind = "linear"\nreplicates.datasets = 8\n'
    (tmp_path / "s.toml").write_text(tables + read_code_blocks("docs/sweeps.md", "toml")[0])
    assert [cell["status"] for cell in analyze_study(tmp_path / "s.toml")["cells"]] == [
        "finished"
    ] * 12


@pytest.mark.parametrize("page", PAGES)
def test_every_link_resolves(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_theory_table_names_existing_code():
    from fedgap.experiments.exact import System

    page, tests = (
        (ROOT / "docs/information.md").read_text(),
        "".join(map(Path.read_text, ROOT.glob("tests/**/*.py"))),
    )
    assert all(f"def {name}(" in tests for name in re.findall(r"`(test_\w+)`", page))
    owners = vars(fedgap.theory) | {"System": System, "MetaAlgorithm": fedgap.MetaAlgorithm}
    members = re.findall(r"`([A-Z]\w+)\.(\w+)`", page)
    assert len(members) > 10 and all(hasattr(owners[owner], name) for owner, name in members)


def test_the_api_reference_lists_every_public_name():
    page = (ROOT / "docs/api.md").read_text()
    names = [f"fedgap.{name}" for name in dir(fedgap)]
    names += [f"fedgap.flower.{name}" for name in dir(fedgap.flower)]
    assert [name for name in names if f"`{name}" not in page] == []
    for name, parameters in re.findall(r"`fedgap\.(\w+)\(([^`]*)\)`", page):
        documented_names = re.findall(r"(?:^|, )\**(\w+)", parameters)
        assert documented_names == list(inspect.signature(getattr(fedgap, name)).parameters), name


def test_the_architecture_page_shows_every_package():
    tree = (ROOT / "docs/architecture.md").read_text().partition("## The source")[2]
    for top_level in ("analyzer", "client", "experiments", "fedgap", "protocol", "server"):
        for path in (ROOT / top_level).rglob("__init__.py"):
            assert f"{path.parent.name}/" in tree, path
            assert len(list(path.parent.glob("*.py"))) <= 16, path.parent
