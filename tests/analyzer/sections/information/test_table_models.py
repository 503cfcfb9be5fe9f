"""The terms and the meta-algorithm of finite systems, from logs, against enumeration."""

import json

import numpy as np
import pytest

import fedgap
from fedgap.experiments.exact import system

TERMS = [
    (family, term)
    for family in ("data_dependent", "model_dependent")
    for term in ("mutual_information", "lautum_information", "j")
]


def iter_comparisons(cell, clients):
    """Yield each estimate, its exact value, and the exact I + L of its family."""
    for actual, expected in zip(cell["clients"], clients, strict=True):
        for family, term in TERMS:
            total = expected[family]["mutual_information"] + expected[family]["lautum_information"]
            yield actual[family][term], expected[family][term], total


@pytest.mark.slow
def test_flower_estimates_are_within_five_percent(solved_study, run_study):
    (cell,) = run_study(
        solved_study[0], {"replicates.datasets": 32_768}, runtime="flower", workers=2
    )["cells"]
    max_error = max(
        abs(estimate["value"] - expected) / total
        for estimate, expected, total in iter_comparisons(cell, solved_study[1])
    )
    print(f"worst error: {max_error:.2%} of I + L")
    assert max_error < 0.05


@pytest.mark.parametrize("seed_count", [12, pytest.param(100, marks=pytest.mark.exhaustive)])
def test_interval_coverage(solved_study, analyze_study, seed_count):
    covered = [
        estimate["low"] <= expected <= estimate["high"]
        for seed in range(seed_count)
        for estimate, expected, _ in iter_comparisons(
            analyze_study(solved_study[0], {"seed": seed})["cells"][0], solved_study[1]
        )
    ]
    print(f"coverage: {np.mean(covered):.1%}")
    assert np.mean(covered) >= 0.9


def test_estimates_depend_on_seed(analyze_study):
    first, second = (
        analyze_study("gibbs-vote", {"seed": seed})["cells"][0]["clients"][0] for seed in (0, 1)
    )
    assert all(first[family][term] != second[family][term] for family, term in TERMS)


def test_meta_algorithm_error_decays_as_inverse_sqrt_of_runs(analyze_study):
    # With 30 points a client, no two datasets are of one type, so none are pooled.
    study = {
        "data.samples": 30,
        "data.probabilities": [[0.5, 0.3, 0.2], [0.1, 0.3, 0.6]],
        "client.trust": 3,
    }
    solution, run_counts, distances = system("gibbs-vote", study), [4, 16, 64, 256], []
    for runs in run_counts:
        analysis = analyze_study(
            "gibbs-vote", study | {"replicates": {"datasets": 96, "runs": runs}}
        )
        meta = fedgap.MetaAlgorithm.open(analysis.run_directory, client=0)
        errors = [
            meta.given(dataset).mean() - solution.meta_algorithm(0, meta.get_points(dataset)).mean()
            for dataset in meta.datasets
        ]
        distances.append(np.abs(errors).sum(axis=1) / 2)
    log_distances, offsets = (
        np.log(np.mean(distances, axis=1)),
        np.log(run_counts) - np.log(run_counts).mean(),
    )
    weights = offsets / (offsets @ offsets)
    errors = np.std(distances, axis=1) / np.mean(distances, axis=1) / np.sqrt(96)
    print(f"slope: {weights @ log_distances:.3f}")
    assert abs(weights @ log_distances + 0.5) < 4 * np.linalg.norm(weights * errors) < 0.2


def test_meta_algorithm_api_and_show_command(analyze_study, run_command):
    run_directory = analyze_study("gibbs-vote").run_directory
    meta, solution = fedgap.MetaAlgorithm.open(run_directory, client=1), system("gibbs-vote")
    mixture = meta.given(0)
    assert mixture.density(np.arange(4)) == pytest.approx(mixture.mean())
    frequencies = np.bincount(mixture.sample(40_000), minlength=4) / 40_000
    assert frequencies == pytest.approx(mixture.mean(), abs=4 * 0.5 / 200)
    marginal = meta.marginal().mean()
    assert marginal == pytest.approx(np.exp(solution.build_joint(1).log_marginal), abs=4 * 0.5 / 32)
    expected_posterior = mixture.density(2) / marginal[2] / len(meta.datasets)
    assert meta.posterior(2)[0] == pytest.approx(expected_posterior)
    assert "Meta-algorithm of client 0 on dataset 0" in run_command("show", run_directory).stdout


def test_transcript_weight_is_product_of_logged_probabilities(analyze_study):
    import pandas as pd

    run_directory = analyze_study("gibbs-vote", {"replicates.datasets": 8}).run_directory
    meta = fedgap.MetaAlgorithm.open(run_directory)
    rows = pd.concat(map(pd.read_parquet, run_directory.glob("**/messages/*.parquet")))
    rows = rows[(rows.dataset == 3) & (rows.run == 5)].sort_values(["round", "client"])
    codec = fedgap.codec("index", 1, 2)
    votes, replies = (
        codec.decode(
            np.array(
                [list(payload) for payload in rows.payload[rows.direction == direction]], np.uint8
            ),
            np.zeros((rows.direction == direction).sum(), np.uint64),
        ).astype(int)
        for direction in ("up", "down")
    )
    expected = system("gibbs-vote").weight(meta.get_points(3), votes.reshape(3, 3), replies[:, 0])
    assert meta.transcript_weights(3)[5] == pytest.approx(expected, rel=1e-5)


def test_analyze_overrides_temperatures_per_client(analyze_study, run_command, compute_z_score):
    run_directory = analyze_study("gibbs-vote").run_directory
    overrides = {"analysis.lambda": [0.5, -1, 2], "analysis.alpha": -0.7}
    options = [f"--set={key}={value}" for key, value in overrides.items()]
    (cell,) = json.loads(run_command("analyze", run_directory, "--json", *options).stdout)["cells"]
    for actual, expected in zip(
        cell["clients"], fedgap.exact("gibbs-vote", overrides)["clients"], strict=True
    ):
        for family in ("data_dependent", "model_dependent"):
            assert actual[family]["parameter"] == expected[family]["parameter"]
            for term in ("j", "divergence_to_own_gibbs", "divergence_to_other_gibbs"):
                assert compute_z_score(actual[family][term], expected[family][term]) < 4


def test_voting_client_has_only_the_downlink_bound(analyze_study):
    bounds = analyze_study("gibbs-vote")["cells"][0]["clients"][0]["budget_bounds"]
    assert bounds == {
        "others_information": pytest.approx(6 * np.log(2)),
        "own_information": None,
        "error_gap": None,
    }
