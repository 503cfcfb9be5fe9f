"""The warning about the uplink's noise, and the summary of a held-out loss that increased."""

import math
import re
import warnings

import numpy as np
import pytest

from fedgap.analyzer.result import Analysis

MODEL = {"w": np.zeros(400, np.float32)}
TARGET = np.random.default_rng(0).normal(size=400).astype(np.float32)


def get_loss_increase(app):
    return Analysis.from_directory(app.output_directory)["cells"][0].get("loss_increase")


def train_to_target(create_federation, rate):
    """The app and its warnings. Each of 4 nodes trains to `TARGET`, so all error is the uplink's."""

    def create_reply(tensors, _):
        return {"w": TARGET}, {"eval_loss": float(np.square(tensors["w"] - TARGET).mean())}

    app, model = create_federation(create_reply, 4, uplink={"bits_per_parameter": rate}), MODEL
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as records:
        app.exchange_tensors(model, kind="evaluate")
        for _ in range(3):
            model = {"w": np.mean([reply["w"] for reply in app.exchange_tensors(model)], axis=0)}
            app.exchange_tensors(model, kind="evaluate")
    return app, [str(record.message) for record in records if record.category is UserWarning]


def test_a_low_rate_is_reported_and_the_suggested_rate_converges(create_federation):
    app, (warning,) = train_to_target(create_federation, 0.1)
    assert "4 nodes a round at 0.1 bits" in warning
    summary = str(Analysis.from_directory(app.output_directory)).splitlines()[-1]
    assert f"ended above its start: from {np.square(TARGET).mean():.3g} at round 0" in summary
    assert "likely cause is the uplink's noise" in summary

    app, messages = train_to_target(
        create_federation, float(re.search(r"least ([\d.]+),", warning)[1])
    )
    assert messages == []
    assert get_loss_increase(app) is None


@pytest.mark.parametrize(
    ("weights", "frozen_size", "is_noisy"),
    [([1] * 8, 0, False), ([100] + [1] * 7, 0, True), ([1], 0, True), ([1], 4000, False)],
)
def test_the_noise_depends_on_the_weights_and_on_the_values_that_change(
    create_federation, weights, frozen_size, is_noisy
):
    def create_reply(tensors, node):
        return tensors | {"w": TARGET}, {"num-examples": weights[node]}

    model = MODEL | ({"frozen": np.arange(frozen_size, dtype=np.float32)} if frozen_size else {})
    app = create_federation(create_reply, len(weights), uplink={"bits_per_parameter": 0.3})
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as records:
        for _ in range(2):
            app.exchange_tensors(model)
    assert any("uplink's noise" in str(record.message) for record in records) == is_noisy
    assert (
        "uplink's noise" in str(Analysis.from_directory(app.output_directory)["cells"][0]["notes"])
    ) == is_noisy


@pytest.mark.parametrize(
    ("train", "held_out", "expected"),
    [
        ([3, 2, 1], [3, 2, 2.05], None),
        ([3, 2, 1], [3, 2, 2.5], "rose: from 2 at round 2 to 2.5 at round 3.*overfitting"),
        ([1, 2], [1, 2], "above its start: from 1 at round 1 to 2 at round 2.*learning rate"),
        ([-2, -1], [-2, -1], "above its start: from -2"),
        ([1, math.nan], [1, math.nan], "above its start: from 1 at round 1 to nan"),
    ],
)
def test_an_increase_is_reported_with_its_cause(create_federation, train, held_out, expected):
    metrics = {}
    app = create_federation(lambda tensors, _: (tensors, metrics))
    for metrics["train_loss"], metrics["eval_loss"] in zip(train, held_out, strict=True):
        app.exchange_tensors(MODEL)
        app.exchange_tensors(MODEL, kind="evaluate")
    increase = get_loss_increase(app)
    assert re.search(expected, increase) if expected else increase is None


@pytest.mark.parametrize("growth", [0, 10])
def test_a_sample_of_harder_clients_is_not_an_increase(create_federation, growth):
    state = {"round": 0}
    app = create_federation(
        lambda x, node: (x, {"eval_loss": 1 + node + growth * state["round"]}), 8
    )
    samples = [0, 1, 4], [2, 3, 7], [0, 2, 5], [1, 4, 6], [0, 3, 4], [5, 6, 7]
    for state["round"], sample in enumerate(samples):
        app.exchange_tensors(MODEL, [0])
        app.exchange_tensors(MODEL, sample, kind="evaluate")
    increase = get_loss_increase(app)
    assert "at rounds 1-2 to" in increase if growth else increase is None
