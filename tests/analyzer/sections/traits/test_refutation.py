"""A server's claimed traits, tested against its logs."""

import numpy as np
import pandas as pd
import pytest

from fedgap import Reply

ALL_TRAITS = ("deterministic", "memoryless", "time-invariant", "uniform")


def select_first_vote(inbox):
    return inbox.updates[0]


def select_random_vote(inbox):
    return inbox.updates[inbox.keys % 3, np.arange(len(inbox.keys))]


class StubServer:
    """Claims `traits`, and replies with `rule(last_reply, inbox)`."""

    votes = True

    def __init__(self, traits, rule):
        self.traits, self.rule = traits, rule

    def step(self, state, inbox):
        reply = self.rule(state, inbox)
        return Reply(reply, reply)


def make_stateful_rule(select_vote):
    """Return a rule that repeats the last reply with probability 1/2."""
    return lambda last_reply, inbox: (
        select_vote(inbox)
        if last_reply is None
        else np.where(inbox.keys[:, None] >> 9 & 1, last_reply, select_vote(inbox))
    )


@pytest.mark.parametrize(
    ("claimed", "rule", "expected_refuted"),
    [
        (ALL_TRAITS, lambda _, inbox: inbox.updates[::-1], {"uniform"}),
        (ALL_TRAITS, lambda _, inbox: select_random_vote(inbox), {"deterministic"}),
        (
            ALL_TRAITS,
            lambda last_reply, inbox: (
                select_first_vote(inbox) if last_reply is None else last_reply
            ),
            set(ALL_TRAITS[1:3]),
        ),
        (ALL_TRAITS[1:2], make_stateful_rule(select_random_vote), {"memoryless"}),
        (ALL_TRAITS, lambda _, inbox: inbox.updates[inbox.round % 3], {"time-invariant"}),
        (ALL_TRAITS, lambda _, inbox: select_first_vote(inbox), set()),
    ],
)
def test_false_claim_is_refuted_with_evidence(analyze_study, claimed, rule, expected_refuted):
    analysis = analyze_study("gibbs-vote", {"server": {"algorithm": StubServer(claimed, rule)}})
    traits = analysis["cells"][0]["information"]["traits"]
    assert {refuted["trait"] for refuted in traits["refuted"]} == expected_refuted
    assert set(traits["server"]) == set(claimed) - expected_refuted
    rows = pd.concat(map(pd.read_parquet, analysis.run_directory.glob("**/messages/*.parquet")))
    for refuted in traits["refuted"]:
        assert len({message["fingerprint"] for message in refuted["messages"]}) > 1
        for message in refuted["messages"]:
            query = (
                "dataset == {dataset} and run == {run} and round == {round} and direction == 'down'"
            )
            assert int(message["fingerprint"], 16) in set(
                rows.query(query.format(**message)).fingerprint
            )
        assert f"claims to be {refuted['trait']}, and is not" in str(analysis)


def test_momentum_is_refuted_where_uplinks_repeat(analyze_study):
    class Momentum:
        traits = ALL_TRAITS

        def step(self, state, inbox):
            step = inbox.average() + (0 if state is None else 0.5 * state)
            return Reply(step, step)

    signs = {"data.dimension": 1, "uplink": {"codec": "sign", "bits": 1, "scale": 0.1}}
    (cell,) = analyze_study("gaussian-mean", signs | {"server": {"algorithm": Momentum()}})["cells"]
    assert "memoryless" in {
        refuted["trait"] for refuted in cell["information"]["traits"]["refuted"]
    }


@pytest.mark.parametrize("server", ["random-vote", "plurality"])
@pytest.mark.parametrize("participation", [1, 0.67])
def test_voting_servers_are_not_refuted(analyze_study, server, participation):
    (cell,) = analyze_study(
        "gibbs-vote", {"server": {"algorithm": server, "participation": participation}}
    )["cells"]
    traits = cell["information"]["traits"]
    assert traits["messages_examined"] == 1024 * 8 * 3 * (4 if participation == 1 else 3)
    assert not traits["refuted"]
    assert not traits["untested"]


@pytest.mark.parametrize("server", ["fedavg", "fedavgm", "fedadam", "fedyogi", "median"])
def test_averaging_servers_are_not_refuted_on_any_link(analyze_study, server):
    sign = {"codec": "sign", "bits": 1, "scale": 0.1}
    sweep = {
        "uplink": [sign, {"bits": 2}],
        "downlink": [
            {},
            sign,
            sign | {"error_feedback": False},
            {"bits": 3},
            {"bits": [2, 3, 40, 40]},
        ],
        "replicates.shared_preamble": [False, True],
        "server.participation": [1, 0.5],
    }
    study = {"data.dimension": 1, "data.samples": [5, 10, 10, 20], "server.algorithm": server}
    cells = analyze_study(
        "gaussian-mean", study | {"replicates": {"datasets": 64, "runs": 2}, "sweep": sweep}
    )["cells"]
    tested = [cell["information"]["traits"] for cell in cells if cell["status"] == "finished"]
    assert len(tested) > 30
    assert not any(traits["refuted"] for traits in tested)
