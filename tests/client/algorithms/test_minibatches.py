"""Epochs continue across rounds, and the last minibatch is padded for modules that mix rows."""

import numpy as np
import pytest
from torch import nn

from fedgap import Choice, Speech

SINGLE_CLIENT = {
    "clients": 1,
    "replicates": {"datasets": 4},
    "data": {"source": "linear", "samples": 23},
    "client": {"lr": 0.02, "batch_size": 3},
}
RECORDED_BATCHES = []


def build_dropout_network(features, outputs):
    return nn.Sequential(nn.Linear(features, 6), nn.Dropout(0.3), nn.Linear(6, outputs))


def build_batch_norm_network(features, outputs):
    return nn.Sequential(nn.Linear(features, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 10))


class Recording(nn.Linear):
    """It keeps its training batches. With `center`, it subtracts their mean as BatchNorm does."""

    def __init__(self, features, center):
        super().__init__(features, 1)
        self.center = center

    def forward(self, features):
        if self.training:
            RECORDED_BATCHES.append(features[:, 0].tolist())
        return super().forward(features - features.mean(0) * (self.center and self.training))


def read_models(analysis):
    (log,) = analysis.run.cells
    return np.concatenate([log.read_models(block)["model"] for block in log.blocks], axis=1)


@pytest.mark.parametrize("server", ["fedavg", "none", "pooled"])
@pytest.mark.parametrize("kind", ["mean", "linear", "mlp", f"{__name__}:build_dropout_network"])
def test_single_client_result_is_independent_of_round_boundaries(analyze_study, server, kind):
    settings = {"server.algorithm": server, "model.kind": kind}
    expected, *split_results = (
        read_models(
            analyze_study(
                SINGLE_CLIENT, settings | {"rounds": round_count, "client.steps": 20 // round_count}
            )
        )
        for round_count in (1, 4, 20)
    )
    for actual in split_results:
        np.testing.assert_allclose(actual, expected, atol=1e-5)


class SeveralCalls:
    """A round is one `turn.train` for each of `calls`."""

    def __init__(self, calls):
        self.calls = calls

    def speak(self, turn):
        vectors = turn.held
        for options in self.calls:
            vectors = turn.train(vectors, **{"lr": 0.02, "batch_size": 3} | options)
        return Speech(vectors - turn.held)

    def finish(self, turn):
        return Choice(turn.held)


@pytest.mark.parametrize("settings", [{}, {"clients": 12, "server.participation": 0.25}])
@pytest.mark.parametrize(
    ("calls", "equivalent"),
    [
        ([{"steps": 1}] * 5, {"steps": 5}),
        ([{"steps": 2}, {"steps": 4, "lr": 0, "advance": False}, {"steps": 3}], {"steps": 5}),
        ([{"epochs": 1}] * 2, {"epochs": 2}),
    ],
)
def test_calls_in_one_round_continue_the_epoch(analyze_study, calls, equivalent, settings):
    study = SINGLE_CLIENT | {"rounds": 4, "model": {"kind": "linear"}}
    expected = read_models(
        analyze_study(study | {"client": SINGLE_CLIENT["client"] | equivalent}, settings)
    )
    client = {"algorithm": f"{__name__}:SeveralCalls", "calls": calls}
    np.testing.assert_allclose(
        read_models(analyze_study(study | {"client": client}, settings)), expected, atol=1e-6
    )


def record_batches(run, settings, steps):
    """Run the study, and return the last `steps` batches of the last model to train."""
    RECORDED_BATCHES.clear()
    run(SINGLE_CLIENT, {"model.kind": f"{__name__}:Recording", "model.center": False} | settings)
    return RECORDED_BATCHES[-steps:]


def test_epoch_does_not_advance_while_a_client_is_not_sampled(analyze_study):
    settings = {"clients": 2, "server.participation": 0.5, "rounds": 30, "client.steps": 1}
    batches = record_batches(analyze_study, settings | {"data.samples": 99}, 4 * 30)
    assert len({point for batch in batches for point in batch}) == 4 * 30 * 3


@pytest.mark.parametrize(("center", "last"), [(False, 2), (True, 3)])
def test_last_batch_is_padded_only_for_a_module_that_mixes_rows(analyze_study, center, last):
    batches = record_batches(
        analyze_study, {"rounds": 1, "client.epochs": 1, "model.center": center}, 8
    )
    assert [*map(len, batches)] == [3] * 7 + [last]
    assert len({point for batch in batches for point in batch}) == 23


def test_batch_norm_accuracy_is_unaffected_by_a_short_last_batch(analyze_study):
    study = {
        "clients": 3,
        "rounds": 10,
        "replicates": {"datasets": 8},
        "data": {"source": "digits"},
        "model": {"kind": f"{__name__}:build_batch_norm_network"},
        "client": {"lr": 0.2, "epochs": 1, "batch_size": 10},
        "sweep": {"data.samples": [40, 41, 42]},
    }
    baseline, *others = (cell["mean"]["test_error"] for cell in analyze_study(study)["cells"])
    assert all(error["value"] < baseline["high"] < 0.25 for error in others)


def test_an_epoch_after_single_steps_sees_every_row_once(analyze_study):
    client = {"algorithm": f"{__name__}:SeveralCalls", "calls": [{"steps": 3}, {"epochs": 1}]}
    batches = record_batches(analyze_study, {"rounds": 1, "client": client}, 8)
    assert len({point for batch in batches for point in batch}) == 23
