"""Nodes that share a partition-id: distinct clients, or one client that restarted."""

import itertools
import warnings

import numpy as np
import pytest

import fedgap
from fedgap.analyzer.result import Analysis

MODEL = {"w": np.zeros(2000, np.float32)}


@pytest.fixture
def create_app(create_federation):
    """create_app(partitions, gaps): its replies cycle through `gaps`, and all have one update."""

    def create_app(partitions, gaps, **budget):
        gaps, update = itertools.cycle(gaps), np.random.default_rng(0).normal(size=2000)

        def create_reply(tensors, _):
            return {"w": update.astype(np.float32)}, {"train_loss": 1, "eval_loss": 1 + next(gaps)}

        app = create_federation(create_reply, len(partitions), **budget)
        for context, partition in zip(app.inner_grid.contexts.values(), partitions, strict=True):
            context.node_config["partition-id"] = partition
        return app

    return create_app


@pytest.mark.parametrize("batches", [[[0, 1, 2, 3]], [[0], [1], [2], [3]]])
def test_concurrent_nodes_are_distinct_clients(create_app, batches):
    app = create_app([0, 0, 0, 1], [0, 0.5, 1, 0.5])
    with pytest.warns(UserWarning, match="same time with partition-id 0"):
        for batch in batches:
            app.exchange_tensors(MODEL, batch)
        app.exchange_tensors(MODEL, kind="evaluate")
    (cell,) = Analysis.from_directory(app.output_directory)["cells"]
    gaps = {client["name"]: client["gap"]["observed"] for client in cell["clients"]}
    assert gaps == {"0#1": 0, "0#2": 0.5, "0#3": 1, "1": 0.5}
    assert cell["mean"]["gap"]["value"] == 0.5
    assert "same time" in str(cell["notes"])
    assert [row["messages"] for row in cell["ledger"]["uplink"]["clients"]] == [2] * 4
    assert "16 messages are in order" in fedgap.verify(app.output_directory)


def test_a_restarted_node_is_the_same_client(create_app):
    app = create_app([0, 1, 0], [0.25])
    with warnings.catch_warnings(action="error", category=UserWarning):
        app.exchange_tensors(MODEL, [0, 1])
        app.inner_grid.unresponsive_nodes = {
            100
        }  # Flower lists the old node id until its heartbeat expires
        app.exchange_tensors(MODEL, kind="evaluate", timeout=0.05)
    (cell,) = Analysis.from_directory(app.output_directory)["cells"]
    gaps = {client["name"]: client["gap"]["observed"] for client in cell["clients"]}
    assert gaps == {"0": 0.25, "1": 0.25}
    assert "restarted: partition-id 0" in str(cell["notes"])


@pytest.mark.filterwarnings("ignore:fedgap. Several nodes")
def test_concurrent_nodes_get_independent_quantization_noise(create_app):
    app = create_app([0, 0], [0], uplink={"bits_per_parameter": 2})
    app.exchange_tensors(MODEL)
    update = np.random.default_rng(0).normal(size=2000)
    errors = [reply["w"] - update for reply in app.exchange_tensors(MODEL)]
    assert np.var(errors) < 0.1
    assert abs(np.corrcoef(errors)[0, 1]) < 4 / np.sqrt(2000)
