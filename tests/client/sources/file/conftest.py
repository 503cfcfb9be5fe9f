import csv

import pytest

from fedgap.client.sources import open_source
from fedgap.protocol.config.study import Study


@pytest.fixture
def write_csv(tmp_path):
    """write_csv(columns, name): the path of a CSV file with these columns."""

    def write_csv(columns, name="table.csv"):
        path = tmp_path / name
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
        return str(path)

    return write_csv


@pytest.fixture
def open_file_source(tmp_path):
    """open_file_source(model, clients, **keys of [data]): the source."""

    def open_file_source(model="linear", clients=None, **data):
        study = Study(clients=clients, data={"source": "file"} | data, model={"kind": model})
        return open_source(study, tmp_path)

    return open_file_source
