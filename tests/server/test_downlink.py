"""The downlink encoders, against a client-side channel that decodes their messages."""

from types import SimpleNamespace

import numpy as np
import pytest

from fedgap.experiments.planning.plan import make_plan
from fedgap.protocol.rounds.blocks import Block
from fedgap.protocol.rounds.channel import Channel, compute_distortions
from fedgap.protocol.rounds.schedule import Schedule
from fedgap.server.downlink.base import compute_residual_decay
from fedgap.server.downlink.broadcast import BroadcastDownlink
from fedgap.server.downlink.unicast import UnicastDownlink

CLIENT_COUNT, FEDERATION_COUNT, DIMENSION, ROUND_COUNT = 4, 2, 64, 6
BLOCK = Block(0, FEDERATION_COUNT, 1)
WEIGHTS = np.full((CLIENT_COUNT, FEDERATION_COUNT), 1 / CLIENT_COUNT, np.float32)
STEP = np.random.default_rng(0).standard_normal((1, FEDERATION_COUNT, DIMENSION), np.float32)
LOSSY = {"codec": "fast", "bits_per_parameter": 4, "error_feedback": True}


@pytest.fixture
def build_downlink(make_small_study):
    """build_downlink(table): the encoder, schedule and client channel of a [downlink] table."""

    def build_downlink(table):
        settings = {"clients": CLIENT_COUNT, "rounds": ROUND_COUNT, "server.participation": 0.5}
        settings |= {"data.samples": 8, "data.dimension": DIMENSION - 1}
        study = make_small_study(settings | {"uplink": {}, "downlink": table})
        preamble = make_plan(study).manifest.cells[0].preamble
        config, schedule = preamble.downlink, Schedule(preamble, BLOCK)
        encoder = (
            UnicastDownlink(preamble, config, BLOCK, schedule)
            if preamble.to_participants
            else BroadcastDownlink(preamble, config, BLOCK)
        )
        channel = Channel(preamble, config, "down", BLOCK)
        return SimpleNamespace(encoder=encoder, schedule=schedule, channel=channel)

    return build_downlink


def send_step(downlink, round_number, step):
    """Return the messages for `step`, and their decoded vectors."""
    messages = downlink.encoder.encode_step(round_number, step, WEIGHTS, None)
    addresses = messages.clients, messages.federations
    return messages, downlink.channel.decode_messages(round_number, addresses, messages)


def test_a_lossless_broadcast_delivers_the_step(build_downlink):
    downlink = build_downlink({})
    messages, decoded = send_step(downlink, 1, STEP)
    assert messages.is_broadcast
    assert np.array_equal(decoded, STEP[0])
    assert not downlink.encoder.compute_delayed_lag(WEIGHTS).any()
    assert not downlink.encoder.compute_mean_distortion().any()
    assert downlink.encoder.encode_for_evaluation(1, messages) is messages


def test_a_lossy_broadcast_reports_its_applied_step_lag_and_distortion(build_downlink):
    downlink = build_downlink(LOSSY)
    _, decoded = send_step(downlink, 1, STEP)
    assert np.array_equal(downlink.encoder.get_applied_step(WEIGHTS), decoded)
    assert np.array_equal(downlink.encoder.compute_delayed_lag(WEIGHTS), STEP[0] - decoded)
    expected = np.tile(compute_distortions(STEP[0], decoded) / ROUND_COUNT, (CLIENT_COUNT, 1))
    np.testing.assert_allclose(downlink.encoder.compute_mean_distortion(), expected)


@pytest.mark.parametrize("error_feedback", [True, False])
def test_only_error_feedback_delivers_the_lag_in_later_rounds(build_downlink, error_feedback):
    downlink = build_downlink(LOSSY | {"error_feedback": error_feedback})
    first_decoded = client_model = send_step(downlink, 1, STEP)[1]
    for round_number in range(2, ROUND_COUNT + 1):
        client_model = client_model + send_step(downlink, round_number, 0 * STEP)[1]
    expected = STEP[0] if error_feedback else first_decoded
    np.testing.assert_allclose(client_model, expected, atol=1e-4)


def test_unequal_budgets_give_each_client_a_separate_message(build_downlink):
    downlink = build_downlink(LOSSY | {"bits_per_parameter": [1, 2, 4, 8]})
    messages, _ = send_step(downlink, 1, STEP)
    assert messages.clients.tolist() == np.repeat(range(CLIENT_COUNT), FEDERATION_COUNT).tolist()
    assert (np.diff(downlink.encoder.compute_mean_distortion(), axis=0) < 0).all()


def test_a_lossless_unicast_sends_the_model_to_the_next_sample(build_downlink):
    downlink = build_downlink({"to": "participants"})
    for round_number in range(1, ROUND_COUNT):
        messages, decoded = send_step(downlink, round_number, STEP)
        replicas = messages.clients * FEDERATION_COUNT + messages.federations
        assert np.array_equal(replicas, downlink.schedule.get_sampled_clients(round_number + 1))
        np.testing.assert_allclose(decoded, round_number * STEP[0, messages.federations], 1e-6)
    final_messages, _ = send_step(downlink, ROUND_COUNT, STEP)
    assert len(final_messages) == CLIENT_COUNT * FEDERATION_COUNT


def test_a_lossy_unicast_encodes_the_lag_of_each_recipient(build_downlink):
    downlink = build_downlink(LOSSY | {"to": "participants"})
    client_models = np.zeros((CLIENT_COUNT, FEDERATION_COUNT, DIMENSION), np.float32)
    for round_number in range(1, ROUND_COUNT + 1):
        messages, decoded = send_step(downlink, round_number, STEP)
        addresses, model = (messages.clients, messages.federations), round_number * STEP[0]
        lag = model[messages.federations] - client_models[addresses]
        assert compute_distortions(lag, decoded).max() < 0.05
        client_models[addresses] += decoded
    np.testing.assert_allclose(downlink.encoder.mean_lag, model - client_models.mean(0), atol=1e-4)


def test_evaluation_messages_reach_all_clients_and_change_no_state(build_downlink):
    evaluated, reference = (build_downlink(LOSSY | {"to": "participants"}) for _ in range(2))
    messages, _ = send_step(evaluated, 1, STEP)
    send_step(reference, 1, STEP)
    extended = evaluated.encoder.encode_for_evaluation(1, messages)
    assert len(extended) == CLIENT_COUNT * FEDERATION_COUNT
    recipients = evaluated.schedule.get_recipients(1)
    assert np.array_equal(extended.fingerprints[recipients], messages.fingerprints)
    assert np.array_equal(send_step(evaluated, 2, STEP)[1], send_step(reference, 2, STEP)[1])


def test_the_residual_decay_is_at_the_stability_limit():
    gain, distortions = 1.25, np.array([0.5, 0.7, 0.9])
    decay = compute_residual_decay(distortions, gain)
    np.testing.assert_allclose(gain * (1 + decay * distortions), 2 * (1 - decay**2 * distortions))
    assert compute_residual_decay(np.array([0, 0.1]), gain).tolist() == [1, 1]
