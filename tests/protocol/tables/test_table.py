"""Column lookup, type inference, and the binary formats."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from numpy.testing import assert_array_equal

from fedgap.protocol.errors import InputError
from fedgap.protocol.tables import read_table


def read_column(table, name):
    return table.read_numbers(name) if table.is_numeric(name) else table.read_categories(name)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text(
        "id,region,Body Mass,gene,x,x\n007,NA,-99,AA,1,1\n7,EU,61.5,Aa,2,2\n10,EU,-,AA,3,3\n"
    )
    return path


def test_lookup_ignores_case_and_spaces_and_suggests_names(path):
    table = read_table(path)
    assert table.resolve_name(" bodymass") == "Body Mass"
    with pytest.raises(InputError, match="Did you mean 'Body Mass'"):
        table.resolve_name("body_mas")
    with pytest.raises(InputError, match="2 columns named 'x'"):
        table.read_numbers("x")
    with pytest.raises(InputError, match="no column 'regoin'"):
        read_table(path, missing={"regoin": 0})


def test_labels_keep_their_spelling(path):
    table = read_table(path)
    assert table.read_labels("id").values == ("007", "7", "10")
    assert table.read_labels("region").codes.tolist() == [-1, 0, 0]
    assert read_table(path, text=["region"]).read_labels("region").values == ("EU", "NA")
    assert read_table(path, missing=10).read_labels("id").codes.tolist() == [0, 1, 2]
    assert read_table(path, missing={"id": 10}).read_labels("id").codes.tolist() == [0, 1, -1]
    assert read_column(table, "region").codes.tolist() == [-1, 0, 0]


@pytest.mark.parametrize("missing", [[-99.0, "-"], {"*": "-", "body mass": "-99"}])
def test_codes_for_missing_values(path, missing):
    table = read_table(path, missing=missing)
    assert_array_equal(read_column(table, "Body Mass"), [np.nan, 61.5, np.nan])
    assert table.read_categories("Body Mass").codes.tolist() == [-1, 0, -1]


def test_nearly_equal_categories_require_the_text_option(path):
    with pytest.raises(InputError, match="line 3: 'Aa' in column 'gene' is nearly 'AA'"):
        read_column(read_table(path), "gene")
    table = read_table(path, text=["gene", "id"])
    assert read_column(table, "gene").values == ("AA", "Aa")
    assert not table.is_numeric("id")


def test_parquet(tmp_path):
    columns = {
        "site": pa.array(["b", "a", "b"]).dictionary_encode(),
        "count": [1, None, 3],
        "dose": pa.array([0.5, -99.9, float("nan")], pa.float32()),
        "sick": [True, False, None],
        "tags": [[1], [], [2]],
    }
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "t.parquet")
    table = read_table(tmp_path / "t.parquet", missing=-99.9)
    assert table.read_labels("site").codes.tolist() == [1, 0, 1]
    assert_array_equal(read_column(table, "count"), [1, np.nan, 3])
    assert_array_equal(read_column(table, "dose"), [0.5, np.nan, np.nan])
    assert read_column(table, "sick").codes.tolist() == [1, 0, -1]
    assert table.read_labels("count").codes.tolist() == [0, -1, 1]
    with pytest.raises(InputError, match="not numbers or text"):
        read_column(table, "tags")


def test_numpy_files(tmp_path):
    x = np.arange(12).reshape(3, 2, 2)
    np.save(tmp_path / "x.npy", x.astype(">f2"))
    table = read_table(tmp_path / "x.npy")
    assert_array_equal(np.transpose([*map(table.read_numbers, table.names)]), x.reshape(3, 4))
    np.savez(tmp_path / "t.npz", x=x[:, 0], client=np.array(["é", "a", "é"]), seed=3)
    table = read_table(tmp_path / "t.npz")
    assert table.names == ("x[0]", "x[1]", "client")
    assert table.read_labels("client").values == ("a", "é")
    with pytest.raises(InputError, match="equally many rows"):
        read_table({"x": x, "y": np.arange(2)})
    with pytest.raises(InputError, match=r"row 1 .*'inf'"):
        read_table(np.array([0, np.inf])).read_numbers("column 1")


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_pickles_are_never_loaded(tmp_path, save):
    save(tmp_path / "objects", np.array([{}, []], object))
    with pytest.raises(InputError, match=r"Python objects|Object arrays"):
        read_table(next(tmp_path.iterdir()))


@pytest.mark.parametrize("name", ["t.npy", "t.npz", "t.parquet", "t.xlsx", "t.csv.gz"])
@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 cut short", None])
def test_a_damaged_or_absent_file_is_named(tmp_path, name, content):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        read_table(tmp_path / name)
