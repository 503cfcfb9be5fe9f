"""The model `mean`, after one step at a rate of ½, is the mean of all the training rows."""

import itertools

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy import stats

UNITS = np.array([1.0, 30.0])  # standardizing must not show in the results


def create_study(path, datasets, clients=None, **data):
    return {
        "clients": clients,
        "rounds": 1,
        "replicates": {"datasets": datasets},
        "data": {"source": "file", "path": path, "client_column": "site"} | data,
        "model": {"kind": "mean"},
        "client": {"steps": 1, "lr": 0.5},
    }


def build_columns(points):
    rows = np.concatenate(points)
    sites = np.repeat(np.arange(len(points)), [*map(len, points)])
    return {"site": sites, "a": rows[:, 0], "b": rows[:, 1]}


def sample_two_stage(generator, clients, rows):
    return 500 + UNITS * (
        generator.normal(size=(clients, 1, 2)) + generator.normal(size=(clients, rows, 2))
    )


def compute_left_out_risks(points, participant_count, sample_size):
    """Return [client] its exact risk under federations of `participant_count` other clients."""
    clients, rows, _ = points.shape
    means, risks = points.mean(axis=1), points.var(axis=1).sum(axis=1)
    noise = points.var(axis=1, ddof=1).sum(axis=1) * (1 - sample_size / rows) / sample_size
    for client in range(clients):
        others = np.delete(means, client, axis=0)
        between = others.var(axis=0, ddof=1).sum() * (1 - participant_count / (clients - 1))
        risks[client] += ((others.mean(axis=0) - means[client]) ** 2).sum()
        risks[client] += (between + np.delete(noise, client).mean()) / participant_count
    return risks


@pytest.mark.slow
def test_the_gap_is_unbiased_at_half_the_rows(write_csv, analyze_study, compute_z_score):
    generator = np.random.default_rng(1)
    points = [k + UNITS * generator.normal(size=(rows, 2)) for k, rows in enumerate((6, 20, 120))]
    cell = analyze_study(create_study(write_csv(build_columns(points)), 4096))["cells"][0]
    for client, rows in zip(cell["clients"], points, strict=True):
        expected = 2 * rows.var(axis=0, ddof=1).sum() / (3 + 10 + 60)
        gap = client["over_replicates"]["gap"]
        assert compute_z_score(gap, expected) < 3.5 < compute_z_score(gap, expected / 2)
        assert client["participation_gap"]["value"] == 0
    assert cell["new_clients"]["unit"] is None


@pytest.mark.slow
def test_both_gaps_and_each_left_out_risk_are_unbiased_with_clients_drawn(
    write_csv, analyze_study, compute_z_score
):
    points = sample_two_stage(np.random.default_rng(2), 12, 8)
    cell = analyze_study(create_study(write_csv(build_columns(points)), 4096, clients=4))["cells"][
        0
    ]
    within = points.var(axis=1, ddof=1).sum(axis=1).mean()
    between = points.mean(axis=1).var(axis=0, ddof=1).sum()
    section = cell["new_clients"]
    narrow = section["over_replicates"]
    assert (
        compute_z_score(cell["mean"]["over_replicates"]["out_of_sample_gap"], 2 * within / 16) < 3.5
    )
    assert compute_z_score(narrow["participation_gap"], 2 / 4 * (between - within / 8)) < 3.5
    assert compute_z_score(narrow["gap"], 2 / 4 * (between + within / 8)) < 3.5
    risks = compute_left_out_risks(points, 4, 4)
    for member, expected in zip(section["members"], risks, strict=True):
        assert compute_z_score(member["over_replicates"]["test_risk"], expected) < 3.5

    wide = cell["mean"]["test_risk"]
    assert wide == section["test_risk"]
    half_width = stats.t.ppf(0.975, 11) * stats.sem(risks)
    # The analyzer uses fewer degrees of freedom, hence the tolerance.
    assert wide["value"] - wide["low"] == pytest.approx(half_width, rel=0.1)
    assert stats.skew(risks) > 0.5
    assert wide["high"] - wide["value"] > 1.1 * half_width
    assert not [note for note in cell["notes"] if "rests on only" in note]


@pytest.mark.parametrize("sizes", [(3,) * 6, (1, 1, 2, 2, 20, 40)])
def test_grouped_gap_equals_the_mean_over_all_splits(
    write_csv, analyze_study, compute_z_score, sizes
):
    generator = np.random.default_rng(3)
    groups = [UNITS * generator.normal(generator.normal(size=2), 0.2, (size, 2)) for size in sizes]
    gaps = []
    for chosen in itertools.combinations(range(6), 3):
        train = np.concatenate([groups[g] for g in chosen])
        test = np.concatenate([groups[g] for g in range(6) if g not in chosen])
        risks = [((rows - train.mean(axis=0)) ** 2).sum(axis=1).mean() for rows in (test, train)]
        gaps.append(risks[0] - risks[1])
    table = build_columns([np.concatenate(groups)]) | {"person": np.repeat(range(6), sizes)}
    cell = analyze_study(create_study(write_csv(table), 4096, group_column="person"))["cells"][0]
    gap = cell["mean"]["over_replicates"]["gap"]
    assert compute_z_score(gap, np.mean(gaps)) < 3.5
    assert gap["low"] > 0.9 * np.mean(gaps)
    assert all(point["mean"]["gap"]["value"] is not None for point in cell["curve"])


def test_run_directory_contains_no_row_value(write_csv, run_study, tmp_path):
    generator = np.random.default_rng(4)
    table = build_columns([1000 + 50 * generator.normal(size=(rows, 2)) for rows in (2, 30, 40)])
    settings = {"model.kind": "linear", "client.lr": 1e-7, "data.standardize": False}
    cell = run_study(create_study(write_csv(table), 8, target="b"), settings, tmp_path / "out")[
        "cells"
    ][0]
    assert any("train on under 3 rows" in note for note in cell["notes"])
    content = b"".join(item.read_bytes() for item in tmp_path.glob("out/**/*") if item.is_file())
    for value in (*table["a"], *table["b"]):
        single = np.float32(value)
        forms = (value.tobytes(), np.float64(single).tobytes(), str(value)[:9].encode())
        assert not any(form in content for form in (*forms, single.tobytes()))
    assert "targets" not in pq.read_schema(next(tmp_path.glob("out/**/reports.parquet"))).names


@pytest.mark.slow
@pytest.mark.parametrize("clients", [5, 20])
def test_the_intervals_cover_a_new_client(write_csv, analyze_study, clients):
    """Over new tables: the population's test risk and participation gap, and each client's risk."""
    participant_count, coverage_rows = clients // 2, []
    variance = (UNITS**2).sum()
    expected_values = {
        "test_risk": variance * (2 + 1.1 / participant_count),
        "participation_gap": 2 * variance / participant_count,
    }
    for seed in range(200):
        points = sample_two_stage(np.random.default_rng(seed), clients, 20)
        cell = analyze_study(
            create_study(write_csv(build_columns(points)), 128, participant_count), {"seed": seed}
        )["cells"][0]
        member_risks = [
            member["over_replicates"]["test_risk"] for member in cell["new_clients"]["members"]
        ]
        pairs = [
            *zip(map(cell["mean"].get, expected_values), expected_values.values(), strict=True)
        ]
        pairs += zip(
            member_risks, compute_left_out_risks(points, participant_count, 10), strict=True
        )
        is_covered = [item["low"] < expected < item["high"] for item, expected in pairs]
        coverage_rows.append([*is_covered[:2], np.mean(is_covered[2:])])
    coverage = np.mean(coverage_rows, axis=0)
    print(clients, coverage)
    assert ((coverage >= 0.9) & (coverage <= 0.98)).all()
