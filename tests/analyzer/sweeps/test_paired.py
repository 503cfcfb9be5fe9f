"""Differences between cells, against the closed form of the Gaussian mean's gap."""

import shutil

import numpy as np
import pytest

import fedgap
from fedgap.analyzer.estimators.gaps import GapEstimator
from fedgap.analyzer.sections.cell_differences import stack_cell_means

STUDY = {
    "clients": 2,
    "rounds": 1,
    "replicates": {"datasets": 96, "block": 32},
    "data": {"source": "gaussian", "dimension": 5, "samples": 10},
    "model": {"kind": "mean"},
    "client": {"steps": 1},
    "sweep": {"client.lr": [0.5, 0.4]},
}
DIFFERENCE = 2 * (0.8 - 1.0) * 5 / 20  # of gaps 2 c d σ² / n_0, where c is twice the rate


def get_interval_width(estimate):
    return estimate["high"] - estimate["low"]


def test_paired_difference_matches_closed_form_with_narrower_interval(
    analyze_study, compute_z_score
):
    analysis = analyze_study(STUDY)
    first, second = analysis["cells"]
    difference = second["difference"]
    assert difference["from"] == 0
    assert "difference" not in first
    assert compute_z_score(difference["gap"], DIFFERENCE) < 4
    # The second gap is 0.8 times the first on every dataset, so a fifth of the error is left.
    assert get_interval_width(difference["gap"]) == pytest.approx(
        0.2 * get_interval_width(first["mean"]["gap"]), rel=1e-3
    )
    assert analysis.difference(1, 0)["gap"] == difference["gap"]
    assert analysis.difference(0, 1)["gap"]["value"] == -difference["gap"]["value"]
    with pytest.raises(fedgap.InputError, match="no cell 2"):
        analysis.difference(2, 0)


@pytest.mark.parametrize(("missing_blocks", "correlation"), [((0, 0), 1.0), ((0, 2), 0.5)])
def test_cells_with_missing_blocks_pair_on_common_datasets(
    analyze_study, missing_blocks, correlation
):
    run_directory = analyze_study(STUDY).run.directory
    for cell, block_index in zip(
        sorted((run_directory / "cells").iterdir()), missing_blocks, strict=True
    ):
        shutil.rmtree(sorted(cell.iterdir())[block_index])
    analysis = fedgap.Analysis.from_directory(run_directory)
    pair = stack_cell_means([GapEstimator(log) for log in analysis.run.cells], "gap")
    lengths = np.linalg.norm(pair.influence_values, axis=1)
    assert pair.influence_values[0] @ pair.influence_values[1] / lengths.prod() == pytest.approx(
        correlation, abs=0.15
    )
    values = [cell["mean"]["gap"]["value"] for cell in analysis["cells"]]
    assert analysis["cells"][1]["difference"]["gap"]["value"] == pytest.approx(
        values[1] - values[0]
    )


def test_shared_preambles_pair_on_the_larger_groups(analyze_study):
    settings = {"replicates.shared_preamble": True, "client.lr": 0.5}
    analysis = analyze_study(STUDY | {"sweep": {"replicates.compared": [4, 16]}}, settings)
    pair = stack_cell_means([GapEstimator(log) for log in analysis.run.cells], "gap")
    assert np.unique(pair.dataset_clusters, return_counts=True)[1].tolist() == [16] * 6


@pytest.mark.slow
def test_difference_and_exponent_intervals_have_nominal_coverage(analyze_study):
    sweep = {"client.lr": [0.5, 0.4], "data.samples": [10, 20, 40]}
    trials, covered = 200, np.zeros(2)
    for seed in range(trials):
        analysis = analyze_study(
            STUDY | {"seed": seed, "sweep": sweep}, {"replicates.datasets": 32}
        )
        pairs = (
            (analysis.difference(4, 0)["gap"], 2 * 0.8 * 5 / 40 - 2 * 5 / 20),
            (analysis["sweep"]["rates"][0]["exponents"]["gap"], -1),
        )
        covered += [estimate["low"] <= expected <= estimate["high"] for estimate, expected in pairs]
    print(covered / trials)
    assert np.all(np.abs(covered / trials - 0.95) < 3 * np.sqrt(0.95 * 0.05 / trials))
