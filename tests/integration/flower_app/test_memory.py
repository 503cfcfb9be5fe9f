"""Worst-case client and server memory: the model is one tensor, and the nodes' copies all differ."""

import tracemalloc

import numpy as np
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp

from fedgap.flower import BudgetGrid, budget_mod

SIZE, NODES = 3_000_000, 6


def measure_peak_in_model_sizes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / (4 * SIZE)
    finally:
        tracemalloc.stop()


def test_peak_memory_is_below_four_models_on_client_and_server(create_grid, tmp_path):
    weights = np.random.default_rng(0).standard_normal(SIZE, np.float32)
    sent, trained = (RecordDict({"a": ArrayRecord({"w": Array(weights * k)})}) for k in (1, 1.01))
    client = ClientApp(mods=[budget_mod])
    client.train()(lambda message, _: Message(trained, reply_to=message))

    def run_server(grid, directory_name):
        budgeted = BudgetGrid(grid, tmp_path / directory_name, 2, downlink={"codec": "fast"})
        for node in [0, *range(NODES)]:
            budgeted.send_and_receive([Message(sent, 100 + node, "train")])

    run_server(first := create_grid(client, NODES), "both")
    messages, replies = first.traffic[0:4:2], iter(first.traffic[1::2])

    # Replay each side alone from the recorded messages. Both peaks include the model that the app gets.
    context = create_grid(client, 1).contexts[100]
    assert (
        measure_peak_in_model_sizes(lambda: [client(message, context) for message in messages]) < 4
    )
    assert context.state["fedgap.terms"]["number"] == 2
    recorded = create_grid(
        lambda message, _: Message(next(replies).content, reply_to=message), NODES
    )
    assert measure_peak_in_model_sizes(lambda: run_server(recorded, "server")) < 4
