"""One table gives one result, in any file format or in-memory form."""

import base64
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import fedgap
from fedgap import InputError
from fedgap.experiments.planning.plan import make_plan
from fedgap.protocol.config import objects

ROLES = {"client_column": "site", "target": "cost"}


@pytest.fixture
def frame():
    generator = np.random.default_rng(0)
    columns = {
        "site": ["Zürich", "Málaga"] * 30,
        "income": generator.integers(900, 90_000, 60),
        "rate": generator.integers(1000, size=60) / 1000,
        "children": generator.choice(["0", "1", "2", "3+"], 60),
        "cost": generator.normal(5000, 500, 60).round(2),
    }
    return pd.DataFrame(columns)


def read_content(source):
    pool = source.load_pool()
    return source.population.names, pool.features.tobytes(), pool.targets.tobytes()


def create_study(path):
    data = {"source": "file", "path": path} | ROLES
    return {"rounds": 2, "replicates": {"datasets": 4}, "data": data, "model": {"kind": "linear"}}


def test_every_form_gives_the_same_rows(frame, open_file_source, tmp_path):
    frame.to_csv(tmp_path / "plain.csv", index=False)
    frame.to_excel(tmp_path / "t.xlsx")
    frame.to_csv(tmp_path / "cp1252.csv", sep=";", decimal=",", encoding="cp1252")
    frame.to_csv(tmp_path / "utf16.txt", sep="\t", encoding="utf-16")
    frame.assign(rate=frame.rate.map("{:.1%}".format)).to_csv(tmp_path / "percent.csv")
    frame.assign(income=frame.income.map("${:,}".format)).to_csv(tmp_path / "dollars.csv")
    plain = open_file_source(path="plain.csv", **ROLES)
    assert plain.population.details["features"][2]["categories"] == ["0", "1", "2", "3+"]
    mixed = frame.assign(children=[int(c) if c.isdigit() else c for c in frame.children])
    for path in (
        *tmp_path.iterdir(),
        frame,
        mixed.astype({"income": "Int64", "rate": object}).set_index("site"),
        frame.astype({"site": "category"}).set_axis(np.arange(60)[::-1] ** 2),
        pl.from_pandas(frame).cast({"site": pl.Categorical}),
        pa.Table.from_pandas(frame),
        frame.to_records(index=False),
        {name: column.to_numpy() for name, column in frame.items()},
        [frame[:7], pl.from_pandas(frame[7:])],
    ):
        assert read_content(open_file_source(path=path, **ROLES)) == read_content(plain)
    assert read_content(
        open_file_source(path=frame.to_numpy(), columns=[*frame], **ROLES)
    ) == read_content(plain)


def test_one_frame_per_client(frame, open_file_source):
    parts = {site: rows.drop(columns="site") for site, rows in frame.groupby("site")}
    assert open_file_source(path=parts, target="cost").population.names == ("Málaga", "Zürich")
    assert open_file_source(path=[*parts.values()], target="cost").population.names == ("0", "1")


def test_a_frames_categories_are_never_quantities(frame, open_file_source):
    frame["ward"] = pd.Categorical([10, 20, 90] * 20)
    for path in (frame, pa.Table.from_pandas(frame)):
        (ward,) = open_file_source(path=path, features="ward", **ROLES).population.details[
            "features"
        ]
        assert ward["categories"] == ["10", "20", "90"]


def test_an_arrays_masked_values_are_missing(frame, open_file_source):
    array = np.ma.masked_greater(frame[["income", "cost"]].to_numpy(), 45_000)
    source = open_file_source(path=array, target="column 2", partition="iid", clients=2)
    assert source.population.details["features"][0]["missing"] == (frame.income > 45_000).sum()


def test_rows_without_a_client_are_dropped_and_client_codes_are_categories(frame, open_file_source):
    frame["site"] = ["NA", "", "?"] + ["99", "007", "7"] * 19
    source = open_file_source(path=frame, features=["site", "rate"], missing=99, **ROLES)
    assert source.population.names == ("007", "7", "99")
    assert source.population.details["dropped_rows"] == {"no client": 3}
    assert source.population.details["features"][0]["categories"] == ["007", "7", "99"]


def test_min_rows_drops_a_client_with_one_group(frame, open_file_source):
    frame["person"] = np.where(frame.site == "Zürich", np.arange(60) // 4, 0)
    source = open_file_source(path=frame, group_column="person", min_rows=2, **ROLES)
    assert source.population.names == ("Zürich",)
    assert source.population.details["dropped_rows"] == {"a client with one group": 30}


def test_too_many_categories_are_rejected_before_encoding(open_file_source, monkeypatch):
    monkeypatch.setattr("fedgap.protocol.tables.formats.MAX_TABLE_BYTES", 4e7)
    words = np.random.default_rng(0).integers(100, size=(1000, 120)).astype(str)
    table = pd.DataFrame(np.char.add("c", words)).assign(site=[0, 1] * 500, cost=range(1000))
    tracemalloc.start()
    with pytest.raises(InputError, match=r"1,000 rows of 11,\d+ inputs .* past the limit"):
        open_file_source(path=table, **ROLES)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e7


def test_a_frame_is_named_by_its_values(frame):
    def get_table_name(table):
        return make_plan(create_study(table)).manifest.study.data.options["path"]

    assert get_table_name(frame) == get_table_name(pickle.loads(pickle.dumps(frame)))
    assert get_table_name(frame) == get_table_name(pd.concat([frame[:9], frame[9:]]))
    before = get_table_name(frame)
    frame.loc[3, "cost"] += 1
    assert get_table_name(frame) != before
    with pytest.raises(InputError, match="Give it again"):
        make_plan(create_study("memory:" + "0" * 16))


def test_frame_matches_its_file_and_is_not_stored_in_the_run_directory(frame, tmp_path):
    frame.to_parquet(tmp_path / "t.parquet")
    saved = fedgap.run(
        create_study(tmp_path / "t.parquet"), tmp_path / "saved", "local", quiet=True
    )
    in_memory = fedgap.run(create_study(frame), tmp_path / "given", "local", quiet=True)
    assert in_memory["cells"][0]["digest"] == saved["cells"][0]["digest"]
    assert not find_frame_copies(tmp_path / "given", frame)


def find_frame_copies(directory, frame):
    """Return the files in `directory` that contain `frame`, as bytes or as a plan's base64."""
    content = objects.get_object_bytes(objects.register_object("path", frame))
    forms = content, base64.b64encode(content)
    files = filter(Path.is_file, directory.rglob("*"))
    return [path for path in files if any(form in path.read_bytes() for form in forms)]


PROGRAM = """
import sys, pickle, fedgap
with open(sys.argv[1], "rb") as file:
    print(fedgap.run(pickle.load(file), *sys.argv[2:], 2, quiet=True)["cells"][0]["digest"])
"""


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["local", "flower", "ray"])
def test_workers_receive_the_frame_and_the_run_resumes(frame, tmp_path, namespace, runtime):
    (tmp_path / "study").write_bytes(pickle.dumps(create_study(frame)))
    namespace.environment["TMPDIR"] = str(namespace.home)
    output = namespace.run("python", "-c", PROGRAM, tmp_path / "study", tmp_path / "run", runtime)
    assert not find_frame_copies(tmp_path / "run", frame) + find_frame_copies(namespace.home, frame)
    options = {"runtime": "local", "quiet": True}
    assert (
        fedgap.run(create_study(frame), tmp_path / "fresh", **options)["cells"][0]["digest"]
        in output
    )
    options["settings"] = {"replicates.datasets": 8}
    resumed, fresh = (
        fedgap.run(create_study(frame), tmp_path / out, **options) for out in ("run", "longer")
    )
    assert resumed["cells"][0]["digest"] == fresh["cells"][0]["digest"]
    with pytest.raises(InputError, match=r"holds another run: data\.path"):
        fedgap.run(create_study(frame[1:]), tmp_path / "run", **options)
