"""What an export discloses, and which files it replaces."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr

import fedgap
from fedgap.analyzer.report import figures
from fedgap.analyzer.report.document import CsvSheet, ReportTable
from fedgap.experiments.artifacts.export_directory import write_export
from fedgap.protocol.log.manifest import read_manifest_json, write_manifest_json

PRIVATE = {"data.standardize": False, "privacy": {"clip": 0.5, "noise_multiplier": 4}}


@pytest.fixture(autouse=True)
def skip_figures(monkeypatch):
    """Drawing takes seconds, and test_open_run.py covers it."""
    monkeypatch.setattr(figures, "has_finite_values", lambda panel: False)


@pytest.fixture
def frame():
    generator = np.random.default_rng(0)
    dose, ward = generator.normal(size=80), generator.choice([*"abc"], 80, p=[0.2, 0.6, 0.2])
    return pd.DataFrame({"site": [*"ABCD"] * 20, "dose": dose, "ward": ward, "y": 2 * dose})


@pytest.fixture
def analyze_table(analyze_study, frame, tmp_path):
    def analyze_table(settings):
        frame.to_csv(path := tmp_path / "table.csv", index=False)
        data = {"source": "file", "path": str(path), "client_column": "site", "target": "y"}
        study = {"rounds": 2, "data": data, "model": {"kind": "linear"}}
        return analyze_study(study | {"replicates": {"datasets": 4, "block": 2}}, settings)

    return analyze_table


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def export_files(run_directory, **options):
    fedgap.export(run_directory, **options)
    return read_files(options.get("out", run_directory / "export"))


def test_private_export_has_no_data_statistics(analyze_table, frame):
    directory = analyze_table(PRIVATE).run_directory
    files, model = export_files(directory), fedgap.open(directory).model()
    metadata = json.loads(files["model.json"])
    assert {(i["fill"], i["centre"], i["factor"]) for i in metadata["inputs"]} == {(None, 0, 1)}
    # Two rounds with a multiplier of 4 are one Gaussian mechanism with μ = √2 / 4.
    privacy, mu = metadata["privacy"], 2**0.5 / 4
    ratio = privacy["epsilon"] / mu
    delta = ndtr(mu / 2 - ratio) - np.exp(privacy["epsilon"]) * ndtr(-mu / 2 - ratio)
    assert delta == pytest.approx(privacy["delta"], rel=0.05)
    assert privacy["covers_model"]
    for table in (
        pd.read_csv(directory / "export/coefficients.csv"),
        pd.DataFrame(model.coefficients()),
    ):
        assert table.coefficient[1] == pytest.approx(model.vector[0])
        assert table.loc[:, "if_missing":].isna().all(axis=None)
        assert set(table.against.dropna()) == {"a"}  # "b" is the most frequent
    assert f"dose & y & {model.vector[0]:.3g} " in files[
        "tables/coefficients.tex"
    ].decode().replace("$", "")
    notes = files["export-notes.txt"].decode()
    assert "δ = 1e-05 cover, for each client, only this one model: model.pt" in notes
    assert "No ε covers the report's tables" in notes
    assert b"% No epsilon covers" in files["tables/loss.tex"]
    with pytest.raises(fedgap.InputError, match="'dose' has a missing value"):
        model.predict(frame.assign(dose=frame.dose.where(frame.index > 0)))


@pytest.mark.parametrize(
    ("settings", "cell", "expected"),
    [
        ({"privacy.noise_seed": 7}, None, "ε covers no release"),
        ({"client.personal_steps": 1}, None, "ε does not cover this model"),
        ({"references": ["pooled"]}, "pooled", "No ε covers this model"),
    ],
)
def test_export_warns_when_epsilon_does_not_cover_it(analyze_table, settings, cell, expected):
    files = export_files(analyze_table(PRIVATE | settings).run_directory, cell=cell)
    privacy = json.loads(files["model.json"])["privacy"]
    assert expected in files["export-notes.txt"].decode()
    assert not (privacy and privacy["covers_model"])


def test_epsilon_covers_no_export_of_log_format_2(pytestconfig, tmp_path):
    directory = pytestconfig.rootpath / "tests/fixtures/format-2/privacy"
    files = export_files(directory, out=tmp_path)
    assert "ε covers no release" in files["export-notes.txt"].decode()


def test_sparse_column_is_omitted_and_losses_match_logs(analyze_table, frame):
    frame["load"] = pd.Series([48213.0, 1207, 90511, 33380, 7742])
    frame["fee"] = np.where(frame.index == 9, 5731.0, 0)
    analysis = analyze_table({"replicates.datasets": 1})
    inputs = json.loads(export_files(analysis.run_directory)["model.json"])["inputs"]
    assert [(i["fill"], i["centre"], i["factor"]) for i in inputs[-2:]] == [(0, 0, 0)] * 2
    rows = next(iter(analysis.result.build_document().get_blocks(CsvSheet))).columns
    assert 0 < rows["times_in"][rows["row"] < 5].sum() < 5
    expected = np.fmax(rows["loss_in"], rows["loss_out"])
    losses = (fedgap.open(analysis.run_directory).model().predict(frame) - frame.y) ** 2
    assert losses[rows["row"]].tolist() == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_near_constant_column_is_filled_with_its_mode(analyze_table, frame):
    frame["fee"] = np.where(frame.index == 9, 5731.0, 20)
    directory = analyze_table({"data.standardize": False, "client.lr": 1e-7}).run_directory
    assert fedgap.open(directory).model().columns.to_json()["inputs"][-1]["fill"] == 20


def test_stored_run_with_sparse_column_exports_no_model(analyze_table, frame, caplog):
    frame["load"], frame["age"] = pd.Series(np.arange(14.0)), pd.Series(np.arange(76.0))
    directory = analyze_table({}).run_directory
    assert "model.json" in export_files(directory)
    write_manifest_json(directory, read_manifest_json(directory) | {"format": 2})
    files = export_files(directory)
    assert "tables/loss.csv" in files
    assert not {"model.json", "coefficients.csv"} & files.keys()
    assert "the constants of 'load' may come from under 5 rows" in caplog.text


def test_report_omits_row_classes(analyze_table, frame):
    frame["y"] = np.where(frame.index % 3, "healthy", "ill")
    frame["ward"] = frame.index**2 % 17
    settings = {"model.kind": "mlp", "client.lr": 0.5, "replicates": {"datasets": 16}}
    tables = analyze_table(settings).document.get_blocks(ReportTable)
    (table,) = (table for table in tables if "memorised rows" in table.title)
    assert not {"healthy", "ill"} & {str(entry) for row in table.rows for entry in row}


def test_second_export_names_client_and_removes_stale_files(analyze_table, frame, caplog):
    directory = analyze_table({"client.algorithm": "ditto"}).run_directory
    export_files(directory, client="B", predict=frame)
    assert set(pd.read_csv(directory / "export/predictions.csv").client) == {"B"}
    assert not caplog.records

    shutil.rmtree(directory / "cells/0000/00000002-00000004")
    files = export_files(directory)
    assert "predictions.csv" not in files
    assert json.loads(files["model.json"])["client"] == "A"
    assert set(pd.read_csv(directory / "export/coefficients.csv").client) == {"A"}
    assert b"mean of client A" in files["tables/coefficients.tex"]
    assert "the exported one is that of 'A'" in caplog.text
    assert "unfinished" in caplog.text
    for name in ("export-notes.txt", "tables/loss.tex", "tables/coefficients.tex"):
        assert b"The run is unfinished" in files[name]


@pytest.mark.parametrize(
    "conflict", ["file", "modified", "symlink", "directory", "parent", "input"]
)
def test_conflict_is_rejected_before_any_change(tmp_path, conflict):
    write_export(tmp_path, {"model.pt": b"old", "predictions.csv": b"old"}, None)
    match conflict:
        case "file":
            (tmp_path / "model.json").write_text("user's")
        case "modified":
            (tmp_path / "model.pt").write_text("user's")
        case "symlink":
            (tmp_path / "model.json").symlink_to(tmp_path / "absent")
        case "directory":
            (tmp_path / "model.json").mkdir()
        case "parent":
            (tmp_path / "tables").write_text("user's")
    before = read_files(tmp_path)
    files = dict.fromkeys(["first.txt", "model.pt", "model.json", "tables/loss.csv"], b"new")
    with pytest.raises(fedgap.InputError, match="would replace"):
        write_export(tmp_path, files, tmp_path / "predictions.csv" if conflict == "input" else None)
    assert read_files(tmp_path) == before


def test_only_unmodified_exported_files_are_deleted(tmp_path, caplog):
    directory = tmp_path / "export"
    write_export(directory, dict.fromkeys(["cells/a/loss.csv", "edited.tex"], b"old"), None)
    index = json.loads((index_path := directory / ".fedgap-export.json").read_text())
    index_path.write_text(json.dumps(index | {"../outside.txt": index["edited.tex"]}))
    for name, content in {"edited.tex": "new", "own.txt": "old", "../outside.txt": "old"}.items():
        (directory / name).write_text(content)
    write_export(directory, {"model.pt": b"new"}, None)
    names = {path.name for path in directory.iterdir()}
    assert names == {".fedgap-export.json", "edited.tex", "own.txt", "model.pt"}
    assert (tmp_path / "outside.txt").exists()
    assert "edited.tex was modified" in caplog.text


def test_interrupted_export_can_be_repeated(tmp_path):
    write_export(tmp_path, {"a": b"1", "c": b"1"}, None)
    with pytest.raises(fedgap.InputError, match="Cannot write"):  # "b" is a file by then
        write_export(tmp_path, {"a": b"2", "b": b"2", "b/d": b"2", "c": b"2"}, None)
    assert [(tmp_path / name).read_bytes() for name in "abc"] == [b"2", b"2", b"1"]
    write_export(tmp_path, {"a": b"3", "c": b"3"}, None)
    assert [(path.name, path.read_bytes()) for path in sorted(tmp_path.glob("[abc]"))] == [
        ("a", b"3"),
        ("c", b"3"),
    ]
