"""Learning-rate schedules, and the client context's interface for plug-ins."""

import numpy as np
import pytest
import torch
from logged import models
from torch.optim import lr_scheduler

from fedgap import Choice, InputError, Speech
from fedgap.client.algorithms import schedules

MEAN = {
    "clients": 3,
    "rounds": 4,
    "replicates": {"datasets": 4},
    "data": {"source": "gaussian", "dimension": 2, "samples": 5},
    "model": {"kind": "mean"},
    "client": {"lr": 0.1, "steps": 1},
}


@pytest.mark.parametrize(
    ("name", "scheduler"),
    [
        ("cosine", lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 4)),
        ("linear", lambda optimizer: lr_scheduler.LinearLR(optimizer, 1, 0, 4)),
    ],
)
def test_schedule_matches_pytorch(analyze_study, name, scheduler):
    """A step with learning rate r removes the fraction 2 r of the distance to the mean."""
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    scheduler, remaining_fraction = scheduler(optimizer), 1
    for round_number in range(1, 5):
        assert 0.1 * schedules.compute_lr_factor(name, round_number, 4) == pytest.approx(
            scheduler.get_last_lr()[0]
        )
        remaining_fraction *= 1 - 2 * scheduler.get_last_lr()[0]
        optimizer.step(), scheduler.step()
    mean = models(analyze_study(MEAN, {"client.lr": 0.5}))
    np.testing.assert_allclose(
        models(analyze_study(MEAN, {"client.schedule": name})),
        (1 - remaining_fraction) * mean,
        1e-4,
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"client.schedule": "cosin"}, "Did you mean 'cosine'"),
        ({"client.schedule": "operator:sub"}, "gives -3.0 in round 1"),
        ({"client.schedule": "math:sqrt"}, "should return a number"),
        ({"client.momentum": 1}, "client.momentum: should be less than 1"),
        ({"client.momentum": 0.9, "client.algorithm": "adam"}, "client.momentum: adam keeps"),
    ],
)
def test_invalid_options_are_rejected(analyze_study, settings, message):
    with pytest.raises(InputError, match=message):
        analyze_study(MEAN, settings)


def test_the_manuals_ditto_reaches_its_optimum(analyze_study, read_code_blocks):
    """‖v - client mean‖² + (pull / 2) ‖v - global mean‖² is minimal at their weighted mean."""
    (code,) = (
        block for block in read_code_blocks("docs/extending.md", "python") if "class Ditto" in block
    )
    exec(code, names := {"np": np, "Choice": Choice, "Speech": Speech})
    client_means, global_mean = (
        models(analyze_study(MEAN, {"client.lr": 0.5, "server.algorithm": server}))
        for server in ("none", "fedavg")
    )
    ditto = {"algorithm": names["Ditto"], "pull": 3, "lr": 0.1, "steps": 3}
    personal = models(analyze_study(MEAN, {"client": ditto, "rounds": 40}))
    np.testing.assert_allclose(personal, (2 * client_means + 3 * global_mean) / 5, atol=1e-5)


class FedAvgClient:
    """FedAvg's client, which may leave one tensor as it is."""

    def __init__(self, frozen=None):
        self.frozen = frozen

    def speak(self, turn):
        update = turn.train(lr=0.05, steps=2, batch_size=3, momentum=0.5) - turn.held
        if self.frozen:
            turn.named(update)[self.frozen][:] = 0
        return Speech(update)

    def finish(self, turn):
        return Choice(turn.held)


def test_plugin_matches_built_in_sgd_and_accesses_tensors_by_name(analyze_study, make_small_study):
    study = make_small_study(
        {"uplink": {}, "downlink": {}, "client.batch_size": 3, "client.momentum": 0.5}
    )
    trained = models(analyze_study(study, {"client": {"algorithm": FedAvgClient}}))
    assert np.array_equal(trained, models(analyze_study(study)))
    start = models(analyze_study(study, {"client.lr": 0}))
    partly_frozen = models(
        analyze_study(study, {"client": {"algorithm": FedAvgClient, "frozen": "0.bias"}})
    )
    assert (partly_frozen == start).all(axis=(0, 1, 2)).tolist() == [False] * 20 + [True]
