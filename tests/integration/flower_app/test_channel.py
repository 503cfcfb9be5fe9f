"""The mod and the grid together, around real ClientApps and strategies."""

import stat

import numpy as np
import pyarrow.parquet as pq
import pytest
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg as LegacyFedAvg
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

import fedgap
from fedgap.analyzer.result import Analysis
from fedgap.flower import BudgetGrid

MODEL = {"w": np.random.default_rng(0).normal(size=(40, 50)).astype(np.float32)}


def create_echo_reply(tensors, _):
    return tensors, {"num-examples": 1}


def read_log_rows(output_directory):
    return pq.read_table(output_directory / "messages").to_pylist()


def compute_relative_error(decoded, sent=MODEL):
    return np.square(decoded["w"] - sent["w"]).sum() / np.square(sent["w"]).sum()


def test_all_traffic_is_logged_and_payloads_fit_budget(create_federation):
    app = create_federation(
        lambda x, _: ({"w": x["w"] * 0.9}, {"num-examples": 1, "trace": [0.5] * 1000}),
        bits_per_parameter=2,
        downlink={"bits": 3001},
    )
    FedAvg().start(
        app.grid, app.build_record(MODEL), 2, train_config=ConfigRecord({"note": "x" * 500})
    )
    logged = {
        (row["message"], row["direction"]): row for row in read_log_rows(app.output_directory)
    }
    assert len(logged) == len(app.inner_grid.traffic) == 16
    for index, message in enumerate(app.inner_grid.traffic):
        row, content = logged[index // 2 + 1, ("down", "up")[index % 2]], message.content
        carried = [
            array.data
            for array_record in content.array_records.values()
            for array in array_record.values()
        ]
        assert b"".join(carried) == row["payload"]
        assert row["bits"] == 8 * len(row["payload"])
        assert row["bits"] == (3000 if index % 2 == 0 else 4000 * (row["kind"] == "train"))
        others = [*content.config_records.values(), *content.metric_records.values()]
        serialized = 8 * sum(len(record.deflate()) for record in others)
        assert abs(row["beside_bits"] - serialized) < 8 * 60  # one record's framing
        assert row["beside_bits"] > (8 * 8000 if index % 2 else 8 * 500 * (row["kind"] == "train"))
    assert [row["round"] for row in read_log_rows(app.output_directory)] == [1] * 8 + [2] * 8
    assert stat.S_IMODE(app.output_directory.stat().st_mode) == 0o700


def test_channel_without_budget_is_lossless(create_federation):
    app = create_federation(lambda x, _: ({"w": x["w"] / 3}, {}))
    assert np.array_equal(app.exchange_tensors(MODEL)[0]["w"], MODEL["w"] / 3)
    assert {row["bits"] for row in read_log_rows(app.output_directory)} == {32 * 2000}


def test_client_copies_converge_without_changing_server_model(create_federation):
    app = create_federation(create_echo_reply, 3, bits_per_parameter=2)
    for node_indices in ([0, 1], [0], [0, 2]):
        assert all(
            np.array_equal(reply["w"], MODEL["w"])
            for reply in app.exchange_tensors(MODEL, node_indices)
        )
    assert 1 / 16**3 < compute_relative_error(app.received_tensors[0]) < 0.085**3
    assert all(
        1 / 16 < compute_relative_error(app.received_tensors[node]) < 0.085 for node in (1, 2)
    )


def test_integers_stay_exact_through_averaging(create_federation):
    ids = np.arange(100) * 37 % 101

    def increment_count(tensors, node):
        assert tensors["ids"].dtype == tensors["count"].dtype == np.int64
        assert np.array_equal(tensors["ids"], ids)
        return tensors | {"count": tensors["count"] + 7}, {"num-examples": 1 + 2 * node}

    app = create_federation(increment_count, 3, bits_per_parameter=2)
    start = app.build_record(MODEL | {"ids": ids, "count": np.int64(0)})
    result = FedAvg(min_available_nodes=3).start(app.grid, start, 4)
    assert result.arrays["count"].numpy() == pytest.approx(28)
    assert {row["status"] for row in read_log_rows(app.output_directory)} == {"ok"}


def test_integers_that_clients_turn_into_floats_are_floats(create_federation):
    app = create_federation(lambda x, _: ({"w": x["w"] + 0.25}, {}), bits_per_parameter=16)
    app.exchange_tensors(app.exchange_tensors({"w": np.zeros(100, int)})[0])
    assert app.received_tensors[0]["w"] == pytest.approx(0.25, abs=1e-3)


def test_lost_node_state_triggers_logged_resend(create_federation):
    app = create_federation(create_echo_reply, bits_per_parameter=2)
    app.exchange_tensors(MODEL)
    app.inner_grid.contexts[101].state = RecordDict()
    ids, replies = app.grid.push_messages(app.build_messages(MODEL)), []
    for _ in range(2):
        replies += app.grid.pull_messages(ids)
    assert [reply.metadata.reply_to_message_id for reply in replies] == ids
    assert (
        compute_relative_error(app.received_tensors[0])
        < 0.01
        < compute_relative_error(app.received_tensors[1])
        < 0.085
    )
    client_rows = [
        (row["status"], row["bits"])
        for row in read_log_rows(app.output_directory)
        if row["client"] == 1
    ]
    assert client_rows[2:] == [("ok", 4000), ("lost state", 0), ("ok", 4000), ("ok", 4000)]


def test_node_resumes_from_its_copy_after_timeout(create_federation):
    app = create_federation(create_echo_reply, 1, bits_per_parameter=2)
    app.exchange_tensors(MODEL)
    app.inner_grid.unresponsive_nodes = {100}
    assert app.exchange_tensors(MODEL, timeout=0.05) == []
    app.inner_grid.unresponsive_nodes = set()
    assert len(app.exchange_tensors(MODEL)) == 1
    assert compute_relative_error(app.received_tensors[0]) < 0.085**3


def test_concurrent_messages_to_one_node(create_federation):
    app = create_federation(create_echo_reply, 1, bits_per_parameter=4)
    app.exchange_tensors(MODEL)
    models = [{"w": MODEL["w"] * scale} for scale in (1, 2, 3, 4)]
    replies = app.grid.send_and_receive([app.build_messages(model)[0] for model in models])
    sizes = sorted(np.abs(reply.content["arrays"]["w"].numpy()).sum() for reply in replies)
    assert sizes == [np.abs(model["w"]).sum() for model in models]


def test_a_failing_client_gives_an_error_reply_and_recovers(create_federation):
    factors = iter([1, np.nan, 1])
    app = create_federation(
        lambda x, _: ({"w": x["w"] * next(factors)}, {}), 1, bits_per_parameter=2
    )
    replies = [app.exchange_tensors(MODEL)[0] for _ in range(3)]
    assert replies[1] == "The client's tensor 'w' holds NaN or infinity."
    assert compute_relative_error(app.received_tensors[0]) < 0.085**2
    assert [row["status"] for row in read_log_rows(app.output_directory)][1::2] == [
        "ok",
        "error",
        "ok",
    ]


def test_mod_or_grid_alone_is_rejected(create_federation, create_grid, tmp_path):
    app = create_federation(create_echo_reply, mods=(), bits_per_parameter=2)
    assert "budget_mod" in app.exchange_tensors(MODEL)[0]
    app = create_federation(create_echo_reply, bits_per_parameter=2)
    assert (
        "BudgetGrid" in app.inner_grid.send_and_receive(app.build_messages(MODEL))[0].error.reason
    )

    client = ClientApp()
    client.query()(
        lambda message, _: Message(RecordDict({"a": app.build_record(MODEL)}), reply_to=message)
    )
    grid = BudgetGrid(create_grid(client, 1), tmp_path / "unpaid", 2)
    with pytest.raises(fedgap.InputError, match="replied without a budget"):
        grid.send_and_receive([Message(RecordDict(), 100, "query")])


def test_nonempty_output_directory_is_rejected(create_federation):
    app = create_federation(create_echo_reply)
    with pytest.raises(fedgap.InputError, match="not empty"):
        BudgetGrid(app.inner_grid, app.output_directory, 2)


def test_legacy_app_with_one_thread_per_node(create_grid, tmp_path, read_code_blocks, monkeypatch):
    """Six nodes each move half way to a target of their own, so the mean halves its distance."""
    targets = np.random.default_rng(1).normal(size=(6, 40, 50)).astype(np.float32)
    models = []

    class HalfStepClient(NumPyClient):
        def __init__(self, context):
            self.target = targets[context.node_config["partition-id"]]

        def get_parameters(self, config):
            return [np.zeros_like(self.target)]

        def fit(self, parameters, config):
            return [(parameters[0] + self.target) / 2], 1, {}

        def evaluate(self, parameters, config):
            return 3.0, 1, {"train_loss": 1.0}

    def server_fn(context):
        strategy = LegacyFedAvg(
            min_available_clients=6, evaluate_fn=lambda _, model, __: models.append(model[0])
        )
        return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=3))

    monkeypatch.chdir(tmp_path)
    app = {"ClientApp": ClientApp, "ServerApp": ServerApp, "server_fn": server_fn}
    app["client_fn"] = lambda context: HalfStepClient(context).to_client()
    exec(read_code_blocks("docs/flower-apps.md", "python")[1], app)
    app["server"](create_grid(app["client"], 6), Context(1, 0, {}, RecordDict(), {}))

    assert compute_relative_error({"w": models[-1]}, {"w": targets.mean(0) * 7 / 8}) < 0.1
    output_directory = tmp_path / "runs/1"
    assert "74 messages are in order" in fedgap.verify(output_directory)
    assert [row["round"] for row in read_log_rows(output_directory)] == [1] * 26 + [2] * 24 + [
        3
    ] * 24
    (cell,) = Analysis.from_directory(output_directory)["cells"]
    assert cell["mean"]["gap"]["value"] == 2
