"""A URI is rejected before any work, and a local path is never parsed as one."""

import re
from pathlib import Path
from unittest.mock import create_autospec

import pyarrow as pa
import pytest
from flwr.serverapp import Grid
from rich.console import Console

import fedgap
from fedgap.experiments.execution.run import run_plan
from fedgap.experiments.planning.plan import make_plan
from fedgap.flower import BudgetGrid
from fedgap.protocol.errors import InputError
from fedgap.protocol.log.block_tables import write_table
from fedgap.protocol.paths import check_local_path
from fedgap.protocol.tables import read_table

URI = "unknown-scheme://bucket/run"


@pytest.mark.parametrize("uri", ["s3://bucket/run", "gs://bucket/run", "file:///tmp/run"])
@pytest.mark.parametrize("convert", [str, Path])
def test_uri_is_rejected_and_quoted_as_typed(uri, convert):
    with pytest.raises(InputError, match=f"^{re.escape(uri)} is a URI"):
        check_local_path(convert(uri))


@pytest.mark.parametrize("path", ["run-11:44", "run:a/b", "/data/s3:/run", "C:/runs", r"C:\runs"])
def test_a_local_path_with_a_colon_is_accepted(path):
    assert check_local_path(path) is None


@pytest.mark.parametrize(
    "call",
    [
        lambda: fedgap.run("digits", URI),
        lambda: fedgap.analyze(URI),
        lambda: fedgap.open(URI),
        lambda: fedgap.verify(URI),
        lambda: fedgap.init("table.csv", URI),
        lambda: fedgap.init(URI),
        lambda: fedgap.budget("digits", out=URI),
        lambda: BudgetGrid(create_autospec(Grid, instance=True), URI),
        lambda: read_table(f"{URI}.parquet"),
    ],
    ids=[
        "run",
        "analyze",
        "open",
        "verify",
        "init out",
        "init table",
        "budget",
        "BudgetGrid",
        "read_table",
    ],
)
def test_entry_points_reject_a_uri_and_write_nothing(call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="is a URI"):
        call()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["run-11:44", "~", "[red]*%20?#"])
def test_tables_are_written_and_read_under_a_literal_relative_path(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (directory := Path(name)).mkdir()
    write_table(directory / "t.parquet", pa.table({"x": [1, 2]}))
    (directory / "t.csv").write_text("x\n1\n2\n")
    for path in (directory / "t.parquet", directory / "t.csv"):
        assert read_table(path).read_numbers("x").tolist() == [1, 2]


def test_a_run_directory_with_a_colon_is_verified_and_analyzed(
    make_small_study, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    run_plan(make_plan(make_small_study()), Path("run-11:44"), "local", 1, Console(quiet=True))
    assert "intact" in fedgap.verify("run-11:44")
    relative, absolute = (
        fedgap.Analysis.from_directory(root / "run-11:44") for root in (Path(), tmp_path)
    )
    assert relative["cells"] == absolute["cells"]
