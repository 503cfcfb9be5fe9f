"""A run on a user's rows warns once that its directory reveals them."""

import pytest
from rich.console import Console

import fedgap
from fedgap.experiments.execution.run import run_plan
from fedgap.experiments.planning.plan import make_plan

WARNING = "reveals your rows"


@pytest.fixture
def table_study(tmp_path):
    (path := tmp_path / "t.csv").write_text("x,y\n" + "".join(f"{i},{i * i}\n" for i in range(40)))
    return {
        "clients": 2,
        "rounds": 1,
        "replicates": {"datasets": 4},
        "data": {"source": "file", "path": str(path), "target": "y", "partition": "iid"},
        "model": {"kind": "linear"},
        "client": {"steps": 2},
    }


def test_staged_run_warns_once_and_only_about_user_data(
    table_study, make_small_study, tmp_path, capsys
):
    settings = {"replicates": {"datasets": 40, "block": 8, "precision": 1e-9}}
    run_plan(make_plan(table_study, settings), tmp_path / "own", "local", 1, Console())
    output = capsys.readouterr().out
    assert output.count("federations to run") == 2
    assert " ".join(output.split()).count(WARNING) == 1
    run_plan(make_plan(make_small_study()), tmp_path / "generated", "local", 1, Console())
    assert "reveals" not in capsys.readouterr().out


def test_a_budget_search_warns_once_on_standard_error(table_study, tmp_path, capsys):
    fedgap.budget(table_study, 1000, tmp_path / "search", workers=1)
    output, errors = capsys.readouterr()
    assert output == ""
    assert errors.count("Trying") == 2
    assert errors.count(WARNING) == 1
