"""Memorization metrics, against known answers."""

import csv

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from torch import nn

import fedgap
from fedgap.analyzer.report import sheets
from fedgap.analyzer.sections.memorization import information
from fedgap.analyzer.sections.memorization.folds import RowMoments

LEAST_SQUARES = {
    "clients": 4,
    "rounds": 30,
    "replicates": {"datasets": 256},
    "data": {"source": "linear", "pool": 100},
    "model": {"kind": "linear", "bias": False},
    "client": {"steps": 5, "lr": 0.2},
    "server": {"algorithm": "pooled"},
}


def build_convnet(outputs):
    layers = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 36, outputs)
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *layers)


def read_row_table(analysis):
    content = dict(sheets.render_files(analysis.result))["rows.csv"]
    return list(csv.DictReader(content.decode("utf-8-sig").splitlines()))


def is_in_interval(estimate, expected):
    return estimate["low"] <= expected <= estimate["high"]


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    return fedgap.run("digits", tmp_path_factory.mktemp("digits"), "local", 1, quiet=True)


def test_digits_matches_independent_implementation(digits):
    (cell,) = digits["cells"]
    expected_values = {"gap": 0.115, "membership_bits": 6.2, "effective_parameters": 100}
    expected_values |= {"top_tenth_share": 0.75, "attack_auc": 0.623}
    assert [
        key
        for key, expected in expected_values.items()
        if not is_in_interval(cell["why"][key], expected)
    ] == []
    assert 1 < cell["why"]["error_gap_bound"]["value"] / cell["mean"]["error_gap"]["value"] < 1.35
    assert cell["why"]["error_gap_bound_floor"]["high"] < cell["mean"]["error_gap"]["low"] / 2
    assert cell["why"]["uplink"]["membership_bits"]["low"] > cell["why"]["membership_bits"]["high"]
    assert "left out" not in str(digits)
    summary = str(digits).strip().splitlines()[-1]
    for phrase in (
        "Of the 96,400 bits",
        "A tenth of the rows",
        "do not differ by more than chance",
    ):
        assert phrase in summary
        assert phrase in digits.report.read_text()


def test_row_metrics_sum_to_client_metrics(digits):
    (cell,), rows = digits["cells"], read_row_table(digits)
    assert sorted(int(row["row"]) for row in rows) == list(range(1797))
    labels = load_digits().target
    assert all(int(row["class"]) == labels[int(row["row"])] for row in rows)
    for client in cell["clients"]:
        client_rows = [row for row in rows if row["client"] == client["name"]]
        assert np.mean([float(r["gap"]) for r in client_rows]) == pytest.approx(
            client["gap"]["value"], 1e-5
        )
        bits = sum(float(row["membership_bits"]) for row in client_rows)
        assert bits == pytest.approx(client["why"]["membership_bits"]["value"])
        narrow = client["over_replicates"]["gap"]
        assert client["gap"]["low"] < narrow["low"] < narrow["high"] < client["gap"]["high"]
    total = sum(client["why"]["effective_parameters"]["value"] for client in cell["clients"])
    assert total == pytest.approx(cell["why"]["effective_parameters"]["value"])
    eights = np.mean([float(row["gap"]) for row in rows if row["class"] == "8"])
    assert eights == pytest.approx(cell["why"]["gap_by_class"]["8"]["value"])
    curve = [
        (0, 0),
        *((p["false_positive_rate"], p["true_positive_rate"]["value"]) for p in cell["why"]["roc"]),
        (1, 1),
    ]
    area = np.trapezoid(*np.transpose(curve)[::-1])
    assert area == pytest.approx(cell["why"]["attack_auc"]["value"], abs=0.005)


def test_row_distribution_matches_rows_csv(digits, run_command):
    rows = read_row_table(digits)
    worst = max(rows, key=lambda row: float(row["gap"]))
    distribution = fedgap.MetaAlgorithm.open(digits.run_directory, worst["client"]).on_row(
        int(worst["row"])
    )
    assert (len(distribution.inside), len(distribution.outside)) == (
        int(worst["times_in"]),
        int(worst["times_out"]),
    )
    assert np.logaddexp(0, -distribution.outside).mean() == pytest.approx(
        float(worst["loss_out"]), 1e-4
    )
    assert distribution.mutual_information.value > 0.2
    assert "infinite" in distribution.lautum_information.reason

    mild = min(rows, key=lambda row: abs(float(row["membership_bits"]) - 0.01))
    distribution = fedgap.MetaAlgorithm.open(digits.run_directory, mild["client"]).on_row(
        int(mild["row"])
    )
    assert distribution.mutual_information.high < 0.2
    assert distribution.lautum_information.is_known
    assert distribution.j.is_known
    assert (
        f"row {worst['row']} of client {worst['client']}"
        in run_command("show", digits.run_directory, "--row", worst["row"]).stdout
    )
    assert (
        "not among the scored rows"
        in run_command("show", digits.run_directory, "--row", 1797).stderr
    )


@pytest.mark.parametrize("parameters", [1, 5, 20])
def test_least_squares_effective_parameters_equal_dimension(analyze_study, parameters):
    why = analyze_study(LEAST_SQUARES, {"data.dimension": parameters, "replicates.datasets": 2048})[
        "cells"
    ][0]["why"]
    print(why["effective_parameters"])
    assert why["effective_parameters"]["value"] == pytest.approx(parameters, rel=0.1)


def test_untrained_model_has_no_membership_information(analyze_study):
    analysis = analyze_study("digits", {"client.lr": 0, "rounds": 2})
    why = analysis["cells"][0]["why"]
    for metrics in why, why["uplink"]:
        assert is_in_interval(metrics["membership_bits"], 0)
        assert metrics["membership_bits"]["high"] < 0.2
        assert is_in_interval(metrics["effective_parameters"], 0)
        assert is_in_interval(metrics["attack_auc"], 0.5)
        assert metrics["top_tenth_share"]["value"] is None
    assert "no clear trace" in str(analysis)
    assert "A tenth" not in str(analysis)


@pytest.mark.parametrize(
    "model",
    [
        {"kind": "mlp", "hidden": [32]},
        pytest.param({"kind": f"{__name__}:build_convnet"}, marks=pytest.mark.slow),
    ],
)
def test_row_gaps_detect_flipped_labels(analyze_study, tmp_path, model):
    (pixels, labels), generator = load_digits(return_X_y=True), np.random.default_rng(0)
    flipped = generator.random(len(labels)) < 0.05
    labels = (labels + flipped * generator.integers(1, 10, len(labels))) % 10
    np.savez(tmp_path / "t.npz", x=pixels / 16, y=labels)
    data = {"source": "file", "path": str(tmp_path / "t.npz"), "target": "y", "partition": "iid"}
    data |= {"task": "classification", "standardize": False, "samples": 40}
    rows = read_row_table(
        analyze_study("digits", {"data": data, "model": model, "uplink": {}, "downlink": {}})
    )
    auc = roc_auc_score([flipped[int(r["row"])] for r in rows], [float(r["gap"]) for r in rows])
    print(auc)
    assert auc >= 0.98


@pytest.mark.parametrize(
    ("datasets", "train_fraction", "skew"), [(16, 0.5, 0.1), (16, 0.25, 1), (64, 0.1, 1)]
)
def test_membership_bits_are_unbiased_with_few_datasets(datasets, train_fraction, skew):
    generator, folds = np.random.default_rng(0), np.arange(datasets) % 8
    margins = generator.lognormal(0, skew, (datasets, 40_000))
    trained = generator.random(margins.shape) < train_fraction
    with np.errstate(all="ignore"):
        moments = (
            RowMoments.from_values(margins, membership, folds)
            for membership in (trained, np.roll(trained, 1, 0))
        )
        bits = information.estimate_debiased_information(*moments, train_fraction)[1][0]
    assert abs(np.nanmean(bits)) < 3 * stats.sem(bits, nan_policy="omit")


def test_uplink_model_matches_local_training(analyze_study):
    """One step at a rate of ½ takes a client to its own mean, whatever the server then does."""
    study = {
        "clients": 4,
        "rounds": 12,
        "replicates": {"datasets": 512},
        "data": {"source": "gaussian", "dimension": 3, "pool": 20},
        "model": {"kind": "mean"},
        "client": {"steps": 1, "lr": 0.5},
        "server": {"participation": 0.5},
    }
    local_only = analyze_study(study, {"server": {"algorithm": "none"}})["cells"][0]["why"]
    why = analyze_study(study)["cells"][0]["why"]
    assert why["uplink"]["gap"]["value"] == pytest.approx(local_only["gap"]["value"], rel=1e-2)
    assert why["gap"]["high"] < local_only["gap"]["low"]
    assert "uplink" not in local_only


def test_row_limit_subsamples_and_preserves_estimates(analyze_study):
    settings = {"data.pool": 400, "server.algorithm": "fedavg", "rounds": 8}
    full, capped = (
        analyze_study(LEAST_SQUARES, settings | {"log.rows": max_rows}) for max_rows in (1600, 400)
    )
    assert (len(read_row_table(full)), len(read_row_table(capped))) == (1600, 400)
    scores = pq.read_table(next(capped.run_directory.glob("**/scores.parquet")))
    assert {len(losses) for losses in scores["loss"]} == {100}
    (full_cell,), (capped_cell,) = full["cells"], capped["cells"]
    assert full_cell["digest"] == capped_cell["digest"]
    assert is_in_interval(
        capped_cell["why"]["effective_parameters"],
        full_cell["why"]["effective_parameters"]["value"],
    )
    widths = [
        cell["mean"]["test_risk"]["high"] - cell["mean"]["test_risk"]["low"]
        for cell in (full_cell, capped_cell)
    ]
    assert is_in_interval(capped_cell["mean"]["gap"], full_cell["mean"]["gap"]["value"])
    assert widths[1] == pytest.approx(widths[0], rel=0.3)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"data": {"source": "linear"}}, "data.pool"),
        ({"log.rows": 0}, "log.rows"),
        ({}, "at least 16 datasets"),
    ],
)
def test_missing_metrics_have_a_reason(analyze_study, settings, reason):
    (cell,) = analyze_study(LEAST_SQUARES, settings | {"replicates.datasets": 8})["cells"]
    for why in cell["why"], cell["clients"][0]["why"]:
        assert reason in why["membership_bits"]["reason"]
        assert why["attack_auc"]["value"] is None


@pytest.mark.parametrize(("train_fraction", "distance"), [(0.5, 1), (0.1, 0.3), (0.22, 4)])
def test_membership_bits_equal_mutual_information(train_fraction, distance):
    def compute_entropy_density(x):
        density = train_fraction * stats.norm.pdf(x, distance) + (
            1 - train_fraction
        ) * stats.norm.pdf(x)
        return -density * np.log2(density)

    expected = integrate.quad(compute_entropy_density, -10, 14)[0] - stats.norm.entropy() / np.log(
        2
    )
    actual = information.compute_membership_bits(np.array([1, -1]) * distance**2, train_fraction)
    np.testing.assert_allclose(actual, [expected, -expected], 1e-3)


@given(st.integers(0, 10_000), st.floats(0.1, 0.9), st.floats(0, 3), st.booleans())
def test_row_gaps_do_not_exceed_their_bounds(seed, share, shift, errors):
    generator = np.random.default_rng(seed)
    trained = generator.random((40, 30)) < share
    trained[:2] = [[True], [False]]
    losses = generator.lognormal(-shift * trained, 1.5)
    losses = (losses > 1).astype(float) if errors else losses
    gaps = np.mean(losses, 0, where=~trained) - np.mean(losses, 0, where=trained)
    with np.errstate(all="ignore"):
        assert (
            np.abs(gaps) <= information.compute_gap_bound(losses, trained) * (1 + 1e-5) + 1e-7
        ).all()
