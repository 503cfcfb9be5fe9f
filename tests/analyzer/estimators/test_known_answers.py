"""The estimates match closed forms of the gap within 4 standard errors."""

import math

import numpy as np
import pytest

from fedgap.analyzer.estimators.cross_evaluation import estimate_in_sample_risk
from fedgap.analyzer.estimators.gaps import GapEstimator
from fedgap.analyzer.stats.statistic import MEAN_INDEX
from fedgap.client.sources import SampleRequest, open_source
from fedgap.protocol.config.study import Study

D, SIGMA, SAMPLES, LR, STEPS, ROUNDS = 8, 1.5, [5, 10, 25], 0.1, 2, 2
C, TOTAL = 1 - (1 - 2 * LR) ** (STEPS * ROUNDS), sum(SAMPLES)
GAUSSIAN = {
    "rounds": ROUNDS,
    "replicates": {"datasets": 4096},
    "data": {"source": "gaussian", "dimension": D, "sigma": SIGMA, "samples": SAMPLES},
    "model": {"kind": "mean"},
    "client": {"steps": STEPS, "lr": LR},
}
LEAST_SQUARES = {
    "clients": 10,
    "rounds": 30,
    "replicates": {"datasets": 2048},
    "data": {"source": "linear", "dimension": 5, "sigma": 2.0, "samples": 50},
    "model": {"kind": "linear", "bias": False},
    "client": {"steps": 1, "lr": 0.4},
    "log": {"payloads": 0},
}


@pytest.mark.parametrize("spread", [0, 0.7])
@pytest.mark.parametrize("uplink", [{}, {"bits_per_parameter": 3, "codec": "fast"}])
def test_gaussian_mean(analyze_study, compute_z_score, spread, uplink):
    (cell,) = analyze_study(GAUSSIAN, {"data.spread": spread, "uplink": uplink})["cells"]
    within = 2 * C * D * SIGMA**2 / TOTAL
    for client, size in zip(cell["clients"], SAMPLES, strict=True):
        between = 2 * C * D * spread**2 * size / TOTAL
        assert compute_z_score(client["gap"], within + between) < 4
        assert compute_z_score(client["out_of_sample_gap"], within) < 4
        if spread:
            assert compute_z_score(client["participation_gap"], between) < 4
        else:
            assert client["participation_gap"] == {"value": 0, "low": 0, "high": 0}
    assert cell["mean"]["gap"]["high"] < 1.1 * cell["mean"]["gap"]["low"]


def test_checkpoint_equals_study_that_ends_at_that_round(analyze_study):
    settings = {"replicates.datasets": 256, "client.noise": 0.3, "client.personal_steps": 1}
    (long,) = analyze_study(GAUSSIAN, settings | {"rounds": 5, "checkpoints": [2]})["cells"]
    (short,) = analyze_study(GAUSSIAN, settings)["cells"]
    (point,) = (point for point in long["curve"] if point["round"] == 2)
    assert [client["gap"] for client in point["clients"]] == [
        client["gap"] for client in short["clients"]
    ]


def test_excess_risks_and_noise(analyze_study, compute_z_score):
    tau, noise, weights = 0.7, 0.5, np.array(SAMPLES) / TOTAL
    (cell,) = analyze_study(GAUSSIAN, {"data.spread": tau, "client.noise": noise})["cells"]
    model = C**2 * (tau**2 * weights @ weights + SIGMA**2 / TOTAL) + noise**2
    unseen_excess = D * (model + tau**2)
    assert compute_z_score(cell["mean"]["excess_risk_new_clients"], unseen_excess) < 4
    assert (
        compute_z_score(
            cell["mean"]["excess_risk_participating"], unseen_excess - 2 * C * D * tau**2 / 3
        )
        < 4
    )
    assert compute_z_score(cell["mean"]["test_risk"], unseen_excess + D * SIGMA**2) < 4


def test_long_personalization_and_local_training_give_local_gap(analyze_study, compute_z_score):
    for settings in ({"client.personal_steps": 60}, {"server.algorithm": "none", "rounds": 30}):
        (cell,) = analyze_study(GAUSSIAN, settings | {"replicates.datasets": 512})["cells"]
        for client, size in zip(cell["clients"], SAMPLES, strict=True):
            assert compute_z_score(client["gap"], 2 * D * SIGMA**2 / size) < 4


def test_one_sign_bit(analyze_study, compute_z_score):
    size, sample_count, clients = 0.8, 6, 3
    settings = {"rounds": 1, "clients": clients, "data.dimension": 1, "data.samples": sample_count}
    settings |= {
        "client.steps": 1,
        "client.lr": 0.5,
        "uplink": {"codec": "sign", "bits": 1, "scale": size},
    }
    (cell,) = analyze_study(GAUSSIAN, settings)["cells"]
    truth = 2 * size / clients * SIGMA * math.sqrt(2 / (math.pi * sample_count))
    assert compute_z_score(cell["mean"]["gap"], truth) < 4


@pytest.mark.parametrize("server", ["fedavg", "pooled"])
def test_converged_least_squares(analyze_study, compute_z_score, server):
    analysis = analyze_study(LEAST_SQUARES, {"server.algorithm": server})
    mean, sample_count = analysis["cells"][0]["mean"], 500
    assert compute_z_score(mean["gap"], 4 * (5 / sample_count + 5 / (sample_count - 6))) < 4
    assert compute_z_score(mean["constant_test_risk"], 5 * (1 + 1 / sample_count)) < 4

    # "Test minus train" over the same federations, with the next dataset as each one's test set.
    gaps = GapEstimator(analysis.run.cells[0])
    shifted = [
        part._replace(risks=np.roll(part.risks, 1, -1)) for part in gaps.get_risk_matrices("train")
    ]
    unpaired_gap = estimate_in_sample_risk(shifted, None) - gaps.train
    paired_variance, unpaired_variance = (
        (statistic.influence_values[:MEAN_INDEX] ** 2).sum()
        for statistic in (gaps.gap, unpaired_gap)
    )
    print(f"variance ratio: {unpaired_variance / paired_variance:.0f}")
    assert paired_variance < unpaired_variance / 80


def test_the_finite_table_correction_at_half_the_rows(analyze_study, compute_z_score, tmp_path):
    study = GAUSSIAN | {
        "clients": 30,
        "data": {"source": "digits"},
        "replicates": {"datasets": 128},
    }
    analysis = analyze_study(study)
    source = open_source(Study(**study), tmp_path)
    population, total = source.population, sum(source.population.samples)
    assert max(population.drawn_share) == 0.5
    for index, client in enumerate(analysis["cells"][0]["clients"]):
        indices, rows = (
            np.array([index]),
            round(population.samples[index] / population.drawn_share[index]),
        )
        features = source.draw(
            SampleRequest(0, "train", indices, indices, indices, np.array([rows]))
        ).features
        assert (
            compute_z_score(client["gap"], 2 * C * features.var(axis=0, ddof=1).sum() / total) < 4
        )


@pytest.mark.parametrize(
    ("seeds", "low", "high"),
    [(150, 0.95 - 4 * 0.0178, 1), pytest.param(2000, 0.93, 0.97, marks=pytest.mark.exhaustive)],
)
def test_the_interval_covers(analyze_study, seeds, low, high):
    settings = {
        "replicates.datasets": 64,
        "rounds": 1,
        "client.steps": 4,
        "sweep": {"seed": [*range(seeds)]},
    }
    cells = analyze_study(GAUSSIAN, settings)["cells"]
    truth = 2 * C * D * SIGMA**2 / TOTAL
    for gaps in (
        [cell["mean"]["gap"] for cell in cells],
        [cell["clients"][0]["gap"] for cell in cells],
    ):
        coverage = np.mean([gap["low"] <= truth <= gap["high"] for gap in gaps])
        print(f"coverage: {coverage:.2%}")
        assert low <= coverage <= high
