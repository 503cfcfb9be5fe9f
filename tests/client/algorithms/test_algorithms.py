import numpy as np
import pyarrow.parquet as pq
import pytest
from logged import models

import fedgap

# Few points in 6 dimensions give each client its own curvature and its own optimum.
DRIFTING = {
    "clients": 4,
    "rounds": 150,
    "replicates": {"datasets": 4},
    "data": {"source": "linear", "dimension": 6, "samples": [8, 8, 12, 20]},
    "model": {"kind": "linear"},
    "client": {"steps": 20, "lr": 0.02},
}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"server.participation": 0.5},
        {"client.momentum": 0.5, "client.lr": 0.01},
        {"client.schedule": lambda round_number, rounds: [1, 0.7, 0.8, 0][round_number % 4]},
        {"uplink.bits_per_parameter": 12, "downlink.bits_per_parameter": [8, 12, 12, 16]},
    ],
)
def test_scaffold_removes_the_drift_that_fedavg_shows(analyze_study, settings):
    optimum = models(analyze_study(DRIFTING, {"server.algorithm": "pooled"}))
    assert np.abs(models(analyze_study(DRIFTING, settings)) - optimum).max() > 0.05
    assert (
        np.abs(
            models(analyze_study(DRIFTING, settings | {"client.algorithm": "scaffold"})) - optimum
        ).max()
        < 1e-4
    )


def test_scaffold_variates_count_towards_the_budget(analyze_study, make_small_study):
    for settings, bits in (({}, 84), ({"uplink": {}}, 2 * 21 * 32)):
        ledger = analyze_study(make_small_study(settings | {"client.algorithm": "scaffold"}))[
            "cells"
        ][0]["ledger"]
        assert ledger["uplink"]["clients"][0]["message_bits"] == bits


@pytest.mark.parametrize(
    "optimizer_settings", [{"client.algorithm": "adam"}, {"client.momentum": 0.9}]
)
@pytest.mark.parametrize("server", ["none", "pooled"])
def test_moments_persist_across_rounds_without_a_server(analyze_study, server, optimizer_settings):
    settings = {"server.algorithm": server} | optimizer_settings
    many_rounds, one_round = (
        models(
            analyze_study(
                DRIFTING, settings | {"rounds": round_count, "client.steps": 24 // round_count}
            )
        )
        for round_count in (12, 1)
    )
    np.testing.assert_allclose(many_rounds, one_round, atol=1e-5)


def test_participation_is_scheduled_and_uniform(analyze_study, make_small_study):
    analysis = analyze_study(
        make_small_study(
            {"server.participation": 0.34, "rounds": 30, "downlink.bits": [60, 70, 80]}
        )
    )
    rows = pq.read_table(list(analysis.run.directory.glob("**/messages/*.parquet"))).to_pylist()
    uplink_rows = [row for row in rows if row["direction"] == "up"]
    assert (
        len({(row["dataset"], row["round"]) for row in uplink_rows}) == len(uplink_rows) == 12 * 30
    )
    participation_counts = np.bincount([row["client"] for row in uplink_rows])
    assert np.abs(participation_counts - 120).max() < 4 * np.sqrt(360 * 2 / 9)
    downlink_sizes = {(row["client"], row["bits"]) for row in rows if row["direction"] == "down"}
    assert downlink_sizes == {(0, 60), (1, 70), (2, 80)}
    assert "in 12 federations" in fedgap.verify(analysis.run.directory, replay=True)


@pytest.mark.parametrize("codec", ["auto", "fast", "top-k"])
@pytest.mark.parametrize("links", [["uplink"], ["downlink"], ["uplink", "downlink"]])
def test_a_tenth_of_a_bit_is_stable_even_when_each_round_converges(analyze_study, codec, links):
    """Clients that reach their own optimum every round are the worst case for stale steps."""
    study = {
        "clients": 2,
        "rounds": 100,
        "replicates": {"datasets": 2},
        "data": {"source": "gaussian", "dimension": 1000, "samples": 2, "sigma": 0.03},
        "model": {"kind": "mean"},
        "client": {"lr": 0.5, "steps": 1},
    }
    link = {"bits_per_parameter": 0.1, "codec": codec, "error_feedback": True}
    optimum = models(analyze_study(study, {"rounds": 1}))
    error = ((models(analyze_study(study, dict.fromkeys(links, link))) - optimum) ** 2).sum() / (
        optimum**2
    ).sum()
    assert error < (1 if codec == "top-k" else 0.4)  # top-k moves only a few coordinates a round
