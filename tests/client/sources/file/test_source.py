import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedgap import InputError
from fedgap.client.sources import SampleRequest
from fedgap.client.sources.file import encoded_table, features, screening
from fedgap.client.sources.file.columns import TableColumn
from fedgap.client.sources.file.paths import locate_inputs

ROLES = {"client_column": "site", "target": "y"}


@pytest.fixture
def table():
    generator = np.random.default_rng(0)
    return {
        "site": ["Genève"] * 20 + ["Zürich"] * 40,
        "x": generator.normal(50, 10, 60).round(3).tolist(),
        "ward": generator.choice(["a", "b", "c"], 60).tolist(),
        "y": generator.normal(100, 20, 60).round(3).tolist(),
    }


def draw_datasets(source, split="train", dataset=0):
    members = np.arange(len(source.population.names))
    sizes = np.array(source.population.samples)
    return source.draw(
        SampleRequest(0, split, np.full_like(members, dataset), members, members, sizes)
    )


def collect_rows(source):
    splits = draw_datasets(source), draw_datasets(source, "held-out")
    return np.vstack([np.column_stack([item.features, item.targets]) for item in splits])


def join_notes(source):
    return " ".join(source.population.notes)


def test_formats_and_layouts_give_equal_rows(table, write_csv, open_file_source, tmp_path):
    clean = open_file_source(path=write_csv(table), **ROLES)
    assert (clean.population.names, clean.population.samples) == (("Genève", "Zürich"), (10, 20))
    pq.write_table(pa.table(table), tmp_path / "t.parquet")
    np.savez(tmp_path / "t.npz", **table)
    rows = [";".join(map(str, row)).replace(".", ",") for row in zip(*table.values(), strict=True)]
    messy = ["\ufeffExport of 2024", "", "Site ; X;WARD;y", *rows[:9], "", *rows[9:]]
    (tmp_path / "messy.txt").write_text("\r\n".join(messy), encoding="utf-8")
    (tmp_path / "bare.tsv").write_text("\n".join(rows).replace(";", "\t"), encoding="utf-8")
    write_csv({name: table[name][:20] for name in ("x", "ward", "y")}, "of.Genève.csv")
    write_csv({name.upper(): table[name][20:] for name in ("y", "ward", "x")}, "of.Zürich.csv")
    for source in (
        *(open_file_source(path=name, **ROLES) for name in ("t.parquet", "t.npz", "messy.txt")),
        open_file_source(path="bare.tsv", columns=list(table), **ROLES),
        open_file_source(path="of.*.csv", target="y"),
        open_file_source(path={"Genève": "of.Genève.csv", "Zürich": "of.Zürich.csv"}, target="y"),
    ):
        assert source.population.names == clean.population.names
        np.testing.assert_array_equal(collect_rows(source), collect_rows(clean))


def test_the_recorded_constants_restore_the_original_values(table, write_csv, open_file_source):
    source = open_file_source(path=write_csv(table), **ROLES)
    details, rows = source.population.details, collect_rows(source)
    for column, entry in ((0, details["features"][0]), (-1, details["target"])):
        restored = np.sort(rows[:, column] * entry["scale"] + entry["centre"])
        np.testing.assert_allclose(restored, sorted(table[entry["name"]]), rtol=1e-6)
        assert rows[:, column].std() == pytest.approx(1, abs=0.01)
    assert source.population.loss_unit == details["target"]["scale"] ** 2
    raw = open_file_source(path="table.csv", standardize=False, **ROLES)
    np.testing.assert_allclose(np.sort(collect_rows(raw)[:, 0]), sorted(table["x"]), rtol=1e-6)
    assert raw.population.loss_unit == 1


def test_missing_values_are_imputed_counted_and_flagged(table, write_csv, open_file_source):
    table["x"][:20], table["y"][-2:] = [0] * 20, ["?", ""]
    path = write_csv(table)
    assert "x = 0" in join_notes(open_file_source(path=path, **ROLES))
    source = open_file_source(path=path, missing={"x": 0}, standardize=False, **ROLES)
    details = source.population.details
    assert (details["features"][0]["missing"], details["dropped_rows"]) == (20, {"no target": 2})
    np.testing.assert_allclose(
        draw_datasets(source).features[:10, 0], np.mean(table["x"][20:-2]), atol=0.05
    )
    assert "x (100% in Genève, 0% in Zürich)" in join_notes(source)
    with pytest.raises(InputError, match="Genève has 0 usable rows of 20"):
        open_file_source(path=path, missing={"x": 0}, impute=False, **ROLES)
    filtered = open_file_source(path=path, missing={"x": 0}, impute=False, min_rows=2, **ROLES)
    assert filtered.population.names == ("Zürich",)


@pytest.mark.parametrize(
    ("labels", "model", "options", "classes"),
    [
        ([0, 1], "linear", {}, None),
        ([0, 1], "mlp", {}, ["0", "1"]),
        ([-1.0, 1.0], "logistic", {}, ["-1", "1"]),
        ([2, 10, 3], "logistic", {}, ["2", "3", "10"]),
        ([2, 10, 3], "mlp", {}, None),
        ([2, 10, 3], "mlp", {"text": "y"}, ["2", "3", "10"]),
        ([0, 1, 4], "mlp", {"threshold": 0}, ["y ≤ 0", "y > 0"]),
        (["ill", "well"], "logistic", {"positive": "ill"}, ["well", "ill"]),
        ([1, 2, 3], "logistic", {"positive": [1, 3]}, ["2", "1 or 3"]),
    ],
)
def test_target_type_is_inferred(
    table, write_csv, open_file_source, labels, model, options, classes
):
    table["y"] = labels * (60 // len(labels))
    source = open_file_source(model, path=write_csv(table), **ROLES, **options)
    assert source.population.details["target"].get("classes") == classes
    assert source.spec.class_count == len(classes or ())
    if classes:
        counts = np.bincount(collect_rows(source)[:, -1].astype(int)).tolist()
        assert counts == source.population.details["target"]["counts"]


def test_label_sets_and_copies_of_the_target_are_flagged(table, write_csv, open_file_source):
    table["y"] = [0, 1] * 10 + [0, 1, 2, 3] * 10
    table["copy"] = np.array(table["y"]) + np.linspace(0, 0.1, 60)
    path = write_csv(table)
    for model in ("linear", "logistic"):
        assert "Genève has no 2, 3" in join_notes(open_file_source(model, path=path, **ROLES))
    assert "copy (correlation 1.00)" in join_notes(open_file_source(path=path, **ROLES))
    plain = join_notes(
        open_file_source("logistic", path=path, threshold=0, features=["x", "ward"], **ROLES)
    )
    assert "Label sets" not in plain
    assert "Nearly the target" not in plain


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": 20}, "client Genève has 20 rows"),
        ({"features": ["x", "Y"]}, "'y' is the target"),
        ({"features": ["x", "X"]}, "listed 2 times"),
        ({"features": []}, "no column is left"),
        ({"target": "site"}, "different columns"),
        ({"client_column": None}, "say who the clients are"),
        ({"partition": "iid"}, "neither client_column"),
        ({"model": "logistic"}, "put `threshold = 103"),
        ({"threshold": 1e9}, "every row is of the class"),
        ({"target": "ward", "positive": "d"}, "has no label 'd'"),
        ({"min_rows": 100}, "every row has a client with under 100 rows"),
        ({"path": "no*.csv"}, "no file matches"),
        ({"path": ["table.csv", "./table.csv"]}, "2 times"),
        ({"path": "x" * 300}, "does not exist"),
        ({"path": "."}, "is a directory"),
    ],
)
def test_invalid_options_name_the_cause(table, write_csv, open_file_source, options, message):
    with pytest.raises(InputError, match=message):
        open_file_source(**{"path": write_csv(table)} | ROLES | options)


def test_files_must_agree_on_a_column(table, write_csv, open_file_source):
    del table["site"]
    write_csv(table, "a.csv")
    for change, message in (
        ({"x": ["high"] * 60}, r"b\.csv, line 2 .*'high' in column 'x' is not a number"),
        ({"ward": ["A", "b"] * 30}, r"a\.csv, line 5 .*'a' in column 'ward' is nearly 'A'"),
        ({"more": [1, 2] * 30}, "more"),
    ):
        write_csv(table | change, "b.csv")
        with pytest.raises(InputError, match=message):
            open_file_source(path="?.csv", target="y")
    write_csv(table | {"ward": ["1", "2"] * 30}, "a.csv")
    write_csv(table | {"ward": ["1.0", "3.0"] * 30}, "b.csv")
    source = open_file_source(path="?.csv", target="y", text="ward")
    assert source.population.details["features"][1]["categories"] == ["1", "2", "3"]


def test_client_names_omit_common_path_parts(tmp_path):
    for name in ("a/train.csv", "b/train.csv", "s2.csv", "s10.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert [item.client_name for item in locate_inputs(["*/train.csv"], tmp_path)] == ["a", "b"]
    assert [item.client_name for item in locate_inputs(["s*.csv"], tmp_path)] == ["s2", "s10"]


@pytest.mark.parametrize(
    "options", [ROLES, {"target": "y", "partition": "dirichlet", "clients": 3}]
)
def test_a_group_is_never_split(table, write_csv, open_file_source, options):
    table["x"] = table["person"] = np.repeat(np.arange(24), [1, 2, 3, 4] * 6)
    source = open_file_source(
        path=write_csv(table), features="x", group_column="person", standardize=False, **options
    )
    for dataset in range(5):
        sets = [
            people
            for data in (draw_datasets(source, split, dataset) for split in ("train", "held-out"))
            for people in np.split(data.features[:, 0], data.offsets[1:-1])
        ]
        assert sum(len(set(people)) for people in sets) == 24
        assert sorted(np.concatenate(sets)) == table["person"].tolist()


def test_dirichlet_partition_skews_targets_and_iid_does_not(write_csv, open_file_source):
    path = write_csv({"x": np.arange(2000) % 7, "y": np.arange(2000)})

    def compute_target_spread(**options):
        data = draw_datasets(open_file_source(clients=10, path=path, target="y", **options))
        return data.targets.reshape(10, -1).mean(axis=1).std()

    assert (
        compute_target_spread(partition="iid")
        < 0.2
        < 0.5
        < compute_target_spread(partition="dirichlet", concentration=0.1)
    )


def test_a_file_is_read_once_until_it_changes(table, write_csv, open_file_source, monkeypatch):
    reads, read = [], encoded_table.ConcatenatedTable
    monkeypatch.setattr(
        encoded_table, "ConcatenatedTable", lambda *a, **k: reads.append(a) or read(*a, **k)
    )
    write_csv(table)
    first = open_file_source(path="table.csv", **ROLES).population.inputs
    open_file_source(path="table.csv", samples=5, clients=1, **ROLES)
    assert (len(reads), list(first)) == (1, ["table.csv"])
    write_csv(table | {"x": range(60)})
    assert open_file_source(path="table.csv", **ROLES).population.inputs != first


def test_population_metadata_discloses_no_single_value(table, write_csv, open_file_source):
    table["ward"][3], table["y"] = "Dr Lovelace", ["yes", "no"] * 29 + ["no", "unheard-of"]
    table["lonely"] = [12345.678] + [""] * 59
    source = open_file_source("logistic", path=write_csv(table), **ROLES)
    metadata = json.dumps(source.population.model_dump())
    assert not [secret for secret in ("Lovelace", "unheard", "1234") if secret in metadata]
    assert "ward (1)" in join_notes(source)
    assert "lonely" in join_notes(source)


@given(st.lists(st.integers(-1, 4), min_size=1, max_size=60), st.booleans())
def test_common_categories_stay_distinct_and_missing_ones_are_average(codes, is_centered):
    codes = np.array(codes)
    inputs = features.encode_feature(
        TableColumn("c", codes, tuple("abcde")), is_centered, True
    ).values
    common = [code for code in range(5) if (codes == code).sum() >= features.MIN_GROUP_ROWS]
    assert len({inputs[codes == code][0].tobytes() for code in common}) == len(common)
    if (codes < 0).any() and (codes >= 0).any():
        np.testing.assert_allclose(inputs[codes < 0][0], inputs[codes >= 0].mean(axis=0), atol=1e-4)


def test_only_outliers_are_flagged_as_missing_codes():
    def find_codes(*parts):
        return screening.find_missing_codes(TableColumn("x", np.concatenate(parts, dtype=float)))

    generator = np.random.default_rng(0)
    assert find_codes(generator.normal(240, 40, 500), [0, 0, -9]) == [-9, 0]
    assert find_codes(generator.integers(1, 4, 500), [99]) == [99]
    for measurements in (
        generator.poisson(6, 500),
        generator.integers(0, 100, 500),
        [0, 3, 6, 7] * 50,
    ):
        assert find_codes(measurements) == []
