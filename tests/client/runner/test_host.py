"""Sharding the clients, and pickling their runners between rounds, does not change a report."""

import pickle

import cloudpickle
import numpy as np
import pytest

from fedgap.client.runner.host import ClientHost
from fedgap.experiments.planning.plan import make_plan
from fedgap.protocol.rounds import wire
from fedgap.protocol.rounds.messages import Messages, RoundRequest, merge_responses
from fedgap.server.block_server import BlockServer
from fedgap.server.transforms.privacy import NoiseSource


def run_block(plan, node_count):
    (cell,) = plan.manifest.cells
    block, downlink = cell.list_blocks()[0], Messages()
    server = BlockServer(cell.preamble, block, NoiseSource(0))
    hosts = [
        ClientHost([cell], plan.study_directory, index, node_count) for index in range(node_count)
    ]
    for round_number in range(1, cell.preamble.rounds + 2):
        request = RoundRequest(0, block, round_number, downlink)
        responses = [host.handle_requests([request])[0] for host in hosts]
        response = merge_responses(wire.unpack_responses(wire.pack_responses(responses)))
        for host in hosts:
            host.runners = pickle.loads(cloudpickle.dumps(host.runners))
        if round_number <= cell.preamble.rounds:
            downlink = server.process_uplink(round_number, response)
    return response


@pytest.mark.parametrize(
    ("settings", "shared_model"),
    [
        ({}, True),
        ({"downlink.bits_per_parameter": [4, 4, 6]}, False),
        ({"log.clients": 2}, True),
        ({"log.clients": 2, "downlink.bits_per_parameter": [4, 5, 6]}, False),
    ],
)
def test_the_report_is_independent_of_the_node_count(make_small_study, settings, shared_model):
    plan = make_plan(make_small_study(settings))
    expected, actual = run_block(plan, 1), run_block(plan, 4)  # one of the 4 nodes has no client
    assert actual.shared_model == expected.shared_model == shared_model
    assert np.array_equal(actual.models["model"], expected.models["model"])
    assert np.array_equal(actual.transcripts, expected.transcripts)
