"""Held-out rows leak neither into the scaler's statistics, nor into the model as duplicates."""

import numpy as np
import pytest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline

from fedgap.client.sources.file.duplicates import find_duplicate_rows
from fedgap.protocol.log.row_tables import RowScoreKey


def create_study(path, **data):
    data = {"source": "file", "path": path, "client_column": "site", "target": "y"} | data
    return {"replicates": {"datasets": 16}, "data": data, "model": {"kind": "linear"}}


def read_row_scores(analysis):
    """Return [dataset, row] the training mask and the margins."""
    (log,) = analysis.run.cells
    client_scores = log.row_scores[RowScoreKey(log.cell.preamble.rounds, "final")].values()
    return (
        np.hstack([getattr(scores, key) for scores in client_scores])
        for key in ("trained", "margin")
    )


@pytest.fixture
def skewed_table():
    generator = np.random.default_rng(0)
    a, b = generator.lognormal(0, 1.5, (2, 40))
    table = {
        "site": np.repeat([0, 1], 20),
        "a": a,
        "b": b,
        "ward": generator.choice(list("xyz"), 40),
    }
    return table | {"y": np.log(a) + generator.lognormal(size=40)}


@pytest.mark.parametrize("standardize", [True, False])
def test_a_model_does_not_depend_on_the_rows_that_it_left_out(
    write_csv, analyze_study, skewed_table, standardize
):
    skewed_table["b"][[3, 30, 31]] = np.nan
    settings = {"client.lr": 0.05 if standardize else 1e-6, "data.standardize": standardize}
    trained, before = read_row_scores(
        analyze_study(create_study(write_csv(skewed_table)), settings)
    )
    for column in "aby":
        skewed_table[column][0] *= 30
    _, after = read_row_scores(analyze_study(create_study(write_csv(skewed_table)), settings))
    changes = np.abs(after - before)[:, 1:].max(axis=1)
    assert changes[~trained[:, 0]].max() < 2e-3 < changes[trained[:, 0]].min()


def test_fit_matches_scikit_learn_on_the_training_rows(write_csv, analyze_study, skewed_table):
    skewed_table["b"][[3, 30, 31]] = np.nan
    settings = {"server.algorithm": "pooled", "client.steps": 100, "client.lr": 0.3}
    trained, margins = read_row_scores(
        analyze_study(create_study(write_csv(skewed_table), features=["a", "b"]), settings)
    )
    x, y = np.column_stack([skewed_table["a"], skewed_table["b"]]), skewed_table["y"]
    for rows, residuals in zip(trained, margins, strict=True):
        fitted = make_pipeline(SimpleImputer(), LinearRegression()).fit(x[rows], y[rows])
        np.testing.assert_allclose(residuals, fitted.predict(x) - y, 1e-3, 1e-3)


def test_duplicate_rows_do_not_make_random_labels_predictable(write_csv, analyze_study):
    generator = np.random.default_rng(0)
    order = generator.permutation(np.arange(450) % 150)
    table = {f"x{index}": generator.normal(size=150).round(3)[order] for index in range(20)}
    path = write_csv(table | {"site": order % 3, "y": generator.integers(2, size=150)[order]})
    settings = {"model.kind": "mlp", "client.lr": 0.5, "client.steps": 10}
    grouped, ungrouped = (
        analyze_study(create_study(path, group_copies=is_grouped), settings)["cells"][0]
        for is_grouped in (True, False)
    )
    auc = grouped["binary"]["held_out"]["mean"]["auc"]
    assert auc["low"] < 0.5 < auc["high"] < ungrouped["binary"]["held_out"]["mean"]["auc"]["low"]
    assert any("300 rows are copies" in note for note in grouped["notes"])


def test_chance_duplicates_are_not_grouped():
    generator = np.random.default_rng(0)
    kinds = generator.random((4, 30)) < 0.5
    doses = generator.integers(10, size=(3000, 1))
    tables = {
        "few values": generator.integers(3, size=(3000, 5)),
        "many values": generator.integers(60, size=(3000, 3)),
        "dependent symptoms": kinds[generator.integers(4, size=3000)]
        ^ (generator.random((3000, 30)) < 0.02),
        "a dose and its logarithm": np.hstack([doses, np.log1p(doses)]),
        "mostly zeros": generator.normal(size=(3000, 6)) * (generator.random((3000, 1)) < 0.5),
    }
    for name, features in tables.items():
        labels = generator.integers(2, size=3000).astype(np.float32)
        assert find_duplicate_rows(features.astype(np.float32), labels) is None, name
