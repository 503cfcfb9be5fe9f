"""A data frame's index is a feature only if the study names it."""

import numpy as np
import pandas as pd
import pytest

ROWS = np.random.default_rng(0).normal(size=(60, 3))
FRAME = pd.DataFrame(ROWS, columns=["a", "b", "y"]).assign(site=np.arange(60) % 2).sort_values("y")
NAMED = FRAME.rename_axis("visit")


def get_feature_names(source):
    return [feature["name"] for feature in source.population.details["features"]]


@pytest.mark.parametrize(
    ("name", "frame"),
    [
        ("t.parquet", FRAME),
        ("t.parquet", NAMED),
        ("t.parquet", NAMED.set_index("site", append=True)),
        ("t.parquet", FRAME.reset_index(drop=True)),
        ("t.csv", FRAME),
        ("t.csv", FRAME.reset_index(names="Unnamed: 0")),
    ],
    ids=["unnamed", "named", "with the client", "range", "csv", "csv saved twice"],
)
def test_index_is_not_a_feature(open_file_source, tmp_path, name, frame):
    (frame.to_csv if name == "t.csv" else frame.to_parquet)(tmp_path / name)
    source = open_file_source(path=name, client_column="site", target="y")
    assert get_feature_names(source) == ["a", "b"]
    assert source.population.names == ("0", "1")


def test_the_study_can_name_the_index_as_a_feature(open_file_source, tmp_path):
    NAMED.to_parquet(tmp_path / "t.parquet")
    source = open_file_source(
        path="t.parquet", client_column="site", target="y", features=["a", "visit"]
    )
    assert get_feature_names(source) == ["a", "visit"]
