import tomllib

import pyarrow as pa
import pyarrow.csv
import pytest

import fedgap


@pytest.fixture
def save_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save_table(columns, name="table.csv"):
        pyarrow.csv.write_csv(pa.table(columns), tmp_path / name)
        return name

    return save_table


@pytest.fixture
def init_study(save_table):
    """init_study(columns, **settings): the parsed study that `init` writes for the target y."""
    return lambda columns, **settings: tomllib.loads(
        fedgap.init(save_table(columns), target="y", **settings).read_text(encoding="utf-8")
    )
