"""A run directory never mixes the blocks of two studies, two inputs or two versions."""

import json
import os
import shutil

import pytest

import fedgap
from fedgap.protocol.errors import DamageError
from fedgap.protocol.log import block_checksums
from fedgap.protocol.log.manifest import Manifest

BLOCK = "cells/0000/00000004-00000008"


def read_contents(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.mark.usefixtures("skip_report")
def test_other_library_versions_can_analyze_but_not_extend_a_run(
    run_study, make_small_study, tmp_path
):
    before = run_study(make_small_study(), out=(out := tmp_path / "out"))
    manifest = Manifest.read(out)
    versions = manifest.versions | {"numpy": "1.99.0"}
    manifest.model_copy(update={"versions": versions}).write(out)
    assert run_study(make_small_study(), out=out) == before
    assert (
        run_study(
            make_small_study({"analysis.lambda": 3}), out=out
        ).run.manifest.study.analysis.lambda_
        == 3
    )
    assert Manifest.read(out).versions == versions

    for settings in ({"replicates.datasets": 16}, {}):
        files = read_contents(out)
        with pytest.raises(fedgap.InputError, match=r"numpy was 1\.99\.0 and is now"):
            run_study(make_small_study(settings), out=out)
        assert read_contents(out) == files
        (out / BLOCK / block_checksums.RISKS_FILE).write_text("damaged")


def test_source_edit_prevents_extension_unless_it_is_in_the_analyzer(source_copy, run_command):
    study = 'data.source = "finite"\ndata.probabilities = [[0.5, 0.5]]\nmodel.kind = "table"\n'
    study += 'model.losses = [[0, 1], [1, 0]]\nclient.algorithm = "gibbs"\nrounds = 1\n'
    study += 'server.algorithm = "plurality"\nreplicates.block = 4'
    (source_copy / "s.toml").write_text(study)

    def run(datasets, edited):
        with (source_copy / edited).open("a") as file:
            file.write("# pulled\n")
        options = ["--runtime", "local", "--set", f"replicates.datasets={datasets}"]
        environment = os.environ | {"PYTHONPATH": str(source_copy.parent)}
        return run_command("run", source_copy / "s.toml", *options, env=environment)

    assert run(4, "analyzer/io/logs.py").returncode == 0
    assert run(8, "analyzer/io/logs.py").returncode == 0
    rejected = run(12, "server/rounds.py")
    assert rejected.returncode == 2
    assert "the checksum of fedgap's source was" in rejected.stderr
    assert run(8, "server/rounds.py").returncode == 0


def test_format_1_directory_is_analyzed_but_not_extended(run_study, tmp_path, request):
    fixtures = request.config.rootpath / "tests/fixtures"
    out = shutil.copytree(fixtures / "format-1/votes", tmp_path / "out")
    written, files = json.loads((out / "manifest.json").read_text()), read_contents(out)
    settings = {"replicates.datasets": 16, "replicates.runs": 4, "replicates.block": 16}
    with pytest.raises(fedgap.InputError, match=r"fedgap 0\.1\.0 wrote it, in log format 1"):
        run_study(fixtures / "vote.toml", settings | {"replicates.datasets": 32}, out)
    assert read_contents(out) == files
    assert run_study(fixtures / "vote.toml", settings, out)["cells"][0]["federations"] == 64
    assert read_contents(out).items() >= files.items()
    run_study(fixtures / "vote.toml", settings | {"analysis.alpha": 2}, out)
    amended = json.loads((out / "manifest.json").read_text())
    assert amended["study"]["analysis"]["alpha"] == 2
    assert all(amended[key] == written[key] for key in ("format", "versions", "cells"))


@pytest.mark.parametrize("other", ["setting", "data"])
@pytest.mark.usefixtures("skip_report")
def test_block_of_another_run_is_detected_and_rerun(run_study, make_small_study, tmp_path, other):
    table, rows = tmp_path / "t.csv", "".join(f"{n % 3},{n % 7},{n % 5}\n" for n in range(30))
    study = make_small_study(
        {"data": {"source": "file", "path": str(table), "client_column": "c", "target": "y"}}
        | {"uplink": {}, "downlink": {}}
    )
    table.write_text("c,x,y\n" + (rows.replace("6", "8") if other == "data" else rows))
    foreign = run_study(study, {"client.lr": 0.04} if other == "setting" else {}).run.directory
    table.write_text("c,x,y\n" + rows)
    expected = run_study(study, out=(out := tmp_path / "out"))
    shutil.copytree(foreign / BLOCK, out / BLOCK, dirs_exist_ok=True)
    for read in (fedgap.verify, fedgap.analyze):
        with pytest.raises(DamageError, match=rf"{BLOCK}.*comes from another run"):
            read(out)
    assert run_study(study, out=out) == expected


def test_checksums_cover_additional_tables(analyze_study, make_small_study):
    (log,) = (analysis := analyze_study(make_small_study())).run.cells
    block, block_directory = next(iter(log.blocks.items()))
    (block_directory / "more.parquet").write_text("rows")
    block_checksums.write_checksums(block_directory, log.cell, block)
    assert "intact" in fedgap.verify(analysis.run.directory)
    (block_directory / "more.parquet").unlink()
    with pytest.raises(DamageError, match=r"more\.parquet is missing"):
        fedgap.verify(analysis.run.directory)
