"""Aggregators that discard outliers survive a client's overflow, and a divergence names its cause."""

import numpy as np
import pytest

import fedgap
from fedgap.experiments.planning.plan import make_plan
from fedgap.protocol.errors import DivergedError
from fedgap.protocol.rounds import overflow
from fedgap.server.aggregators import RoundUpdates, build_aggregator

CLIENT_COUNT, ROUND_COUNT, DATASET_COUNT = 10, 20, 2


class SaturatingCodec:
    """One signed byte a coordinate, so it cannot carry the overflow sentinel."""

    def __init__(self, dimension, bits, unbiased):
        self.length = 8 * dimension

    def encode(self, vectors, seeds):
        return np.clip(100 * vectors, -127, 127).astype(np.int8).view(np.uint8)

    def decode(self, payloads, seeds):
        return payloads.view(np.int8) / 100


@pytest.fixture
def create_study(tmp_path):
    """create_study(outlier_count): a noiseless regression whose first clients have 1000× features."""

    def create_study(outlier_count=1):
        features = np.random.default_rng(0).normal(size=(40 * CLIENT_COUNT, 15))
        targets, clients = features.sum(axis=1) / 4, np.arange(len(features)) // 40
        features[clients < outlier_count] *= 1000
        header = ",".join(["site", "y", *(f"x{index}" for index in range(15))])
        path, table = tmp_path / "table.csv", np.column_stack([clients, targets, features])
        np.savetxt(path, table, "%.6g", ",", header=header, comments="")
        data = {"source": "file", "path": str(path), "client_column": "site", "target": "y"}
        return {
            "rounds": ROUND_COUNT,
            "replicates": {"datasets": DATASET_COUNT},
            "data": data | {"standardize": False},
            "model": {"kind": "linear"},
            "client": {"steps": 10},
            "server": {"algorithm": "trimmed-mean"},
        }

    return create_study


def set_rate(rate):
    return {"uplink.bits_per_parameter": rate, "downlink.bits_per_parameter": rate}


@pytest.mark.parametrize(
    ("settings", "overflows_always"),
    [
        ({}, True),
        ({"server.algorithm": "krum"} | set_rate(4), True),
        ({"server.algorithm": "median", "uplink.error_feedback": True} | set_rate(2), True),
        ({"client.algorithm": "scaffold"} | set_rate(6), True),
        ({"server.participation": 0.6, "downlink.to": "participants"} | set_rate(3), False),
        ({"client.steps": 3, "client.lr": 0.06}, False),  # finite updates whose losses overflow
    ],
)
def test_one_overflowing_client_is_discarded(
    create_study, analyze_study, tmp_path, settings, overflows_always
):
    (cell,) = analyze_study(create_study(), settings)["cells"]
    # The risk starts at about 1.
    assert max(client["test_risk"]["value"] for client in cell["clients"][1:]) < 0.05
    if overflows_always:
        expected_note = f"{ROUND_COUNT * DATASET_COUNT} updates of client 0 overflowed"
        assert expected_note in str(cell["notes"])
    assert "follow from the uplinks" in fedgap.verify(tmp_path / "analyzed", replay=True)


def test_damping_ignores_an_overflowed_update(create_study, analyze_study):
    settings = {"model": {"kind": "mlp", "hidden": [8]}, "uplink.bits_per_parameter": 0.12}
    (cell,) = analyze_study(create_study(), settings | {"rounds": 40})["cells"]
    assert "only as much of each step" in str(cell["notes"])
    assert "updates of client 0 overflowed" in str(cell["notes"])
    assert np.mean([client["test_risk"]["value"] for client in cell["clients"][1:]]) < 0.2


@pytest.mark.parametrize(
    ("outlier_count", "settings", "message"),
    [
        (1, {"server.algorithm": "fedavg"}, "client 0 diverged in round 1: its model overflowed"),
        (1, {"uplink.bits": 8}, "client 0 diverged in round 1: its model overflowed"),
        (
            1,
            {"uplink": {"codec": f"{__name__}:SaturatingCodec", "bits": 128}},
            "round 1: its model overflowed",
        ),
        (3, set_rate(1), "3 of 10 updates overflowed, .* 'trimmed-mean' discards at most 2"),
        (2, {"server.algorithm": "krum"}, "2 of 10 updates overflowed, .* discards at most 1"),
    ],
)
def test_overflow_beyond_the_tolerance_is_a_divergence(
    create_study, run_study, outlier_count, settings, message
):
    cause = r"\. The likely cause is the learning rate: lower client\.lr \(now 0\.05\)\.$"
    with pytest.raises(DivergedError, match=message + cause):
        run_study(create_study(outlier_count), settings)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("median", {}),
        ("trimmed-mean", {"beta": 0.3}),
        ("krum", {}),
        ("krum", {"malicious": 3}),
        ("krum", {"malicious": 2, "selected": 7}),
    ],
)
def test_the_tolerated_count_of_outliers_does_not_reach_the_step(name, options):
    aggregator = build_aggregator(name, options)
    for participant_count in range(1, 11):
        updates = np.random.default_rng(0).standard_normal((participant_count, 1, 4), np.float32)
        (tolerated_count,) = aggregator.count_tolerated(np.array([participant_count]))
        updates[: max(tolerated_count, 0)] = overflow.LIMIT
        weights = np.full((participant_count, 1), 1 / participant_count, np.float32)
        step = aggregator.step(None, RoundUpdates(1, updates, weights, np.zeros(1, np.uint64))).step
        assert np.abs(step).max() < 5
    assert tolerated_count > 0


def test_privacy_noise_is_named_before_the_learning_rate(make_small_study, run_study):
    privacy = {"clip": 2.0, "noise_multiplier": 50, "noise_seed": 0}
    message = (
        r"its training risk .* The likely cause is the privacy noise: raise privacy\.epsilon "
        r"\(now [\d.]+\) or lower privacy\.noise_multiplier \(now 50\), or lower privacy\.clip "
        r"\(now 2\)\. It can also be the learning rate: lower client\.lr \(now 0\.05\)\.$"
    )
    with pytest.raises(DivergedError, match=message):
        run_study(make_small_study({"privacy": privacy}))


def test_an_overflowing_server_step_names_both_learning_rates(make_small_study, run_study):
    message = (
        r"the server diverged in round 1.*client\.lr \(now 5\.0\), or lower server\.lr \(now 3e"
    )
    with pytest.raises(DivergedError, match=message):
        run_study(
            make_small_study({"client.lr": 5, "server": {"algorithm": "fedavgm", "lr": 3e38}})
        )


def test_a_low_rate_with_error_feedback_is_named_after_the_learning_rate(make_small_study):
    (cell,) = make_plan(make_small_study({"downlink": {"bits": 21}})).manifest.cells
    assert cell.describe_divergence(0, "by round 2", "its test risk is not finite").endswith(
        "the learning rate: lower client.lr (now 0.05). It can also be the downlink's budget: "
        "raise downlink.bits (now 21) or downlink.bits_per_parameter (now 1)."
    )
