"""The default links keep every built-in server and client algorithm stable at low rates."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import fedgap
from fedgap.client.runner.host import ClientHost
from fedgap.experiments.planning.plan import make_plan
from fedgap.protocol.config.preamble import DelayCompensationConfig
from fedgap.protocol.config.settings import apply_overrides
from fedgap.protocol.rounds.messages import BlockFailure, Messages, RoundRequest
from fedgap.server.block_server import BlockServer
from fedgap.server.transforms.base import DecodedUplink
from fedgap.server.transforms.compensation import DelayCompensator
from fedgap.server.transforms.privacy import NoiseSource

LINEAR = {
    "clients": 8,
    "rounds": 40,
    "replicates": {"datasets": 2},
    "data": {"source": "linear", "dimension": 63, "samples": 80},
    "model": {"kind": "linear"},
}
STUDIES = {
    "linear": LINEAR,
    # A round's local training goes most of the way to the optimum.
    "curved": apply_overrides(LINEAR, {"data.samples": 200, "client.lr": 0.2}),
    "network": apply_overrides(
        LINEAR, {"data.dimension": 15, "model": {"kind": "mlp", "hidden": [12]}}
    ),
}
CLIENT_SETTINGS = {
    "momentum": {"client.momentum": 0.5},
    "adam": {"client.algorithm": "adam", "client.lr": 0.01},
    "fedrep": {"client.algorithm": "fedrep", "model.private": ["2.*"]},
}
PARTICIPANT_SETTINGS = {"server.participation": 0.5, "downlink.to": "participants"}


def make_rate_settings(uplink_rate, downlink_rate):
    return {"uplink.bits_per_parameter": uplink_rate, "downlink.bits_per_parameter": downlink_rate}


def compute_final_risk(study, settings, **preamble_changes):
    """Return the mean training risk after the last round. Nothing is logged or analyzed."""
    (cell,) = make_plan(study, settings).manifest.cells
    preamble = cell.preamble.model_copy(update=preamble_changes)
    cell = cell.model_copy(update={"preamble": preamble, "checkpoints": {preamble.rounds: 2}})
    (block,) = cell.list_blocks()
    host, server = ClientHost([cell], Path()), BlockServer(preamble, block, NoiseSource(0))
    downlink = Messages()
    for round_number in range(1, preamble.rounds + 2):
        (response,) = host.handle_requests(
            [RoundRequest(cell.index, block, round_number, downlink)]
        )
        assert not isinstance(response, BlockFailure), response
        if round_number <= preamble.rounds:
            downlink = server.process_uplink(round_number, response)
    return response.progress.mean()


@pytest.mark.parametrize(
    ("study_name", "server", "client", "recipients"),
    [
        ("linear", "fedavgm", "sgd", "all"),
        ("curved", "fedavgm", "fedprox", "all"),
        ("linear", "fedavgm", "scaffold", "all"),
        ("linear", "fedavgm", "momentum", "participants"),
        ("network", "fedavgm", "sgd", "all"),
        ("network", "fedavgm", "fedrep", "participants"),
        ("linear", "fedavg", "scaffold", "all"),
        ("curved", "fedavg", "scaffold", "all"),
        ("linear", "fedadam", "sgd", "participants"),
        ("network", "fedadam", "ditto", "all"),
        ("linear", "fedyogi", "adam", "all"),
        ("linear", "median", "scaffold", "all"),
        ("network", "trimmed-mean", "momentum", "participants"),
        ("curved", "krum", "sgd", "all"),
    ],
)
def test_low_rates_stay_close_to_float32(study_name, server, client, recipients):
    settings = {"server.algorithm": server}
    settings |= CLIENT_SETTINGS.get(client, {"client.algorithm": client})
    settings |= PARTICIPANT_SETTINGS if recipients == "participants" else {}
    float32_risk = compute_final_risk(STUDIES[study_name], settings)
    for rates in ((32, 0.5), (0.4, 1)):
        risk = compute_final_risk(STUDIES[study_name], settings | make_rate_settings(*rates))
        assert risk < 1.4 * float32_risk, rates


@pytest.mark.parametrize(
    ("settings", "removed_field"),
    [
        ({"server.algorithm": "fedavgm"} | make_rate_settings(32, 0.5), "compensation"),
        ({"client.algorithm": "scaffold"} | make_rate_settings(0.25, 32), "variate_scales"),
    ],
)
def test_training_is_unstable_without_the_mechanism(settings, removed_field):
    risk = compute_final_risk(LINEAR, settings)
    assert compute_final_risk(LINEAR, settings, **{removed_field: None}) > 5 * risk


def test_only_momentum_on_lossy_links_is_compensated():
    for settings, is_compensated in (
        ({"server.algorithm": "fedavgm"} | make_rate_settings(32, 4), True),
        ({"server.algorithm": "fedyogi"} | make_rate_settings(4, 32), True),
        ({"server.algorithm": "fedavgm", "server.momentum": 0} | make_rate_settings(1, 1), False),
        ({"server.algorithm": "fedavgm"}, False),
        (make_rate_settings(1, 1), False),
    ):
        (cell,) = make_plan(LINEAR, settings).manifest.cells
        assert (cell.preamble.compensation is not None) == is_compensated, settings


def test_compensation_recovers_the_update_at_the_servers_model():
    """On a quadratic loss of curvature c, the update at a model w is -c w."""
    preamble = make_plan(LINEAR).manifest.cells[0].preamble
    curvature, parameter_count = np.float32([[0.05], [0.6]]), preamble.shared_parameter_count
    copy, lag = np.random.default_rng(0).standard_normal((2, 2, parameter_count), np.float32)

    def compute_uplink(round_number, model):
        weights, keys = np.ones((1, 2), np.float32), np.zeros(2, np.uint64)
        update = -curvature * model
        return DecodedUplink(preamble, round_number, update[None], weights, weights, keys)

    # The first round halves the clients' copy, and leaves it `lag` behind the server's model.
    downlink = SimpleNamespace(
        get_applied_step=lambda weights: -copy / 2, compute_delayed_lag=lambda weights: lag
    )
    config = DelayCompensationConfig(delay=0, uplink_variance=0)
    compensator = DelayCompensator(config, downlink, parameter_count, federation_count=2)
    compensator.record_downlink(compute_uplink(1, copy))
    uplink = compute_uplink(2, copy / 2)
    corrected = compensator.correct_updates(uplink, uplink.updates).average()
    np.testing.assert_allclose(corrected, -curvature * (copy / 2 + lag), atol=1e-6)


def test_compensated_run_matches_float32_and_replays(analyze_study, tmp_path):
    study = apply_overrides(LINEAR, {"server.algorithm": "fedavgm", "replicates.datasets": 4})
    expected = analyze_study(study)["cells"][0]["mean"]["test_risk"]["value"]
    (cell,) = analyze_study(study, make_rate_settings(0.75, 0.75))["cells"]
    assert cell["mean"]["test_risk"]["value"] == pytest.approx(expected, rel=0.1)
    assert "reduced its momentum" in str(cell["notes"])
    assert "follow from the uplinks" in fedgap.verify(tmp_path / "analyzed", replay=True)
